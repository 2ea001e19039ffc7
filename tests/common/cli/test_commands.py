"""From a checkpoint onwards, through the commands that users type."""

import csv
import json
import re
import shutil

import cv2
import numpy as np
import pytest
import torch

from common.data.readers import read_dataset
from common.fonts import legible
from common.inference.network import Decoded
from common.inference.predictor import Predictor
from common.reports.gradcam import grad_cam
from common.store.checkpoint import Checkpoint, load_checkpoint
from common.store.experiment_files import load_experiment
from common.studies.costs import model_size
from ffmde.cem import Embedding
from ffmde.lohcs import LOHCS
from tests.helpers import ROOT, command, make, refusal


def read(path):
    return json.loads(path.read_text("utf-8"))


def evaluate(tmp_path, *words):
    assert command("evaluate", *words, "--json", tmp_path / "scores.json") == 0
    return read(tmp_path / "scores.json")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train --exp ppfs epoch=3", "Did you mean epochs"),
        ("train --exp ppfs epochs=many", "whole number"),
        ("train --exp ppfs scale=x", "one of n, s, m, l"),
        ("train --exp ppfs image_size=200", "multiple of 32"),
        ("train --exp ppfs lr=nan", "finite"),
        ("train --exp ppfs --data absent", "no data set"),
        ("train --exp ppfs --data=", "no data set"),
        ("train --exp ppfs device=cuda:99", "no GPU 99"),
        ("train --exp ppfs --resume", "no run to resume"),
        ("train --exp ppsf", "Did you mean ppfs"),
        ("evaluate --data .", "--weights or --detections"),
        ("predict --weights absent.pt a.jpg", "no checkpoint"),
        ("train --exp ppfs out=here", "no setting 'out'"),
        ("train --exp ppfs nms_iou=2", "from 0 to 1"),
        ("reproduce ppfs8", "Did you mean ppfs-8"),
    ],
)
def test_mistakes_end_in_a_line_that_names_the_cure(words, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(capsys, *words.split()) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("settings", [[], ["tile=64"]])
def test_predict_and_evaluate_give_the_same_detections(settings, trained, easy_data, tmp_path):
    weights = ["--weights", trained / "best.pt", *settings]
    scores = evaluate(tmp_path, *weights, "--save-detections", tmp_path / "found.json")
    assert evaluate(tmp_path, "--detections", tmp_path / "found.json", "--data", easy_data)["map"] == pytest.approx(
        scores["map"]
    )
    assert command("predict", *weights, easy_data / "images/val", "--out", tmp_path / "out") == 0
    thresholds = [own["threshold"] for own in scores["classes"].values()]
    expected = [
        [row["category_id"], row["score"], *row["bbox"][:2]]
        for row in read(tmp_path / "found.json")
        if row["score"] >= thresholds[row["category_id"]]
    ]
    entries = read(tmp_path / "out/predictions.json")
    predicted = [
        [own["category_id"], own["score"], *own["box"][:2]] for entry in entries for own in entry["detections"]
    ]
    assert len(expected) > 10
    np.testing.assert_allclose(predicted, expected, atol=0.006)
    relabelled = shutil.copytree(easy_data / "images/val", tmp_path / "again")
    shutil.copytree(tmp_path / "out/labels", relabelled, dirs_exist_ok=True)
    for record, entry in zip(read_dataset(relabelled).splits["train"], entries, strict=True):
        np.testing.assert_allclose(
            record.boxes, np.reshape([own["box"] for own in entry["detections"]], (-1, 4)), atol=0.01
        )


def test_evaluate_repeats_the_score_that_chose_the_checkpoint(trained, tmp_path):
    stored = load_checkpoint(trained / "best.pt").metrics
    assert evaluate(tmp_path, "--weights", trained / "best.pt", "device=cpu")["map"] == pytest.approx(
        stored["map"], abs=1e-9
    )


def test_a_folder_of_new_images_is_scored_whole(trained, easy_data, tmp_path):
    for kind in ("images", "labels"):
        shutil.copytree(easy_data / kind / "test", tmp_path / "new" / kind)
    data = make(tmp_path / "new", {"classes.txt": "dent\nhole\nrust"})
    assert evaluate(tmp_path, "--weights", trained / "best.pt", "--data", data)["images"] == 20
    good = make(tmp_path / "good", {"a.png": None, "b.png": None})
    assert evaluate(tmp_path, "--weights", trained / "best.pt", "--data", data, "--good", good)["images"] == 22


def test_settings_that_would_do_nothing_are_refused(trained, easy_data, capsys):
    words = ["--weights", trained / "best.pt", easy_data]
    assert "--calibrate" in refusal(capsys, "predict", *words, "required_recall=0.99")
    assert "--threshold 0.4" in refusal(capsys, "predict", *words, "threshold=0.4")
    assert "fixed in training" in refusal(capsys, "predict", *words, "fsf=false")
    assert "best.pt?" in refusal(capsys, "predict", "--weights", trained, easy_data)


def test_classes_are_matched_by_name(trained, easy_data, tmp_path, capsys):
    data = shutil.copytree(easy_data, tmp_path / "data")
    for path in data.glob("labels/*/*"):
        path.write_text(re.sub(r"(?m)^\d", lambda digit: str(2 - int(digit[0])), path.read_text()))
    make(data, {"data.yaml": "names: [Rust, HOLE, dent]"})
    weights = ["--weights", trained / "best.pt"]
    assert evaluate(tmp_path, *weights, "--data", data)["map"] == pytest.approx(evaluate(tmp_path, *weights)["map"])
    make(data, {"data.yaml": "names: [crack, hole, dent]"})
    assert "does not know crack" in refusal(capsys, "evaluate", *weights, "--data", data)


def test_a_required_recall_is_met_and_stored(trained, tmp_path):
    scores = evaluate(
        tmp_path, "--weights", trained / "best.pt", "required_recall=0.9", "--calibrate", tmp_path / "new.pt"
    )
    assert all(own["recall"] >= 0.9 for own in scores["classes"].values())
    assert Predictor.load(tmp_path / "new.pt").thresholds == [own["threshold"] for own in scores["classes"].values()]


def test_pictures_with_boxes_drawn_on_them_are_never_trained_on(trained, easy_data, tmp_path, capsys):
    assert command("predict", "--weights", trained / "best.pt", easy_data / "images/test", "--out", tmp_path / "a") == 0
    assert "predict's output" in refusal(capsys, "train", "--exp", "ppfs", "--data", tmp_path / "a")
    for kind in ("images", "labels"):
        shutil.copytree(tmp_path / "a" / kind, tmp_path / "copy" / kind)
    assert "drawn" in refusal(capsys, "train", "--exp", "ppfs", "--data", tmp_path / "copy")


def test_namesakes_videos_and_an_unreadable_file(trained, easy_data, tmp_path, capsys):
    image = cv2.imread(str(easy_data / "images/val/val_0001.jpg"))
    folder = make(
        tmp_path / "in", {"x/a.jpg": image, "y/a.jpg": image, "y/a.png": image, "bad.jpg": b"?", "bad.mp4": b"?"}
    )
    video = cv2.VideoWriter(str(folder / "v.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, image.shape[1::-1])
    for _ in range(5):
        video.write(image)
    video.release()
    out = tmp_path / "out"
    assert command("predict", "--weights", trained / "best.pt", folder, f"{folder}/*/*.jpg", "--out", out) == 1
    assert "bad.jpg" in capsys.readouterr().err and len(list(out.glob("images/*/*.jpg"))) == 3
    assert [bool(entry.get("error")) for entry in read(out / "predictions.json")] == [True] * 2 + [False] * 8
    assert cv2.VideoCapture(str(out / "images/v.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 5
    assert "never overwritten" in refusal(capsys, "predict", "--weights", trained / "best.pt", folder, "--out", out)


@pytest.mark.draws
def test_users_names_stay_text_in_pages_and_spreadsheets(trained, easy_data, tmp_path):
    names = ["=1+1", "<script>$\\x$", "锈蚀"]
    torch.save(torch.load(trained / "best.pt") | {"classes": names}, tmp_path / "odd.pt")
    data = make(shutil.copytree(easy_data, tmp_path / "data"), {"data.yaml": json.dumps({"names": names})})
    evaluate(tmp_path, "--weights", tmp_path / "odd.pt", "--data", data, "--report", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script>" not in page and "&lt;script&gt;" in page and "锈蚀" in page
    assert all(source.startswith("data:") for source in re.findall(r'src="([^"]*)', page))
    assert command("predict", "--weights", tmp_path / "odd.pt", data / "images/val", "--out", tmp_path / "out") == 0
    with (tmp_path / "out/predictions.csv").open(encoding="utf-8-sig") as file:
        assert {row["class"] for row in csv.DictReader(file)} - {""} == {"'=1+1", *names[1:]}


def test_a_name_that_no_font_has_gets_a_stand_in():
    assert legible("\U0010fffd A7", "class 2")[0] == "class 2 A7" and legible("Ржавчина", "class 2")[0] == "Ржавчина"


def without_repeats(model):
    """Tracing takes a second for every few layers, and many of FF-MDE's are alike."""
    del model.decoder.layers[2:]
    nodes = [module for module in model.modules() if isinstance(module, LOHCS)]
    for node in nodes[1:]:
        node.body = torch.nn.Identity()
    return model


@pytest.mark.parametrize("run", ["trained", "detr_run"])
def test_an_export_has_no_fft_and_stands_in_for_its_checkpoint(run, request, tmp_path, capsys, monkeypatch):
    onnx = pytest.importorskip("onnx")
    weights, exported = request.getfixturevalue(run) / "best.pt", tmp_path / "model.onnx"
    if run == "trained":
        request.getfixturevalue("traced_once")
    else:
        build_model = Checkpoint.build_model
        monkeypatch.setattr(Checkpoint, "build_model", lambda *words: without_repeats(build_model(*words)))
    assert command("export", "--weights", weights, "--out", exported) == 0
    graph = onnx.load(exported).graph
    assert not {"DFT", "STFT"} & {node.op_type for node in graph.node}
    left_factors = [node.input[0] for node in graph.node if node.op_type == "MatMul"]
    assert all(left_factors.count(tensor.name) <= 1 for tensor in graph.initializer)  # for OpenCV 4
    assert str(ROOT).encode() not in exported.read_bytes()
    original = evaluate(tmp_path, "--weights", weights, "precision=fp32", "device=cpu")
    scores = evaluate(tmp_path, "--weights", exported, "--data", load_checkpoint(weights).data.data, "precision=fp32")
    assert scores["map50"] == pytest.approx(original["map50"], abs=1e-3)
    assert Predictor.load(exported).thresholds == Predictor.load(weights).thresholds
    assert "Export it again" in refusal(capsys, "evaluate", "--weights", exported, "image_size=256")
    if run == "trained" and (torch.__version__ >= "2.14" or cv2.getVersionMajor() > 4):
        image = np.random.default_rng(0).random((1, 3, 96, 96), np.float32)
        opencv, runtime = cv2.dnn.readNetFromONNX(str(exported)), pytest.importorskip("onnxruntime")
        opencv.setInput(image)
        expected = runtime.InferenceSession(exported).run(None, {"images": image})
        for theirs, ours in zip(opencv.forward(["boxes", "scores"]), expected):
            np.testing.assert_allclose(theirs, ours, atol=1e-2)


def test_an_unstable_model_is_blamed_and_not_the_libraries(trained, tmp_path, capsys, monkeypatch):
    pytest.importorskip("onnxruntime")

    def magnify_rounding(self, images):
        return (1e6 * images.cumsum(-1)).sin().reshape(images.shape[0], -1, 8).split(4, -1)

    monkeypatch.setattr(Decoded, "forward", magnify_rounding)
    words = ["--weights", trained / "best.pt", "--out", tmp_path / "a.onnx"]
    assert "numerically unstable" in refusal(capsys, "export", *words) and not list(tmp_path.iterdir())


def test_cem_exports_exactly_at_an_awkward_size():
    runtime = pytest.importorskip("onnxruntime")
    embedding, x = Embedding(4, grid=16).eval(), torch.randn(1, 4, 28, 14)
    exported = torch.onnx.export(embedding, (x,), input_names=["x"], dynamo=True, verbose=False).model_proto
    (theirs,) = runtime.InferenceSession(exported.SerializeToString()).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(theirs, embedding(x).detach().numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("run", "own"), [("trained", {"spectral-masks", "gates", "edges"}), ("detr_run", {"receptive-field"})]
)
def test_explain_draws_each_papers_figures(run, own, request, easy_data, tmp_path):
    weights = request.getfixturevalue(run) / "best.pt"
    assert command("explain", "--weights", weights, easy_data / "images/val", "--out", tmp_path) == 0
    assert {path.stem for path in tmp_path.glob("*.png")} == own | {"grad-cam"}


def test_grad_cam_peaks_at_the_defect(trained, easy_data):
    model, inside = load_checkpoint(trained / "best.pt").build_model(), []
    for record in (record for record in read_dataset(easy_data).splits["val"] if len(record.labels) == 1):
        image = cv2.copyMakeBorder(cv2.imread(str(record.path)), 8, 8, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
        heat = grad_cam(model, torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1) / 255)[0]
        (y, x), (x0, y0, x1, y1) = divmod(int(heat.argmax()), 96), record.boxes[0]
        inside.append(x0 - 4 <= x <= x1 + 4 and y0 - 4 <= y - 8 <= y1 + 4)
    assert np.mean(inside) > 0.6


def test_benchmark_gives_the_promised_keys(tmp_path):
    parts = "size,latency,throughput,step,loader,modules"
    words = [
        "--exp",
        "ppfs",
        "--only",
        parts,
        "--seconds",
        0,
        "--json",
        tmp_path / "b.json",
        "image_size=64",
        "batch_size=2",
    ]
    assert command("benchmark", *words) == 0
    figures = read(tmp_path / "b.json")
    assert figures["parameters"] == 9_810_068
    assert min(figures[key] for key in ("latency_ms", "train_images_per_s", "loader_images_per_s")) > 0
    assert 0 < figures["modules"]["FSF"]["share"] < figures["modules"]["neck"]["share"] < 1


def test_the_multiply_adds_are_those_of_the_layers():
    model, counted = load_experiment("yolov8s").build_model(3).eval(), []  # convolutions only, so they can be added up
    figures = model_size(model, (64, 96))
    for conv in (module for module in model.modules() if isinstance(module, torch.nn.Conv2d)):
        conv.register_forward_hook(lambda conv, _, out: counted.append(out.numel() * conv.weight[0].numel()))
    model(torch.zeros(1, 3, 64, 96))
    assert (figures["multiply_adds"], figures["flops"]) == (sum(counted), 2 * sum(counted))
    # With attention's products: 10.6 G in convolutions, as the paper has it, and 1.0 G more.
    assert model_size(load_experiment("yolo12s").build_model(3), (640, 640))["multiply_adds"] == pytest.approx(
        11.6e9, abs=1e8
    )


def test_nms_iou_can_be_changed_for_either_detector(trained, detr_run, easy_data):
    def found(run, **settings):
        return sum(
            len(one.boxes) for one in Predictor.load(run / "best.pt", **settings)(easy_data / "images/test", 0.002)
        )

    assert found(trained, nms_iou=0.1) < found(trained) == found(trained, nms_iou=0.7) < found(trained, nms_iou=1)
    assert found(detr_run, nms_iou=0.01) < found(detr_run)


def test_ultralytics_weights_score_as_they_did_there(real_data, tmp_path):
    scores = evaluate(
        tmp_path, "--weights", real_data("peer-yolo12n-neu.pt"), "--data", real_data("NEU-DET"), "image_size=224"
    )
    assert scores["map50"] == pytest.approx(0.581, abs=0.01)
