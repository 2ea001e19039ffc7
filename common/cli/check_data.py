"""Say what a data set holds and what is wrong with it. It ends with status 2 if training would refuse the data."""

import argparse
import os
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from common.cli.shared import add_settings
from common.errors import UserError
from common.files import new_folder, refuse_if_taken, require_path, write_json
from common.overrides import override, split_words
from common.store.experiment_files import load_experiment
from common.text import table

CAUSES_SHOWN = 6  # of errors
NOTES_SHOWN = 3  # of a kind
Problem = dict[str, Any]  # as in the JSON


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a data set's folder, data.yaml or COCO file")
    parser.add_argument("--data", action="store_true", help=argparse.SUPPRESS)  # as the other commands put it
    parser.add_argument("--json", type=Path, metavar="FILE", help="write everything, with every problem and duplicate")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="where the pictures go (default: runs/check, then -2, -3, ...)"
    )
    parser.add_argument("--save-labels", type=Path, metavar="FILE", help="write all splits as read, as one COCO file")
    parser.add_argument("--exp", metavar="FILE", default="fast", help="whose plan and batch to show (default: fast)")
    add_settings(parser, "such as group=PATTERN; or minutes=30 or crop=256, for the plan and its batch")


def main(arguments: argparse.Namespace) -> None:
    path = require_path(arguments.path, "data set")
    experiment = override(load_experiment(arguments.exp), split_words(arguments.settings))
    refuse_if_taken(arguments.out)
    from common.data.audit import audit
    from common.data.images import write_image
    from common.data.readers import read_dataset
    from common.data.twins import Twins, refuse_idle_group

    dataset = read_dataset(path)
    twins = Twins.find(dataset, experiment.group)
    refuse_idle_group(dataset, experiment.group)
    report = audit(dataset, twins)
    if arguments.json:
        write_json(arguments.json, report)
    errors = _by_cause([problem for problem in report["problems"] if problem["fatal"]])
    # The first error is told last, as the command's own; the notes can wait until the errors are mended.
    lines = _counts(report) + (_other_errors(errors[1:]) if errors else _notes(report["problems"]))
    print("\n".join(lines).replace(f"{dataset.root}{os.sep}", ""))
    if errors:
        raise UserError(
            f"{_told_once(errors[0])}\nTraining refuses this data set until it is mended; --json lists all."
        )
    if arguments.save_labels:
        from common.data.coco_files import write_all_labels

        write_all_labels(arguments.save_labels, dataset)

    from common.reports.sheets import batch_sheet, duplicates_sheet
    from common.training.messages import plan_lines
    from common.training.preview import preview

    settled, plan, images, warning, batch = preview(dataset, twins, experiment)
    if plan:
        print(
            f"\nWhat `train --exp {arguments.exp}` would do with {images} training images:",
            *plan_lines(settled, plan),
            "",
            sep="\n",
        )
    if warning:
        warnings.warn(warning, stacklevel=1)
    sheets = {"batch.jpg": batch_sheet(batch, dataset.classes), "duplicates.jpg": duplicates_sheet(dataset, twins)}
    with new_folder(arguments.out, Path("runs/check")) as out:
        for name, sheet in sheets.items():
            if sheet is not None:
                write_image(out / name, sheet)
                print(f"Wrote {out / name}")


def _counts(report: dict[str, Any]) -> list[str]:
    splits = report["splits"]
    rows = [["", *splits, "width 5% / 50% / 95%", "height 5% / 50% / 95%"]]
    rows += [
        [key, *(own[key] for own in splits.values()), "", ""] for key in ("images", "backgrounds", "leaked", "boxes")
    ]
    for name in report["classes"]:
        sizes = report["box_sizes"].get(name, {"width": [], "height": []})
        spreads = [" / ".join(f"{side:.0f}" for side in sides) for sides in sizes.values()]
        rows.append([f"  {name}", *(own["boxes_by_class"][name] for own in splits.values()), *spreads])
    lines = [f"{report['path']} ({report['layout']})", "", table(rows), ""]
    lines += _image_sizes(report["image_sizes"])
    if "val" not in splits:
        lines.append("There is no val split: training will cut one, keeping duplicates together.")
    if duplicates := report["duplicates"]:
        lines.append(
            f"{sum(map(len, duplicates))} images form {len(duplicates)} families of near-duplicates or groups."
        )
    lines += [
        f"Leak: {own['leaked']} of the {own['images']} {name} images have a near-duplicate in an earlier split."
        for name, own in splits.items()
        if own["leaked"]
    ]
    return lines


def _image_sizes(sizes: dict[str, list[int]]) -> list[str]:
    if not sizes:
        return []
    height, width = (
        f"{low}" if low == high else f"{low} to {high} (median {mid})" for low, mid, high in sizes.values()
    )
    return [f"Images are {height} px high and {width} px wide."]


def _by_cause(problems: list[Problem]) -> list[list[Problem]]:
    """Problems are of one cause if their words are the same but for names and numbers."""
    causes = defaultdict(list)
    for problem in problems:
        causes[problem["kind"], re.sub(r"'.*'|\S*[\d/\\]\S*|\S+\.\w+", "", problem["detail"])].append(problem)
    return list(causes.values())


def _told_once(cause: list[Problem]) -> str:
    more = f" The same in {len(cause) - 1} more places." if len(cause) > 1 else ""
    return f"{cause[0]['where']}: {cause[0]['detail']}{more}"


def _other_errors(causes: list[list[Problem]]) -> list[str]:
    lines = [f"ERROR: {_told_once(cause)}" for cause in causes[:CAUSES_SHOWN]]
    if len(causes) > CAUSES_SHOWN:
        lines.append(f"ERROR: and {len(causes) - CAUSES_SHOWN} more causes.")
    return lines


def _notes(problems: list[Problem]) -> list[str]:
    by_kind = defaultdict(list)
    for problem in problems:
        by_kind[problem["kind"]].append(f"  {problem['where']}: {problem['detail']}")
    lines = []
    for kind, found in by_kind.items():
        lines += [f"\nNote: {kind} ({len(found)})", *found[:NOTES_SHOWN]]
        if len(found) > NOTES_SHOWN:
            lines.append(f"  and {len(found) - NOTES_SHOWN} more; --json lists them all")
    return lines or ["No problems with labels or images were found."]
