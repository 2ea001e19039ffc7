"""Write a checkpoint as an ONNX file, after checking it against PyTorch, and compare their verdicts on real parts."""

import argparse
from pathlib import Path

from common.cli.shared import add_data, add_settings, add_weights, keywords
from common.files import require_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    parser.add_argument("--out", type=Path, metavar="FILE.onnx", help="default: beside the checkpoint")
    parser.add_argument(
        "--end-to-end", action="store_true", help="take an image of any size, and give its detections at the thresholds"
    )
    parser.add_argument(
        "--int8", action="store_true", help="8-bit convolutions, for a CPU; written only if validation bears them"
    )
    add_data(parser, "the run's data set, if it has moved")
    add_settings(parser, "such as image_size=512x1024 or half_turn=false")


def main(arguments: argparse.Namespace) -> None:
    require_path(arguments.weights, "checkpoint")
    from common.inference import export

    settings = keywords(arguments.settings, export)
    exported = export(
        arguments.weights,
        arguments.out,
        arguments.exp,
        end_to_end=arguments.end_to_end,
        int8=arguments.int8,
        data=arguments.data,
        **settings,
    )
    takes = "one image of any size" if arguments.end_to_end else "{}×{}, any batch".format(*exported.size)
    if exported.int8:
        in_float, in_int8 = (100 * score for score in exported.int8)
        checked = f"Its validation mAP50 is {in_int8:.2f} in 8 bits, and {in_float:.2f} in floating point."
    else:
        checked = f"ONNX Runtime agrees with PyTorch to {exported.difference:.0e}."
    print(f"Wrote {exported.path}: {takes}. {checked}")
    if exported.agreement is None:
        print("Its verdicts were not checked on real parts, since the run's images are not at hand: see --data.")
        return
    parts, differences = exported.agreement
    if differences:
        print(f"Its verdict differs from predict's on {len(differences)} of the {parts} validation images:")
        print(*(f"  {line}" for line in differences), sep="\n")
    else:
        print(f"Its verdict equals predict's on all {parts} validation images.")
