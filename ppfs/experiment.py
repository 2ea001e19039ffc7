"""PPFS-YOLO's settings. With those of `Experiment`, the defaults are the paper's Table 5."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from common.experiment import Experiment

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

    from common.data.records import Record
    from common.detector import Criterion, Detector
    from common.engine.checkpoint import Checkpoint
    from common.engine.foreign import ForeignModel

STEM_WIDTHS = {"n": 16, "s": 32}


@dataclass(kw_only=True, frozen=True)
class PPFSExperiment(Experiment):
    architecture: Literal["yolo12", "yolov8", "yolo11", "yolov10"] = "yolo12"  # the others are Table 6's baselines
    scale: Literal["n", "s"] = "s"
    fsf: bool = True
    fim: bool = True
    dense_predictor: bool = False  # the edge predictor that Table 8's counts imply, instead of Eq. 10's
    physics_weight: float = 0.5  # λ
    gate_bias: float = 1.0  # where FSF's gate starts
    gamma: float = 0.1  # where FIM's residual scale starts
    lr_boost: float = 5.0  # FSF and FIM learn this much faster
    data_priors: bool = False  # start the head from the data's box sizes and class frequencies; the paper does not

    modules: ClassVar[tuple[str, ...]] = ("FSF", "FIM", "AreaAttention")
    demo: ClassVar[dict[str, Any]] = {
        "scale": "n",
        "image_size": 128,
        "epochs": 12,
        "mosaic_off_epochs": 4,
        "images_per_step": 0,
        "warmup_epochs": 1.0,
    }

    def build_model(self, num_classes: int) -> Detector:
        from ppfs import baselines
        from ppfs.model import FIM, FSF, Pair, yolo12

        def pair(channels: int) -> Pair:
            return Pair(
                FSF(channels, self.gate_bias) if self.fsf else None,
                FIM(channels, self.gamma, self.dense_predictor) if self.fim else None,
            )

        build = yolo12 if self.architecture == "yolo12" else getattr(baselines, self.architecture)
        return build(STEM_WIDTHS[self.scale], num_classes, pair)

    def initialise(self, model: Detector, records: list[Record]) -> None:
        from common.data.source import ImageSource
        from ppfs.priors import Head, set_priors

        for head in model.children():
            if self.data_priors and isinstance(head, Head):
                set_priors(head, ImageSource(records, self), self.size)

    def figures(self, model: Detector, images: Tensor, other: Detector | None) -> dict[str, Figure]:
        from ppfs.explain import figures

        return figures(model, images)

    def build_criterion(self) -> Criterion:
        from ppfs.baselines import TwoHeadLoss
        from ppfs.loss import PPFSLoss

        return (TwoHeadLoss if self.architecture == "yolov10" else PPFSLoss)(self.physics_weight)

    def loss_factor(self, loss_name: str, progress: float) -> float:
        from ppfs.baselines import two_head_factor

        return two_head_factor(loss_name, progress) if self.architecture == "yolov10" else 1.0

    def lr_factor(self, parameter_name: str) -> float:
        return self.lr_boost if ".pair_" in parameter_name else 1.0

    @classmethod
    def adopt(cls, foreign: ForeignModel) -> Checkpoint | None:
        from ppfs.pretrained import adopt

        return adopt(foreign)


experiment = PPFSExperiment()
