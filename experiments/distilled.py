"""Both papers' future work: a small model that learns from a large one, as in `teacher=runs/ffmde_full/best.pt`.

The teacher's detections on each augmented image are a second set of labels, so it may be a YOLO or a DETR: any
checkpoint that opens without `--exp`.
"""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from common.data.joining import join
from common.data.loader import pad_targets
from common.data.readers import read_dataset
from common.data.records import match_classes
from common.data.synthetic import CLASSES
from common.detector import Batch, Criterion
from common.errors import UserError
from common.inference.network import Decoded, select
from common.store.checkpoint import load_checkpoint
from ppfs.experiment import PPFSExperiment
from ppfs.model import Outputs

SURE = 0.3  # the score from which a detection is taught


class Taught(nn.Module):
    def __init__(self, base: Criterion, teacher: Path, classes: list[str], weight: float) -> None:
        super().__init__()
        checkpoint = load_checkpoint(teacher)
        self.order = match_classes(classes, checkpoint.description.classes)
        if min(self.order) < 0:
            raise UserError(f"{teacher} does not know the class {classes[self.order.index(-1)]}.")
        self.teacher = Decoded(checkpoint.build_model())
        self.nms_iou = checkpoint.description.nms_iou
        self.base = base
        self.weight = weight

    def forward(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        boxes, scores = self.teacher(batch.images)
        found = select(boxes, scores[..., self.order], self.nms_iou, SURE)
        targets = pad_targets([rows[:, [0, 1, 2, 3, 5]].tolist() for rows in found])
        taught = Batch(batch.pixels, *targets, batch.progress).map(lambda tensor: tensor.to(boxes.device))
        lesson = self.base(outputs, taught)
        return self.base(outputs, batch) | {"teacher": self.weight * (lesson["box"] + lesson["class"] + lesson["dfl"])}


@dataclass(kw_only=True, frozen=True)
class Distilled(PPFSExperiment):
    teacher: Path = Path("runs/ppfs_full/best.pt")  # trained on the same images, at about this image_size
    teacher_weight: float = 1.0  # of its labels, beside the real ones

    def build_criterion(self) -> Criterion:
        classes = join(list(map(read_dataset, self.sources))).classes if self.data else list(CLASSES)
        return Taught(super().build_criterion(), self.teacher, classes, self.teacher_weight)


experiment = Distilled(scale="n", fsf=False, fim=False)
