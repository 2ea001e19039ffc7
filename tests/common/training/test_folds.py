import csv
import dataclasses
import shutil

import numpy as np
import pytest

from common.data.splits import open_dataset
from common.data.synthetic import write_synthetic
from common.errors import UserError
from common.experiment import Experiment
from common.inference import Predictor, evaluate
from common.store.checkpoint import load_checkpoint
from common.studies.compare import compare
from common.training import Run, train
from tests.helpers import labelled, make, photo, tiny


def names(records):
    return {record.path.name for record in records}


pytestmark = pytest.mark.filterwarnings("ignore:.* fell from")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_synthetic(tmp_path_factory.mktemp("folds"), {"train": 18, "val": 6, "test": 8}, (80, 96), (20, 40))


@pytest.fixture(scope="module")
def folded(trained, data, tmp_path_factory):
    """From a trained model, which it barely changes, so that there is something to score."""
    experiment = tiny("ppfs", "image_size=96", "epochs=1", "lr=1e-5", "warmup_bias_lr=0", "mosaic=0", "folds=2")
    return train(experiment, data, out=tmp_path_factory.mktemp("runs") / "folded", weights=trained / "best.pt")


@pytest.mark.parametrize("seed", range(3))
def test_folds_share_out_train_and_val_in_whole_groups_and_evenly(seed, tmp_path):
    images = {f"{'val' if n % 5 == 0 else 'train'}/coil{n // 3}_{n}.png": photo(n) for n in range(36)}
    rare = {name.replace(".png", ".txt"): "1 .5 .5 .5 .5" for name in list(images)[:9]}
    data = make(tmp_path, labelled(images | {"test/coil99_0.png": photo(99)}, rare))
    settings = {"folds": 3, "group": r"coil(\d+)", "split_seed": seed}
    final, _ = open_dataset(data, Experiment(**settings))
    assert len(final.splits["train"]) == 36 and names(final.splits["test"]) == {"coil99_0.png"}
    assert [len(fold) for fold in final.folds] == [12] * 3
    assert [sum(record.labels[0] for record in fold) for fold in final.folds] == [3] * 3
    assert sum(len({name.split("_")[0] for name in names(fold)}) for fold in final.folds) == 12

    make(data, labelled({"train/coil50_0.png": photo(50)}))  # a later image must not move the others
    second, _ = open_dataset(data, Experiment(**settings | {"split_seed": 9}, held_out_fold=2), final.cut)
    assert names(second.splits["val"]) - {"coil50_0.png"} == names(final.folds[1])
    assert len(names(second.splits["train"]) - names(second.splits["val"])) == 37 - len(second.splits["val"])


def test_too_few_defects_for_the_folds_are_refused(tmp_path):
    with pytest.raises(UserError, match="folds=5"):
        open_dataset(make(tmp_path, labelled({f"{n}.png": photo(n) for n in range(4)})), Experiment(folds=5))


def test_each_image_is_scored_by_the_model_that_did_not_train_on_it(folded):
    evaluation = evaluate(folded.best)
    metrics = evaluation.metrics
    assert (metrics["images"], metrics["out_of_fold"]) == (24, True) and metrics["map50"] > 0.3
    assert metrics["leaked"] == 18  # the starting weights trained on this set's `train`, but not on its `val`
    found = {record.path: each for record, each in zip(evaluation.records, evaluation.detections)}
    for number, fold in enumerate(metrics["folds"], 1):
        own = evaluate(folded.folder / f"folds/{number}/best.pt")
        assert own.metrics["map50"] == fold["map50"]
        for record, each in zip(own.records, own.detections):
            np.testing.assert_array_equal(found.pop(record.path).scores, each.scores)
    assert not found and folded.metrics["map50"] == pytest.approx(metrics["map50"], abs=0.02)


def test_the_final_model_has_the_folds_threshold(folded, tmp_path):
    anew = evaluate(folded.best, split="test", calibrate=tmp_path / "anew.pt")
    thresholds = Predictor.load(folded.best).thresholds
    assert thresholds == pytest.approx(anew.thresholds, abs=0.01) and thresholds != [0.25] * 3
    assert (anew.metrics["images"], anew.metrics["out_of_fold"]) == (8, False)
    with pytest.raises(UserError, match="only its folds can score"):
        evaluate(tmp_path / "anew.pt")
    assert next(csv.reader((folded.folder / "label-errors.csv").open(encoding="utf-8-sig")))[:2] == ["rank", "kind"]


def test_an_interrupted_run_goes_on_with_its_folds(folded, tmp_path):
    broken = Run(shutil.copytree(folded.folder, tmp_path / "broken"))
    shutil.rmtree(broken.folder / "folds/2")
    broken.report.unlink()
    assert not broken.finished
    dataclasses.replace(load_checkpoint(broken.best), metrics={}).save(tmp_path / "early.pt")
    with pytest.warns(UserWarning, match="no thresholds yet"):
        Predictor.load(tmp_path / "early.pt")
    first_fold = (broken.folder / "folds/1/best.pt").stat().st_mtime_ns
    train(out=broken.folder, resume=True)
    assert broken.finished and (broken.folder / "folds/1/best.pt").stat().st_mtime_ns == first_fold
    assert load_checkpoint(broken.best).description == load_checkpoint(folded.best).description


def test_compare_takes_folds_as_seeds_on_test_and_pools_them_on_val(folded):
    on_test = compare([folded], resamples=100).entries[0].scores["map50"]
    each = [evaluate(folded.folder / f"folds/{number}/best.pt", split="test").metrics["map50"] for number in (1, 2)]
    assert on_test.tolist() == pytest.approx(each)
    [on_val] = compare([folded], split="val", resamples=100).entries[0].scores["map50"]
    assert on_val == pytest.approx(evaluate(folded.best).metrics["map50"])
