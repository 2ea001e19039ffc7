"""What a run keeps, and that nothing it has kept is lost: resuming, edits, and other processes."""

import shutil
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from common.errors import UserError
from common.files import hold, new_folder
from common.training import Run, loop, train
from tests.helpers import PLAINEST, ROOT, TINY, command, make, refusal, tiny

SMALL = dict(word.split("=") for word in TINY["ppfs"] if not word.startswith("epochs"))
FILE = """
from ppfs.experiment import PPFSExperiment
from rates import RATE

experiment = PPFSExperiment(epochs=1, lr=RATE, zoom=0.3, architecture="yolov8", fsf=False, fim=False)
"""


@pytest.fixture(scope="module")
def original(tiny_data, tmp_path_factory):
    folder = make(tmp_path_factory.mktemp("mine"), {"mine.py": FILE, "rates.py": "RATE = 0.02", "unused.py": ""})
    return train(folder / "mine.py", tiny_data, out=folder / "run", **SMALL, seed=1)


@pytest.fixture
def run(original, tmp_path):
    return Run(shutil.copytree(original.folder, tmp_path / "run"))


def edited(run, old, new):
    return make(run.folder.parent, {"mine.py": FILE.replace(old, new), "rates.py": "RATE = 0.02"}) / "mine.py"


def test_a_run_keeps_its_code_and_where_it_ran(original):
    (launch,) = original.config.launches
    assert {path.name for path in (original.folder / "code").iterdir()} == {"mine.py", "rates.py"}
    assert (original.folder / "code/mine.py").read_text() == FILE
    assert (launch["world_size"], launch["versions"]["torch"]) == (1, torch.__version__.partition("+")[0])
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()
    assert (launch["commit"] or "").removesuffix("-dirty") == head
    assert original.metrics == torch.load(original.best)["metrics"] and original.metrics["updates"] == 2


def test_resuming_follows_an_edit_that_it_may_and_keeps_both_versions(run):
    with pytest.warns(UserWarning, match="code-2"):
        train(edited(run, "epochs=1", "epochs=2"), out=run.folder, resume=True)
    assert len(run.history) == 2 and run.config.recipe.settings["seed"] == 1
    assert [(run.folder / name / "mine.py").read_text() == FILE for name in ("code", "code-2")] == [True, False]


@pytest.mark.parametrize(("old", "new"), [("zoom=0.3", "zoom=0.2"), ("zoom=0.3, ", ""), ("RATE,", "2 * RATE,")])
def test_resuming_refuses_an_edit_to_the_recipe(old, new, run, capsys):
    message = refusal(capsys, "train", "--exp", edited(run, old, new), "--out", run.folder, "--resume", "epochs=2")
    assert "The experiment now says" in message and len(run.history) == 1


@pytest.mark.parametrize("lost", [["last.pt"], ["last.pt", "best.pt"], ["last.pt", "metrics.jsonl", "report.html"]])
def test_a_run_without_its_last_checkpoint_does_not_start_again(lost, run, capsys):
    for name in lost:
        (run.folder / name).unlink()
    before = {path: path.read_bytes() for path in run.folder.glob("[!.]*.*")}
    assert "last.pt is gone" in refusal(capsys, "train", "--out", run.folder, "--resume")
    assert before == {path: path.read_bytes() for path in run.folder.glob("[!.]*.*")}


def test_a_stale_last_checkpoint_is_refused(original, run, capsys):
    train(out=run.folder, resume=True, epochs=2)
    for stale in (original.last, original.best):
        shutil.copy(stale, run.last)
        assert "not the run's latest" in refusal(capsys, "train", "--out", run.folder, "--resume", "epochs=3")


def test_two_processes_never_have_one_folder(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("common.training.launch.ORPHANS_LAST", 0)
    holder = "import sys, pathlib; from common.files import hold\n"
    holder += "with hold(pathlib.Path(sys.argv[1])), hold(pathlib.Path(sys.argv[2])): print(flush=True); input()"
    words = [sys.executable, "-c", holder, run.folder, tmp_path / "empty"]
    with subprocess.Popen(words, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "Another process" in refusal(capsys, "train", "--out", run.folder, "--resume", "epochs=2")
        assert "in use" in refusal(capsys, "train", "--exp", "ppfs", "--out", tmp_path / "empty")
        with new_folder(None, tmp_path / "empty") as folder:
            assert folder.name == "empty-2"
        other.kill()
    with hold(run.folder) as held:
        assert held


def test_an_epoch_outlives_a_failed_validation(tiny_data, tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    whole = train(tiny("ppfs", *PLAINEST), tiny_data, out=tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(loop, "validate", out_of_memory)
        train(tiny("ppfs", *PLAINEST), tiny_data, out=tmp_path / "broken")
    trained, train_epoch = [], loop.train_epoch
    monkeypatch.setattr(loop, "train_epoch", lambda *words: trained.append(words[2]) or train_epoch(*words))
    broken = train(out=tmp_path / "broken", resume=True)
    assert trained == [1] and [line["loss/box"] for line in broken.history] == [
        line["loss/box"] for line in whole.history
    ]
    assert_close(*(torch.load(each.last)["weights"] for each in (whole, broken)), atol=0, rtol=0)


def test_validation_and_the_report_take_no_more_images_than_a_batch(tiny_data, tmp_path):
    sizes = set()

    def watch(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.in_channels == 3:
            sizes.add(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        train(tiny("ppfs", *PLAINEST, "batch_size=3", "epochs=1"), tiny_data, out=tmp_path)
    assert max(sizes) == 3


def test_patience_ends_a_run_that_no_longer_improves(tiny_data, tmp_path, monkeypatch, capsys):
    scores, validate = iter([0.1, 0.3, 0.2, 0.3, 0.25, 0.1, 0.9]), loop.validate

    def scripted(*words):
        metrics, thresholds = validate(*words)
        return metrics | {"map50": next(scores), "map": 0.0}, thresholds

    monkeypatch.setattr(loop, "validate", scripted)
    run = train(tiny("fast", "pretrained=none", "epochs=9", "patience=2"), tiny_data, out=tmp_path / "run")
    assert (len(run.history), run.metrics["epoch"], run.finished) == (4, 2, True) and run.report.exists()
    assert "patience=2" in capsys.readouterr().out and command("compare", run.folder, "--out", tmp_path / "table") == 0
    assert len(train(out=run.folder, resume=True).history) == 4
    assert len(train(out=run.folder, resume=True, patience=3).history) == 5


def test_fine_tuning_names_the_classes_that_it_drops(original, tiny_data, tmp_path, capsys):
    data = make(shutil.copytree(tiny_data, tmp_path / "data"), {"data.yaml": "names: [dent, crack, rust]"})
    train(original.folder / "code/mine.py", data, out=tmp_path / "run", weights=original.best, **SMALL)
    assert (
        "New classes: crack. Dropped, since this data lacks them, so no longer detected: hole."
        in capsys.readouterr().out
    )


def test_a_mistake_in_the_experiment_leaves_no_folder(tiny_data, tmp_path):
    with pytest.raises(UserError, match="no parameter is named"):
        train(tiny("ppfs", *PLAINEST, "freeze=spine"), tiny_data, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_lost_best_checkpoint_is_mentioned_and_the_metrics_are_the_new_ones(run):
    run.best.unlink()
    with pytest.warns(UserWarning, match="best.pt is gone"):
        assert train(out=run.folder, resume=True, epochs=2).metrics["epoch"] == 2
