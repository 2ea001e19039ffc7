"""One self-contained HTML page about a model on a split."""

import base64
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from common.data.draw import contact_sheet, draw_boxes
from common.data.images import encode_image, read_image
from common.figures import as_png
from common.files import write_atomically
from common.inference.evaluation import Evaluation
from common.reports import charts
from common.reports.summary import class_rows, summary_lines
from common.scoring.matching import match
from common.scoring.mistakes import Mistake, find_mistakes
from common.values import as_word

SHOWN = 12  # pictures in a gallery
SIDE = 320  # of each
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1120px; margin: 2em auto; padding: 0 1em; color: #222 }
h1, p, figcaption { overflow-wrap: anywhere } p { margin: .3em 0 } img { max-width: 100% }
table { border-collapse: collapse; margin: 1em 0 } td, th { padding: .2em .9em; border-bottom: 1px solid #ddd }
td + td, th + th { text-align: right } th { text-align: left }
.gallery { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(250px, 1fr)) }
.gallery.wide { grid-template-columns: repeat(auto-fill, minmax(min(500px, 100%), 1fr)) }
figure { margin: 0 } figcaption { font-size: 13px; color: #555 } .gallery img { width: 100% }
.note { background: #fff3cd; padding: .5em 1em }
"""


def write_report(
    path: str | Path,
    title: str,
    evaluation: Evaluation,
    notes: Sequence[str] = (),
    history: list[dict[str, Any]] | None = None,
    settings: dict[str, Any] | None = None,
    plots: Path | None = None,
) -> None:
    """A run adds its `history` and `settings`, and a folder in which to keep the `plots` by themselves."""
    report = evaluation.metrics
    records = evaluation.records
    detections = evaluation.detections
    classes = list(report["classes"])
    thresholds = [scores["threshold"] for scores in report["classes"].values()]
    mistakes = find_mistakes(records, detections, thresholds)
    figures = {"training": charts.training_curves(history)} if history else {}
    figures["precision-recall"] = charts.precision_and_f1(match(records, detections, len(classes)), classes, thresholds)
    figures["confusion"] = charts.confusion_matrix(mistakes.confusion, classes)

    parts = [f"<h1>{escape(title)}</h1>", *(f"<p class=note>{escape(note)}</p>" for note in notes)]
    parts += [*(f"<p>{escape(line)}</p>" for line in summary_lines(report)), _table(class_rows(report))]
    for name, figure in figures.items():
        png = as_png(figure)
        parts.append(f"<h2>{name.capitalize()}</h2>{_image(png, 'png', name)}")
        if plots:
            write_atomically(plots / f"{name}.png", png)

    def beside(index: int) -> tuple[np.ndarray, str]:
        record, found = records[index], detections[index].above(thresholds)
        image = read_image(record.path)
        truth = draw_boxes(image, record.boxes, record.labels, classes, side=SIDE)
        predicted = draw_boxes(image, found.boxes, found.labels, classes, found.scores, side=SIDE)
        return contact_sheet([truth, predicted], columns=2), record.path.name

    def worst(found: list[Mistake], caption: str) -> list[tuple[np.ndarray, str]]:
        shown = [
            found[index] for index in sorted(np.unique([own.image for own in found], return_index=True)[1])[:SHOWN]
        ]
        return [
            (
                draw_boxes(read_image(records[image].path), box[None], np.array([label]), classes, side=SIDE),
                f"{records[image].path.name}: {caption} {confidence:.2f}",
            )
            for confidence, image, box, label in shown
        ]

    spread = np.unique(np.linspace(0, len(records) - 1, SHOWN // 2).astype(int))
    parts += [
        _gallery("Labels (left) and predictions (right)", [beside(index) for index in spread], "gallery wide"),
        _gallery(f"Worst of {len(mistakes.misses)} misses", worst(mistakes.misses, "best score there")),
        _gallery(f"Worst of {len(mistakes.false_alarms)} false alarms", worst(mistakes.false_alarms, "score")),
    ]
    if settings:
        rows = [("setting", "value"), *((key, as_word(value)) for key, value in settings.items())]
        parts.append(f"<details><summary>Settings</summary>{_table(rows)}</details>")
    head = f"<meta charset=utf-8><meta name=viewport content='width=device-width'><title>{escape(title)}</title>"
    write_atomically(
        Path(path), "\n".join([f"<!doctype html><html lang=en>{head}<style>{STYLE}</style>", *parts, "</html>"])
    )


def _table(rows: Sequence[Sequence[Any]]) -> str:
    tags = ["th"] + ["td"] * len(rows)
    lines = ("".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in row) for tag, row in zip(tags, rows))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _image(content: bytes, kind: str, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'


def _gallery(heading: str, pictures: list[tuple[np.ndarray, str]], style: str = "gallery") -> str:
    figures = (
        f"<figure>{_image(encode_image(picture, '.jpg'), 'jpeg', caption)}"
        f"<figcaption>{escape(caption)}</figcaption></figure>"
        for picture, caption in pictures
    )
    return f"<h2>{heading}</h2><div class='{style}'>{''.join(figures)}</div>" if pictures else ""
