"""Predictions as labels for a person to correct: LabelMe and COCO, each in a folder with copies of the images.

A labelling tool writes beside the images that it opens, so it is never pointed at the originals.
"""

import json
from pathlib import Path
from typing import Any

from PIL import Image

from common.data.images import encode_image
from common.files import write_atomically, write_json
from common.inference.predictor import Prediction

ORIGIN = "model-labelled by defectdet"
AS_THEY_ARE = {".jpg", ".jpeg", ".png", ".bmp"}  # which every tool opens
TURNED = 0x0112  # EXIF's orientation, which tools treat in different ways


def write_labelme(folder: Path, name: Path, prediction: Prediction) -> None:
    assert prediction.image is not None
    image = copy_image(folder, name, prediction)
    shapes: list[dict[str, Any]] = [
        {
            "label": label,
            "points": [box[:2], box[2:]],
            "group_id": None,
            "description": f"{ORIGIN}, with a score of {score:.2f}",
            "shape_type": "rectangle",
            "flags": {},
        }
        for label, score, box in zip(prediction.names, prediction.scores, _rounded(prediction))
    ]
    height, width = prediction.image.shape[:2]
    document: dict[str, Any] = {
        "version": "5.0.1",
        "flags": {},
        "shapes": shapes,
        "imagePath": image.name,
        "imageData": None,
    }
    document |= {"imageHeight": height, "imageWidth": width}
    text = json.dumps(document, indent=2)  # in ASCII, since some versions read it in the system's encoding
    write_atomically(folder / f"{name}.json", text, durable=False)


class CocoLabels:
    def __init__(self, classes: list[str]) -> None:
        self.categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []

    def add(self, file_name: Path, prediction: Prediction) -> None:
        assert prediction.image is not None
        height, width = prediction.image.shape[:2]
        about = {"file_name": file_name.as_posix(), "height": height, "width": width, "verdict": prediction.verdict}
        self.images.append({"id": len(self.images) + 1, **about})
        for label, (x0, y0, x1, y1) in zip(prediction.detections.labels.tolist(), _rounded(prediction)):
            ids = {"id": len(self.annotations) + 1, "image_id": len(self.images), "category_id": label + 1}
            sides = round(x1 - x0, 2), round(y1 - y0, 2)
            self.annotations.append(ids | {"bbox": [x0, y0, *sides], "area": sides[0] * sides[1], "iscrowd": 0})

    def write(self, folder: Path) -> None:
        document = {"info": {"description": ORIGIN}, "licenses": [], "categories": self.categories}
        document |= {"images": self.images, "annotations": self.annotations}
        write_json(folder / "annotations" / "instances_default.json", document, indent=None)


def copy_image(folder: Path, name: Path, prediction: Prediction) -> Path:
    """Its own bytes where tools show them as we did; else its pixels, as a PNG. Returns its path in `folder`."""
    frame = prediction.frame
    if frame.path and frame.number is None and frame.path.suffix.lower() in AS_THEY_ARE and _is_upright(frame.path):
        copy, content = Path(f"{name}{frame.path.suffix}"), frame.path.read_bytes()
    else:
        copy, content = Path(f"{name}.png"), encode_image(frame.read(), ".png")
    write_atomically(folder / copy, content, durable=False)
    return copy


def _is_upright(path: Path) -> bool:
    with Image.open(path) as image:
        return image.getexif().get(TURNED, 1) == 1


def _rounded(prediction: Prediction) -> list[list[float]]:
    return [[round(corner, 2) for corner in box] for box in prediction.boxes.tolist()]
