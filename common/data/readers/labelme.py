"""LabelMe and X-AnyLabeling: a JSON file an image, with a list of `shapes`."""

import base64
import math
import re
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from common.data.readers.files import read_json, says_good, tidy_name
from common.data.readers.labels import Annotation, Label
from common.data.readers.shapes import Box, at_least_a_pixel, enclosing, round_centre
from common.errors import UserError

LABELME_SIGN = re.compile(rb'"(shapes|imagePath|imageData)"\s*:')
THIN_SHAPES = ("point", "points", "line", "linestrip")
OUTLINED_SHAPES = ("rectangle", "polygon", "rotation", "oriented_rectangle", "quadrilateral", "cuboid", *THIN_SHAPES)
NOT_DEFECTS = ("_background_", "__ignore__")


def parse_labelme(path: Path) -> Annotation:
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
        raise UserError(f"{path} is not a LabelMe file: it has no list of `shapes`.")
    labels: dict[Any, Label] = {}
    try:
        shapes = [shape for shape in document["shapes"] if shape["label"] not in NOT_DEFECTS]
        boxed_groups = {shape.get("group_id") for shape in shapes if shape.get("shape_type") == "rectangle"} - {None}
        for number, shape in enumerate(shapes, 1):
            kind, group = shape.get("shape_type") or "polygon", shape.get("group_id")
            if kind == "point" and group in boxed_groups:
                continue  # a keypoint of that box
            name = tidy_name(shape["label"])
            box = _box_of(kind, shape, path)
            key = (name, group) if kind == "polygon" and group is not None else number  # the pieces of one defect
            if key in labels:
                box = enclosing([box[:2], box[2:], labels[key].box[:2], labels[key].box[2:]])
            labels[key] = Label(name, box, f"{path} (shape {number})")
        size = float(document.get("imageHeight") or 0), float(document.get("imageWidth") or 0)
        flags = [flag for flag, is_set in (document.get("flags") or {}).items() if is_set and not says_good(flag)]
    except (KeyError, TypeError, ValueError, AttributeError, cv2.error):
        raise UserError(f"{path} has bad `flags`, or a shape without a `label` or `points` as [x, y] pairs.") from None
    if flags and not labels:
        raise UserError(
            f"{path} flags the image as '{flags[0]}' but draws nothing. Draw the defect, or clear the flag."
        )
    return Annotation(list(labels.values()), size)


def _box_of(kind: str, shape: dict[str, Any], path: Path) -> Box:
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if kind == "circle":
        centre, on_the_rim = points
        diameter = 2 * math.dist(centre, on_the_rim)
        return round_centre(centre[0], centre[1], diameter, diameter)
    if kind == "mask":  # its points are the corners of a small picture
        left, top, _, _ = enclosing(points)
        mask = cv2.imdecode(np.frombuffer(base64.b64decode(shape["mask"]), np.uint8), cv2.IMREAD_GRAYSCALE)
        x, y, width, height = cv2.boundingRect(np.asarray(mask))
        return left + x, top + y, left + x + width, top + y + height
    if kind not in OUTLINED_SHAPES:
        raise UserError(f"{path} has a shape of the type '{kind}', which we do not know. Draw it as a polygon.")
    return at_least_a_pixel(enclosing(points)) if kind in THIN_SHAPES else enclosing(points)
