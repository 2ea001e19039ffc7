import shutil

import pytest

from common.data.splits import open_dataset
from common.data.synthetic import write_synthetic
from common.errors import UserError
from common.experiment import Experiment
from common.inference import evaluate
from common.training import Run
from tests.helpers import TINY, command, labelled, make, photo, refusal


def one_piece(folder, classes, seeds):
    labels = {f"{seed % 20}.txt": f"{seed % 2} .5 .5 .5 .5" for seed in seeds}
    return make(
        folder, labelled({f"{seed % 20}.png": photo(seed) for seed in seeds}, labels) | {"classes.txt": classes}
    )


def contents(dataset, split):
    return {(record.path, dataset.classes[record.labels[0]].lower()) for record in dataset.splits[split]}


def test_sets_join_by_class_name_and_each_keeps_its_own_splits(tmp_path):
    a, b = one_piece(tmp_path / "a", "dent\nrust", range(20)), one_piece(tmp_path / "b", "Rust\ncrack", range(20, 40))
    joined, _ = open_dataset([a, b], Experiment())
    alone = [open_dataset(folder, Experiment())[0] for folder in (a, b)]
    assert joined.classes == ["dent", "rust", "crack"]
    for split in ("train", "val"):
        assert contents(joined, split) == contents(alone[0], split) | contents(alone[1], split)
    assert len({record.image_id for record in joined.all_records()}) == 40
    for folder, own in zip((a, b), alone):  # by itself, each is later cut as it was
        assert contents(open_dataset(folder, Experiment(split_seed=5), joined.cut)[0], "val") == contents(own, "val")


def test_a_copy_in_the_other_set_is_a_leak_and_a_tiny_set_only_trains(tmp_path):
    a = make(tmp_path / "a", labelled({"train/1.png": photo(1), "val/2.png": photo(2), "val/3.png": photo(3)}))
    b = make(tmp_path / "b", labelled({"9.png": photo(2)}))
    joined, twins = open_dataset([a, b], Experiment())
    assert len(joined.splits["train"]) == 2 and twins.leaked(joined, "val").tolist() == [True, False]
    with pytest.raises(UserError, match="Name each set once"):
        open_dataset([a, a], Experiment())


def test_what_two_sets_share_is_not_cut_out_of_one(tmp_path):
    a, b = one_piece(tmp_path / "a", "a\nb", range(20)), one_piece(tmp_path / "b", "a\nb", range(6, 26))
    for seed in range(3):
        joined, twins = open_dataset([a, b], Experiment(split_seed=seed))
        assert len(joined.splits["val"]) == 4 and not twins.leaked(joined, "val").any()


def test_fine_tuning_shows_what_it_cost_and_both_sets_can_train_together(trained, easy_data, tmp_path, capsys):
    new = write_synthetic(tmp_path / "new", {"train": 8, "val": 8}, (64, 72), (16, 32))
    make(new, {"data.yaml": "names: [dent, hole, crack]"})
    words = ["--exp", "ppfs", "--weights", trained / "best.pt", *TINY["ppfs"], "epochs=1", "image_size=96"]
    assert command("train", *words, "--data", new, "--out", tmp_path / "alone") == 0
    printed = capsys.readouterr()
    before = 100 * evaluate(trained / "best.pt").metrics["classes"]["rust"]["ap50"]
    row = next(line.split() for line in printed.out.splitlines() if line.startswith("rust"))
    assert float(row[-3]) == pytest.approx(before, abs=3) and row[-2] == "-"
    assert "rust fell from" in printed.err and "--data OLD --data NEW" in printed.err
    assert "Before and after" in Run(tmp_path / "alone").report.read_text()

    old = shutil.copytree(easy_data, tmp_path / "old", ignore=shutil.ignore_patterns("train_00[1-9]*", "train_01*"))
    assert command("train", *words, "--data", old, "--data", new, "--out", tmp_path / "both") == 0
    metrics = evaluate(tmp_path / "both/best.pt").metrics
    assert metrics["images"] == 48 and list(metrics["classes"]) == ["dent", "hole", "rust", "crack"]
    assert "one --data" in refusal(capsys, "benchmark", "--exp", "ppfs", "--data", old, "--data", new)
