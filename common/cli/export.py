"""Write a checkpoint as an ONNX file, after checking it against PyTorch in ONNX Runtime."""

import argparse
import dataclasses
from pathlib import Path

from common.cli.shared import add_settings, add_weights, own_experiment, require_path
from common.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    parser.add_argument("--out", type=Path, metavar="FILE.onnx", help="default: beside the checkpoint")
    add_settings(parser, "such as image_size=512x1024; the file keeps one size and takes any batch")


def main(arguments: argparse.Namespace) -> None:
    require_path(arguments.weights, "checkpoint")
    out = arguments.out or arguments.weights.with_suffix(".onnx")
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out must name a file that ends in .onnx, not {out}.")
    from common.engine.checkpoint import load_checkpoint
    from common.inference.loading import for_inference
    from common.inference.onnx import export

    checkpoint = load_checkpoint(arguments.weights, own_experiment(arguments))
    experiment = for_inference(checkpoint.experiment, arguments.settings)
    error = export(dataclasses.replace(checkpoint, experiment=experiment), out)
    height, width = experiment.size
    print(f"Wrote {out}: {height}×{width}, any batch. ONNX Runtime agrees with PyTorch to {error:.0e}.")
