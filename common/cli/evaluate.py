"""Score a checkpoint, an exported model or a COCO results file on a split of a data set."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from common.cli.shared import add_settings, add_weights, own_experiment, require_path
from common.engine.run_folder import RunFolder
from common.errors import UserError
from common.evaluation.summary import class_rows, summary_lines
from common.experiment import Experiment
from common.files import write_json
from common.settings import override
from common.text import table

if TYPE_CHECKING:
    from common.data.records import Dataset
    from common.engine.checkpoint import Checkpoint
    from common.inference.predictor import Predictor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser, required=False, kinds="a checkpoint (ours or an Ultralytics YOLO's) or an .onnx file")
    parser.add_argument("--detections", type=Path, metavar="FILE", help="a COCO results file, instead of --weights")
    parser.add_argument("--data", metavar="PATH", help="the data set (default: the one that the model trained on)")
    parser.add_argument(
        "--split", choices=("train", "val", "test"), help="default: val, or all of a folder of new images"
    )
    parser.add_argument(
        "--good", type=Path, metavar="DIR", help="images of good parts to score as well; no labels needed"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the scores")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the HTML report")
    parser.add_argument("--save-detections", type=Path, metavar="FILE", help="write a COCO results file")
    parser.add_argument("--save-labels", type=Path, metavar="FILE", help="write the split as a COCO labels file")
    parser.add_argument(
        "--calibrate", type=Path, metavar="FILE", help="choose thresholds anew on val; save the checkpoint with them"
    )
    add_settings(parser, "such as image_size=320, tile=512, precision=fp32 or required_recall=0.95")


def main(arguments: argparse.Namespace) -> None:
    _check(arguments)
    import numpy as np

    from common.data.splits import cut_splits, held_out_before, read_backgrounds, read_checked
    from common.evaluation.coco_files import read_results, write_labels, write_results
    from common.evaluation.evaluate import detect_as, full_report
    from common.evaluation.operating import DEFAULT_THRESHOLD
    from common.inference.loading import load_predictor

    if arguments.weights:
        predictor, checkpoint = load_predictor(
            arguments.weights,
            own_experiment(arguments),
            arguments.settings,
            calibrates=True,
        )
        experiment, cut = predictor.experiment, checkpoint.cut
    else:
        experiment, cut = override(Experiment(), arguments.settings), {}
    demo = RunFolder(arguments.weights.parent).demo_data if arguments.weights else None
    if not (data := arguments.data or experiment.data or (demo and demo.exists() and demo)):
        raise UserError("Name the data set with --data.")
    dataset, twins = read_checked(Path(data))
    if (
        arguments.weights
        and not arguments.split
        and len(dataset.splits) == 1
        and not held_out_before(dataset, twins, cut)
    ):
        print("This data is in one piece, so all of it is scored.")
        split = next(iter(dataset.splits))
    else:
        cut_splits(dataset, twins, experiment, cut)
        split = arguments.split or ("val" if "val" in dataset.splits else experiment.validate_on)
    records, leaked = dataset.split(split), list(twins.leaked(dataset, split))
    if arguments.good:
        good = read_backgrounds(require_path(arguments.good, "folder"), dataset)
        for record in good:
            record.image_id = str(record.path)
        records = dataset.splits[split] = records + good
        leaked += [False] * len(good)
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
    report = full_report(dataset, split, detections, np.array(leaked), thresholds)
    print(*summary_lines(report), "", table(class_rows(report)), sep="\n")
    if arguments.json:
        write_json(arguments.json, report)
    if arguments.report:
        from common.evaluation.report import write_report

        title = str(arguments.weights or arguments.detections)
        write_report(arguments.report, title, report, records, detections)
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
    from common.evaluation.metrics import score_curve
    from common.evaluation.operating import choose_thresholds

    records = dataset.split("val")
    matches = match(records, detect_as(dataset.classes, predictor, records)[0], len(dataset.classes))
    chosen = choose_thresholds(matches, predictor.experiment.required_recall)
    for label, index in enumerate(match_classes(predictor.classes, dataset.classes)):
        if index >= 0 and matches[index].labelled.any():
            predictor.thresholds[label] = chosen[index]
            if (reach := score_curve(matches[index]).recall[0]) < predictor.experiment.required_recall:
                print(f"Warning: {dataset.classes[index]} reaches only {reach:.0%} recall on val, at any threshold.")
    if out:
        dataclasses.replace(checkpoint, experiment=predictor.experiment, thresholds=predictor.thresholds).save(out)
        print(f"Saved {out} with the thresholds below.")
