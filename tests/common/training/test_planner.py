import dataclasses
import math
import re
import warnings
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from common import backbones
from common.data.cache import Room
from common.data.images import fitted_size, read_image
from common.data.records import Record
from common.data.synthetic import write_synthetic
from common.errors import UserError
from common.inference import Predictor, export
from common.inference.loading import InferenceSettings
from common.overrides import override, split_words, values_of
from common.store.checkpoint import load_checkpoint
from common.store.experiment_files import load_experiment
from common.training import Run, launch, messages, train
from common.training.freezing import start_training
from common.training.inputs import build_batches
from common.training.planner import Planner
from common.weights import fetch_from_hub
from ppfs import planning
from tests.helpers import command, read_json, refusal

QUICK = {"minutes": 0.02, "device": "cpu", "batch_size": 4}


def parts(size, *defects, count=40, good=0):
    """Images of one size, each with a (height, width) box of every class."""
    boxes = [[0, 0, width, height] for height, width in defects]
    faulty = Record.of(Path("absent.png"), size, boxes, range(len(boxes)))
    return [faulty] * count + [Record.of(Path("absent.png"), size, [], [])] * good


def planned(records, *words, name="fast", on_gpu=False, validation=20):
    experiment = override(load_experiment(name), split_words(words))
    return Planner(experiment, records, records[:1] * validation, list("abcde"), on_gpu).settle()


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (parts((600, 600), (7, 7)), {"image_size": (608, 608), "finest_stride": 4, "crop": (128, 128), "focus": 0.75}),
        (parts((1280, 512), (48, 240)), {"image_size": (320, 128), "finest_stride": 8, "quarter_turns": 0}),
        (parts((200, 200), (150, 150)), {"image_size": (160, 160), "crop": (160, 160), "mosaic": 0, "focus": 0}),
        (parts((200, 200), (150, 150), good=120), {"focus": 0.67}),
        (parts((480, 640), (7, 7), (300, 280)), {"image_size": (480, 640), "crop": (320, 320), "quarter_turns": 0.75}),
        (parts((320, 320), (9, 9), (144, 144)), {"crop": (160, 160)}),
        (parts((320, 320), (9, 9), (144, 144), count=1000), {"crop": (320, 320)}),
        (parts((320, 320), (9, 9), (144, 144), count=2000), {"image_size": (224, 224), "mosaic": 0.5}),
        (parts((320, 320), (9, 9), (144, 144), count=9000), {"crop": (192, 192), "finest_stride": 8}),
        (parts((320, 320), (9, 9), count=9000), {"image_size": (320, 320)}),
        (parts((200, 4096), (150, 150)), {"image_size": (64, 1312)}),
        (parts((320, 320), (3, 3)), {"image_size": (640, 640), "finest_stride": 4}),
        (parts((6000, 8000), (12, 12)), {"tile": 1024, "image_size": (1024, 1024)}),
        (parts((6000, 8000), (480, 480)), {"tile": 0, "image_size": (288, 384)}),
        (parts((1000, 2048), (32, 32), (100, 1280)), {"image_size": (256, 512), "crop": (256, 320)}),
    ],
)
def test_plans_worked_out_by_hand(records, expected):
    settings = values_of(planned(records)[0])
    assert {key: settings[key] for key in expected} == expected


def test_one_stray_label_does_not_set_the_scale():
    records = parts((800, 800), (100, 100))
    stray = Record.of(Path("absent.png"), (800, 800), [[0, 0, 2, 2]], [1])
    assert planned([*records, stray])[0].size == planned(records)[0].size == (192, 192)
    rare = [stray] * 2 + [Record.of(Path("absent.png"), (800, 800), [[0, 0, 100, 100]], [1])] * 3
    assert planned([*records, *rare])[0].size == (192, 192)


def test_a_rare_class_keeps_its_direction():
    records = parts((800, 800), (20, 20))
    welds = [Record.of(Path("absent.png"), (800, 800), [[0, 0, 100, 20]], [1])] * 3
    assert (planned(records)[0].quarter_turns, planned(records + welds)[0].quarter_turns) == (0.75, 0)


def test_a_few_large_images_among_small_ones_keep_their_defects():
    records = parts((300, 300), (20, 20), count=80) + parts((3000, 4000), (20, 20), count=20)
    assert fitted_size((3000, 4000), planned(records)[0].size, False)[0] / 3000 * 20 > 7.5


def test_the_plan_tells_how_long_a_large_validation_takes():
    reason = planned(parts((1024, 1024), (10, 10)), validation=5000)[1]["epoch_steps"]
    assert float(re.search(r"([\d.]+) to validate", reason)[1]) > 30


def test_a_cache_that_is_too_small_is_mentioned():
    records = parts((600, 600), (7, 7))
    experiment = planned(records)[0]
    sources = [build_batches(records, ["a"], experiment, Room(size)).source for size in (2**24, 2**26)]
    assert "Only 37%" in messages.cache_note(sources[0]) and messages.cache_note(sources[1]) is None


