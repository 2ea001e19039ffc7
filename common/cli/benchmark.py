"""Measure an experiment's size, latency, throughput, step, loader and evaluator, and each module's cost."""

import argparse
from pathlib import Path
from typing import Any

from common.cli.shared import EXPERIMENT_HELP, add_settings, list_settings_in_help, one_data_set
from common.errors import UserError
from common.files import require_path, write_json
from common.overrides import override, split_words
from common.store.experiment_files import load_experiment
from common.text import table

PARTS = ("size", "latency", "throughput", "step", "loader", "modules", "evaluator", "pycocotools")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exp", required=True, metavar="FILE", help=EXPERIMENT_HELP)
    parser.add_argument(
        "--data", action="append", metavar="PATH", help="for the loader and the class count (default: synthetic, 3)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures")
    parser.add_argument("--only", default=",".join(PARTS[:-1]), metavar="PARTS", help=f"some of {','.join(PARTS)}")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each timing (default: %(default)s)")
    add_settings(parser, "override any of the settings below")
    list_settings_in_help(parser)


def main(arguments: argparse.Namespace) -> None:
    experiment = override(load_experiment(arguments.exp), split_words(arguments.settings))
    if not set(parts := arguments.only.split(",")) <= set(PARTS):
        raise UserError(f"--only takes some of {','.join(PARTS)}, not '{arguments.only}'.")
    data = one_data_set(arguments.data) or experiment.data
    path = require_path(data, "data set") if data else None
    import torch

    from common.studies.benchmark import Benchmark

    benchmark = Benchmark.of(experiment, path, arguments.seconds)
    experiment, runtime = benchmark.experiment, benchmark.runtime
    result: dict[str, Any] = {"device": str(runtime), "torch": torch.__version__}
    result |= {"image_size": experiment.size, "batch_size": experiment.batch_size}
    print(f"{arguments.exp} on {runtime}; {experiment.size[0]}×{experiment.size[1]}, batch {experiment.batch_size}")
    for part in parts:
        figures = getattr(benchmark, part)()
        result |= figures
        print(_as_text(figures), flush=True)
    if arguments.json:
        write_json(arguments.json, result)


def _as_text(figures: dict[str, Any]) -> str:
    if "modules" in figures:
        rows = [(name, f"{own['parameters']:,}", f"{own['share']:.1%}") for name, own in figures["modules"].items()]
        return table([("module", "parameters", "share of the forward pass"), *rows])
    return "\n".join(f"{name:<24}{value:>18,.{0 if isinstance(value, int) else 2}f}" for name, value in figures.items())
