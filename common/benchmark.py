"""What a model costs. Weights are random; times are medians after a warm-up, with the device synchronised."""

import contextlib
import dataclasses
import io
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from common.data.loader import Batch, Batches, pad_targets
from common.data.readers import read_dataset
from common.data.records import Dataset, Detections, Record
from common.data.source import ImageSource, cache_budget
from common.data.synthetic import write_synthetic
from common.detector import Detector, Targets
from common.engine.learner import Learner
from common.engine.optim import Schedule
from common.engine.runtime import Runtime
from common.evaluation.coco_files import write_labels, write_results
from common.evaluation.matching import match
from common.evaluation.metrics import coco_summary
from common.experiment import Experiment
from common.inference.network import Decoded, deploy, place


@dataclasses.dataclass
class Benchmark:
    """Each public method is one part of the command, and returns its keys of the result."""

    experiment: Experiment
    runtime: Runtime
    classes: int
    dataset: Dataset | None = None  # for the loader, which otherwise gets synthetic images
    seconds: float = 3.0  # spent on each timing

    def size(self) -> dict[str, Any]:
        """Multiply-adds count every convolution and matrix product, attention's included."""
        model = self._model()
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            (decoded := Decoded(model))(torch.zeros(1, 3, *self.experiment.size))
        flops = counter.get_total_flops()
        return {
            "parameters": _count(decoded),
            "training_parameters": _count(model),
            "multiply_adds": flops // 2,
            "flops": flops,
        }

    def latency(self) -> dict[str, Any]:
        """One image from the host's memory to boxes and scores, before NMS."""
        low, median, high = 1e3 * np.percentile(self._inference_times(1), [10, 50, 90])
        return {"latency_ms": median, "latency_p10_ms": low, "latency_p90_ms": high}

    def throughput(self) -> dict[str, Any]:
        batch = self.experiment.batch_size
        return {"inference_images_per_s": batch / np.median(self._inference_times(batch))}

    def step(self) -> dict[str, Any]:
        """Transfer, forward, loss, backward, clipping, update and EMA, with four boxes an image and no loading."""
        experiment = dataclasses.replace(self.experiment, images_per_step=0, compile=bool(self.experiment.compile))
        if self.runtime.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.runtime.device)
        learner = Learner(self._model(), Schedule(experiment, 10**6), self.runtime)
        corners = np.random.default_rng(0).uniform(0.05, 0.45, (experiment.batch_size, 4, 4)) + [0, 0, 0.5, 0.5]
        rows = np.pad(corners * (experiment.size[::-1] * 2), ((0, 0), (0, 0), (0, 1)))
        batch = Batch(self._images(experiment.batch_size), Targets(*map(self._pinned, pad_targets(rows.tolist()))))
        in_a_row = 10 if self.runtime.on_gpu else 1  # as in a run, the host may get ahead of the device
        seconds = float(np.median(self._times(lambda: [learner.step(batch, 1) for _ in range(in_a_row)]))) / in_a_row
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
            source = ImageSource(dataset.split("train"), experiment, cache_budget(experiment, 0, 1))
            for index in range(len(source.filled)):
                source.pixels(index)
            stream = Batches(source, dataset.classes, experiment).stream(0, workers=0, pinned=False)
            seconds = np.median(self._times(lambda: [next(stream) for _ in range(4)]))
        return {"loader_images_per_s": 4 * experiment.batch_size / seconds}

    def modules(self) -> dict[str, Any]:
        """Shares of one image's forward pass, without graphs. The paper's modules are also inside the parts above."""
        decoded, spent, parameters = place(Decoded(self._model()), self.runtime), Counter[str](), Counter[str]()
        watched = [*decoded.model.named_children()]
        watched += [
            (type(own).__name__, own) for own in decoded.modules() if type(own).__name__ in self.experiment.modules
        ]

        def clock(name: str, sign: int) -> Callable[..., None]:
            def hook(*_: Any) -> None:
                self.runtime.synchronise()
                spent[name] += sign * time.perf_counter_ns()

            return hook

        images = self.runtime.to_input(self._images(1))
        with torch.inference_mode(), self.runtime.autocast():
            decoded(images)
            for name, module in [("all", decoded), *watched]:
                parameters[name] += _count(module)
                for part in module if isinstance(module, nn.ModuleList) else [module]:
                    part.register_forward_pre_hook(clock(name, -1))
                    part.register_forward_hook(clock(name, 1))
            self._times(lambda: decoded(images))
        names = dict.fromkeys(name for name, _ in watched)
        return {
            "modules": {name: {"parameters": parameters[name], "share": spent[name] / spent["all"]} for name in names}
        }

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

    def _model(self) -> Detector:
        torch.manual_seed(0)
        return self.experiment.build_model(self.classes)

    def _pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory() if self.runtime.on_gpu else tensor

    def _images(self, count: int) -> torch.Tensor:
        return self._pinned(torch.randint(256, (count, *self.experiment.size, 3), dtype=torch.uint8))

    def _inference_times(self, batch: int) -> list[float]:
        settings, images = self.experiment, self._images(batch)
        network = deploy(self._model(), self.runtime, bool(settings.compile), settings.cuda_graphs)
        return self._times(lambda: network(images))

    def _times(self, work: Callable[[], Any]) -> list[float]:
        """At least 4 runs, and at most the PPFS-YOLO paper's 500; the first tenth, and at least one, are warm-up."""
        work()  # compiles and captures
        times: list[float] = []
        while len(times) < 4 or (len(times) < 550 and sum(times) < self.seconds):
            self.runtime.synchronise()
            started = time.perf_counter()
            work()
            self.runtime.synchronise()
            times.append(time.perf_counter() - started)
        return times[max(1, len(times) // 11) :]


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