@pytest.mark.parametrize("seed", range(40))
def test_any_data_gets_a_whole_plan_that_keeps_its_defects_in_sight(seed):
    random = np.random.default_rng(seed)
    base, defects = np.exp(random.uniform(3.5, 8.7, 2)), np.exp(random.uniform(0.5, 6.5, (random.integers(1, 5), 2)))
    records = []
    for _ in range(12):
        size = tuple(np.ceil(base * random.uniform(1, 1 + seed % 2, 2)).astype(int).tolist())
        records += parts(size, *np.minimum(defects, size), count=1, good=seed % 3)
    experiment, plan = planned(records, on_gpu=seed % 4 == 0)
    assert plan.keys() == set(experiment.plannable) and "auto" not in [getattr(experiment, name) for name in plan]
    assert messages.shrunk_too_far(experiment, records, list("abcde")) is None
    assert math.prod(experiment.size) < 1.1 * 2048**2 and experiment.batch_size % 4 == 0
    assert all(crop <= side for crop, side in zip(experiment.sample_size, experiment.size))


@pytest.mark.parametrize(
    "word",
    [
        "image_size=640",
        "tile=320",
        "crop=0",
        "crop=256",
        "mosaic=0.5",
        "focus=0.1",
        "quarter_turns=0",
        "batch_size=6",
        "epochs=3",
        "epoch_steps=7",
        "backbone=",
        "backbone=timm:resnet18.a1_in1k",
        "scale=s",
        "finest_stride=8",
        "freeze=",
        "backbone_lr=1",
    ],
)
def test_what_is_given_wins_on_the_command_line_and_in_python(word):
    records, name = parts((600, 600), (7, 7)), word.partition("=")[0]
    given = getattr(override(load_experiment("ppfs"), split_words([word])), name)
    in_python = dataclasses.replace(load_experiment("fast"), **{name: given})
    experiment, plan = planned(records, word)
    assert getattr(experiment, name) == given and name not in plan
    assert Planner(in_python, records, records[:20], list("abcde"), False).settle() == (experiment, plan)


def test_later_rules_build_on_what_is_given():
    records = parts((600, 600), (7, 7))
    assert planned(records, "finest_stride=8")[0].size == (1024, 1024)
    assert planned(records, "image_size=1216")[0].finest_stride == 8
    assert planned(records, "tile=320")[0].size == (320, 320)
    assert planned(records, "epochs=5")[0].epoch_steps == math.ceil(40 * 608**2 / 128**2 / 24)
    whole = planned(records, "epochs=5", "crop=0", "flip_vertical=0")[0]
    assert (whole.epoch_steps, whole.focus, whole.quarter_turns, whole.half_turn) == (0, 0, 0, False)
    assert planned(parts((6000, 8000), (12, 12)), "tile=0")[0].size == (1760, 2368)
    scratch = planned(records, "pretrained=none")[0]
    assert (scratch.backbone, scratch.freeze, scratch.backbone_lr) == ("", "", 1)
    assert planned(records, on_gpu=True)[0].backbone == planning.GPU_BACKBONE


def test_minutes_become_steps_and_much_validation_becomes_few_epochs():
    def steps(*words, **options):
        experiment = planned(parts((600, 600), (7, 7)), *words, **options)[0]
        return experiment.epochs * (experiment.epoch_steps or math.ceil(40 / experiment.batch_size))

    assert steps("minutes=30") == pytest.approx(3 * steps(), rel=0.02) and steps("minutes=10") == steps()
    assert steps("minutes=10", "epochs=4") == pytest.approx(steps(), rel=0.1)
    assert steps("epoch_steps=300") == pytest.approx(steps(), rel=0.15)
    assert planned(parts((600, 600), (7, 7)), validation=600)[0].epochs < 4


@pytest.mark.parametrize("name", ["ppfs", "ffmde"])
def test_the_papers_recipes_are_left_alone_but_warned_and_can_ask_for_a_plan(name):
    records = parts((2000, 2000), (14, 14))
    experiment, plan = planned(records, name=name)
    assert experiment == load_experiment(name) and not plan
    assert "100% of the a boxes below 8 px" in messages.shrunk_too_far(experiment, records, ["a"])
    experiment, plan = planned(records, "image_size=auto", "crop=auto", name=name)
    assert list(plan) == ["image_size", "crop"] and fitted_size((2000, 2000), experiment.size, False)[0] > 1900
    assert messages.shrunk_too_far(experiment, records, ["a"]) is None


