"""Write a checkpoint as an ONNX file, after checking it against PyTorch in ONNX Runtime."""

import argparse
from pathlib import Path

from common.cli.shared import add_settings, add_weights, keywords
from common.files import require_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    parser.add_argument("--out", type=Path, metavar="FILE.onnx", help="default: beside the checkpoint")
    add_settings(parser, "such as image_size=512x1024; the file keeps one size and takes any batch")


def main(arguments: argparse.Namespace) -> None:
    require_path(arguments.weights, "checkpoint")
    from common.inference import export

    exported = export(arguments.weights, arguments.out, arguments.exp, **keywords(arguments.settings, export))
    height, width = exported.size
    agreement = f"ONNX Runtime agrees with PyTorch to {exported.difference:.0e}"
    print(f"Wrote {exported.path}: {height}×{width}, any batch. {agreement}.")
