"""An export in each run-time that can be installed, and the choice among them."""

import ctypes
import gc
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from common.errors import UserError
from common.inference import Predictor, engines, evaluate, export
from common.inference.engines import engines_for, onnx_runtime, open_vino
from common.inference.engines.onnx_runtime import CPU, CUDA, TENSORRT
from common.inference.loading import open_network
from common.inference.network import HalfPrecision
from common.runtime import Runtime
from common.settings import RuntimeSettings
from tests.helpers import ROOT, command, refusal

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
needs_openvino = pytest.mark.skipif(not engines.find_spec("openvino"), reason="needs OpenVINO")


@pytest.fixture
def exported(trained, made_once, traced_once):
    return made_once("plain-export", lambda folder: export(trained / "best.pt", folder / "a.onnx")) / "a.onnx"


def panels(easy_data, count):
    paths = sorted(easy_data.glob("images/val/*"))[:count]
    return torch.from_numpy(np.stack([cv2.resize(cv2.imread(str(path)), (96, 96)) for path in paths]))


@pytest.mark.parametrize(
    "settings",
    [
        {"engine": "onnxruntime", "device": "cpu"},
        pytest.param({"engine": "openvino"}, marks=needs_openvino),
        pytest.param({"engine": "onnxruntime", "device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param({"engine": "tensorrt"}, marks=pytest.mark.gpu),
    ],
    ids=lambda settings: "-".join(settings.values()),
)
def test_each_engine_computes_what_pytorch_does(settings, exported, trained, easy_data):
    on_gpu = settings.get("device") == "cuda" or settings["engine"] == "tensorrt"
    if on_gpu and not (onnx_runtime.has_tensorrt() if settings["engine"] == "tensorrt" else onnx_runtime.has_cuda()):
        pytest.skip("needs that provider")
    ours = open_network(trained / "best.pt", None, {"precision": "fp32", "device": "cpu"}).network
    theirs = open_network(exported, None, settings | {"precision": "fp32"})
    assert (theirs.engine.name, theirs.engine.runtime.on_gpu) == (settings["engine"], on_gpu)
    earlier = []
    for count in (1, 5, 2):
        pixels = panels(easy_data, count)
        earlier.append((theirs.network(pixels), ours(pixels)))
    for (boxes, scores), (our_boxes, our_scores) in earlier:  # a later call must not write over an earlier answer
        torch.testing.assert_close(boxes, our_boxes, atol=0.5 if on_gpu else 0.01, rtol=0)
        torch.testing.assert_close(scores, our_scores, atol=1e-2 if on_gpu else 1e-4, rtol=0)


@needs_openvino
def test_openvino_is_chosen_and_keeps_the_verdicts_of_fp32(exported, trained, easy_data):
    loaded = open_network(exported, None, {"device": "cpu"})
    assert loaded.engine.name == "openvino"
    assert isinstance(loaded.network, HalfPrecision) == torch.cpu._is_avx512_bf16_supported()
    exact = list(Predictor.load(trained / "best.pt", precision="fp32", device="cpu")(easy_data / "images/val"))
    fast = Predictor.load(exported, device="cpu")
    for part in [each for each in exact if len(each.scores)][:8]:  # a threshold just either side of its best score
        verdicts = [next(fast(part.frame.path, float(part.scores[0]) + step)).verdict for step in (-3e-4, 3e-4)]
        assert verdicts == ["fail", "pass"]


@needs_openvino
@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux")
def test_dropping_models_leaves_signals_a_stack(exported):
    """Or the next one, such as that of a loader's worker ending, kills the process."""

    def signal_stack():
        stack = (ctypes.c_size_t * 3)()
        assert ctypes.CDLL(None).sigaltstack(None, stack) == 0
        return stack[0]

    first = Predictor.load(exported, engine="openvino")
    in_use = signal_stack()
    second = Predictor.load(exported, engine="openvino")
    assert signal_stack() == in_use
    del first, second
    gc.collect()
    assert signal_stack() == in_use


@needs_openvino
def test_what_openvino_cannot_run_goes_to_onnx_runtime(exported, monkeypatch):
    def refuse(model):
        raise RuntimeError("No conversion rule found for operations: Mine-18")

    monkeypatch.setattr(open_vino, "_for_one_image", refuse)
    with pytest.warns(UserWarning, match="slower engine.*Mine-18"):
        assert open_network(exported, None, {"device": "cpu"}).engine.name == "onnxruntime"
    with pytest.raises(UserError, match="Mine-18"):
        Predictor.load(exported, engine="openvino")


@pytest.fixture
def machine(monkeypatch):
    """Pretends to have these packages, and a GPU if that is named too."""

    def install(*parts):
        providers = [TENSORRT, CUDA, CPU] if "onnxruntime-gpu" in parts else [CPU]
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
        for module in (engines, onnx_runtime):
            monkeypatch.setattr(module, "find_spec", lambda name: name in parts or None)

        def choose(settings):
            device = torch.device("cuda:0" if "gpu" in parts and settings.device != "cpu" else "cpu")
            return Runtime(device, "bf16" if settings.precision == "auto" else settings.precision)

        monkeypatch.setattr(Runtime, "choose", choose)

    return install


EVERYTHING = "gpu onnxruntime-gpu tensorrt openvino"


@pytest.mark.parametrize(
    ("parts", "asked", "settings", "kind", "expected"),
    [
        ("", "auto", {}, {}, "onnxruntime cpu fp32"),
        ("openvino", "auto", {}, {}, "openvino cpu bf16"),
        ("openvino", "auto", {"precision": "fp32"}, {}, "openvino cpu fp32"),
        ("openvino", "onnxruntime", {}, {}, "onnxruntime cpu fp32"),
        ("openvino onnxruntime-gpu tensorrt", "auto", {}, {}, "openvino cpu bf16"),
        ("gpu onnxruntime-gpu openvino", "auto", {}, {}, "onnxruntime cuda fp32"),
        (EVERYTHING, "auto", {}, {}, "tensorrt cuda fp32"),
        (EVERYTHING, "auto", {"precision": "fp16"}, {}, "tensorrt cuda fp16"),
        (EVERYTHING, "auto", {"device": "cpu"}, {}, "openvino cpu bf16"),
        (EVERYTHING, "openvino", {}, {}, "openvino cpu bf16"),
        (EVERYTHING, "auto", {}, {"int8": True}, "openvino cpu bf16"),
        (EVERYTHING, "auto", {}, {"end_to_end": True}, "onnxruntime cuda fp32"),
    ],
)
def test_the_best_that_is_installed_is_chosen(machine, parts, asked, settings, kind, expected):
    machine(*parts.split())
    engine = engines_for(asked, RuntimeSettings(**settings), **kind)[0]
    assert f"{engine.name} {engine.runtime.device.type} {engine.runtime.precision}" == expected


def test_what_is_asked_for_but_missing_is_named(machine, trained):
    machine()
    for asked, cure in (("openvino", "pip install openvino"), ("tensorrt", "onnxruntime-gpu and tensorrt")):
        with pytest.raises(UserError, match=cure):
            engines_for(asked, RuntimeSettings())
    with pytest.raises(UserError, match="Export it first"):
        Predictor.load(trained / "best.pt", engine="openvino")
    machine("gpu")
    with pytest.warns(UserWarning, match="install onnxruntime-gpu"):
        assert not engines_for("auto", RuntimeSettings(device="cuda"))[0].runtime.on_gpu


@pytest.mark.skipif(onnx_runtime.has_cuda(), reason="needs a provider that is listed but does not start")
def test_a_provider_that_does_not_start_is_never_reported_as_the_engine(machine, exported):
    machine("gpu", "onnxruntime-gpu", "tensorrt")
    with pytest.warns(UserWarning, match="slower engine"):
        engine = open_network(exported, None, {}).engine
    assert (engine.name, engine.runtime.on_gpu) == ("onnxruntime", False)
    with pytest.raises(UserError, match=CUDA):
        Predictor.load(exported, engine="onnxruntime", device="cuda")


def test_models_that_differ_only_in_weights_never_share_a_tensorrt_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace())
    monkeypatch.setattr(onnx_runtime, "_start", lambda content, providers: dict(providers))
    runtime = Runtime(torch.device("cuda:1"), "fp32")
    first, second = (onnx_runtime.start_tensorrt(content, runtime) for content in (b"weights 1", b"weights 2"))
    assert first[TENSORRT]["trt_engine_cache_path"] != second[TENSORRT]["trt_engine_cache_path"]
    assert first[TENSORRT]["device_id"] == first[CUDA]["device_id"] == 1


def test_another_tools_metadata_is_passed_over(exported, easy_data, tmp_path):
    marked = onnx.load(exported)
    marked.metadata_props.add(key="onnx.infer", value="onnxruntime.quant")
    onnx.save(marked, tmp_path / "marked.onnx")
    assert evaluate(tmp_path / "marked.onnx", easy_data).metrics == evaluate(exported, easy_data).metrics


def test_no_run_time_reports_home(exported, easy_data, tmp_path):
    """Each first writes an identifier under the home folder. Both keep quiet by themselves where CI is set."""
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT)}
    script = (
        "import sys; from common.inference import Predictor\n"
        "for engine in 'auto', 'onnxruntime': next(Predictor.load(sys.argv[1], engine=engine)(sys.argv[2]))\n"
        "assert not sys.modules.get('openvino_telemetry')"
    )
    subprocess.run([sys.executable, "-c", script, exported, easy_data / "images/test"], env=environment, check=True)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_benchmark_times_a_checkpoint_and_an_export(exported, trained, easy_data, tmp_path, capsys):
    def figures(weights, *words):
        words = ["--weights", weights, "--seconds", 0, "--json", tmp_path / "b.json", "batch_size=4", *words]
        assert command("benchmark", *words) == 0
        return json.loads((tmp_path / "b.json").read_text("utf-8"))

    of_checkpoint = figures(trained / "best.pt", "--only", "size,latency")
    assert of_checkpoint["engine"] == "PyTorch" and of_checkpoint["parameters"] > 0 < of_checkpoint["latency_ms"]
    of_export = figures(exported, "engine=onnxruntime", "--data", easy_data)
    assert (of_export["engine"], of_export["image_size"]) == ("ONNX Runtime", [96, 96])
    assert of_export["parameters"] == of_checkpoint["parameters"]
    assert min(of_export[key] for key in ("file_mb", "latency_ms", "inference_images_per_s", "files_per_s")) > 0
    assert "size,latency,throughput,files" in refusal(capsys, "benchmark", "--weights", exported, "--only", "step")
    assert "--exp or --weights" in refusal(capsys, "benchmark")
