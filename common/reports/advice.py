"""What to try after an evaluation, with the commands for it."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

from common.settings import Wishes

FEW_PARTS = 30  # with fewer of a kind, even no error leaves an interval of over a tenth
WEAK_CLASS = 0.5  # AP50


class Step(NamedTuple):
    text: str
    command: str = ""


def next_steps(report: dict[str, Any], wishes: Wishes, weights: Path | None, has_test: bool) -> list[Step]:
    """The most useful first. The commands need a checkpoint, so without `weights` there are none."""
    parts = report["inspection"]
    misses = parts["defective_parts"] - parts["caught_parts"]
    rejects = parts["falsely_rejected_parts"]

    def command(name: str, *words: str | Path) -> str:
        return shlex.join(["defectdet", name, "--weights", str(weights), *map(str, words)]) if weights else ""

    folder = weights.parent if weights else Path()
    steps = []
    if not parts["good_parts"]:
        text = "Add photographs of good parts to the data, with empty label files, or score a folder of them."
        steps.append(Step(text, command("evaluate", "--good", "FOLDER")))
    if report["split"] == "val":
        others = ("--split", "test") if has_test else ("--data", "NEW_FOLDER")
        steps.append(Step("Check it on parts that had no say in its thresholds.", command("evaluate", *others)))
    if misses or rejects:
        steps.append(Step("Look at the parts that it got wrong, below. If a label is wrong, mend it and train again."))
    if misses and parts["good_parts"] and wishes.min_caught is None:
        text = "If an escape costs more than scrap, make a stricter copy and use that. The curve shows what it costs."
        steps.append(Step(text, command("evaluate", "min_caught=0.99", "--calibrate", folder / "strict.pt")))
    elif rejects and wishes.max_false_rejects is None:
        text = "If scrap costs more than an escape, make a milder copy and use that. The curve shows what it costs."
        steps.append(Step(text, command("evaluate", "max_false_rejects=0.01", "--calibrate", folder / "mild.pt")))
    if 0 < parts["defective_parts"] < FEW_PARTS:
        folds = ", or train with folds=5, which checks on the training images too and takes six times as long"
        steps.append(Step(f"There are few defective parts here. Label more{'' if report['out_of_fold'] else folds}."))
    scored = {name: scores["ap50"] for name, scores in report["classes"].items() if scores["ap50"] is not None}
    weakest = min(scored, key=lambda name: scored[name], default=None)
    if weakest is not None and scored[weakest] < WEAK_CLASS:
        steps.append(Step(f"It is weakest at {weakest}. Label more of those, or train for longer: minutes=60."))
    return steps or [Step("Try it on the line beside your present inspection.", command("export", "--end-to-end"))]
