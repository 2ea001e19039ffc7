"""Compare finished runs and COCO results files on one split, with intervals and verdicts.

Runs that differ only in their seed form a row. Every row is compared with the first.
"""

import argparse
from pathlib import Path

from common.cli.shared import add_data, add_own_experiments, keywords, split_settings
from common.files import new_folder, refuse_if_taken


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run's folder, a folder of runs, or a results .json; and key=value"
    )
    add_data(parser, "default: the data set that the runs trained on")
    parser.add_argument("--split", choices=("train", "val", "test"), help="default: test if there is one, else val")
    parser.add_argument(
        "--table", metavar="NAME", help="put this table's figures beside ours, such as ppfs-8 or a file"
    )
    parser.add_argument("--resamples", type=int, default=1000, metavar="N", help="default: %(default)s")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/compare, then -2, -3, ...")
    add_own_experiments(parser)


def main(arguments: argparse.Namespace) -> None:
    words, settings = split_settings(arguments.runs, "run")
    files = [word for word in words if word.endswith(".py")]  # as in `--exp a.py b.py`
    refuse_if_taken(arguments.out)
    from common.studies.compare import compare

    comparison = compare(
        [word for word in words if word not in files],
        arguments.data,
        split=arguments.split,
        table=arguments.table,
        resamples=arguments.resamples,
        experiment=[*(arguments.exp or ()), *files],
        **keywords(settings, compare),
    )
    print(comparison)
    with new_folder(arguments.out, Path("runs/compare")) as out:
        comparison.save(out)
    print(f"\nWrote {out}")
