"""`benchmark --weights`: how fast a checkpoint or an export runs, opened as `predict` opens it."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from common.data.readers import read_dataset
from common.data.synthetic import write_synthetic
from common.errors import UserError
from common.inference.loading import open_network
from common.inference.onnx import EndToEnd
from common.inference.predictor import Predictor
from common.store.blueprint import Supplied
from common.studies import costs

FILES = 64  # in one pass, spread over the data set


class WeightsBenchmark:
    """Each public method returns its keys of the result. All but `conditions` are parts that `--only` names."""

    def __init__(
        self, weights: Path, supplied: Supplied, data: Path | None, seconds: float, settings: dict[str, Any]
    ) -> None:
        self.weights = weights
        self.supplied = supplied
        self.dataset = read_dataset(data) if data else None
        self.seconds = seconds
        self.network, self.checkpoint, self.batch_size, self.engine = open_network(weights, supplied, settings)
        self.runtime = self.engine.runtime
        self.image_size = self.checkpoint.description.preprocessing.size

    def conditions(self) -> dict[str, Any]:
        return costs.conditions(self.engine, self.image_size, self.batch_size)

    def size(self) -> dict[str, Any]:
        """An export may not say what its model was, or may need an experiment that was not given."""
        description = self.checkpoint.description
        on_disk = {"file_mb": self.weights.stat().st_size / 1e6}
        if description.model is None:
            return on_disk
        try:
            model = self.checkpoint.architecture(self.supplied).build_model(len(description.classes))
        except UserError:
            return on_disk
        return costs.model_size(model, self.image_size, description.half_turn) | on_disk

    def latency(self) -> dict[str, Any]:
        """That of an end-to-end file includes its resizing and NMS."""
        network = self.network
        if isinstance(network, EndToEnd):
            return costs.latency(lambda pixels: network(pixels[0].numpy()), self.image_size, self.runtime, self.seconds)
        return costs.latency(network, self.image_size, self.runtime, self.seconds)

    def throughput(self) -> dict[str, Any]:
        if isinstance(self.network, EndToEnd):  # it takes no batches
            return {}
        pixels = costs.random_pixels(self.batch_size, self.image_size, self.runtime)
        return costs.throughput(self.network, pixels, self.runtime, self.seconds)

    def files(self) -> dict[str, Any]:
        """From image files to verdicts: decoding, resizing, tiling, the network, NMS and close calls."""
        predictor = Predictor(self.network, self.checkpoint.description, self.batch_size)
        with tempfile.TemporaryDirectory() as scratch:
            dataset = self.dataset or read_dataset(write_synthetic(Path(scratch), {"train": FILES}, self.image_size))
            records = dataset.all_records()
            paths = [record.path for record in records[:: max(1, len(records) // FILES)][:FILES]]
            taken = costs.times(lambda: [each.verdict for each in predictor(paths)], self.runtime, self.seconds)
        return {"files_per_s": len(paths) / np.median(taken)}
