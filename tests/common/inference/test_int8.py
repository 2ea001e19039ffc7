import copy
import shutil

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from common.data.records import Record
from common.inference import Predictor, evaluate, export, exporting, quantising
from common.inference.agreement import int8_losses
from common.inference.engines import find_spec
from common.inference.engines.onnx_runtime import as_input, start_session
from common.inference.network import Decoded
from common.inference.onnx import trace
from common.inference.predictor import View
from common.inference.quantising import calibration_views
from common.settings import Preprocessing, Wishes
from tests.helpers import command, refusal, tiny

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO")


@pytest.fixture
def few_views(monkeypatch):
    monkeypatch.setattr(quantising, "VIEWS", 24)


def kernels(model, data_type):
    tensors = [tensor for tensor in model.graph.initializer if len(tensor.dims) == 4 and tensor.data_type == data_type]
    return {tensor.name.rpartition("/")[2] for tensor in tensors}  # an end-to-end file prefixes its parts' names


@pytest.mark.parametrize(
    ("engine", "end_to_end"),
    [("onnxruntime", False), ("onnxruntime", True), pytest.param("openvino", False, marks=needs_openvino)],
)
def test_the_file_is_small_and_scores_as_reported(
    engine, end_to_end, trained, easy_data, tmp_path, traced_once, few_views, monkeypatch
):
    monkeypatch.setattr("common.inference.agreement.MOST_MAP50_LOST", 0.05)  # one defect in these 40 images is more
    read = []
    monkeypatch.setattr(
        exporting, "calibration_views", lambda *words: read.extend(words[0]) or calibration_views(*words)
    )
    weights = shutil.copy(trained / "best.pt", tmp_path)
    exported = export(weights, int8=True, end_to_end=end_to_end, engine=engine, precision="fp32", device="cpu")
    assert exported.path == tmp_path / ("best-end-to-end-int8.onnx" if end_to_end else "best-int8.onnx")
    assert {record.path.parent.name for record in read} == {"train"} and len(exported.agreement.differences) < 4

    in_float = evaluate(weights, precision="fp32").metrics["map50"]
    assert in_float > 0.5 and exported.int8.in_float == pytest.approx(in_float, abs=2e-3)
    if not end_to_end:  # which shows nothing below its thresholds
        in_int8 = evaluate(exported.path, easy_data, engine=engine, precision="fp32", device="cpu").metrics["map50"]
        assert exported.int8.in_int8 == pytest.approx(in_int8, abs=2e-3)
    assert Predictor.load(exported.path, engine="onnxruntime").thresholds == Predictor.load(weights).thresholds
    assert str(tmp_path.parent).encode() not in exported.path.read_bytes()

    model = onnx.load(exported.path)
    in_float, rounded = kernels(model, onnx.TensorProto.FLOAT), kernels(model, onnx.TensorProto.INT8)
    assert len(rounded) > len(in_float)
    assert {f"model.head.{kind}_branches.{level}.2.weight" for kind in ("box", "class") for level in (0, 1)} <= in_float


def test_a_file_that_loses_accuracy_is_not_written(trained, tmp_path, capsys, traced_once, monkeypatch):
    def blinded(network, *_, **__):
        network = copy.deepcopy(network)
        first = next(node for node in network.graph.node if node.op_type == "Conv")
        kernel = next(tensor for tensor in network.graph.initializer if tensor.name == first.input[1])
        kernel.raw_data = bytes(len(kernel.raw_data))
        return network

    monkeypatch.setattr(exporting, "quantise", blinded)
    (tmp_path / "a.onnx").write_bytes(b"an earlier export")
    words = ["--weights", trained / "best.pt", "--int8", "--out", tmp_path / "a.onnx", "engine=onnxruntime"]
    assert "mAP50 falls from" in refusal(capsys, "export", *words)
    assert (tmp_path / "a.onnx").read_bytes() == b"an earlier export"


def test_data_that_has_moved_is_asked_for(trained, easy_data, tmp_path, capsys, exports_quickly):
    stored = torch.load(trained / "best.pt")
    stored["experiment"]["settings"]["data"] = str(tmp_path / "gone")
    torch.save(stored, tmp_path / "best.pt")
    assert "name them with --data" in refusal(capsys, "export", "--weights", tmp_path / "best.pt", "--int8")
    assert command("export", "--weights", tmp_path / "best.pt", "--data", easy_data) == 0
    assert "all 40 validation images" in capsys.readouterr().out


def metrics(map50=0.8, falsely_rejected=0.0, caught=0.9, recall=0.7):
    inspection = {"falsely_rejected": falsely_rejected, "caught": caught}
    return {"map50": map50, "inspection": inspection, "classes": {"dent": {"recall": recall}, "rare": {"recall": None}}}


