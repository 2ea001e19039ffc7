"""Everything round the training loop: the data, the run's folder, the banner and the report."""

import dataclasses
from collections import Counter
from pathlib import Path

from common.data.loader import repeat_factors
from common.data.records import Dataset, Record
from common.data.source import ImageSource
from common.data.splits import open_dataset, read_backgrounds
from common.data.synthetic import write_synthetic
from common.engine.checkpoint import load_checkpoint
from common.engine.run_folder import Plan, RunFolder
from common.engine.runtime import Runtime, join_ranks
from common.engine.train import fitness, starting_model, train
from common.errors import UserError
from common.evaluation.report import report_run
from common.experiment import Experiment
from common.files import new_folder

DEMO_IMAGES = {"train": 480, "val": 96}


def run_session(plan: Plan, wanted: Path, resumed: RunFolder | None) -> None:
    with join_ranks(plan.experiment) as runtime:
        run, data, earlier = resumed, Path(plan.experiment.data), plan.weights
        if plan.demo:
            run = run or _create(plan, wanted, runtime)
            data = _demo_data(run, runtime)
        if run and run.last.exists():  # last.pt takes the place of the starting weights
            earlier = str(run.last)
        cut = load_checkpoint(Path(earlier), plan.experiment).cut if earlier else None
        dataset, twins = open_dataset(data, plan.experiment, cut)
        experiment = dataclasses.replace(plan.experiment, bit_depth=plan.experiment.bit_depth or twins.bit_depth)
        plan = dataclasses.replace(plan, experiment=experiment)
        records, leaked = _training_records(dataset, experiment), twins.leaked(dataset, experiment.validate_on)
        if runtime.leads:
            print(_banner(plan, dataset, len(records), int(leaked.sum()), runtime))
        if run and run.last.exists():
            model = experiment.build_model(len(dataset.classes))
        else:
            model = starting_model(plan, dataset.classes, records, runtime)
        run = run or _create(plan, wanted, runtime)  # only now, so that a mistake above leaves nothing behind
        if runtime.leads:
            print(f"Run:     {run.path}{' (resumed)' if resumed else ''}", flush=True)
        best = max(train(plan, dataset, records, leaked, model, run, runtime), key=fitness)
    if runtime.leads:
        scores = f"{100 * best['map50']:.1f} mAP50 and {100 * best['map']:.1f} mAP50:95 on {experiment.validate_on}"
        print(f"Best:    {run.best}, from epoch {best['epoch']}: {scores}")
        if best["map50"] < 0.1:
            print("         It finds next to nothing yet. Try more epochs, more images, or a larger image_size.")
        print(f"Report:  {report_run(plan, run, dataset, leaked)}")


def _demo_data(run: RunFolder, runtime: Runtime) -> Path:
    if runtime.leads and not (run.demo_data / "data.yaml").exists():
        write_synthetic(run.demo_data, DEMO_IMAGES)
    runtime.gather(None)  # the others wait for it
    return run.demo_data


def _create(plan: Plan, wanted: Path, runtime: Runtime) -> RunFolder:
    runtime.gather(None)  # every rank has looked at the folder before one of them fills it
    run = RunFolder(new_folder(wanted) if runtime.leads else wanted)
    if runtime.leads:
        run.write_plan(plan)
    return runtime.gather(run)[0]


def _training_records(dataset: Dataset, experiment: Experiment) -> list[Record]:
    records = list(dataset.split("train"))
    for split in dict.fromkeys(("train", experiment.validate_on)):
        if not any((~record.crowd).any() for record in dataset.split(split)):
            raise UserError(f"The {split} split of {dataset.root} has no boxes. check_data shows what was found.")
    if experiment.backgrounds:
        records += read_backgrounds(Path(experiment.backgrounds), dataset)
    repeat_factors(ImageSource(records[:1], experiment), dataset.classes, experiment.repeat)  # refuses a mistyped one
    return records


def _banner(plan: Plan, dataset: Dataset, training_images: int, leaked: int, runtime: Runtime) -> str:
    experiment, validation = plan.experiment, dataset.split(plan.experiment.validate_on)
    lines = []
    if plan.demo:
        lines.append("DEMO: synthetic defects, small images and a short schedule. Train on your own with --data PATH.")
    cut = " (cut from the training images)" if experiment.validate_on in dataset.cut else ""
    lines += [
        f"Data:    {dataset.root} ({dataset.layout}): {training_images} train and {len(validation)} "
        f"{experiment.validate_on} images{cut}",
        f"Classes: {', '.join(dataset.classes)}",
    ]
    if notes := Counter(problem.kind for problem in dataset.problems):
        lines.append(f"Notes:   {', '.join(f'{kind} ({count})' for kind, count in notes.items())}; see check_data")
        lines += [f"         {problem}" for problem in dataset.problems if problem.kind == "size mismatch"][:3]
    if leaked:
        lines.append(
            f"Leak:    {leaked} of the {len(validation)} {experiment.validate_on} images have a near-duplicate in "
            "training. Scores marked `unseen` leave them out."
        )
    height, width = experiment.size
    lines.append(f"Recipe:  {plan.name}, {height}×{width}, batch {experiment.batch_size}, {experiment.epochs} epochs")
    return "\n".join([*lines, f"Device:  {runtime}"])