@pytest.fixture(scope="module")
def specks(tmp_path_factory):
    return write_synthetic(tmp_path_factory.mktemp("specks"), {"train": 16}, (192, 288), (6, 9))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a small ConvNeXt as the planned backbone, and lists what was asked for."""
    asked = []
    save_file(timm.create_model("test_convnext").state_dict(), tmp_path / "model.safetensors")
    monkeypatch.setattr(planning, "CPU_BACKBONE", "timm:test_convnext.r160_in1k")
    monkeypatch.setattr(backbones, "fetch_from_hub", lambda name: asked.append(name) or tmp_path / "model.safetensors")
    return asked


def test_a_run_prints_and_stores_check_datas_plan_and_resumes_by_it(specks, hub, tmp_path, capsys, monkeypatch):
    def plan_printed():
        return re.findall(r"^(?:Plan:| {5}) {4}(\w+=\S* +.*)$", capsys.readouterr().out, re.MULTILINE)

    words = ["minutes=0.03", "epochs=2", "batch_size=4", "device=cpu"]
    assert command("check_data", specks, "--out", tmp_path / "check", "--json", tmp_path / "check.json", *words) == 0
    foretold = plan_printed()
    assert read_json(tmp_path / "check.json")["image_sizes"] == {"height": [192] * 3, "width": [288] * 3}
    assert not hub and read_image(tmp_path / "check/batch.jpg").size

    training = ["--exp", "fast", "--data", specks, *words]
    assert command("train", *training, "--out", tmp_path / "whole") == 0
    whole = Run(tmp_path / "whole")
    settings = whole.config.recipe.settings
    assert plan_printed() == foretold and len(foretold) == len(whole.config.plan) == 13
    assert settings["crop"] == [128, 128] and whole.history[-1]["updates"] == 2 * settings["epoch_steps"] > 2

    with monkeypatch.context() as patch:
        patch.setattr("common.experiment.Experiment.after_epoch", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert command("train", *training, "--out", tmp_path / "broken") != 0
    monkeypatch.setattr(Planner, "settle", None)  # as if the rules had changed since
    assert command("train", *training, "--out", tmp_path / "broken", "--resume", "crop=auto") == 0
    broken = Run(tmp_path / "broken")
    torch.testing.assert_close(*(load_checkpoint(run.last).weights for run in (whole, broken)), atol=0, rtol=0)
    assert broken.config.plan == whole.config.plan and len(hub) == 2


def test_a_model_with_the_fine_level_exports_and_fine_tunes_without_a_download(specks, hub, tmp_path):
    first = train("fast", specks, out=tmp_path / "first", finest_stride=4, **QUICK)
    models = [Predictor.load(file, precision="fp32") for file in (first.best, export(first.best).path)]
    np.testing.assert_allclose(*(next(model(specks / "images/train", 0.0)).scores[:5] for model in models), atol=1e-4)
    with pytest.raises(UserError, match="built into"):
        Predictor.load(first.best.with_suffix(".onnx"), half_turn=False)
    tuned = train("fast", specks, out=tmp_path / "tuned", weights=first.best, **QUICK)
    assert load_checkpoint(tuned.best).description.model == load_checkpoint(first.best).description.model
    assert len(hub) == 1


def test_what_is_frozen_of_the_planned_backbones_is_there():
    for on_gpu in (False, True):
        experiment = planned(parts((600, 600), (7, 7)), on_gpu=on_gpu)[0]
        model = experiment.build_model(1)
        start_training(model, None, experiment)
        frozen = [parameter.numel() for parameter in model.backbone.parameters() if not parameter.requires_grad]
        assert 0.01 < sum(frozen) / sum(parameter.numel() for parameter in model.backbone.parameters()) < 0.1


def test_the_demo_downloads_nothing(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "DEMO_IMAGES", {"train": 8, "val": 4})
    run = train("fast", out=tmp_path / "demo", epochs=1, device="cpu")
    assert run.finished and not hub and run.config.recipe.settings["backbone"] == ""


def test_offline_it_says_how_to_go_on_and_leaves_nothing(specks, tmp_path, capsys, monkeypatch):
    def offline(*_):
        raise OSError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    message = refusal(capsys, "train", "--exp", "fast", "--data", specks, "--out", tmp_path / "run")
    assert "pretrained=FILE" in message and "pretrained=none" in message and not (tmp_path / "run").exists()
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: "cached.safetensors")
    assert fetch_from_hub("timm/any") == Path("cached.safetensors")


def test_training_warns_before_it_starts_if_defects_shrink_away(specks, tmp_path):
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="image_size=auto tile=auto crop=auto"):
        warnings.simplefilter("error", UserWarning)
        train("ppfs", specks, out=tmp_path / "run", image_size=64)
    assert not (tmp_path / "run").exists()


def test_what_cannot_be_planned_is_refused(specks):
    with pytest.raises(UserError, match="epochs=auto"):
        train("ppfs", specks, minutes=3)
    with pytest.raises(UserError, match="expected"):
        override(InferenceSettings(), {"image_size": "auto"})
    for word in ("lr=auto", "minutes=0", "crop=100", "finest_stride=16"):
        with pytest.raises(UserError, match=word):
            planned([], word)
