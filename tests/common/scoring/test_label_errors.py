import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from common.data.records import Detections, Record
from common.scoring.label_errors import find_label_errors
from tests.helpers import command


@pytest.mark.parametrize("seed", range(5))
def test_a_detector_that_knows_the_truth_ranks_each_planted_error_first_and_names_its_kind(seed):
    random = np.random.default_rng(seed)
    records, detections = [], []
    for image in range(40):
        low = np.array([[10, 10], [110, 110]]) + random.uniform(0, 20, (2, 2))
        boxes, labels = np.hstack([low, low + random.uniform(20, 40, (2, 2))]), random.integers(3, size=2)
        detections.append(Detections(boxes + random.normal(0, 1, (2, 4)), random.uniform(0.5, 0.9, 2), labels.copy()))
        if image == 0:
            boxes, labels = boxes[1:], labels[1:]
        elif image == 1:
            boxes, labels = np.vstack([boxes, (10, 150, 40, 190)]), [*labels, 0]
        elif image == 2:
            labels[0] = (labels[0] + 1) % 3
        elif image == 3:
            boxes[0] += (-10, -10, 20, 20)
        records.append(Record.of(Path("a"), (200, 200), boxes, labels))
    suspects = {(each.image, each.kind, each.label) for each in find_label_errors(records, detections, 3)}
    assert suspects == {(0, "missing", None), (1, "spurious", 2), (2, "wrong class", 0), (3, "loose", 0)}


def test_a_deleted_label_is_listed_and_the_data_is_left_alone(trained, easy_data, tmp_path):
    data = shutil.copytree(easy_data, tmp_path / "data")
    emptied = [path for path in sorted(data.glob("labels/val/*")) if path.read_text()][:3]
    for path in emptied:
        path.write_text("")
    before = sorted(data.rglob("*"))
    assert command("evaluate", "--weights", trained / "best.pt", "--data", data, "--label-errors", tmp_path / "a") == 0
    rows = list(csv.DictReader((tmp_path / "a/label-errors.csv").open(encoding="utf-8-sig")))
    missing = {Path(row["file"]).stem for row in rows[:12] if row["kind"] == "missing"}
    assert len(missing & {path.stem for path in emptied}) >= 2 and sorted(data.rglob("*")) == before
    assert (tmp_path / "a/label-errors.html").read_text().count("<figure>") == len(rows)
