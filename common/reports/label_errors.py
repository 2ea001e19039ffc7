"""The likely label errors, as a spreadsheet of all and a gallery of the first. The labels are left as they are."""

from pathlib import Path

import numpy as np

from common.files import write_atomically
from common.inference.evaluation import Evaluation
from common.reports import html
from common.reports.closeups import LEGEND, closeup
from common.scoring.label_errors import Suspect, find_label_errors
from common.text import csv_table

SHOWN = 96
CORNERS = ("x0", "y0", "x1", "y1")
HEADING = ["rank", "kind", "doubt", "file", "class", *CORNERS, *(f"suggested_{name}" for name in ("class", *CORNERS))]


def write_label_errors(folder: Path, evaluation: Evaluation) -> Path:
    """Returns the gallery's page."""
    suspects = find_label_errors(evaluation.records, evaluation.detections, len(evaluation.dataset.classes))
    rows = [_row(rank, suspect, evaluation) for rank, suspect in enumerate(suspects, 1)]
    write_atomically(folder / "label-errors.csv", csv_table([HEADING, *rows]))

    parts = [html.element("p", f"These are a model's opinions: mend only what you agree with. {LEGEND}")]
    if evaluation.metrics["leaked"]:
        note = "The model trained on images here, and may have learnt their errors. A run with folds=5 finds more."
        parts.append(html.element("p", note, "note"))
    pictures = (_picture(rank, suspect, evaluation) for rank, suspect in enumerate(suspects[:SHOWN], 1))
    heading = f"The first {min(SHOWN, len(suspects))} of the {len(suspects)} in label-errors.csv"
    parts.append(html.gallery(heading, pictures) or html.element("p", "The model doubts none of the labels."))
    html.write_page(folder / "label-errors.html", "Likely label errors", parts)
    return folder / "label-errors.html"


def _row(rank: int, suspect: Suspect, evaluation: Evaluation) -> list[str]:
    record = evaluation.records[suspect.image]

    def cells(label: int | None, box: np.ndarray | None) -> list[str]:
        if label is None or box is None:
            return [""] * 5
        return [evaluation.dataset.classes[label], *(f"{corner:.1f}" for corner in box)]

    labelled = [""] * 5 if suspect.label is None else cells(record.labels[suspect.label], record.boxes[suspect.label])
    about = [str(rank), suspect.kind, f"{suspect.doubt:.3f}", evaluation.dataset.name_of(record)]
    return [*about, *labelled, *cells(suspect.suggested_class, suspect.suggested_box)]


def _picture(rank: int, suspect: Suspect, evaluation: Evaluation) -> html.Picture:
    record, classes = evaluation.records[suspect.image], evaluation.dataset.classes
    labelled = "" if suspect.label is None else classes[record.labels[suspect.label]]
    suggested = "" if suspect.suggested_class is None else classes[suspect.suggested_class]
    question = {
        "missing": f"Is a label of {suggested} missing?",
        "spurious": f"Is there really {labelled} here?",
        "wrong class": f"Is this {suggested}, not {labelled}?",
        "loose": f"Does the box fit this {labelled}?",
    }[suspect.kind]
    suggestion = np.empty((0, 4)) if suspect.suggested_box is None else suspect.suggested_box[None]
    both = suggestion if suspect.label is None else np.vstack([suggestion, record.boxes[suspect.label]])
    focus = np.concatenate([both[:, :2].min(0), both[:, 2:].max(0)])
    return closeup(record, suggestion, focus), f"{rank}. {question} {evaluation.dataset.name_of(record)}"
