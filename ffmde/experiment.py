"""RT-DETR's and FF-MDE's settings. The defaults are the baseline, row 1 of Table 2, under the recipe of Table 1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from common.errors import UserError
from common.experiment import Experiment

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

    from common.data.records import Record
    from common.detector import Criterion, Detector


@dataclass(kw_only=True, frozen=True)
class DETRExperiment(Experiment):
    architecture: Literal["r18", "l"] = "r18"  # RT-DETR-l is a baseline of the PPFS-YOLO paper
    cem: bool = False
    lohcs: bool = False  # the MFFN neck instead of the PAN
    bbdes_stages: int = 0  # how many of the backbone's four stages use BBDES; FF-MDE has 1
    attention: Literal["none", "aifi", "tssa"] = "aifi"  # on the coarsest map
    atup: bool = False
    pretrained: str = ""  # `imagenet`, or a ResNet-18 file, to start the backbone from; the paper does not
    queries: int = 300
    denoising: int = 100  # positive noisy queries an image, at most; 0 for none

    stretch: bool = True
    mosaic: float = 0.0
    mixup: float = 0.0
    epochs: int = 100
    batch_size: int = 4
    images_per_step: int = 0
    loss_reduction: Literal["sum", "mean"] = "mean"
    optimizer: Literal["sgd", "adamw", "muon"] = "adamw"
    lr: float = 1e-4
    final_lr: float = 1.0
    weight_decay: float = 1e-4
    warmup_epochs: float = 0.0
    warmup_steps: int = 2000  # our reading of Table 1's "warmup epochs 2000"
    warmup_bias_lr: float = 0.0
    clip_norm: float = 0.1

    modules: ClassVar[tuple[str, ...]] = ("LOHCS", "AtUP", "AIFI", "DeformableAttention")
    demo: ClassVar[dict[str, Any]] = {
        "image_size": 96,
        "epochs": 7,
        "batch_size": 8,
        "lr": 3e-4,
        "final_lr": 0.1,
        "warmup_steps": 30,
        "zoom": 0.2,
        "queries": 30,
        "denoising": 15,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.queries < 1 or self.bbdes_stages > 4:
            raise UserError("queries must be at least 1, and bbdes_stages at most 4.")
        if self.architecture == "l" and (self.bbdes_stages or self.pretrained):
            raise UserError("bbdes_stages and pretrained need architecture=r18.")

    def build_model(self, num_classes: int) -> Detector:
        from ffmde.backbone import resnet18
        from ffmde.hgnet import hgnet
        from ffmde.model import CEM, DETR, MFFN, PAN, Decoder, top_path

        large = self.architecture == "l"
        backbone = hgnet() if large else resnet18(self.bbdes_stages, plain=bool(self.pretrained))
        cem = CEM(backbone.widths[1:]) if self.cem else None
        top = top_path(backbone.widths[-1], self.attention)
        neck = (
            MFFN(backbone.widths, self.atup) if self.lohcs else PAN(backbone.widths, self.atup, 256 if large else 128)
        )
        decoder = Decoder(neck.width, num_classes, self.queries, layers=6 if large else 3)
        return DETR(backbone, cem, top, neck, decoder, self.denoising)

    def figures(self, model: Detector, images: Tensor, other: Detector | None) -> dict[str, Figure]:
        from ffmde.explain import figures

        return figures(model, images, other)

    def build_criterion(self) -> Criterion:
        from ffmde.loss import DETRLoss

        return DETRLoss(self.denoising)

    def initialise(self, model: Detector, records: list[Record]) -> None:
        from ffmde.model import DETR
        from ffmde.pretrained import load_imagenet

        if self.pretrained and isinstance(model, DETR):
            load_imagenet(model.backbone, self.pretrained)


experiment = DETRExperiment(cem=True, lohcs=True, bbdes_stages=1, attention="tssa", atup=True)
