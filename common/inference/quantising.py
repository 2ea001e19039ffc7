"""`export --int8`: convolutions in 8 bits, with ranges taken from training images.

The rest stays in floating point: attention's products, FSF's transforms, the decoding, and a model's `precise_modules`.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from random import Random
from types import SimpleNamespace
from typing import Any

import torch

from common.data.images import map_ahead, read_image
from common.data.records import Record
from common.data.tiles import boxes_in, tile_windows
from common.errors import UserError
from common.inference.bias_correction import correct_biases
from common.inference.engines.onnx_runtime import as_input
from common.inference.network import Decoded
from common.inference.predictor import View
from common.settings import Preprocessing

VIEWS = 128  # images or tiles
DEFECTIVE_SHARE = 0.75  # of them, where there are that many: a range that has seen no defect would clip the next one
MEANS_EVERY = 4  # views: a mean settles sooner than a range does
FEWEST_CHANNELS = 8  # that an output reads; the first layer and depthwise ones would lose accuracy and gain no time


def quantise(network: Any, decoded: Decoded, views: Sequence[View], for_openvino: bool) -> Any:
    """`network` is the ONNX model that was traced from `decoded`. The result is for a CPU."""
    import onnx
    from onnxruntime import quantization

    feeds = ({"images": _as_batch(view).numpy()} for view in views)
    convolutions = _convolutions_to_quantise(network, decoded)
    # OpenVINO joins a convolution, its activation and the next rounding in one pass. ONNX Runtime has an integer
    # convolution only if the output is rounded too.
    options = {"OpTypesToExcludeOutputQuantization": ["Conv"], "QuantizeBias": False} if for_openvino else {}
    with tempfile.TemporaryDirectory() as scratch:
        before, after = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        marked = onnx.ModelProto.FromString(network.SerializeToString())
        quantization.quant_utils.add_pre_process_metadata(marked)  # the exporter has simplified it already
        correct_biases(marked, decoded, convolutions, map(_as_batch, views[::MEANS_EVERY]))
        onnx.save(marked, before)
        quantization.quantize_static(
            before,
            after,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv"],
            nodes_to_quantize=convolutions,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # with all 8 bits in the weights, sums overflow on a CPU without VNNI
            extra_options=options,
        )
        quantised = onnx.load(after)
    del quantised.metadata_props[:]
    return quantised


def calibration_views(records: Sequence[Record], settings: Preprocessing) -> list[View]:
    """The same ones each time, prepared as `predict` would."""
    shuffled = Random(0).sample(records, len(records))
    defective = [record for record in shuffled if len(record.labels)]
    good = [record for record in shuffled if not len(record.labels)]
    chosen = (defective[: max(round(DEFECTIVE_SHARE * VIEWS), VIEWS - len(good))] + good)[:VIEWS]

    def views_of(record: Record) -> list[View]:
        image = read_image(record.path, settings.bit_depth)
        windows = tile_windows(image.shape[:2], settings.tile, settings.tile_overlap)
        Random(0).shuffle(windows)
        fullest_first = sorted(windows, key=lambda window: -boxes_in(window, record.boxes)[1].sum())
        return [View.of(image, window, settings) for window in fullest_first[: VIEWS // len(chosen)]]

    return [view for views in map_ahead(views_of, chosen, ahead=2) for view in views]


def _as_batch(view: View) -> torch.Tensor:
    return as_input(torch.from_numpy(view.pixels[None]))


def _convolutions_to_quantise(network: Any, decoded: Decoded) -> list[str]:
    """A node is known by its kernel, which the exporter names after the parameter."""
    precise = {parameter for module in decoded.model.precise_modules() for parameter in module.parameters()}
    precise_names = {name for name, parameter in decoded.named_parameters() if parameter in precise}
    kernels = {
        tensor.name
        for tensor in network.graph.initializer
        if len(tensor.dims) == 4 and tensor.dims[1] >= FEWEST_CHANNELS and tensor.name not in precise_names
    }
    names = [node.name for node in network.graph.node if node.op_type == "Conv" and node.input[1] in kernels]
    if not names:  # the library would take an empty list for all of them
        raise UserError("This model has no convolution that would gain from --int8, so nothing was written.")
    return names
