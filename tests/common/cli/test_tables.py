import json
import re

import pytest

from common.studies.tables import load_tables
from common.text import csv_table, latex_table, markdown_table
from tests.helpers import TINY, command, refusal


def states(capsys):
    return re.findall(r"^(done|start|resume) .* train ", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize("name", load_tables())
def test_every_table_has_a_dry_run_that_writes_nothing(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = load_tables()[name]
    assert command("reproduce", name, "--dry-run", "--seeds", 2, "--nproc_per_node", 4) == 0
    assert capsys.readouterr().out.count("--nproc_per_node=4") == 2 * len(table.rows) * table.trains
    assert not list(tmp_path.iterdir()) and all(row.experiment() for row in table.rows)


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
    ]
    assert command("reproduce", *words, "--jobs", 2) == 0
    assert states(capsys) == ["start", "start"]
    (tmp_path / "yolo12s/seed-42/report.html").unlink()
    assert command("reproduce", *words) == 0
    assert states(capsys) == ["resume", "done"]
    text = (tmp_path / "ppfs-8_yolo12s,ppfs_full/table.md").read_text("utf-8")
    assert all(part in text for part in ("Shrunk", "epochs=2", "64.9", "against YOLO12s", "test: 4 images"))
    assert {"table.csv", "table.tex", "bars.png", "radar.png", "latency.png"} < {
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


def test_names_stay_text_in_every_kind_of_table():
    cells = [["name", "x"], ["=A1|<b>_50%", "-1.5"]]
    assert csv_table(cells).decode("utf-8-sig").splitlines()[1] == "'=A1|<b>_50%,-1.5"
    assert markdown_table(cells).splitlines()[2] == r"| =A1\|\<b\>\_50% | -1.5 |"
    assert r"=A1\textbar{}$<$b$>$\_50\% & -1.5" in latex_table(cells, "")
