"""Starting the backbone from ImageNet weights, in timm's or torchvision's naming. The paper does not do this."""

from pathlib import Path

import torch
from torch import Tensor, nn

from common.errors import UserError
from ffmde.backbone import Backbone, ResidualBlock
from ffmde.bbdes import BBDES

HUB_MODEL = "timm/resnet18.a1_in1k"


def read_weights(source: str) -> dict[str, Tensor]:
    """`imagenet` for the hub's model, or a .safetensors or .pth file."""
    path = Path(source).expanduser()
    if source != "imagenet" and not path.is_file():
        raise UserError(f"pretrained={source}: there is no such file. Name one, or write pretrained=imagenet.")
    try:
        if source == "imagenet":
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(HUB_MODEL, "model.safetensors"))
        if source == "imagenet" or path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except ImportError as error:
        raise UserError(
            f"pretrained={source} needs two more packages: pip install huggingface_hub safetensors"
        ) from error
    except Exception as error:  # the hub and the two readers each fail in their own ways
        what = f"download {HUB_MODEL} from huggingface.co" if source == "imagenet" else "read it as a file of weights"
        raise UserError(f"pretrained={source}: could not {what} ({type(error).__name__}).") from error


def load_imagenet(backbone: Backbone, source: str) -> None:
    """Afterwards the backbone computes what the pretrained one does: BBDES's other branches start silent."""
    weights = read_weights(source)

    def load(unit: nn.Module, conv: str, norm: str) -> None:
        if isinstance(unit, BBDES):
            unit.silence_side_branches()
            unit = unit.main
        state = {f"norm.{key}": weights[f"{norm}.{key}"] for key in ("weight", "bias", "running_mean", "running_var")}
        unit.load_state_dict(state | {"conv.weight": weights[f"{conv}.weight"]}, strict=False)

    try:
        if "layer1.2.conv1.weight" in weights:
            raise KeyError("a deeper ResNet")
        load(backbone.stem.get_submodule("1"), "conv1", "bn1")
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
