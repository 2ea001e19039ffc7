import json
import re
import shutil

import pytest

from common.errors import UserError
from common.store.blueprint import Blueprint
from common.store.protocols import Trial, departures
from common.store.tables import Row, Table, load_table, load_tables
from common.studies.compare import compare
from common.studies.reproduce import reproduce
from common.text import csv_table, latex_table, markdown_table
from common.training import train
from tests.helpers import ROOT, TINY, command, make, refusal, tiny


def states(capsys):
    return re.findall(r"^(done|start|resume) .* train ", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize("name", load_tables())
def test_every_table_has_a_dry_run_that_writes_nothing(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = load_tables()[name]
    assert command("reproduce", name, "--dry-run", "--seeds", 2, "--nproc_per_node", 4) == 0
    trainable = [row for row in table.rows if row.source]
    assert capsys.readouterr().out.count("--nproc_per_node=4") == 2 * len(trainable) * table.trains
    assert not list(tmp_path.iterdir())


def test_each_row_follows_its_papers_protocol_once_it_is_given_what_we_cannot_supply():
    for table in (table for table in load_tables().values() if table.protocol):
        for row in (row for row in table.rows if row.source):
            settings = Blueprint.of_experiment(row.experiment()).settings
            weights = "runs/best.pt" if row.fine_tunes else "from/yolo12s.pt" if row.pretrained else ""
            on_test = table.protocol.data == "the container set"
            trial = Trial(
                settings | {"validate_on": "test" if on_test else "val"}, weights, table.protocol.training_images
            )
            assert departures(trial, table, row) == ["no background images, where the paper has 3,300"] * on_test


def test_our_defaults_are_the_departure_and_the_papers_own_split_is_not(tmp_path, capsys):
    assert command("reproduce", "ppfs-8", "--dry-run") == 0
    assert re.search(
        "Departs.*from random weights, not yolo12s.pt;.*validate_on=val, not test", capsys.readouterr().out
    )
    weights = make(tmp_path, {"yolo12s.pt": ""}) / "yolo12s.pt"
    assert command("reproduce", "ppfs-8", "--dry-run", "--weights", weights, "validate_on=test", "batch_size=64") == 0
    assert "protocol: no background images, where the paper has 3,300.\n" in capsys.readouterr().out


def test_a_setting_goes_to_the_rows_that_have_it(capsys):
    assert (
        command("reproduce", "ffmde-4", "--dry-run", "--seeds", 1, "pretrained=imagenet", "queries=100", "lr=3e-4") == 0
    )
    text = capsys.readouterr().out
    assert [text.count(word) for word in (" pretrained=imagenet ", " queries=100 ", " lr=3e-4 ")] == [3, 3, 6]
    assert "RT-DETR-R18, FF-MDE, DEIM only: from a pretrained backbone, not random weights" in text
    assert "Did you mean" in refusal(capsys, "reproduce", "ffmde-4", "--dry-run", "querys=100")
    assert "same file name and settings" in refusal(capsys, "reproduce", "ppfs-sweep", "--dry-run", "gamma=0.3")


@pytest.mark.draws
def test_a_table_is_run_resumed_skipped_and_compared(tiny_data, tmp_path, capsys):
    words = [
        "ppfs-8",
        "--data",
        tiny_data,
        "--out",
        tmp_path,
        "--rows",
        "yolo12s,ppfs_full",
        "--seeds",
        1,
        *TINY["ppfs"],
        "architecture=yolov8",
    ]
    assert command("reproduce", *words, "--jobs", 2) == 0
    assert states(capsys) == ["start", "start"]
    (tmp_path / "yolo12s/seed-42/report.html").unlink()
    assert command("reproduce", *words) == 0
    assert states(capsys) == ["resume", "done"]
    text = (tmp_path / "ppfs-8_yolo12s,ppfs_full/table.md").read_text("utf-8")
    assert all(part in text for part in ("epochs=2, not 200", "64.86", "against YOLO12s", "test: 4 images"))
    assert "8 training images, not the container set's 3,300" in text and "| + FIM | 0 |" in text and "| 5.19 |" in text
    assert {"table.csv", "table.tex", "costs.csv", "bars.png", "radar.png", "latency.png", "curves.png"} < {
        path.name for path in (tmp_path / "ppfs-8_yolo12s,ppfs_full").iterdir()
    }
    assert (tmp_path / "ppfs-8_yolo12s,ppfs_full-2/table.md").exists()  # the second time
    assert "epochs=2" in refusal(capsys, "reproduce", *words, "epochs=3")


def test_results_files_enter_a_comparison(trained, easy_data, tmp_path, capsys):
    assert (
        command(
            "evaluate", "--weights", trained / "best.pt", "--split", "test", "--save-detections", tmp_path / "same.json"
        )
        == 0
    )
    (tmp_path / "blind.json").write_text(json.dumps([]))
    assert command("compare", trained, tmp_path / "same.json", tmp_path / "blind.json", "--out", tmp_path / "out") == 0
    text = capsys.readouterr().out
    assert re.search(r"same \| all \| \+0.0 .*cannot be told from noise", text) and re.search(
        r"blind \| all .*worse", text
    )
    assert "never overwritten" in refusal(capsys, "compare", trained, "--out", tmp_path / "out")


def test_results_files_fill_their_rows_seed_by_seed_and_the_rest_show_the_papers_figures(easy_data, tmp_path):
    files = sorted(make(tmp_path, dict.fromkeys(["tood_r50-seed1.json", "tood_r50-seed2.json"], "[]")).iterdir())
    heading, *rows = compare(files, easy_data, table="ffmde-4").tables["table"]
    assert heading[:4] == ["detector", "seeds", "mAP50", "paper's mAP50"] and len(rows) == 13
    assert rows[0][:4] == ["TOOD-R50", "2", "0.0 ± 0.0", "56.3"] and rows[2][:4] == ["FF-MDE", "0", "", "70.3"]


@pytest.mark.filterwarnings("ignore:.* fell from")
def test_rows_that_start_unequally_get_no_verdict_and_the_banner_says_how_a_run_departs(
    trained, easy_data, tmp_path, capsys
):
    experiment = tiny("ppfs", "epochs=1", "batch_size=32")
    tuned = train(experiment, easy_data, out=tmp_path, weights=trained / "best.pt")
    assert re.search("run departs.*from best.pt, not yolo12s.pt; 160 training", capsys.readouterr().out)
    assert "not a row of this table" in str(compare([tuned], table="ffmde-4"))
    table = Table("Mine", [Row("a", "ppfs")], scores_last=True)
    comparison = compare([trained, tuned], table=table, resamples=100)
    assert comparison.tables["differences"][1][-1] == "none: they start unequally"
    scores = comparison.entries[1].scores
    assert scores["last_map50"] == scores["map50"] > 0  # its only epoch


@pytest.mark.draws
def test_the_docs_own_table_is_swept_and_pooled_over_data_sets(tiny_data, tmp_path, monkeypatch):
    def in_this_process(jobs, at_a_time):
        return [job for job in jobs if command("train", *job.words)]

    monkeypatch.setattr("common.studies.reproduce.run_all", in_this_process)
    monkeypatch.chdir(tmp_path)
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/tables.md").read_text("utf-8"), re.DOTALL)[1]
    idea = "from ppfs.experiment import PPFSExperiment\nexperiment = PPFSExperiment(architecture='yolov8', fsf=False)"
    file = make(tmp_path, {"study/mine.py": example, "study/my_idea.py": idea}) / "study/mine.py"
    assert load_table(file).rows[-1].source == str(tmp_path / "study/my_idea.py")
    sets = [tiny_data, shutil.copytree(tiny_data, tmp_path / "other")]
    small = {"scale": "n", "image_size": 64, "epochs": 1, "batch_size": 8, "workers": 0, "pretrained": "none"}
    monkeypatch.setattr("common.training.conclusion.write_report", lambda path, *_: path.touch())
    folder = reproduce(file, sets, out="runs", seeds=1, **small)
    heading, *rows = [line.split(",") for line in (folder / "differences.csv").read_text("utf-8-sig").splitlines()]
    assert heading[:3] == ["against planned", tiny_data.name, "other"]
    assert [row[0] for row in rows] == ["lr 0.001", "lr 0.01", "my idea"] and all(row[1] == row[3] for row in rows)
    assert (tmp_path / "runs/other/mine/sensitivity.png").exists()
    assert reproduce(file, sets, out="runs", seeds=1, dry_run=True, **small) is None  # planned settings still match
    with pytest.raises(UserError, match="same name"):
        reproduce(file, [tiny_data, tiny_data])


def test_names_stay_text_in_every_kind_of_table():
    cells = [["name", "x"], ["=A1|<b>_50%", "-1.5"]]
    assert csv_table(cells).decode("utf-8-sig").splitlines()[1] == "'=A1|<b>_50%,-1.5"
    assert markdown_table(cells).splitlines()[2] == r"| =A1\|\<b\>\_50% | -1.5 |"
    assert r"=A1\textbar{}$<$b$>$\_50\% & -1.5" in latex_table(cells, "")
