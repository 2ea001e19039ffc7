"""Measure what an experiment costs with random weights, or how fast a checkpoint or an export runs."""

import argparse
from pathlib import Path
from typing import Any

from common.cli.shared import EXPERIMENT_HELP, add_settings, list_settings_in_help, one_data_set
from common.errors import UserError
from common.files import require_path, write_json
from common.overrides import override, split_words
from common.store.experiment_files import load_experiment
from common.text import table

OF_AN_EXPERIMENT = ("size", "latency", "throughput", "step", "loader", "modules", "evaluator")
ON_REQUEST = ("pycocotools",)
OF_WEIGHTS = ("size", "latency", "throughput", "files")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exp", metavar="FILE", help=f"{EXPERIMENT_HELP}; with --weights, only for your own model")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="a checkpoint or an .onnx file")
    parser.add_argument(
        "--data", action="append", metavar="PATH", help="for the loader, the class count and files (default: synthetic)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures")
    parts = f"some of {','.join(OF_AN_EXPERIMENT + ON_REQUEST)}; with --weights, of {','.join(OF_WEIGHTS)}"
    parser.add_argument("--only", metavar="PARTS", help=parts)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each timing (default: %(default)s)")
    add_settings(parser, "override any of the settings below; with --weights, those that predict takes, such as engine")
    list_settings_in_help(parser)


def main(arguments: argparse.Namespace) -> None:
    if not (arguments.exp or arguments.weights):
        raise UserError("Give --exp or --weights.")
    usual = OF_WEIGHTS if arguments.weights else OF_AN_EXPERIMENT
    known = OF_WEIGHTS if arguments.weights else OF_AN_EXPERIMENT + ON_REQUEST
    parts = arguments.only.split(",") if arguments.only else usual
    if not set(parts) <= set(known):
        raise UserError(f"--only takes some of {','.join(known)}, not '{arguments.only}'.")

    benchmark = _benchmark(arguments)
    result = benchmark.conditions()
    where = f"in {result['engine']} on {result['device']}"
    height, width = result["image_size"]
    print(f"{arguments.weights or arguments.exp} {where}; {height}×{width}, batch {result['batch_size']}")
    for part in parts:
        figures = getattr(benchmark, part)()
        result |= figures
        if figures:
            print(_as_text(figures), flush=True)
    if arguments.json:
        write_json(arguments.json, result)


def _benchmark(arguments: argparse.Namespace) -> Any:
    settings = split_words(arguments.settings)
    named = one_data_set(arguments.data)
    data = require_path(named, "data set") if named else None
    if arguments.weights:
        weights = require_path(arguments.weights, "checkpoint")
        from common.studies.weights_benchmark import WeightsBenchmark

        return WeightsBenchmark(weights, arguments.exp, data, arguments.seconds, settings)

    experiment = override(load_experiment(arguments.exp), settings)
    if not data and experiment.data:
        data = require_path(experiment.data, "data set")
    from common.studies.benchmark import Benchmark

    return Benchmark.of(experiment, data, arguments.seconds)


def _as_text(figures: dict[str, Any]) -> str:
    if "modules" in figures:
        rows = [(name, f"{own['parameters']:,}", f"{own['share']:.1%}") for name, own in figures["modules"].items()]
        return table([("module", "parameters", "share of the forward pass"), *rows])
    return "\n".join(f"{name:<24}{value:>18,.{0 if isinstance(value, int) else 2}f}" for name, value in figures.items())
