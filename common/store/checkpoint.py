"""Checkpoints: tensors and primitives only, versioned, and enough by themselves to rebuild their model."""

import io
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.detector import Detector
from common.errors import UserError
from common.experiment import Architecture
from common.files import write_atomically
from common.overrides import extract
from common.settings import DataSettings
from common.store.blueprint import Blueprint, Supplied
from common.store.description import Description
from common.store.foreign import adopt, read_foreign
from common.store.versions import FORMAT_VERSION, upgrade
from common.weights import load_safely

MAX_BYTES = 8 << 30  # unpacked; the largest model here, with its optimiser, takes 0.5 GiB


@dataclass(frozen=True)
class Checkpoint:
    description: Description
    weights: dict[str, Tensor]  # the moving average, which is what was validated
    recipe: Blueprint | None = None  # the whole experiment, for resuming and for the record
    cut: dict[str, list[str]] = field(default_factory=dict)  # digests of the images that we held out, by split
    metrics: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)  # what resuming needs; last.pt only
    trained_on: np.ndarray | None = None  # by which it knows its training images: common/data/memory.py

    @property
    def data(self) -> DataSettings:
        """What it was trained on, if that is known."""
        return extract(DataSettings, self.recipe.settings) if self.recipe else DataSettings()

    @property
    def awaits_folds(self) -> bool:
        """Whether it is a final model that has yet to get its thresholds from them."""
        return self.data.is_final_of_folds and "folds" not in self.metrics

    def architecture(self, supplied: Supplied = None) -> Architecture:
        assert self.description.model is not None
        return self.description.model.architecture(supplied)

    def build_model(self, supplied: Supplied = None) -> Detector:
        """In inference mode. `supplied` is the experiment or its file, needed only if it changed the model."""
        model = self.architecture(supplied).build_model(len(self.description.classes))
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise UserError(
                "The weights do not fit the model. If its experiment file has changed since, give --exp the copy in "
                "the run's code/ folder."
            ) from error
        return model.eval()

    def save(self, path: Path) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            **self.description.to_stored(),
            "weights": self.weights,
            "experiment": self.recipe and self.recipe.to_stored(),
            "cut": self.cut,
            "metrics": self.metrics,
            "training": self.training,
            "trained_on": None if self.trained_on is None else torch.from_numpy(self.trained_on),
        }
        buffer = io.BytesIO()
        torch.save(stored, buffer)
        write_atomically(path, buffer.getbuffer())


def load_checkpoint(path: str | Path) -> Checkpoint:
    """One of ours, of any format so far, or another framework's."""
    path = Path(path)
    if not path.is_file():
        hint = f" Did you mean {path / 'best.pt'}?" if (path / "best.pt").exists() else ""
        raise UserError(f"There is no checkpoint file {path}.{hint}")
    if path.suffix.lower() == ".onnx":
        raise UserError(f"{path} is an export: this needs the .pt checkpoint that it was made from.")
    try:
        _check_archive(path)
        named_code = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if named_code:
            return Checkpoint(*adopt(read_foreign(path, named_code)))
        stored = upgrade(load_safely(path), "checkpoint", path)
        recipe = stored["experiment"] and Blueprint.from_stored(stored["experiment"])
        description = Description.from_stored(stored)
        trained_on = None if stored["trained_on"] is None else stored["trained_on"].numpy()
        return Checkpoint(
            description, stored["weights"], recipe, stored["cut"], stored["metrics"], stored["training"], trained_on
        )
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
