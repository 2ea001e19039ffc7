"""Freezing, whether by `freeze=`, by an `lr_factor` of 0 or by `requires_grad`: what is frozen does not change."""

from fnmatch import fnmatchcase
from typing import Any

from common.detector import Detector
from common.errors import UserError
from common.experiment import Experiment
from common.training.optimisers import named_parameters
from common.training.statistics import is_norm


def start_training(model: Detector, criterion: Any, experiment: Experiment) -> None:
    """Put the model in training mode, but for its frozen parts. The criterion keeps the modes that it was built in."""
    parameters = named_parameters(model, criterion)
    frozen = {name for name in parameters if experiment.lr_factor(name) == 0}
    for pattern in filter(None, map(str.strip, experiment.freeze.split(","))):
        matching = {name for name in parameters if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matching:
            parts = ", ".join(name for name, _ in model.named_children())
            raise UserError(f"freeze={experiment.freeze}: no parameter is named '{pattern}'. The model has: {parts}.")
        frozen |= matching
    for name in frozen:
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("Every parameter is frozen, so there is nothing to train.")

    model.train()
    for module in model.modules():
        learns = [parameter.requires_grad for parameter in module.parameters()]
        if learns and not any(learns):
            for layer in module.modules():
                if is_norm(layer):
                    layer.eval()
