"""RT-DETR's and FF-MDE's settings. The defaults are the baseline, row 1 of Table 2, under the recipe of Table 1."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from common.errors import UserError
from common.experiment import Architecture, Experiment
from common.overrides import extract, values_of
from common.settings import require, require_non_negative

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor, nn

    from common.detector import Criterion, Detector


@dataclass(kw_only=True, frozen=True)
class DETRArchitecture(Architecture):
    architecture: Literal["r18", "l"] = "r18"  # RT-DETR-l is a baseline of the PPFS-YOLO paper
    backbone: str = ""  # timm:NAME, in place of the architecture's own; BBDES then has no place
    pretrained: str = ""  # imagenet or a file, to start the backbone from, or none; by default, what NAME.TAG names
    cem: bool = False
    lohcs: bool = False  # the MFFN neck instead of the PAN
    bbdes_stages: int = 0  # how many of the ResNet's four stages use BBDES; FF-MDE has 1
    attention: Literal["none", "aifi", "tssa"] = "aifi"  # on the coarsest map
    atup: bool = False
    queries: int = 300
    denoising: int = 100  # positive noisy queries an image, at most; 0 for none

    modules: ClassVar[tuple[str, ...]] = ("LOHCS", "AtUP", "AIFI", "DeformableAttention")

    def build_model(self, num_classes: int) -> Detector:
        from common.backbones import pyramid_widths
        from ffmde.model import CEM, DETR, MFFN, PAN, Decoder, top_path

        neck_kind = MFFN if self.lohcs else PAN
        backbone = self.build_backbone()
        widths = pyramid_widths(backbone, neck_kind.levels)
        cem = CEM(widths[-3:]) if self.cem else None
        top = top_path(widths[-1], self.attention)
        neck = neck_kind(widths, self.atup, self.build_neck_block)
        decoder = Decoder(neck.width, num_classes, self.queries, layers=6 if self.architecture == "l" else 3)
        return DETR(backbone, cem, top, neck, decoder, self.denoising)

    def build_backbone(self) -> nn.Module:
        """Images in [0, 1] -> a list of maps that ends with strides 8, 16 and 32; the MFFN neck also needs 4."""
        from common.backbones import TimmBackbone
        from ffmde.backbone import resnet18
        from ffmde.hgnet import hgnet

        if self.backbone:
            return TimmBackbone(self.backbone)
        if self.architecture == "l":
            return hgnet()
        return resnet18(self.bbdes_stages, plain=self._is_pretrained())

    def build_neck_block(self, name: str, inputs: int, outputs: int) -> nn.Module:
        """(B, inputs, H, W) -> (B, outputs, H, W). The PAN has y4, o3, o4, o5; the MFFN a5, a4, a3, o3, o4, o5."""
        from ffmde.lohcs import msdc_blocks
        from ffmde.necks import RepBlock

        if self.lohcs:
            return msdc_blocks(level=int(name[-1]), inputs=inputs, outputs=outputs)
        return RepBlock(inputs, outputs, hidden=outputs if self.architecture == "l" else outputs // 2)

    def figures(self, model: Detector, images: Tensor, other: Detector | None) -> dict[str, Figure]:
        from ffmde.explain import figures

        return figures(model, images, other)

    def _is_pretrained(self) -> bool:
        return self.pretrained not in ("", "none")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative(self, DETRArchitecture)
        require(self, "queries", "at least 1", lambda value: value >= 1)
        require(self, "bbdes_stages", "at most 4", lambda value: value <= 4)
        if self.architecture == "l" and not self.backbone and (self.bbdes_stages or self._is_pretrained()):
            raise UserError("bbdes_stages and pretrained need architecture=r18.")


@dataclass(kw_only=True, frozen=True)
class DETRExperiment(DETRArchitecture, Experiment):
    class_loss: Literal["varifocal", "matchability"] = "varifocal"  # the second is DEIM's
    class_weight: float = 1.0
    l1_weight: float = 5.0
    giou_weight: float = 2.0  # of `box_loss`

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

    def build_criterion(self) -> Criterion:
        from ffmde.loss import DETRLoss, matchability_aware_loss, varifocal_loss

        weights = {"class": self.class_weight, "l1": self.l1_weight, "giou": self.giou_weight}
        class_loss = varifocal_loss if self.class_loss == "varifocal" else matchability_aware_loss
        return DETRLoss(weights, self.box_loss, class_loss)

    def box_loss(self, predicted: Tensor, labelled: Tensor) -> Tensor:
        """(N, 4) pixel xyxy each -> (N,). The matcher keeps to GIoU whatever this is."""
        from common.boxes import generalised_iou

        return 1 - generalised_iou(predicted, labelled)

    def load_pretrained(self, model: Detector) -> None:
        from common.backbones import load_timm_weights
        from ffmde.backbone import Backbone
        from ffmde.pretrained import load_imagenet

        if self.backbone and self.bbdes_stages:
            warnings.warn(f"BBDES belongs to our ResNet, so backbone={self.backbone} goes without it.", stacklevel=1)
        if load_timm_weights(model, self.pretrained) or not self._is_pretrained():
            return
        resnets = [module for module in model.modules() if isinstance(module, Backbone)]
        require(self, "pretrained", "none with a backbone of your own; see `load_pretrained`", lambda _: bool(resnets))
        load_imagenet(resnets[0], self.pretrained)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative(self, DETRExperiment)
        require(self, "half_turn", "false, since queries have no fixed places", lambda value: not value)


experiment = DETRExperiment(cem=True, lohcs=True, bbdes_stages=1, attention="tssa", atup=True)
SHARED_RECIPE = values_of(extract(Experiment, values_of(experiment)))  # by which the paper trains other detectors too
