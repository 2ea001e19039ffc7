import hashlib
import json
import os

import pytest
import torch

from common.engine.checkpoint import Checkpoint, load_checkpoint
from common.engine.run_folder import RunFolder
from common.errors import UserError
from common.settings import load_experiment
from tests.helpers import ROOT, tiny


@pytest.fixture
def saved(tmp_path):
    experiment = tiny("ppfs", "image_size=64x96", "fim=false")
    Checkpoint(experiment, ["a", "缺陷"], experiment.build_model(2).state_dict(), [1, 4]).save(tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_it_rebuilds_its_model_by_itself(saved):
    checkpoint = load_checkpoint(saved)
    assert checkpoint.experiment == tiny("ppfs", "image_size=64x96", "fim=false")
    assert (checkpoint.classes, checkpoint.category_ids) == (["a", "缺陷"], [1, 4])
    assert checkpoint.build_model().neck.pair_p3.fim is None


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:5_000_000] + b"?" * 900 + b[5_000_900:]]
)
def test_a_damaged_file_is_refused(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(UserError, match="damaged"):
        load_checkpoint(saved)


@pytest.mark.parametrize("function", [os.mkdir, os.makedirs])
def test_a_file_that_names_code_is_refused_without_running_it(function, tmp_path):
    class Payload:
        def __reduce__(self):
            return function, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / "model.pt")
    with pytest.raises(UserError, match="Nothing in it was run"):
        load_checkpoint(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_a_later_format_and_a_foreign_module_are_refused(saved):
    stored = torch.load(saved, weights_only=True)
    torch.save(stored | {"format_version": 99}, saved)
    with pytest.raises(UserError, match="later release"):
        load_checkpoint(saved)
    torch.save(stored | {"experiment": stored["experiment"] | {"family": "antigravity"}}, saved)
    with pytest.raises(UserError, match="--exp"):
        load_checkpoint(saved)


def test_a_users_own_class_needs_its_file_again(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from dataclasses import dataclass\nfrom ppfs.experiment import PPFSExperiment\n"
        "@dataclass(kw_only=True, frozen=True)\nclass Mine(PPFSExperiment):\n    depth: int = 1\n"
        "experiment = Mine(depth=2)\n"
    )
    mine = load_experiment(str(tmp_path / "mine.py"))
    Checkpoint(mine, ["a"], {}).save(tmp_path / "model.pt")
    with pytest.raises(UserError, match="Mine"):
        load_checkpoint(tmp_path / "model.pt")
    assert load_checkpoint(tmp_path / "model.pt", mine).experiment.depth == 2


@pytest.mark.parametrize(("name", "layout"), [("ppfs", "6f280563e811c0d7"), ("ffmde", "cab7a1c08ccef88e")])
def test_format_1_still_opens(name, layout, tmp_path):
    """If this fails, users' files would too: add a migration and raise the format version, and leave this as it is."""
    folder = ROOT / "tests/stored/format-1" / name
    weights = RunFolder(folder).read_plan().experiment.build_model(3).state_dict()
    shapes = repr([(key, tuple(tensor.shape)) for key, tensor in weights.items()])
    assert hashlib.sha256(shapes.encode()).hexdigest().startswith(layout)
    config = json.loads((folder / "config.json").read_text())
    stored = {"format_version": 1, "experiment": {key: config[key] for key in ("family", "class", "settings")}}
    stored |= {"classes": list("abc"), "weights": weights, "category_ids": [0, 1, 2], "thresholds": [0.1, 0.2, 0.3]}
    torch.save(stored | {"cut": {"val": ["a.jpg"]}, "metrics": {"map50": 0.5}, "training": {}}, tmp_path / "best.pt")
    checkpoint = load_checkpoint(tmp_path / "best.pt")
    assert (
        checkpoint.build_model() and checkpoint.thresholds == [0.1, 0.2, 0.3] and checkpoint.cut == {"val": ["a.jpg"]}
    )
