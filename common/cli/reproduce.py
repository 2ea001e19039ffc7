"""Train every row of a paper's table, or of your own, over several seeds; then compare them.

Finished runs are skipped and unfinished ones resumed, so the same command can be given again after any stop.
Tables: ppfs-6 (with 7 and 11), ppfs-8, ppfs-9, ppfs-10, ppfs-sweep, ppfs-future, ppfs-distilled, ppfs-planned,
ffmde-2 to ffmde-5.
"""

import argparse
from pathlib import Path

from common.cli.shared import add_settings, keywords

WHEN_STOPPED = " The same command goes on from where each run was."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", help="one of those, or a .py file that defines `table`")
    parser.add_argument("--data", action="append", metavar="PATH", help="repeat it to pool over several data sets")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/reproduce/DATA; tables share its runs")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="42, 43, ... (default: %(default)s)")
    parser.add_argument("--rows", metavar="NAMES", help="only these experiments, such as yolo12s,ppfs_full")
    parser.add_argument("--weights", metavar="FILE", help="yolo12s.pt, from which the paper starts its YOLO12 rows")
    parser.add_argument("--source", type=Path, metavar="DIR", help="ppfs-10 only: the --out of the container runs")
    parser.add_argument(
        "--results", action="append", default=[], metavar="FILE", help="COCO results, named as their row; may repeat"
    )
    parser.add_argument("--nproc_per_node", type=int, default=1, metavar="N", help="give each run N ranks by torchrun")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="or make N runs at a time, over the GPUs")
    parser.add_argument("--dry-run", action="store_true", help="list the jobs and stop")
    add_settings(parser, "change every row that has the setting, as in epochs=30; the table then says so")


def main(arguments: argparse.Namespace) -> None:
    from common.studies.reproduce import reproduce

    folder = reproduce(
        arguments.table,
        arguments.data,
        out=arguments.out,
        seeds=arguments.seeds,
        rows=arguments.rows.split(",") if arguments.rows else (),
        weights=arguments.weights,
        source=arguments.source,
        results=arguments.results,
        nproc_per_node=arguments.nproc_per_node,
        jobs=arguments.jobs,
        dry_run=arguments.dry_run,
        **keywords(arguments.settings, reproduce),
    )
    if folder:
        print(f"\nWrote {folder}")
