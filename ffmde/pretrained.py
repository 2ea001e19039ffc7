"""Starting the backbone from ImageNet weights, in timm's or torchvision's naming. The paper does not do this."""

from pathlib import Path

from torch import nn

from common.errors import UserError
from common.layers import Unit
from common.weights import fetch_from_hub, read_tensors
from ffmde.backbone import Backbone, ResidualBlock
from ffmde.bbdes import BBDES

HUB_MODEL = "timm/resnet18.a1_in1k"


def load_imagenet(backbone: Backbone, source: str) -> None:
    """Afterwards the backbone computes what the pretrained one does: BBDES's other branches start silent."""
    weights = read_tensors(fetch_from_hub(HUB_MODEL) if source == "imagenet" else Path(source).expanduser())

    def load(unit: nn.Module, conv: str, norm: str) -> None:
        if isinstance(unit, BBDES):
            unit.silence_side_branches()
            unit = unit.main
        state = {f"norm.{key}": weights[f"{norm}.{key}"] for key in ("weight", "bias", "running_mean", "running_var")}
        unit.load_state_dict(state | {"conv.weight": weights[f"{conv}.weight"]}, strict=False)

    try:
        if "layer1.2.conv1.weight" in weights:
            raise KeyError("a deeper ResNet")
        (stem_unit,) = (layer for layer in backbone.stem.children() if isinstance(layer, Unit))
        load(stem_unit, "conv1", "bn1")
        for number, stage in enumerate(backbone.stages, 1):
            for index, block in enumerate(stage.children()):
                assert isinstance(block, ResidualBlock)
                name = f"layer{number}.{index}"
                load(block.first, f"{name}.conv1", f"{name}.bn1")
                load(block.second, f"{name}.conv2", f"{name}.bn2")
                if not isinstance(block.shortcut, nn.Identity):
                    load(block.shortcut, f"{name}.downsample.0", f"{name}.downsample.1")
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"pretrained={source}: these are not the weights of a plain ResNet-18.") from error
