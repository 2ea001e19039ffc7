import csv
import html
import re
import shlex
import shutil

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

from common.data.images import read_image
from common.data.readers import read_dataset
from common.data.records import Record
from common.inference import Predictor, evaluate
from common.reports.closeups import SIDE, closeup
from common.reports.gradcam import grad_cam
from common.store.checkpoint import load_checkpoint
from common.training import train
from tests.helpers import command, make, photo, read_json, tiny


def test_evaluate_and_every_output_of_predict_give_the_same_verdicts(trained, easy_data, tmp_path):
    words = ["--weights", trained / "best.pt", "--threshold", 0.3]
    assert command("predict", *words, easy_data / "images/val", "--out", tmp_path / "out") == 0
    assert command("evaluate", *words, "--json", tmp_path / "scores.json") == 0
    entries, parts = read_json(tmp_path / "out/predictions.json"), read_json(tmp_path / "scores.json")["inspection"]
    verdicts = {entry["file"]: entry["verdict"] for entry in entries}
    rejected = parts["caught_parts"] + parts["rejected_by_luck"] + parts["falsely_rejected_parts"]
    assert 0 < list(verdicts.values()).count("fail") == rejected < 40
    rows = csv.DictReader((tmp_path / "out/predictions.csv").open(encoding="utf-8-sig"))
    assert {row["file"]: row["verdict"] for row in rows} == verdicts
    for entry, path in zip(entries, sorted(tmp_path.glob("out/images/*"))):
        red, green, _ = np.median(read_image(path)[-12:, -24:], (0, 1))
        assert (red > green) == (entry["verdict"] == "fail") == bool(entry["detections"])


def test_a_wish_replaces_the_stored_one_and_is_kept(trained, tmp_path, capsys):
    mild = evaluate(trained / "best.pt", max_false_rejects=0, calibrate=tmp_path / "mild.pt")
    assert mild.metrics["inspection"]["falsely_rejected"] == 0
    strict = evaluate(tmp_path / "mild.pt", min_caught=1)
    assert strict.metrics["inspection"]["caught"] == 1
    assert command("evaluate", "--weights", tmp_path / "mild.pt") == 0
    assert "You asked for at most 0% false rejects" in capsys.readouterr().out
    evaluate(trained / "best.pt", threshold=0.4, calibrate=tmp_path / "own.pt")
    assert Predictor.load(tmp_path / "own.pt").thresholds == [0.4] * 3
    assert evaluate(tmp_path / "mild.pt", threshold=0.4).wishes == mild.wishes


@pytest.mark.filterwarnings("ignore:.* fell from")
def test_a_run_meets_its_wish_and_knows_its_backgrounds_and_what_its_start_trained_on(trained, easy_data, tmp_path):
    data = shutil.copytree(easy_data, tmp_path / "data", ignore=shutil.ignore_patterns("train_00[2-9]*", "train_01*"))
    for kind, suffix in (("images", "jpg"), ("labels", "txt")):
        shutil.copy(easy_data / kind / f"train/train_0100.{suffix}", data / kind / "val")
    good = make(tmp_path / "good", {f"{seed}.png": photo(seed) for seed in range(3)})
    experiment = tiny("ppfs", "image_size=96", "epochs=1", "lr=1e-5", "warmup_bias_lr=0", "max_false_rejects=0")
    run = train(experiment, data, out=tmp_path / "run", weights=trained / "best.pt", backgrounds=good)
    metrics = evaluate(run.best).metrics
    assert metrics["inspection"]["falsely_rejected"] == 0 and metrics["leaked"] == 1 and "unseen_map50" in run.metrics
    assert evaluate(run.best, good=good).metrics["leaked"] == 4


@pytest.mark.parametrize("kind", ["labelme", "coco"])
def test_prelabels_are_read_back_beside_untouched_images(kind, trained, easy_data, tmp_path):
    paths = sorted(easy_data.glob("images/test/*"))
    folder = make(tmp_path / "in", {f"{'ab'[n % 2]}/é{n // 2}.jpg": path.read_bytes() for n, path in enumerate(paths)})
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.open(paths[1]).rotate(90, expand=True).save(folder / "turned.jpg", exif=turned)
    assert command("predict", "--weights", trained / "best.pt", folder, "--out", tmp_path / "out", "--save", kind) == 0

    dataset = read_dataset(tmp_path / "out" / kind)
    records = sorted(dataset.all_records(), key=lambda record: record.path)
    predictions = sorted(Predictor.load(trained / "best.pt")(folder), key=lambda found: found.frame.path)
    assert len(records) == 21 and not [problem for problem in dataset.problems if problem.fatal]
    for record, found in zip(records, predictions):
        np.testing.assert_array_equal(read_image(record.path), found.image)
        np.testing.assert_allclose(record.boxes, found.boxes, atol=0.011)
        assert [dataset.classes[label] for label in record.labels] == found.names
    assert records[0].path.read_bytes() == predictions[0].frame.path.read_bytes()
    if kind == "coco":
        coco = COCO(tmp_path / "out/coco/annotations/instances_default.json")
        assert len(coco.anns) == sum(len(found.names) for found in predictions) > 15


def test_a_closeup_enlarges_a_small_defect_and_draws_nothing_on_it(tmp_path):
    image = np.full((600, 600, 3), 200, np.uint8)
    image[300:308, 20:28] = 0
    record = Record.of(make(tmp_path, {"a.png": image}) / "a.png", (600, 600), [(20, 300, 28, 308)], [0])
    picture = closeup(record, record.boxes, record.boxes[0])
    middle = picture[SIDE // 2 - 24 : SIDE // 2 + 24, SIDE // 2 - 24 : SIDE // 2 + 24]
    assert (middle == middle[..., :1]).all() and middle.mean() < 20 and (picture != picture[..., :1]).any()


def test_grad_cam_leaves_a_good_part_dark(trained, easy_data):
    model = load_checkpoint(trained / "best.pt").build_model()
    peaks = {True: [], False: []}
    for record in read_dataset(easy_data).splits["test"]:
        image = torch.from_numpy(cv2.resize(read_image(record.path), (96, 96))).permute(2, 0, 1) / 255
        peaks[bool(len(record.labels))].append(grad_cam(model, image)[0].max().item())
    assert np.median(peaks[False]) < np.median(peaks[True]) / 3


def test_half_precision_never_tips_a_verdict(trained, easy_data):
    half, full = (Predictor.load(trained / "best.pt", precision=precision) for precision in ("bf16", "fp32"))
    for path in sorted(easy_data.glob("images/test/*"))[:6]:
        best = float(next(full(path, 0)).scores[0])
        assert [next(half(path, best + change)).verdict for change in (-1e-4, 1e-4)] == ["fail", "pass"]


def test_the_reports_commands_run_as_they_are_printed(trained, tmp_path):
    weights = shutil.copy(trained / "best.pt", tmp_path / "my model.pt")
    assert command("evaluate", "--weights", weights, "--report", tmp_path / "report.html") == 0
    printed = re.findall("<pre>(.*?)</pre>", (tmp_path / "report.html").read_text("utf-8"))
    commands = [shlex.split(html.unescape(line)) for line in printed]
    assert commands[0][-2:] == ["--split", "test"]
    assert [command(*words[1:]) for words in commands] == [0] * len(commands)
