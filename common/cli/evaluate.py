"""Score a checkpoint, an exported model or a COCO results file on a split of a data set."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli.shared import add_settings, add_weights, own_experiment, percent, require_path, table
from common.errors import UserError
from common.experiment import Experiment
from common.files import write_json
from common.settings import override

if TYPE_CHECKING:
    from common.data.records import Dataset
    from common.engine.checkpoint import Checkpoint
    from common.inference.predictor import Predictor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser, required=False, kinds="a checkpoint (ours or an Ultralytics YOLO's) or an .onnx file")
    parser.add_argument("--detections", type=Path, metavar="FILE", help="a COCO results file, instead of --weights")
    parser.add_argument("--data", metavar="PATH", help="the data set (default: the one that the model trained on)")
    parser.add_argument("--split", default="val", choices=("train", "val", "test"))
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the scores")
    parser.add_argument("--save-detections", type=Path, metavar="FILE", help="write a COCO results file")
    parser.add_argument("--save-labels", type=Path, metavar="FILE", help="write the split as a COCO labels file")
    parser.add_argument(
        "--calibrate", type=Path, metavar="FILE", help="choose thresholds anew on val; save the checkpoint with them"
    )
    add_settings(parser, "such as image_size=320, tile=512, precision=fp32 or required_recall=0.95")


def main(arguments: argparse.Namespace) -> None:
    _check(arguments)
    from common.data.splits import open_dataset
    from common.evaluation.coco_files import read_results, write_labels, write_results
    from common.evaluation.evaluate import detect_as, full_report
    from common.evaluation.operating import DEFAULT_THRESHOLD
    from common.inference.loading import load_predictor

    if arguments.weights:
        predictor, checkpoint = load_predictor(
            arguments.weights, own_experiment(arguments), lambda stored: override(stored, arguments.settings)
        )
        experiment = predictor.experiment
        cut = checkpoint.cut if experiment.split_seed == checkpoint.experiment.split_seed else None
    else:
        experiment, cut = override(Experiment(), arguments.settings), None
    if not (data := arguments.data or experiment.data):
        raise UserError("Name the data set with --data.")
    dataset, twins = open_dataset(Path(data), experiment, cut)
    records = dataset.split(arguments.split)
    if arguments.save_labels:
        write_labels(arguments.save_labels, dataset, records)

    if arguments.weights:
        if arguments.calibrate or experiment.required_recall != checkpoint.experiment.required_recall:
            _calibrate(predictor, checkpoint, dataset, arguments.calibrate)
        detections, thresholds = detect_as(dataset.classes, predictor, records)
    elif arguments.detections:
        detections = read_results(arguments.detections, dataset, records)
        thresholds = [DEFAULT_THRESHOLD] * len(dataset.classes)
    else:
        return
    report = {"split": arguments.split, "cut": arguments.split in dataset.cut}
    report |= full_report(records, detections, dataset.classes, twins.leaked(dataset, arguments.split), thresholds)
    print(_as_text(report))
    if arguments.json:
        write_json(arguments.json, report)
    if arguments.save_detections:
        write_results(arguments.save_detections, dataset, records, detections)


def _check(arguments: argparse.Namespace) -> None:
    given = bool(arguments.weights) + bool(arguments.detections)
    if given == 2 or not (given or arguments.save_labels):
        raise UserError("Give either --weights or --detections.")
    if arguments.calibrate and (not arguments.weights or arguments.weights.suffix.lower() == ".onnx"):
        raise UserError("--calibrate needs a checkpoint in --weights. Export it again afterwards.")
    for path, what in (
        (arguments.weights, "checkpoint"),
        (arguments.detections, "results file"),
        (arguments.data, "data set"),
    ):
        if path is not None:
            require_path(path, what)


def _calibrate(predictor: Predictor, checkpoint: Checkpoint, dataset: Dataset, out: Path | None) -> None:
    """Thresholds are always chosen on val, whichever split is scored."""
    from common.data.records import match_classes
    from common.evaluation.evaluate import detect_as
    from common.evaluation.matching import match
    from common.evaluation.operating import choose_thresholds

    records = dataset.split("val")
    matches = match(records, detect_as(dataset.classes, predictor, records)[0], len(dataset.classes))
    chosen = choose_thresholds(matches, predictor.experiment.required_recall)
    for label, index in enumerate(match_classes(predictor.classes, dataset.classes)):
        if index >= 0 and matches[index].labelled.any():
            predictor.thresholds[label] = chosen[index]
    if out:
        dataclasses.replace(checkpoint, experiment=predictor.experiment, thresholds=predictor.thresholds).save(out)
        print(f"Saved {out} with the thresholds below.")


def _as_text(report: dict[str, Any]) -> str:
    def scores(names: str) -> str:
        return " / ".join(percent(report[name]) for name in names.split())

    rows = [("class", "labels", "AP50", "AP50:95", "threshold", "precision", "recall")]
    for name, own in report["classes"].items():
        ap50, ap, precision, recall = (percent(own[key]) for key in ("ap50", "ap", "precision", "recall"))
        rows.append((name, own["labels"], ap50, ap, f"{own['threshold']:.3f}", precision, recall))
    lines = [
        f"{report['split']}: {report['images']} images{' (cut from the training images)' if report['cut'] else ''}",
        f"mAP50 {scores('map50')}   mAP50:95 {scores('map')}   mAP75 {scores('map75')}   "
        f"precision / recall at the best mean F1: {scores('precision recall')}",
    ]
    if report["leaked"]:
        lines.append(
            f"Leak: {report['leaked']} of these images have a near-duplicate in an earlier split. On the "
            f"{report['images'] - report['leaked']} unseen: mAP50 {scores('unseen_map50')}   mAP50:95 {scores('unseen_map')}"
        )
    parts = report["inspection"]
    good = f"{percent(parts['falsely_rejected'])}% of {parts['good_parts']} good parts are falsely rejected"
    return "\n".join(
        [
            *lines,
            f"small / medium / large: mAP {scores('map_small map_medium map_large')}   mAR {scores('mar_small mar_medium mar_large')}",
            f"mAR with 1 / 10 / 100 detections: {scores('mar1 mar10 mar100')}\n",
            table(rows),
            f"\nAt these thresholds {percent(parts['caught'])}% of {parts['defective_parts']} defective parts are caught; "
            f"{good if parts['good_parts'] else 'there are no good parts to measure false rejections on'}.",
        ]
    )
