"""Compare finished runs and COCO results files on one split, with intervals and verdicts.

Runs that differ only in their seed form a row. Every row is compared with the first.
"""

import argparse
from pathlib import Path

from common.cli.shared import own_experiment, require_path, split_settings
from common.engine.run_folder import RunFolder
from common.errors import UserError
from common.experiment import Experiment
from common.files import OUTPUT_MARKER, new_folder, refuse_if_taken, write_atomically
from common.settings import override
from common.tables import load_table
from common.text import csv_table, latex_table, markdown_table, markdown_text

METHOD = (
    "± is the standard deviation over seeds. The interval over images is a paired bootstrap of {} resamples; "
    "that over seeds is Welch's. A verdict must clear both together; it allows nothing for the number of rows."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run's folder, a folder of runs, or a results .json; and key=value"
    )
    parser.add_argument("--data", metavar="PATH", help="default: the data set that the runs trained on")
    parser.add_argument("--split", choices=("train", "val", "test"), help="default: test if there is one, else val")
    parser.add_argument("--table", metavar="NAME", help="put this table's figures beside ours, such as ppfs-8")
    parser.add_argument("--resamples", type=int, default=1000, metavar="N", help="default: %(default)s")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/compare, then -2, -3, ...")
    parser.add_argument("--exp", metavar="FILE", help="only if runs used an experiment class of your own: its file")


def main(arguments: argparse.Namespace) -> None:
    sources, settings = split_settings(arguments.runs, "run")
    paths = [require_path(source, "run or results file") for source in sources]
    paths = [path.parent if path.suffix == ".pt" else path for path in paths]
    runs = [RunFolder(config.parent) for path in paths if path.is_dir() for config in _configs(path)]
    table, own = load_table(arguments.table) if arguments.table else None, own_experiment(arguments)
    earlier = arguments.out and all((arguments.out / name).exists() for name in (OUTPUT_MARKER, "table.md"))
    if not earlier:  # an earlier comparison is derived from the runs, so it may be brought up to date
        refuse_if_taken(arguments.out)
    if arguments.resamples < 100:
        raise UserError("--resamples must be at least 100.")
    import numpy as np

    from common.data.splits import open_dataset
    from common.engine.checkpoint import load_checkpoint
    from common.evaluation import comparison_tables
    from common.evaluation.coco_files import read_results
    from common.evaluation.comparison import Entry, add_run, group_runs, measure, name_rows
    from common.plots import comparison as plots
    from common.plots.charts import as_png

    groups = group_runs(runs, own)
    plans = [group[0][1] for group in groups]
    data = {plan.experiment.data for group in groups for _, plan in group}
    if not arguments.data and len(data) != 1:
        raise UserError(
            f"{'The runs trained on different data. ' if data else ''}Name the data to compare on with --data."
        )
    experiment = plans[0].experiment if plans else override(Experiment(), settings)
    cut = load_checkpoint(runs[0].best, own).cut if runs else None
    dataset, twins = open_dataset(Path(arguments.data or data.pop() or runs[0].demo_data), experiment, cut)
    split = arguments.split or ("test" if "test" in dataset.splits else "val")
    records, leaked = dataset.split(split), twins.leaked(dataset, split)

    entries, shrunk = name_rows(plans, table)
    runtimes = {
        str(add_run(entry, run, dataset, split, own, settings))
        for entry, group in zip(entries, groups)
        for run, _ in group
    }
    files = [Entry(path.stem, [read_results(path, dataset, records)]) for path in paths if path.is_file()]
    entries = files[:1] + entries + files[1:] if paths[0].is_file() else entries + files
    measure(
        entries, dataset, split, leaked, np.array([twins.near[record.path] for record in records]), arguments.resamples
    )

    notes = [table.title + "."] if table else []
    notes.append(f"{dataset.root.name}, {split}: {len(records)} images, {leaked.sum()} of them leaked.")
    notes += [f"Shrunk, and so not the paper's protocol: {' '.join(shrunk)}."] * bool(shrunk)
    notes += ["DEMO: synthetic data."] * any(plan.demo for plan in plans)
    notes += ["This split also chose the checkpoints."] * any(plan.experiment.validate_on == split for plan in plans)
    notes += [f"Run on {runtime}." for runtime in runtimes]
    tables = {"table": comparison_tables.score_table(entries), "classes": comparison_tables.class_table(entries)}
    if len(entries) > 1:
        tables["differences"] = comparison_tables.difference_table(entries)
    blocks = [markdown_text(" ".join(notes)), *map(markdown_table, tables.values()), METHOD.format(arguments.resamples)]
    print(text := "\n\n".join(blocks))

    out = arguments.out if earlier else new_folder(arguments.out or Path("runs/compare"))
    write_atomically(out / "table.md", text + "\n")
    write_atomically(out / "table.tex", "\n".join(latex_table(cells, " ".join(notes)) for cells in tables.values()))
    for name, cells in tables.items():
        write_atomically(out / f"{name}.csv", csv_table(cells))
    charts = {"bars": plots.bars, "radar": plots.radar} | ({"latency": plots.accuracy_against_latency} if runs else {})
    for name, chart in charts.items():
        write_atomically(out / f"{name}.png", as_png(chart(entries)))
    print(f"\nWrote {out}")


def _configs(folder: Path) -> list[Path]:
    if not (found := sorted(folder.rglob("config.json"))):
        raise UserError(f"There is no run in {folder}.")
    return found
