"""Any module that gives a feature pyramid can be a backbone. timm's are wrapped here, for `backbone=timm:NAME`."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from common.errors import UserError, suggest
from common.settings import STRIDE
from common.weights import fetch_from_hub, read_tensors

PROBE_SIDE = 2 * STRIDE


def pyramid_of(backbone: nn.Module, images: Tensor) -> list[Tensor]:
    """Its maps from fine to coarse, whether it returns them in a list or, as torchvision's extractors do, by name."""
    maps = backbone(images)
    if isinstance(maps, Tensor):
        return [maps]
    return list(maps.values() if isinstance(maps, Mapping) else maps)


def pyramid_widths(backbone: nn.Module, levels: int) -> list[int]:
    """The channels of its last `levels` maps, found by running it once. Those must end at stride 32."""
    modes = {module: module.training for module in backbone.modules()}
    with torch.no_grad():
        maps = pyramid_of(backbone.eval(), torch.zeros(1, 3, PROBE_SIDE, PROBE_SIDE))[-levels:]
    for module, training in modes.items():
        module.training = training
    strides = [STRIDE // 2**level for level in reversed(range(levels))]
    if [x.shape[2:] for x in maps] != [(PROBE_SIDE // stride,) * 2 for stride in strides]:
        raise UserError(
            f"The backbone must return a list of maps (B, C, H, W) that ends with strides {strides}. "
            f"For a {PROBE_SIDE}-pixel image it gave {[tuple(x.shape) for x in maps]}."
        )
    return [x.shape[1] for x in maps]


def load_timm_weights(model: nn.Module, source: str) -> bool:
    """Returns whether the model has a timm backbone, which a user's module may have wrapped."""
    found = [module for module in model.modules() if isinstance(module, TimmBackbone)]
    for backbone in found:
        backbone.load_pretrained(source)
    return bool(found)


class TimmBackbone(nn.Module):
    """Images in [0, 1] -> the maps of a timm model, with the input scaled as that model expects."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, setting: str) -> None:
        import timm

        super().__init__()
        self.name = setting.removeprefix("timm:")
        if self.name == setting:
            raise UserError(f"backbone={setting}: write timm:NAME, as in backbone=timm:resnet18.a1_in1k.")
        # timm would fetch a name such as `hf-hub:...`, and this one may come from a stranger's checkpoint.
        if ":" in self.name or "/" in self.name or not timm.is_model(self.name):
            raise UserError(f"backbone={setting}: timm has no such model.{suggest(self.name, timm.list_models())}")
        try:
            self.network = timm.create_model(self.name, pretrained=False, features_only=True)
            self.published = cast(dict[str, Any], self.network.pretrained_cfg)
            # As buffers they are stored with the weights, whatever a later timm says.
            self.register_buffer("mean", torch.tensor(self.published["mean"])[:, None, None])
            self.register_buffer("deviation", torch.tensor(self.published["std"])[:, None, None])
            pyramid_widths(self, levels=3)
        except (RuntimeError, AssertionError, UserError) as error:
            raise UserError(
                f"backbone={setting} does not give maps at strides 8, 16 and 32 for images of any size, as "
                f"convolutional networks do: {str(error).splitlines()[0][:160]}"
            ) from error

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.network(((images - self.mean) / self.deviation).to(images.dtype))

    def load_pretrained(self, source: str) -> None:
        """`source` is the `pretrained` setting. Left empty, it follows the name: a tag after a dot names weights."""
        import timm

        if source == "none":
            return
        if not source and "." not in self.name:
            warnings.warn(f"timm's {self.name} starts from random weights; see the `pretrained` setting.", stacklevel=1)
            return
        if source in ("", "imagenet"):
            path = fetch_from_hub(self.published.get("hf_hub_id") or f"timm/{self.name}")
        else:
            path = Path(source).expanduser()
        overlay = {"state_dict": read_tensors(path)}

        def load() -> dict[str, Tensor]:  # timm knows how its published files map onto a model
            return timm.create_model(self.name, True, features_only=True, pretrained_cfg_overlay=overlay).state_dict()

        try:
            weights = load()
            # timm leaves what the file lacks at random without a word. Loading twice shows whether it did.
            torch.testing.assert_close(load(), weights, atol=0, rtol=0)
        except (RuntimeError, KeyError, AssertionError) as error:
            raise UserError(f"{path} does not hold the weights of timm's {self.name}.") from error
        self.network.load_state_dict(weights)
