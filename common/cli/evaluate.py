"""Score a checkpoint, an exported model or a COCO results file on a split of a data set."""

import argparse
from pathlib import Path

from common.cli.shared import add_data, add_settings, add_weights, keywords
from common.experiment import Experiment
from common.files import new_folder, refuse_if_taken, require_path, write_json
from common.overrides import override, split_words
from common.text import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser, required=False, kinds="a checkpoint (ours or an Ultralytics YOLO's) or an .onnx file")
    parser.add_argument("--detections", type=Path, metavar="FILE", help="a COCO results file, instead of --weights")
    add_data(parser, "the data set (default: the one that the model trained on)")
    parser.add_argument(
        "--split", choices=("train", "val", "test"), help="default: val, or all of a folder of new images"
    )
    parser.add_argument(
        "--good", type=Path, metavar="DIR", help="images of good parts to score as well; no labels needed"
    )
    parser.add_argument("--threshold", type=float, help="one score for all classes, instead of the stored ones")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the scores")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the HTML report")
    parser.add_argument(
        "--label-errors", type=Path, metavar="DIR", help="rank the labels that are likeliest to be wrong"
    )
    parser.add_argument("--save-detections", type=Path, metavar="FILE", help="write a COCO results file")
    parser.add_argument("--save-labels", type=Path, metavar="FILE", help="write the split as a COCO labels file")
    parser.add_argument(
        "--calibrate", type=Path, metavar="FILE", help="save the checkpoint with --threshold, or with new ones from val"
    )
    add_settings(parser, "such as image_size=320, tile=512, precision=fp32, max_false_rejects=0.01 or min_caught=0.99")


def main(arguments: argparse.Namespace) -> None:
    data_sets = [("data set", path) for path in arguments.data or ()]
    for what, path in [("checkpoint", arguments.weights), ("results file", arguments.detections), *data_sets]:
        if path is not None:
            require_path(path, what)
    refuse_if_taken(arguments.label_errors, "Choose another folder for --label-errors.")
    if arguments.save_labels and not (arguments.weights or arguments.detections):
        _save_labels_alone(arguments)
        return
    from common.inference import evaluate
    from common.reports.summary import class_rows, summary_lines, verdict_lines

    data = split_words(arguments.settings).get("data") if arguments.data is None else arguments.data
    evaluation = evaluate(
        arguments.weights,
        data,
        split=arguments.split,
        detections=arguments.detections,
        threshold=arguments.threshold,
        good=arguments.good,
        calibrate=arguments.calibrate,
        experiment=arguments.exp,
        **keywords([word for word in arguments.settings if not word.startswith("data=")], evaluate),
    )
    if arguments.calibrate:
        print(f"Saved {arguments.calibrate} with the thresholds below.")
    if not arguments.split and len(evaluation.dataset.splits) == 1:
        print("This data is in one piece, so all of it is scored.")
    print(*verdict_lines(evaluation.metrics, evaluation.wishes), "", sep="\n")
    print(*summary_lines(evaluation.metrics), "", table(class_rows(evaluation.metrics)), sep="\n")
    if arguments.json:
        write_json(arguments.json, evaluation.metrics)
    if arguments.save_labels:
        evaluation.save_labels(arguments.save_labels)
    if arguments.save_detections:
        evaluation.save_detections(arguments.save_detections)
    if arguments.report:
        from common.reports.page import write_report

        source = arguments.weights or arguments.detections
        checkpoint = source if source.suffix == ".pt" else None
        write_report(arguments.report, str(source), evaluation, checkpoint)
    if arguments.label_errors:
        from common.reports.label_errors import write_label_errors

        with new_folder(arguments.label_errors, arguments.label_errors) as folder:
            print(f"Labels to look at: {write_label_errors(folder, evaluation)}")


def _save_labels_alone(arguments: argparse.Namespace) -> None:
    from common.data.coco_files import write_labels
    from common.inference.opening import open_split

    settings = override(Experiment(), split_words(arguments.settings))
    split = open_split(arguments.data, settings, arguments.split, arguments.good)
    write_labels(arguments.save_labels, split.dataset, split.records)
