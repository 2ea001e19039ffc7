"""The examples of docs/extending.md, as they are printed there. Each must train, and have the effect that it claims."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from common.errors import UserError
from common.inference import Predictor, evaluate, export
from common.overrides import split_words
from common.store.experiment_files import load_experiment, run_file
from common.training import Run, train
from tests.helpers import PLAINEST, ROOT, TINY, command, make

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)
EXAMPLES = {block.split()[1]: block for block in BLOCKS}
OF_ANY_MODEL = {"ppfs", "wide", "diou", "balanced", "glare"}


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return make(tmp_path_factory.mktemp("examples"), EXAMPLES)


@pytest.fixture
def trial(examples, tiny_data, tmp_path):
    def run(name, out="run", **settings):
        source = examples / f"{name}.py" if f"{name}.py" in EXAMPLES else name
        words = TINY["ppfs" if hasattr(load_experiment(source), "fsf") else "ffmde"]
        small = split_words([*words, *(PLAINEST if name in OF_ANY_MODEL else ())])
        return train(source, tiny_data, out=tmp_path / out, **small | {"epochs": 1} | settings)

    return run


def weights(path):
    return torch.load(path)["weights"]


def test_every_example_is_short_patches_nothing_and_is_tried_here():
    for name, text in EXAMPLES.items():
        assert len(text.splitlines()) <= 20 and "setattr" not in text, name
        assert re.search(rf'"{name[:-3]}(.py)?"|/{name}', Path(__file__).read_text("utf-8")), name


def test_settings(trial):
    assert trial("wide").config.recipe.settings["box_weight"] == 5


def test_own_models_need_their_files_which_compare_takes_together(trial, examples, tmp_path, capsys, request):
    mobile, gated = trial("mobile", "mobile"), trial("gated", "gated", gated="o5")
    assert any(".block." in name for name in weights(mobile.best) if name.startswith("backbone."))
    assert {name.split(".")[1] for name in weights(gated.best) if ".fc1." in name} == {"o5"}
    with pytest.raises(UserError, match="gated.py"):
        Predictor.load(gated.best)
    assert evaluate(gated.best, experiment=gated.folder / "code/gated.py").metrics["images"] == 21
    files = ["--exp", examples / "gated.py", "--exp", examples / "mobile.py"]
    assert command("compare", mobile.folder, gated.folder, *files, "--out", tmp_path / "table") == 0
    assert "| gated | all |" in capsys.readouterr().out
    request.getfixturevalue("exports_quickly")
    exported = export(mobile.best, experiment=examples / "mobile.py").path
    assert Predictor.load(exported).nms_iou == 0.7 and str(examples).encode() not in exported.read_bytes()


def test_a_box_loss_changes_that_loss_alone_and_leaves_a_model_that_opens_by_itself(trial):
    ours, theirs = (trial(name, name, batch_size=8) for name in ("ppfs", "diou"))  # one batch, so the same weights
    assert (
        theirs.metrics["loss/box"] < ours.metrics["loss/box"] and theirs.metrics["loss/dfl"] == ours.metrics["loss/dfl"]
    )
    assert Predictor.load(theirs.best).classes == ["dent", "hole", "rust"]


def test_a_criterions_parameters_learn_and_resume_exactly(trial):
    whole = trial("balanced", "whole", epochs=2, final_lr=1, mosaic_off_epochs=9)
    trial("balanced", "broken", final_lr=1, mosaic_off_epochs=9)
    broken = trial("balanced", "broken", epochs=2, final_lr=1, mosaic_off_epochs=9, resume=True)
    first, second = (torch.load(run.last)["training"]["learner"] for run in (whole, broken))
    assert first["criterion"]["log_scale"] != 0 and (whole.folder / "code/balancing.py").exists()
    assert_close(*([state["criterion"], state["model"]] for state in (first, second)), atol=0, rtol=0)


def test_a_teacher_teaches_and_stays_as_it_was(trial, trained):
    run = trial("distil", teacher=trained / "best.pt")
    kept = torch.load(run.last)["training"]["learner"]["criterion"]
    assert run.metrics["loss/teacher"] > 0 and (run.folder / "code/teaching.py").exists()
    assert_close(
        {key.removeprefix("teacher."): x for key, x in kept.items()}, weights(trained / "best.pt"), atol=0, rtol=0
    )


def test_an_augmentation_gives_the_same_run_in_spawned_workers(trial, examples, tiny_data, tmp_path):
    here = trial("glare", "here")
    plain = trial("ppfs", "plain", quarter_turns=0.75, rotation=10, blur=1.0, noise=0.02)
    assert here.metrics["loss/class"] != plain.metrics["loss/class"]
    spawning = "import sys, multiprocessing, common.cli as cli; multiprocessing.set_start_method('spawn'); "
    words = ["--exp", examples / "glare.py", "--data", tiny_data, "--out", tmp_path / "spawned"]
    launcher = [sys.executable, "-c", spawning + "sys.exit(cli.run('train'))"]
    subprocess.run(
        [*launcher, *words, *TINY["ppfs"], *PLAINEST, "epochs=1", "workers=1"], cwd=ROOT, check=True, timeout=120
    )
    assert_close(weights(Run(tmp_path / "spawned").best), weights(here.best), atol=0, rtol=0)


def test_an_optimiser_moves_all_that_is_not_frozen_and_resumes(trial):
    trial("radam")
    state = torch.load(trial("radam", resume=True, epochs=2).last)["training"]["learner"]["optimizers"]
    assert {int(entry["step"]) for entry in state["parameters"].values()} == {3}
    assert min(name for name in state["parameters"]).startswith("backbone.2.")
    assert sorted({round(group["lr_factor"], 6) for group in state["groups"]}) == [0.2, 1, 5]


def test_a_logger_sees_each_epoch(trial):
    run = trial("logged", epochs=2)
    assert (run.folder / "scores.csv").read_text().split() == [f"{x['epoch']},{x['map50']}" for x in run.history]


def test_the_python_interface(examples, tiny_data, tmp_path, monkeypatch, capsys, exports_quickly):
    monkeypatch.chdir(tmp_path)
    exported = run_file(examples / "study.py").study(
        tiny_data, architecture="yolov8", scale="n", image_size=64, epochs=1
    )
    assert exported.exists() and "against ppfs fsf=false" in capsys.readouterr().out
