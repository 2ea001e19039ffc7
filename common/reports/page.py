"""One self-contained HTML page about a model on a split: first for whoever runs the line, then for whoever trains."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from common.figures import as_png
from common.files import write_atomically
from common.inference.evaluation import Evaluation
from common.reports import charts, html
from common.reports.advice import next_steps
from common.reports.closeups import LEGEND
from common.reports.galleries import Galleries
from common.reports.summary import class_rows, summary_lines
from common.reports.trade_off import escapes_against_false_rejects
from common.reports.verdict import judge
from common.scoring.matching import match
from common.scoring.mistakes import find_mistakes
from common.values import as_word


def write_report(
    path: str | Path,
    title: str,
    evaluation: Evaluation,
    weights: Path | None,
    notes: Sequence[str] = (),
    history: list[dict[str, Any]] | None = None,
    settings: dict[str, Any] | None = None,
    plots: Path | None = None,
    tables: dict[str, list[tuple[Any, ...]]] | None = None,
) -> None:
    """A run adds its `history`, `settings` and further `tables`, and a folder in which to keep the `plots`."""
    report = evaluation.metrics
    records, detections = evaluation.records, evaluation.detections
    classes, thresholds = evaluation.dataset.classes, evaluation.thresholds
    mistakes = find_mistakes(records, detections, thresholds)
    galleries = Galleries(evaluation)

    def chart(name: str, figure: Figure) -> str:
        png = as_png(figure)
        if plots:
            write_atomically(plots / f"{name}.png", png)
        return html.image(png, "png", name)

    curve = escapes_against_false_rejects(evaluation)
    parts = _first_screen(evaluation, weights, chart("escapes", curve), notes)
    for heading, rows in (tables or {}).items():
        parts += [html.element("h2", heading), html.table(rows)]
    parts += [html.element("p", LEGEND), *galleries.of_parts()]

    parts += [html.element("h2", "Scores by box"), *(html.element("p", line) for line in summary_lines(report))]
    parts.append(html.table(class_rows(report)))
    figures = {"training": charts.training_curves(history)} if history else {}
    figures["precision-recall"] = charts.precision_and_f1(match(records, detections, len(classes)), classes, thresholds)
    figures["confusion"] = charts.confusion_matrix(mistakes.confusion, classes)
    for name, figure in figures.items():
        parts += [html.element("h2", name.capitalize()), chart(name, figure)]
    parts += galleries.of_boxes(mistakes)
    if settings:
        rows = [("setting", "value"), *((key, as_word(value)) for key, value in settings.items())]
        parts.append(f"<details><summary>Settings</summary>{html.table(rows)}</details>")
    html.write_page(Path(path), title, parts)


def _first_screen(evaluation: Evaluation, weights: Path | None, curve: str, notes: Sequence[str]) -> list[str]:
    report = evaluation.metrics
    verdict = judge(report, evaluation.wishes)
    steps = html.steps(next_steps(report, evaluation.wishes, weights, "test" in evaluation.dataset.splits))
    words = html.listing(verdict.findings) + html.element("h3", "What to try next") + steps
    return [
        html.element("p", verdict.headline, verdict.standing),
        f"<div class=beside><div>{words}</div>{curve}</div>",
        *(html.element("p", note, "note") for note in notes),
    ]
