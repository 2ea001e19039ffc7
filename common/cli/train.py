"""Train a detector. With no data set, run a short demo on synthetic defects."""

import argparse
from pathlib import Path

from common.cli.shared import EXPERIMENT_HELP, add_data, add_settings, list_settings_in_help
from common.files import require_path
from common.overrides import split_words

WHEN_STOPPED = " The same command with --resume goes on from the last finished epoch."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exp", metavar="FILE", help=EXPERIMENT_HELP)
    add_data(parser, "a data set's folder, data.yaml or COCO file")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run's folder (default: runs/NAME, then -2, -3, ...)"
    )
    parser.add_argument("--weights", metavar="FILE", help="start from a checkpoint, ours or an Ultralytics YOLO's")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out, or the latest of this name")
    add_settings(parser, "override any of the settings below")
    list_settings_in_help(parser)


def main(arguments: argparse.Namespace) -> None:
    overrides = split_words(arguments.settings)
    for path in arguments.data or ():
        require_path(path, "data set")  # a slip is answered before PyTorch is imported
    from common.training import train

    train(
        arguments.exp,
        arguments.data,
        out=arguments.out,
        weights=arguments.weights,
        resume=arguments.resume,
        overrides=overrides,
    )