@pytest.mark.parametrize(
    ("wishes", "before", "after", "named"),
    [
        ({}, {}, {"map50": 0.796, "falsely_rejected": 0.5, "caught": 0.1, "recall": 0.1}, None),
        ({}, {}, {"map50": 0.794}, "from 80.00 to 79.40"),
        ({"max_false_rejects": 0.02}, {}, {"falsely_rejected": 0.02}, None),
        ({"max_false_rejects": 0.02}, {}, {"falsely_rejected": 0.03}, "max_false_rejects=0.02"),
        ({"max_false_rejects": 0.0}, {}, {"falsely_rejected": 0.01}, "max_false_rejects=0"),
        ({"max_false_rejects": 0.02}, {"falsely_rejected": None}, {"falsely_rejected": None}, None),
        ({"min_caught": 0.85}, {}, {"caught": 0.85}, None),
        ({"min_caught": 0.85}, {}, {"caught": 0.84}, "from 90.0% to 84.0%"),
        ({"min_caught": 0.99}, {}, {}, None),  # it was out of reach before
        ({"min_caught": 0.99}, {}, {"caught": 0.89}, "min_caught=0.99"),
        ({"required_recall": 0.7}, {}, {"recall": 0.69}, "recall of dent"),
    ],
)
def test_what_8_bits_may_cost(wishes, before, after, named):
    losses = int8_losses(metrics(**before), metrics(**after), Wishes(**wishes))
    assert [named in loss for loss in losses] == ([True] if named else [])


def test_calibration_sees_the_defects_among_many_good_parts_and_tiles(tmp_path, few_views):
    image = np.zeros((128, 256, 3), np.uint8)
    cv2.imwrite(str(tmp_path / "good.png"), image)
    image[100:110, 200:210] = 255
    cv2.imwrite(str(tmp_path / "bad.png"), image)
    good = Record.of(tmp_path / "good.png", (128, 256), np.zeros((0, 4)), np.zeros(0, int))
    bad = Record.of(tmp_path / "bad.png", (128, 256), np.array([[200, 100, 210, 110]]), np.array([0]))
    views = calibration_views([good] * 500 + [bad] * 10, Preprocessing(image_size=64, tile=64))
    assert len(views) == 24 and sum(view.pixels.max() == 255 for view in views) == 10


def test_calibration_sees_a_long_scratch_in_every_tile_that_it_crosses(tmp_path, few_views):
    image = np.zeros((256, 256, 3), np.uint8)
    image[4:8] = 255
    cv2.imwrite(str(tmp_path / "bad.png"), image)
    scratched = Record.of(tmp_path / "bad.png", (256, 256), np.array([[0, 4, 256, 8]]), np.array([0]))
    views = calibration_views([scratched] * 6, Preprocessing(image_size=64, tile=64))
    assert len(views) == 24 and all(view.pixels.max() == 255 for view in views)


@pytest.mark.parametrize("for_openvino", [True, False])
def test_rounding_leaves_the_mean_of_each_channel_where_it_was(for_openvino, monkeypatch):
    convolutions = nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 16, 3, stride=2, padding=1, groups=2)
    model = nn.Sequential(*convolutions).eval().requires_grad_(False)
    model[0].bias[0], model[2].weight[:, 0, 1, 1] = -9, 1  # a large weight on a dead channel makes the steps coarse
    pixels = torch.randint(256, (16, 32, 32, 3), dtype=torch.uint8)
    views = [View(image.numpy(), (0, 0, 32, 32), (0, 0, 32, 32)) for image in pixels]
    network = trace(model, (as_input(pixels),), ({0: torch.export.Dim("batch")},), input_names=["images"])
    last = [node.name for node in network.graph.node if node.op_type == "Conv"][1:]
    monkeypatch.setattr(quantising, "_convolutions_to_quantise", lambda *_: last)

    def shift():
        session = start_session(quantising.quantise(network, model, views, for_openvino).SerializeToString())
        (rounded,) = session.run(None, {"images": as_input(pixels).numpy()})
        return (torch.from_numpy(rounded) - model(as_input(pixels))).mean((0, 2, 3)).norm()

    corrected = shift()
    monkeypatch.setattr(quantising, "correct_biases", lambda *_: None)
    assert corrected < shift() / 10


def test_detrs_decoder_stays_in_floating_point():
    decoded = Decoded(tiny("rtdetr_r18").build_model(3))
    weights = {name: tensor for name, tensor in decoded.named_parameters() if tensor.ndim == 4}
    nodes = [onnx.helper.make_node("Conv", ["x", name], ["y"], name=name) for name in weights]
    tensors = [onnx.TensorProto(name=name, dims=tensor.shape) for name, tensor in weights.items()]
    network = onnx.helper.make_model(onnx.helper.make_graph(nodes, "", [], [], tensors))
    left = set(weights) - set(quantising._convolutions_to_quantise(network, decoded))
    assert left == {next(iter(weights)), *(f"model.decoder.projections.{level}.conv.weight" for level in range(3))}
