"""Translating the weights of an Ultralytics YOLO into our model (Algorithm 3 starts from `yolo12s.pt`)."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from common.errors import UserError
from common.experiment import Architecture
from common.layers import Aggregate, ParallelUnits, Unit
from ppfs.baselines import CIB, DESIGNS, PSA, SPPF, SeparableDown
from ppfs.blocks import AreaAttention, AttentionBlock, Bottleneck, C3k, GatedAggregate
from ppfs.head import Head
from ppfs.model import YOLO

THEIR_NAMES: dict[type, dict[str, str]] = {
    Unit: {"norm": "bn"},
    Bottleneck: {"first": "cv1", "second": "cv2"},
    C3k: {"enter": "cv1", "bypass": "cv2", "blocks": "m", "merge": "cv3"},
    Aggregate: {"enter": "cv1", "blocks": "m", "merge": "cv2"},
    GatedAggregate: {"enter": "cv1", "blocks": "m", "merge": "cv2"},
    AreaAttention: {"position": "pe", "project": "proj"},
    AttentionBlock: {"attention": "attn"},
    SPPF: {"enter": "cv1", "merge": "cv2"},
    PSA: {"enter": "cv1", "merge": "cv2", "block": "m.0", "second_block": "m.1"},
    SeparableDown: {"first": "cv1", "second": "cv2"},
    CIB: {"chain": "cv1"},
    ParallelUnits: {"large": "conv", "small": "conv1"},
    Head: {"box_branches": "cv2", "class_branches": "cv3"},
}
# Their layers are numbered in one list; these count from the end of the backbone.
LAYER_OFFSETS = {"neck.n4": 2, "neck.p3": 5, "neck.down3": 6, "neck.p4": 8, "neck.down4": 9, "neck.p5": 11, "head": 12}


def adopt(theirs: dict[str, Tensor], num_classes: int, plain: Any) -> tuple[Architecture, dict[str, Tensor]] | None:
    """Tries each YOLO whose stem is as wide as theirs. `plain` is our architecture without FSF and FIM."""
    stem = theirs.get("model.0.conv.weight")
    if stem is None:
        return None
    if any(".attn.qk." in name for name in theirs):
        raise UserError("this is a YOLOv12 'turbo' model, which is another network. Use yolo12s.pt.")
    for name, design in DESIGNS.items():
        fitting_scales = [letter for letter, scale in design.SCALES.items() if scale.widths[0] == len(stem)]
        for scale in fitting_scales:
            architecture = dataclasses.replace(plain, architecture=name, scale=scale)
            weights = translate(theirs, architecture.build_model(num_classes))
            if weights:
                return architecture, weights
    raise UserError(
        "this is not a detector that we can load: YOLO12, YOLO11 or YOLOv8 (n, s, m or l), or YOLOv10 (n, m or l)."
    )


def translate(theirs: dict[str, Tensor], model: YOLO) -> dict[str, Tensor] | None:
    """Their tensors under our names, or None unless the two networks correspond exactly."""
    theirs = {_one_spelling(name): tensor for name, tensor in theirs.items() if ".dfl." not in name}
    # The released files have a bias in some convolutions. The BatchNorm behind each can absorb it exactly.
    for name in [name for name in theirs if name.endswith(".conv.bias")]:
        mean = name.removesuffix("conv.bias") + "bn.running_mean"
        if mean in theirs:
            theirs[mean] = theirs[mean] - theirs.pop(name)
    depth = len(list(model.backbone.children()))
    layers = {f"backbone.{index}": index for index in range(depth)}
    layers |= {name: depth + offset for name, offset in LAYER_OFFSETS.items()}
    roots = {name: f"model.{index}" for name, index in layers.items()}
    if hasattr(model, "single_head"):
        roots["single_head"] = roots["head"] + ".single"
    names = {
        ours: _one_spelling(name)
        for root, their_root in roots.items()
        for ours, name in _names(model.get_submodule(root), root, their_root)
    }
    shapes = {names[name]: tensor.shape for name, tensor in model.state_dict().items()}
    if shapes != {name: tensor.shape for name, tensor in theirs.items()}:
        return None
    return {ours: theirs[name] for ours, name in names.items()}


def _one_spelling(name: str) -> str:
    """YOLO11 and YOLOv10 nest and name the same attention block differently, and YOLOv10 prefixes its second head."""
    name = re.sub(r"^(model\.\d+)\.m\.0\.(attn|ffn|mlp)\.", r"\1.\2.", name)
    return name.replace(".ffn.", ".mlp.").replace(".one2one_", ".single.")


def _names(module: nn.Module, ours: str, theirs: str) -> Iterator[tuple[str, str]]:
    for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        yield f"{ours}.{name}", f"{theirs}.{name}"
    for name, child in module.named_children():
        their_name = THEIR_NAMES.get(type(module), {}).get(name, name)
        yield from _names(child, f"{ours}.{name}", f"{theirs}.{their_name}")
