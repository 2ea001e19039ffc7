"""An evaluation in words, for the terminal and the HTML report alike."""

from typing import Any

from common.text import percent


def summary_lines(report: dict[str, Any]) -> list[str]:
    def scores(names: str) -> str:
        return " / ".join(percent(report[name]) for name in names.split())

    lines = [
        f"{report['split']}: {report['images']} images{' (cut from the training images)' if report['cut'] else ''}",
        f"mAP50 {scores('map50')}, mAP50:95 {scores('map')}, mAP75 {scores('map75')}; "
        f"precision / recall at the best mean F1 {scores('precision recall')}",
    ]
    if report["leaked"]:
        lines.append(
            f"Leak: {report['leaked']} of these images were trained on, or have a near-duplicate in an earlier split. "
            f"On the {report['images'] - report['leaked']} unseen: mAP50 {scores('unseen_map50')}, "
            f"mAP50:95 {scores('unseen_map')}"
        )
    parts = report["inspection"]
    good = f"{percent(parts['falsely_rejected'])}% of {parts['good_parts']} good parts are falsely rejected"
    caught = f"{percent(parts['caught'])}% of {parts['defective_parts']} defective parts are caught"
    return [
        *lines,
        f"Small / medium / large: mAP {scores('map_small map_medium map_large')}, "
        f"mAR {scores('mar_small mar_medium mar_large')}; mAR at 1 / 10 / 100 boxes {scores('mar1 mar10 mar100')}",
        f"At the thresholds below, {caught if parts['defective_parts'] else 'there are no defective parts'}; "
        f"{good if parts['good_parts'] else 'there are no good parts (evaluate --good adds some)'}.",
    ]


def class_rows(report: dict[str, Any]) -> list[tuple[Any, ...]]:
    rows: list[tuple[Any, ...]] = [("class", "labels", "AP50", "AP50:95", "threshold", "precision", "recall")]
    for name, scores in report["classes"].items():
        ap50, ap, precision, recall = (percent(scores[key]) for key in ("ap50", "ap", "precision", "recall"))
        threshold = f"{scores['threshold']:.3f}" if scores["calibrated"] else f"not calibrated: {scores['threshold']}"
        rows.append((name, scores["labels"], ap50, ap, threshold, precision, recall))
    return rows
