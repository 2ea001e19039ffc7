"""Translating the weights of an Ultralytics YOLO into our model (Algorithm 3 starts from `yolo12s.pt`)."""

from collections.abc import Iterator

from torch import Tensor, nn

from common.engine.checkpoint import Checkpoint
from common.engine.foreign import ForeignModel
from common.errors import UserError
from common.layers import Aggregate, Unit
from ppfs.blocks import AreaAttention, AttentionBlock, Bottleneck, C3k
from ppfs.experiment import STEM_WIDTHS, PPFSExperiment
from ppfs.head import Head
from ppfs.model import YOLO

THEIR_NAMES: dict[type, dict[str, str]] = {
    Unit: {"norm": "bn"},
    Bottleneck: {"first": "cv1", "second": "cv2"},
    C3k: {"enter": "cv1", "bypass": "cv2", "blocks": "m", "merge": "cv3"},
    Aggregate: {"enter": "cv1", "blocks": "m", "merge": "cv2"},
    AreaAttention: {"position": "pe", "project": "proj"},
    AttentionBlock: {"attention": "attn"},
    Head: {"box_branches": "cv2", "class_branches": "cv3"},
}
# Their layers are numbered in one list; these count from the end of the backbone.
LAYER_OFFSETS = {"neck.n4": 2, "neck.p3": 5, "neck.down3": 6, "neck.p4": 8, "neck.down4": 9, "neck.p5": 11, "head": 12}


def adopt(foreign: ForeignModel) -> Checkpoint | None:
    stem = foreign.tensors.get("model.0.conv.weight")
    if stem is None:
        return None
    if any(".attn.qk." in name for name in foreign.tensors):
        raise UserError(f"{foreign.path} is a YOLOv12 'turbo' model, which is another network. Use yolo12s.pt.")
    scales = {width: scale for scale, width in STEM_WIDTHS.items()}
    if len(stem) in scales:
        settings = {"scale": scales[len(stem)], "image_size": foreign.image_size, "fsf": False, "fim": False}
        experiment = PPFSExperiment(**settings)  # type: ignore[arg-type]
        model = experiment.build_model(len(foreign.classes))
        assert isinstance(model, YOLO)
        if weights := translate(foreign.tensors, model):
            return Checkpoint(experiment, foreign.classes, weights)
    raise UserError(f"{foreign.path} is not a YOLO12 detector of scale n or s, the ones that can be loaded.")


def translate(theirs: dict[str, Tensor], model: YOLO) -> dict[str, Tensor] | None:
    """Their tensors under our names, or None unless the two networks correspond exactly."""
    theirs = {name: tensor for name, tensor in theirs.items() if ".dfl." not in name}
    # The released files have a bias in some convolutions. The BatchNorm behind each can absorb it exactly.
    for name in [name for name in theirs if name.endswith(".conv.bias")]:
        if (mean := name.removesuffix("conv.bias") + "bn.running_mean") in theirs:
            theirs[mean] = theirs[mean] - theirs.pop(name)
    layers = {f"backbone.{index}": index for index in range(len(model.backbone))}
    layers |= {name: len(model.backbone) + offset for name, offset in LAYER_OFFSETS.items()}
    names = dict(
        pair for name, index in layers.items() for pair in _names(model.get_submodule(name), name, f"model.{index}")
    )
    shapes = {names[name]: tensor.shape for name, tensor in model.state_dict().items()}
    if shapes != {name: tensor.shape for name, tensor in theirs.items()}:
        return None
    return {ours: theirs[name] for ours, name in names.items()}


def _names(module: nn.Module, ours: str, theirs: str) -> Iterator[tuple[str, str]]:
    for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        yield f"{ours}.{name}", f"{theirs}.{name}"
    for name, child in module.named_children():
        yield from _names(child, f"{ours}.{name}", f"{theirs}.{THEIR_NAMES.get(type(module), {}).get(name, name)}")
