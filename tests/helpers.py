"""What several test files need."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import torch

from common.cli import run
from common.data.loader import pad_targets
from common.detector import Batch
from common.overrides import extract, override, split_words, values_of
from common.runtime import Runtime
from common.settings import Preprocessing
from common.store.blueprint import Blueprint
from common.store.checkpoint import Checkpoint
from common.store.description import Description
from common.store.experiment_files import load_experiment
from common.training.schedule import Schedule
from common.training.step import Learner

ROOT = Path(__file__).resolve().parents[1]
_SMALL = "image_size=64 epochs=2 batch_size=4 workers=0 device=cpu"
TINY = {
    "ppfs": f"{_SMALL} scale=n images_per_step=8 mosaic_off_epochs=1 warmup_epochs=0.5".split(),
    "ffmde": f"{_SMALL} queries=12 denoising=6 warmup_steps=2".split(),
}
PLAINEST = ["architecture=yolov8", "fsf=false", "fim=false"]  # far fewer layers, where the model is not the point


def tiny(name, *words):
    """A paper's full model or a named experiment, made small."""
    experiment = load_experiment(name)
    return override(experiment, split_words([*TINY["ppfs" if hasattr(experiment, "fsf") else "ffmde"], *words]))


def learner_for(experiment):
    torch.manual_seed(0)
    return Learner(experiment.build_model(3), experiment, Schedule(experiment, 100), Runtime.choose(experiment))


def checkpoint_of(experiment, classes=("a",)):
    preprocessing, count = extract(Preprocessing, values_of(experiment)), len(classes)
    description = Description(
        Blueprint.of_model(experiment), preprocessing, None, [*classes], [0] * count, [0.5] * count
    )
    return Checkpoint(description, experiment.build_model(count).state_dict(), Blueprint.of_experiment(experiment))


def update(learner, batch, step):
    """One update from one batch; returns its losses."""
    return learner.update(iter([batch]), range(step, step + 1))[0]


def snapshot(module):
    """Its weights and statistics."""
    return {name: tensor.clone() for name, tensor in module.state_dict().items() if tensor.is_floating_point()}


def as_vector(tensors):
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])


def torchrun(ranks, *words, **options):
    launcher = ["-m", "torch.distributed.run", "--master_addr=127.0.0.1", f"--master_port={_free_port()}"]
    return _python(*launcher, f"--nproc_per_node={ranks}", *words, **options)


def forked_ranks(ranks, *words, **options):
    """In place of torchrun where that itself is not the point: each of its processes takes seconds to start."""
    return _python(ROOT / "tests/forked_ranks.py", ranks, _free_port(), *words, **options)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _python(*words, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, *map(str, words)], env=environment, **options)


def finish(process):
    try:
        return process.wait(240)
    finally:
        process.terminate()


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def random_batch(seed, counts, side=64):
    random = np.random.default_rng(seed)
    rows = [
        [
            (*low, *(low + random.uniform(2, side / 2, 2)), random.integers(3))
            for low in random.uniform(0, side / 2, (n, 2))
        ]
        for n in counts
    ]
    return Batch(torch.from_numpy(random.integers(0, 256, (len(counts), side, side, 3), np.uint8)), *pad_targets(rows))


def randomise_norms(model):
    """Fresh BatchNorms are nearly the identity, which hides mistakes in folding."""
    with torch.no_grad():
        for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.weight.uniform_(0.5, 1.2), norm.bias.normal_(0, 0.3)
            norm.running_mean.normal_(0, 0.3), norm.running_var.uniform_(0.6, 1.6)
    return model.eval()


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def texture(seed, size=(40, 60)):
    coarse = np.random.default_rng(seed).integers(0, 256, (size[0] // 4, size[1] // 4, 3), np.uint8)
    return cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_CUBIC)


def photo(seed):
    return cv2.resize(texture(seed, (64, 64)), (128, 128), interpolation=cv2.INTER_CUBIC)


def labelled(images, labels=None):
    """The images, each with a YOLO file of one box in its middle, unless `labels` has another."""
    return images | {name.rpartition(".")[0] + ".txt": "0 .5 .5 .5 .5" for name in images} | (labels or {})


def make(root, files):
    """Write a tree: text and bytes as they are, an array as an image, None as some 60×40 image."""
    for seed, (name, content) in enumerate(files.items()):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, np.ndarray):
            content = cv2.imencode(path.suffix, texture(seed) if content is None else content)[1].tobytes()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def command(name, *words):
    return run(name, [str(word) for word in words])


def refusal(capsys, name, *words):
    """The message of a command that must end as a user's mistake does."""
    capsys.readouterr()
    assert command(name, *words) == 2
    message = capsys.readouterr().err.strip()
    assert message.startswith("error: ") and len(message.splitlines()) <= 2
    return message
