"""Pascal VOC: an XML file an image. Its coordinates count pixels from 1 and include both ends."""

import math
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from common.data.readers.files import read_bytes, tidy_name
from common.data.readers.labels import Annotation, Label
from common.data.readers.shapes import Box, enclosing, in_pairs, round_centre, turned
from common.errors import UserError


class _WithoutEntities(ElementTree.TreeBuilder):
    def doctype(self, *declaration: Any) -> None:
        raise ValueError("it declares a DOCTYPE, which could expand without limit")


def parse_voc(path: Path) -> Annotation:
    try:
        root = ElementTree.fromstring(read_bytes(path).lstrip(), ElementTree.XMLParser(target=_WithoutEntities()))
        size = float(root.findtext("size/height") or 0), float(root.findtext("size/width") or 0)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} cannot be read as VOC XML in UTF-8: {error}.") from None
    if root.tag != "annotation":
        raise UserError(f"{path} is not VOC XML: its root is <{root.tag}>, not <annotation>.")
    labels = []
    for number, item in enumerate(root.iter("object"), 1):
        if item.findtext("deleted") == "1":  # the LabelMe web tool's
            continue
        name = tidy_name(item.findtext("name"))
        try:
            box = _box_of(item)
        except ValueError:
            name = ""
        if not name:
            raise UserError(f"{path} object {number} needs a <name>, and a <bndbox> with xmin, ymin, xmax and ymax.")
        labels.append(Label(name, box, f"{path} (object {number})"))
    return Annotation(labels, size)


def _box_of(item: ElementTree.Element) -> Box:
    def numbers(tag: str, keys: str) -> list[float]:
        return [float(item.findtext(f"{tag}/{key}") or "") for key in keys.split()]

    if item.find("robndbox/angle") is not None:  # roLabelImg's
        x, y, width, height, radians = numbers("robndbox", "cx cy w h angle")
        return turned(round_centre(x, y, width, height), radians)
    if item.find("bndbox/xmin") is None:  # corners x1, y1, x2, ... under <polygon>, <rotated_bndbox> or the like
        xs, ys = (
            [float(tag.text or "") for tag in item.iter() if re.fullmatch(rf"{axis}\d*", tag.tag)] for axis in "xy"
        )
        return enclosing(zip(xs, ys, strict=True))
    x0, y0, x1, y1 = enclosing(in_pairs(numbers("bndbox", "xmin ymin xmax ymax")))
    box = x0 - 1 if x0 >= 1 else x0, y0 - 1 if y0 >= 1 else y0, x1, y1
    degrees = float(item.findtext("attributes/attribute[name='rotation']/value") or 0)  # CVAT's
    return turned(box, math.radians(degrees)) if degrees else box
