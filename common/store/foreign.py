"""Reading the tensors out of a pickled model without having, or running, any of the code that it names."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError
from common.overrides import values_of
from common.scoring.operating import DEFAULT_THRESHOLD
from common.settings import Preprocessing
from common.store.blueprint import Blueprint, stock_architecture
from common.store.description import Description
from common.store.experiment_files import FAMILIES
from common.weights import load_safely


@dataclass
class ForeignModel:
    path: Path
    tensors: dict[str, Tensor]
    classes: list[str]
    image_size: int


class Inert:
    """Stands in for whatever a pickle names. It keeps the attributes that it is given and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass


def read_foreign(path: Path, named: list[str]) -> ForeignModel:
    """`named` lists the classes and functions in the file that PyTorch's restricted loader does not know."""
    stand_ins: list[Any] = [(type(name.rpartition(".")[2], (Inert,), {}), name) for name in named]
    with torch.serialization.safe_globals(stand_ins):
        stored = load_safely(path)
    model = stored.get("ema") or stored["model"]
    _refuse_other_layers(path, model)
    size = (stored.get("train_args") or {}).get("imgsz", 640)
    size = max(size) if isinstance(size, list | tuple) else size
    classes = [str(model.names[index]) for index in range(len(model.names))]
    return ForeignModel(path, dict(_tensors(model, "")), classes, -(-size // 32) * 32)


def adopt(foreign: ForeignModel) -> tuple[Description, dict[str, Tensor]]:
    """As one of our models, if a family recognises it."""
    count = len(foreign.classes)
    for family in FAMILIES:
        try:
            adopted = stock_architecture(family).adopt(foreign.tensors, count)
        except UserError as error:
            raise UserError(f"{foreign.path}: {error}") from error
        if adopted:
            architecture, weights = adopted
            model = Blueprint(family, type(architecture).__name__, values_of(architecture))
            preprocessing = Preprocessing(image_size=foreign.image_size)
            thresholds = [DEFAULT_THRESHOLD] * count
            return Description(model, preprocessing, None, foreign.classes, [*range(count)], thresholds), weights
    raise UserError(f"{foreign.path} is not a detector that we can load.")


def _refuse_other_layers(path: Path, module: Any) -> None:
    """Tensors do not show these, so such a model would load without complaint, and compute something else."""
    children = {name: child for name, child in module._modules.items() if child is not None}
    activation = type(children["act"]).__name__ if "act" in children else "SiLU"
    if activation not in ("SiLU", "Identity"):
        raise UserError(f"{path} was trained with {activation} activations, where our YOLOs have SiLU.")
    if type(module).__name__ == "BatchNorm2d" and module.eps != 1e-3:
        raise UserError(f"{path} has a BatchNorm epsilon of {module.eps}, where our YOLOs have 0.001.")
    for child in children.values():
        _refuse_other_layers(path, child)


def _tensors(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in {**module._parameters, **module._buffers}.items():
        if tensor is not None:
            yield prefix + name, tensor.detach().float() if tensor.is_floating_point() else tensor
    for name, child in module._modules.items():
        if child is not None:
            yield from _tensors(child, f"{prefix}{name}.")
