"""`benchmark`: what an experiment costs, part by part, with random weights."""

import contextlib
import dataclasses
import io
import itertools
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.data.cache import cache_room
from common.data.coco_files import write_labels, write_results
from common.data.loader import pad_targets
from common.data.readers import read_dataset
from common.data.records import Dataset, Detections, Record
from common.data.splits import refuse_if_broken
from common.data.synthetic import CLASSES, write_synthetic
from common.data.workers import stream
from common.detector import Batch, Detector
from common.experiment import Experiment
from common.inference.engines import Engine
from common.inference.network import Decoded, Network, deploy, place
from common.layers import fold
from common.runtime import Runtime
from common.scoring.matching import match
from common.scoring.metrics import coco_summary
from common.store.blueprint import Blueprint
from common.studies import costs
from common.training.inputs import build_batches
from common.training.planner import Planner
from common.training.schedule import Schedule
from common.training.step import Learner


@dataclasses.dataclass
class Benchmark:
    """Each public method returns its keys of the result. All but `conditions` are parts that `--only` names."""

    experiment: Experiment
    runtime: Runtime
    classes: int
    dataset: Dataset | None = None  # for the loader, which otherwise gets synthetic images
    seconds: float = 3.0  # spent on each timing

    @classmethod
    def of(cls, experiment: Experiment, data: Path | None = None, seconds: float = 3.0) -> "Benchmark":
        dataset = read_dataset(data) if data else None
        if dataset:
            refuse_if_broken(dataset)
        classes = dataset.classes if dataset else CLASSES
        runtime = Runtime.choose(experiment)
        return cls(_settled(experiment, dataset, runtime), runtime, len(classes), dataset, seconds)

    def conditions(self) -> dict[str, Any]:
        return costs.conditions(Engine("pytorch", self.runtime), self.experiment.size, self.experiment.batch_size)

    def size(self) -> dict[str, Any]:
        return costs.model_size(self._model(), self.experiment.size, self.experiment.half_turn)

    def latency(self) -> dict[str, Any]:
        return costs.latency(self._network(), self.experiment.size, self.runtime, self.seconds)

    def throughput(self) -> dict[str, Any]:
        return costs.throughput(self._network(), self._pixels(self.experiment.batch_size), self.runtime, self.seconds)

    def step(self) -> dict[str, Any]:
        """Transfer, forward, loss, backward, clipping, update and EMA, with four boxes an image and no loading."""
        experiment = self.experiment
        if self.runtime.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.runtime.device)
        learner = Learner(self._model(), experiment, Schedule(experiment, 10**6), self.runtime)
        corners = np.random.default_rng(0).uniform(0.05, 0.45, (experiment.batch_size, 4, 4)) + [0, 0, 0.5, 0.5]
        rows = np.pad(corners * (experiment.sample_size[::-1] * 2), ((0, 0), (0, 0), (0, 1)))
        pixels = costs.random_pixels(experiment.batch_size, experiment.sample_size, self.runtime)
        batch = Batch(pixels, *pad_targets(rows.tolist()))
        batches = itertools.repeat(batch.map(torch.Tensor.pin_memory) if self.runtime.on_gpu else batch)
        in_a_row = 10 if self.runtime.on_gpu else 1  # as in a run, the host may get ahead of the device
        taken = self._times(lambda: [learner.update(batches, range(1, 2)) for _ in range(in_a_row)])
        seconds = float(np.median(taken)) / in_a_row
        result = {"train_step_ms": 1e3 * seconds, "train_images_per_s": experiment.batch_size / seconds}
        if self.runtime.on_gpu:
            result["peak_memory_gb"] = torch.cuda.max_memory_reserved(self.runtime.device) / 2**30
        elif sys.platform != "win32":
            import resource

            unit = 2**30 if sys.platform == "darwin" else 2**20
            result["peak_memory_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
        return result

    def loader(self) -> dict[str, Any]:
        """Augmented samples from one process on one core, as in every epoch after the first."""
        experiment = dataclasses.replace(self.experiment, epochs=10**6)
        with tempfile.TemporaryDirectory() as scratch:
            dataset = self.dataset or read_dataset(write_synthetic(Path(scratch), {"train": 64}, experiment.size))
            room = cache_room(experiment.cache_gb, workers=0)._replace(disk=0)  # filling that could take hours
            batches = build_batches(dataset.split("train"), dataset.classes, experiment, room)
            for index in range(len(batches.source.cache)):
                batches.source.pixels(index)
            arriving = stream(batches, 0, workers=0, pinned=False)
            seconds = np.median(self._times(lambda: [next(arriving) for _ in range(4)]))
        return {"loader_images_per_s": 4 * experiment.batch_size / seconds}

    def modules(self) -> dict[str, Any]:
        """Shares of one image's forward pass, without graphs. The paper's modules are also inside the parts above."""
        model = self._model()
        decoded = place(Decoded(model), self.runtime)
        spent = Counter[str]()
        parameters = Counter[str]()
        for name, module in self._named_parts(fold(model)):
            parameters[name] += costs.parameter_count(module)

        def clock(name: str, sign: int) -> Callable[..., None]:
            def hook(*_: Any) -> None:
                self.runtime.synchronise()
                spent[name] += sign * time.perf_counter_ns()

            return hook

        images = self.runtime.to_input(self._pixels(1))
        with torch.inference_mode(), self.runtime.autocast():
            decoded(images)
            for name, module in [("all", decoded), *self._named_parts(decoded.model)]:
                module.register_forward_pre_hook(clock(name, -1))
                module.register_forward_hook(clock(name, 1))
            self._times(lambda: decoded(images))
        shares = {name: spent[name] / spent["all"] for name in parameters}
        return {"modules": {name: {"parameters": parameters[name], "share": shares[name]} for name in parameters}}

    def evaluator(self) -> dict[str, Any]:
        """5,000 images with 7 labels and 100 detections each."""
        records, detections = self._scene()
        return {"evaluator_s": np.median(self._times(lambda: coco_summary(match(records, detections, self.classes))))}

    def pycocotools(self) -> dict[str, Any]:
        """The same scene through pycocotools, once, with its loading left out."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        result, scene, numbers = self.evaluator(), self._scene(), list(range(self.classes))
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            dataset = Dataset(Path(), "", list(map(str, numbers)), numbers, {})
            write_labels(Path(folder, "labels.json"), dataset, scene[0])
            write_results(Path(folder, "results.json"), dataset, *scene)
            truth = COCO(Path(folder, "labels.json"))
            theirs = COCOeval(truth, truth.loadRes(str(Path(folder, "results.json"))), "bbox")
            started = time.perf_counter()
            theirs.evaluate()
            theirs.accumulate()
        return result | {"pycocotools_s": time.perf_counter() - started}

    def _scene(self) -> tuple[list[Record], list[Detections]]:
        random, records, detections = np.random.default_rng(0), [], []
        for index in range(5000):
            low, labels = random.uniform(0, 400, (7, 2)), random.integers(self.classes, size=7)
            boxes = np.hstack([low, low + random.uniform(10, 200, (7, 2))])
            records.append(
                dataclasses.replace(Record.of(Path(f"{index}.jpg"), (640, 640), boxes, labels), image_id=index)
            )
            near = random.integers(7, size=100)
            found = boxes[near] + np.tile(random.normal(0, 1, (100, 2)) * random.exponential(40, (100, 1)), 2)
            detections.append(Detections(found, random.random(100), labels[near]))
        return records, detections

    def _named_parts(self, model: Detector) -> list[tuple[str, torch.nn.Module]]:
        by_class = ((type(module).__name__, module) for module in model.modules())
        return [*model.named_children(), *(each for each in by_class if each[0] in self.experiment.modules)]

    def _model(self) -> Detector:
        torch.manual_seed(0)
        return self.experiment.build_model(self.classes)

    def _network(self) -> Network:
        graphs = self.runtime.uses_graphs(self.experiment.cuda_graphs, Blueprint.of_model(self.experiment).is_tested)
        return deploy(self._model(), self.runtime, bool(self.experiment.compile), graphs, self.experiment.half_turn)

    def _pixels(self, count: int) -> torch.Tensor:
        return costs.random_pixels(count, self.experiment.size, self.runtime)

    def _times(self, work: Callable[[], Any]) -> list[float]:
        return costs.times(work, self.runtime, self.seconds)


def _settled(experiment: Experiment, dataset: Dataset | None, runtime: Runtime) -> Experiment:
    """Without a data set, what is `auto` is planned for synthetic panels."""
    with tempfile.TemporaryDirectory() as scratch:
        dataset = dataset or read_dataset(write_synthetic(Path(scratch), {"train": 16}))
    records = dataset.splits.get("train") or dataset.all_records()
    return Planner(experiment, records, [], dataset.classes, runtime.on_gpu).settle()[0]
