"""An evaluation in words, for the terminal and the HTML report alike."""

import statistics
from typing import Any

from common.reports.verdict import judge
from common.settings import Wishes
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
    if report["out_of_fold"]:
        by_fold = [100 * fold["map50"] for fold in report["folds"]]
        lines.append(
            f"Each image is scored by the one of {len(by_fold)} models that did not train on it. Their mAP50 is "
            f"{statistics.mean(by_fold):.1f} ± {statistics.stdev(by_fold):.1f}: "
            f"{', '.join(f'{score:.1f}' for score in by_fold)}"
        )
    return [
        *lines,
        f"Small / medium / large: mAP {scores('map_small map_medium map_large')}, "
        f"mAR {scores('mar_small mar_medium mar_large')}; mAR at 1 / 10 / 100 boxes {scores('mar1 mar10 mar100')}",
    ]


def verdict_lines(report: dict[str, Any], wishes: Wishes) -> list[str]:
    verdict = judge(report, wishes)
    return [verdict.headline, *(f"  {finding}" for finding in verdict.findings)]


def class_rows(report: dict[str, Any]) -> list[tuple[Any, ...]]:
    rows: list[tuple[Any, ...]] = [("class", "labels", "AP50", "AP50:95", "threshold", "precision", "recall")]
    for name, scores in report["classes"].items():
        ap50, ap, precision, recall = (percent(scores[key]) for key in ("ap50", "ap", "precision", "recall"))
        threshold = f"{scores['threshold']:.3f}" if scores["calibrated"] else f"not calibrated: {scores['threshold']}"
        rows.append((name, scores["labels"], ap50, ap, threshold, precision, recall))
    return rows
