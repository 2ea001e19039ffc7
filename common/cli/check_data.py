"""Say what a data set holds and what is wrong with it. It ends with status 2 if training would refuse the data."""

import argparse
import dataclasses
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from common.cli.shared import add_settings
from common.errors import UserError
from common.experiment import Experiment
from common.files import new_folder, refuse_if_taken, require_path, write_json
from common.overrides import override, split_words
from common.store.experiment_files import load_experiment
from common.text import table

LISTED = {True: 50, False: 5}  # problems of a kind, by whether they are errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a data set's folder, data.yaml or COCO file")
    parser.add_argument("--data", action="store_true", help=argparse.SUPPRESS)  # as the other commands put it
    parser.add_argument("--json", type=Path, metavar="FILE", help="write everything, with every problem and duplicate")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="where the pictures go (default: runs/check, then -2, -3, ...)"
    )
    parser.add_argument("--exp", metavar="FILE", help="whose augmentation to show (default: PPFS-YOLO's)")
    add_settings(parser, "change the augmentation that is shown, such as mosaic=0 or tile=512")


def main(arguments: argparse.Namespace) -> None:
    path = require_path(arguments.path, "data set")
    written = load_experiment(arguments.exp) if arguments.exp else Experiment()
    experiment = override(written, split_words(arguments.settings))
    refuse_if_taken(arguments.out)
    from common.data.audit import audit
    from common.data.images import write_image
    from common.data.readers import read_dataset
    from common.data.splits import Twins

    dataset = read_dataset(path)
    twins = Twins.find(dataset)
    report = audit(dataset, twins)
    print(_as_text(report).replace(f"{dataset.root}{os.sep}", ""))
    if arguments.json:
        write_json(arguments.json, report)
    if errors := [problem for problem in dataset.problems if problem.fatal]:
        raise UserError(f"{errors[0]}\nTraining refuses this data set until the {len(errors)} errors above are mended.")

    from common.reports.sheets import batch_sheet, duplicates_sheet
    from common.training.inputs import build_batches

    records = next(iter(dataset.splits.values()))
    batch = build_batches(records, dataset.classes, dataclasses.replace(experiment, batch_size=16))[0]
    sheets = {"batch.jpg": batch_sheet(batch, dataset.classes), "duplicates.jpg": duplicates_sheet(dataset, twins)}
    with new_folder(arguments.out, Path("runs/check")) as out:
        for name, sheet in sheets.items():
            if sheet is not None:
                write_image(out / name, sheet)
                print(f"Wrote {out / name}")


def _as_text(report: dict[str, Any]) -> str:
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
    if "val" not in splits:
        lines.append("There is no val split: training will cut one, keeping duplicates together.")
    if duplicates := report["duplicates"]:
        lines.append(f"{sum(map(len, duplicates))} images form {len(duplicates)} families of near-duplicates.")
    lines += [
        f"Leak: {own['leaked']} of the {own['images']} {name} images have a near-duplicate in an earlier split."
        for name, own in splits.items()
        if own["leaked"]
    ]
    by_kind = defaultdict(list)
    for problem in sorted(report["problems"], key=lambda problem: not problem["fatal"]):
        by_kind[problem["fatal"], problem["kind"]].append(f"  {problem['where']}: {problem['detail']}")
    for (fatal, kind), found in by_kind.items():
        lines += [f"\n{'ERROR' if fatal else 'Note'}: {kind} ({len(found)})", *found[: LISTED[fatal]]]
        lines += [f"  and {len(found) - LISTED[fatal]} more; --json lists them all"] * (len(found) > LISTED[fatal])
    return "\n".join(lines if by_kind else [*lines, "No problems with labels or images were found."])
