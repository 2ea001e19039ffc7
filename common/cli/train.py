"""Train a detector. With no data set, run a short demo on synthetic defects."""

import argparse
import dataclasses
import math
from pathlib import Path

from common.cli.shared import add_settings, list_settings_in_help, require_path
from common.engine.run_folder import Plan, RunFolder, resumed_plan
from common.errors import UserError
from common.files import is_free, refuse_if_taken
from common.settings import load_experiment, parse_overrides

WHEN_STOPPED = " The same command with --resume goes on from the last finished epoch."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--exp", metavar="FILE", help="an experiment file, or `ppfs` or `ffmde` for a paper's full model"
    )
    parser.add_argument("--data", metavar="PATH", help="a data set's folder, data.yaml or COCO file")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run's folder (default: runs/NAME, then -2, -3, ...)"
    )
    parser.add_argument("--weights", metavar="FILE", help="start from a checkpoint, ours or an Ultralytics YOLO's")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out, or the latest of this name")
    add_settings(parser, "override any of the settings below")
    list_settings_in_help(parser)


def main(arguments: argparse.Namespace) -> None:
    plan, wanted, resumed = _plan(arguments)
    from common.engine.session import run_session

    run_session(plan, wanted, resumed)


def _plan(arguments: argparse.Namespace) -> tuple[Plan, Path, RunFolder | None]:
    """What to run, where, and the run to resume if there is one."""
    if not arguments.exp and not (arguments.resume and arguments.out):
        raise UserError("Name an experiment with --exp, such as --exp experiments/ppfs_full.py or --exp ppfs.")
    own = load_experiment(arguments.exp) if arguments.exp else None
    experiment = own or RunFolder(arguments.out).read_plan().experiment
    changes = parse_overrides(experiment, arguments.settings)
    if arguments.data is not None:
        changes["data"] = arguments.data
    for key in ("data", "backgrounds"):
        if key in changes or (getattr(experiment, key) and not arguments.resume):
            changes[key] = str(require_path(changes.get(key, getattr(experiment, key)), "data set"))
    demo = not changes.get("data", experiment.data)
    name = Path(arguments.exp or "").stem
    wanted = arguments.out or Path("runs") / (name + "-demo" * demo)

    # A job that was killed before it wrote anything has nothing to resume, and simply starts.
    if arguments.resume and not (arguments.out and is_free(arguments.out)):
        run = RunFolder(wanted) if arguments.out else RunFolder.latest(wanted, changes, own)
        plan = run.read_plan(own)
        if arguments.exp and name != plan.name:
            raise UserError(f"{run.path} is a run of {plan.name}, not of {name}. Leave --exp out to resume it.")
        if changes.get("epochs", math.inf) < (done := len(run.read_history())):
            raise UserError(f"{run.path} has already finished {done} epochs.")
        return resumed_plan(plan, changes), wanted, run
    refuse_if_taken(arguments.out, "Add --resume to go on with it, or choose another --out.")
    weights = str(require_path(arguments.weights, "checkpoint")) if arguments.weights else ""
    experiment = dataclasses.replace(experiment, **(experiment.demo if demo else {}) | changes)
    return Plan(experiment, name, demo, weights), wanted, None
