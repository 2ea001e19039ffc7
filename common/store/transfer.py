"""Starting a model from whatever fits in another's checkpoint, with classes matched by name."""

import torch
from torch import Tensor

from common.data.records import match_classes
from common.detector import Detector
from common.errors import UserError
from common.store.checkpoint import Checkpoint


class Transfer:
    """It knows what will fit before anything is copied, so that nothing is fetched only to be replaced."""

    def __init__(self, source: Checkpoint, model: Detector, classes: list[str]) -> None:
        self.source = source
        self.classes = classes
        self.tensors = model.state_dict(keep_vars=True)
        self.by_class = {id(parameter) for layer in model.class_layers() for parameter in layer.parameters()}
        matched = match_classes(classes, source.description.classes)
        self.rows = {ours: theirs for ours, theirs in enumerate(matched) if theirs >= 0}
        self.fresh = [name for name, tensor in self.tensors.items() if not self._fits(name, tensor)]
        sizes = {name: tensor.numel() for name, tensor in self.tensors.items()}
        if sum(sizes[name] for name in self.fresh) > sum(sizes.values()) / 2:
            raise UserError("The weights fit less than half of this model: check the experiment and its scale.")

    def covers(self, part: str) -> bool:
        return not any(name.startswith(f"{part}.") for name in self.fresh)

    @torch.no_grad()
    def apply(self) -> None:
        for name, ours in self.tensors.items():
            if name in self.fresh:
                continue
            if id(ours) in self.by_class:
                ours[list(self.rows)] = self.source.weights[name][list(self.rows.values())]
            else:
                ours.copy_(self.source.weights[name])

    def __str__(self) -> str:
        report = f"Loaded {len(self.tensors) - len(self.fresh)} of {len(self.tensors)} tensors."
        parts = dict.fromkeys(".".join(name.split(".")[:2]) for name in self.fresh)
        new = [name for index, name in enumerate(self.classes) if index not in self.rows]
        known = self.source.description.classes
        dropped = [name for index, name in enumerate(known) if index not in self.rows.values()]
        if parts:
            report += f" Starting afresh: {', '.join(parts)}."
        if new:
            report += f" New classes: {', '.join(new)}."
        if dropped:
            more = f" and {len(dropped) - 20} more" if len(dropped) > 20 else ""
            report += f" Dropped, since this data lacks them, so no longer detected: {', '.join(dropped[:20])}{more}."
        return report

    def _fits(self, name: str, ours: Tensor) -> bool:
        theirs = self.source.weights.get(name)
        first_axis = 1 if id(ours) in self.by_class else 0
        return theirs is not None and theirs.shape[first_axis:] == ours.shape[first_axis:]
