"""Pascal VOC: an XML file an image. Its coordinates count pixels from 1 and include both ends."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from common.data.readers.files import read_bytes
from common.data.readers.labels import Annotation, Label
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
    for number, item in enumerate(root.findall("object"), 1):
        name = (item.findtext("name") or "").strip()
        try:
            x0, y0, x1, y1 = (float(item.findtext(f"bndbox/{key}") or "") for key in ("xmin", "ymin", "xmax", "ymax"))
        except ValueError:
            name = ""
        if not name:
            raise UserError(f"{path} object {number} needs a <name>, and a <bndbox> with xmin, ymin, xmax and ymax.")
        (x0, x1), (y0, y1) = sorted((x0, x1)), sorted((y0, y1))
        labels.append(Label(name, (x0 - (x0 >= 1), y0 - (y0 >= 1), x1, y1), f"{path} (object {number})"))
    return Annotation(labels, size)
