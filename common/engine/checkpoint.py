"""Checkpoints: tensors and primitives only, versioned, and enough by themselves to rebuild their model."""

import io
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.data.records import match_classes
from common.detector import Detector
from common.engine.foreign import read_foreign
from common.errors import UserError
from common.experiment import Experiment
from common.files import write_atomically
from common.settings import DETECTOR_PACKAGES, from_primitives, load_experiment, to_primitives

FORMAT_VERSION = 1
MAX_BYTES = 8 << 30  # unpacked; the largest model here, with its optimiser, takes 0.5 GiB


@dataclass
class Checkpoint:
    experiment: Experiment
    classes: list[str]
    weights: dict[str, Tensor]  # the moving average, which is what was validated
    category_ids: list[int] = field(default_factory=list)  # each class's number in the data set's own files
    cut: dict[str, list[str]] = field(default_factory=dict)  # digests of the images that we held out, by split
    thresholds: list[float] = field(default_factory=list)  # for each class, chosen on validation
    metrics: dict[str, float] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)  # what resuming needs; last.pt only

    def build_model(self) -> Detector:
        model = self.experiment.build_model(len(self.classes))
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise UserError("The weights do not fit the model: leave the model's settings as trained.") from error
        return model.eval()

    def save(self, path: Path) -> None:
        stored = vars(self) | {"format_version": FORMAT_VERSION, "experiment": to_primitives(self.experiment)}
        torch.save(stored, buffer := io.BytesIO())
        write_atomically(path, buffer.getbuffer())


def load_checkpoint(path: Path, own: Experiment | None = None) -> Checkpoint:
    """One of ours or another framework's. `own` supplies a user's experiment class, if the run had one."""
    if not path.is_file():
        hint = f" Did you mean {path / 'best.pt'}?" if (path / "best.pt").exists() else ""
        raise UserError(f"There is no checkpoint file {path}.{hint}")
    if path.suffix.lower() == ".onnx":
        raise UserError(f"{path} is an export: this needs the .pt checkpoint that it was made from.")
    try:
        _check_archive(path)
        if named := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            foreign = read_foreign(path, named)
            adopted = (load_experiment(package).adopt(foreign) for package in DETECTOR_PACKAGES)
            return next(filter(None, adopted))
        stored = torch.load(path, map_location="cpu", weights_only=True)
        if (version := stored.pop("format_version")) > FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, from a later release: upgrade defectdet to open it.")
        return Checkpoint(**stored | {"experiment": from_primitives(stored["experiment"], own)})
    except UserError:
        raise
    except Exception as error:  # a damaged file can fail in any way
        raise UserError(f"{path} is damaged, or not a checkpoint that we can read. Nothing in it was run.") from error


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
            raise UserError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 30} GiB.")
        if archive.testzip():  # torch.load does not look at the checksums
            raise zipfile.BadZipFile(path)


def transfer(source: Checkpoint, model: Detector, classes: list[str]) -> str:
    """Start a model from whatever fits in a checkpoint, class by name. Returns what was loaded and what was not."""
    by_class = {id(parameter) for layer in model.class_layers() for parameter in layer.parameters()}
    rows = {ours: theirs for ours, theirs in enumerate(match_classes(classes, source.classes)) if theirs >= 0}
    fresh, state = [], model.state_dict(keep_vars=True)
    with torch.no_grad():
        for name, ours in state.items():
            theirs = source.weights.get(name)
            if theirs is not None and id(ours) in by_class and theirs.shape[1:] == ours.shape[1:]:
                ours[list(rows)] = theirs[list(rows.values())]
            elif theirs is not None and theirs.shape == ours.shape:
                ours.copy_(theirs)
            else:
                fresh.append(name)
    if sum(state[name].numel() for name in fresh) > sum(tensor.numel() for tensor in state.values()) / 2:
        raise UserError("The weights fit less than half of this model: check the experiment and its scale.")
    report = f"Loaded {len(state) - len(fresh)} of {len(state)} tensors."
    if fresh:
        report += f" Starting afresh: {', '.join(dict.fromkeys('.'.join(name.split('.')[:2]) for name in fresh))}."
    if new := [name for index, name in enumerate(classes) if index not in rows]:
        report += f" New classes: {', '.join(new)}."
    return report
