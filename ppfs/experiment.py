"""PPFS-YOLO's settings, and the methods to override. The defaults are the paper's Table 5."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from common.experiment import Architecture, Choice, Experiment, Outlook
from common.overrides import values_of
from common.settings import require, require_non_negative
from common.values import AUTO

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor, nn

    from common.detector import BoxCensus, Criterion, Detector
    from ppfs.fim import EdgePrior
    from ppfs.model import Pair
    from ppfs.yolo12 import YOLO12


@dataclass(kw_only=True, frozen=True)
class YOLOArchitecture(Architecture):
    architecture: Literal["yolo12", "yolov8", "yolo11", "yolov10"] = "yolo12"  # the others are Table 6's baselines
    scale: Literal["n", "s", "m", "l"] = "s"
    backbone: str = ""  # timm:NAME, in place of the architecture's own
    finest_stride: Literal[4, 8] = 8  # 4 adds a level for tiny defects; the paper has none
    fsf: bool = True
    fim: bool = True
    dense_predictor: bool = False  # the edge predictor that Table 8's counts imply, instead of Eq. 10's
    gate_bias: float = 1.0  # where FSF's gate starts
    gamma: float = 0.1  # where FIM's residual scale starts

    modules: ClassVar[tuple[str, ...]] = ("FSF", "FIM", "AreaAttention")

    def build_model(self, num_classes: int) -> Detector:
        from common.backbones import pyramid_widths
        from ppfs.model import Neck

        design = self._design()
        backbone = self.build_backbone()
        inputs = pyramid_widths(backbone, levels=3)
        neck = Neck(inputs, design.pyramid_widths, self.build_neck_block, design.neck_down, self._build_pair)
        if self.finest_stride == 8:
            return design.detector(backbone, neck, design.head(design.pyramid_widths, num_classes))
        p2, p3 = design.widths[1:3]
        fine_level = self.build_neck_block("p2", p3 + pyramid_widths(backbone, levels=4)[0], p2)
        return design.detector(backbone, neck, design.head((*design.pyramid_widths, p2), num_classes), fine_level)

    def build_backbone(self) -> nn.Module:
        """Images in [0, 1] -> a list of maps that ends with strides 8, 16 and 32."""
        from common.backbones import TimmBackbone

        return TimmBackbone(self.backbone) if self.backbone else self._design().backbone()

    def build_neck_block(self, name: str, inputs: int, outputs: int) -> nn.Module:
        """(B, inputs, H, W) -> (B, outputs, H, W). The names are n4, p3, p4 and p5, and p2 at stride 4."""
        return self._design().neck_block(name, inputs, outputs)

    def build_edge_prior(self) -> EdgePrior:
        """Features (B, C, H, W) -> what FIM's edges should be: the same shape, in [0, 1]."""
        from ppfs.fim import edge_prior

        return edge_prior

    def figures(self, model: Detector, images: Tensor, other: Detector | None) -> dict[str, Figure]:
        from ppfs.explain import figures

        return figures(model, images)

    @classmethod
    def adopt(cls, tensors: dict[str, Tensor], num_classes: int) -> tuple[Architecture, dict[str, Tensor]] | None:
        from ppfs.pretrained import adopt

        return adopt(tensors, num_classes, cls(fsf=False, fim=False))

    def _design(self) -> YOLO12:
        from ppfs.baselines import DESIGNS

        return DESIGNS[self.architecture](self.scale)

    def _build_pair(self, channels: int) -> Pair:
        from ppfs.model import FIM, FSF, Pair

        return Pair(
            FSF(channels, self.gate_bias) if self.fsf else None,
            FIM(channels, self.gamma, self.dense_predictor, self.build_edge_prior()) if self.fim else None,
        )


@dataclass(kw_only=True, frozen=True)
class PPFSExperiment(YOLOArchitecture, Experiment):
    box_weight: float = 7.5
    class_weight: float = 0.5
    dfl_weight: float = 1.5
    physics_weight: float = 0.5  # λ
    lr_boost: float = 5.0  # FSF and FIM learn this much faster
    backbone_lr: float = 1.0  # and the backbone this much
    least_quality: float = 0.0  # each box's best cell aims at this score at least, so that tiny ones are learnt too
    pretrained: str = ""  # for a timm backbone: imagenet, a file, or none; by default, what NAME.TAG names
    data_priors: bool = False  # start the head from the data's box sizes and class frequencies; the paper does not

    plannable: ClassVar[tuple[str, ...]] = (
        *Experiment.plannable,
        *("backbone", "scale", "finest_stride", "freeze", "backbone_lr", "half_turn"),
    )
    demo: ClassVar[dict[str, Any]] = {
        "scale": "n",
        "image_size": 128,
        "epochs": 12,
        "mosaic_off_epochs": 4,
        "images_per_step": 0,
        "warmup_epochs": 1.0,
    }

    def build_criterion(self) -> Criterion:
        from ppfs.loss import PPFSLoss
        from ppfs.two_heads import TwoHeadLoss

        weights = {
            "box": self.box_weight,
            "class": self.class_weight,
            "dfl": self.dfl_weight,
            "physics": self.physics_weight,
        }
        loss = TwoHeadLoss if self.architecture == "yolov10" else PPFSLoss
        return loss(weights, self.box_loss, self.least_quality)

    def box_loss(self, predicted: Tensor, labelled: Tensor) -> Tensor:
        """(N, 4) pixel xyxy each -> (N,)."""
        from common.boxes import complete_iou

        return 1 - complete_iou(predicted, labelled)

    def lr_factor(self, parameter_name: str) -> float:
        if parameter_name.startswith("backbone."):
            return self.backbone_lr
        return self.lr_boost if ".pair_" in parameter_name else 1.0

    def load_pretrained(self, model: Detector) -> None:
        from common.backbones import load_timm_weights

        if not load_timm_weights(model, self.pretrained):
            rule = "left out without backbone=timm:NAME; a YOLO's own weights come in by --weights"
            require(self, "pretrained", rule, lambda value: value in ("", "none"))

    def initialise(self, model: Detector, census: BoxCensus) -> None:
        from ppfs.model import YOLO
        from ppfs.priors import set_priors

        if self.data_priors and isinstance(model, YOLO):
            for head in model.heads():
                set_priors(head, census, self.size)

    @property
    def finest_cell(self) -> int:
        return 4 if self.finest_stride == AUTO else self.finest_stride

    def plan_model(self, outlook: Outlook) -> dict[str, Choice]:
        from ppfs.planning import choose_model

        builds_own = type(self).build_backbone is not YOLOArchitecture.build_backbone
        return choose_model(values_of(self) | ({"pretrained": "none"} if builds_own else {}), outlook)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "least_quality", "at most 1", lambda value: value <= 1)
        require_non_negative(self, PPFSExperiment)


experiment = PPFSExperiment()
