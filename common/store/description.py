"""All that inference needs beside the weights. Checkpoints and exports store it under the same keys."""

from dataclasses import dataclass, replace
from typing import Any

from common.data.images import FILL
from common.detector import Detector
from common.overrides import extract, values_of
from common.scoring.matching import MAX_DETECTIONS
from common.settings import Preprocessing
from common.store.blueprint import Blueprint


@dataclass(frozen=True)
class Description:
    model: Blueprint | None  # None only in exports of format 1, which run without it
    preprocessing: Preprocessing
    nms_iou: float | None  # None leaves it to the model; an export then has no NMS
    classes: list[str]
    category_ids: list[int]  # each class's number in the data set's own files
    thresholds: list[float]  # for each class, chosen on validation
    max_detections: int = MAX_DETECTIONS  # in an image or tile
    half_turn: bool = False  # an export has it built in

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Description":
        preprocessing = stored["preprocessing"] | {"image_size": tuple(stored["preprocessing"]["size"])}
        return cls(
            stored["model"] and Blueprint.from_stored(stored["model"]),
            extract(Preprocessing, preprocessing),
            stored["nms_iou"],
            stored["classes"],
            stored["category_ids"],
            stored["thresholds"],
            stored["max_detections"],
            stored["half_turn"],
        )

    def for_model(self, model: Detector) -> "Description":
        """With the model's own NMS, unless one is stated."""
        return self if self.nms_iou is not None else replace(self, nms_iou=model.nms_iou)

    def to_stored(self) -> dict[str, Any]:
        preprocessing = {"size": list(self.preprocessing.size), "colour": "RGB", "divide_by": 255, "pad_value": FILL}
        preprocessing |= {key: value for key, value in values_of(self.preprocessing).items() if key != "image_size"}
        return {
            "model": self.model and self.model.to_stored(),
            "preprocessing": preprocessing,
            "nms_iou": self.nms_iou,
            "classes": self.classes,
            "category_ids": self.category_ids,
            "thresholds": self.thresholds,
            "max_detections": self.max_detections,
            "half_turn": self.half_turn,
        }
