"""Pass or fail the parts in images, folders, globs and videos, or before a camera (its number) or in a stream.

It ends with status 1 if some of the files could not be read.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from common.cli.shared import add_weights, keywords, split_settings
from common.errors import UserError
from common.files import new_folder, refuse_if_taken, require_path, write_atomically

if TYPE_CHECKING:
    from common.inference import Prediction

FORMATS = ("images", "json", "csv", "yolo", "labelme", "coco")
FAILURES_NAMED = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser, kinds="a checkpoint or an .onnx file")
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="and any key=value settings, such as tile=512")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/predict, then -2, -3, ...")
    parser.add_argument("--threshold", type=float, help="one score for all classes, instead of the stored ones")
    parser.add_argument(
        "--save", default="images,json,csv,yolo", metavar="KINDS", help="default: %(default)s; also labelme, coco"
    )


def main(arguments: argparse.Namespace) -> int:
    require_path(arguments.weights, "checkpoint")
    refuse_if_taken(arguments.out)
    if not set(formats := arguments.save.split(",")) <= set(FORMATS):
        raise UserError(f"--save takes some of {','.join(FORMATS)}, not '{arguments.save}'.")
    sources, settings = split_settings(arguments.sources)
    from common.inference import Predictor
    from common.inference.live import is_live
    from common.inference.outputs import output_names, write_predictions
    from common.inference.sources import find_files

    live = [source for source in sources if is_live(source)]
    if live and len(sources) > 1:
        raise UserError("A camera or a stream must be the only source.")
    files = (
        [] if live else list({os.path.abspath(file): file for each in sources for file in find_files(each)}.values())
    )
    predictor = Predictor.load(arguments.weights, arguments.exp, **keywords(settings, Predictor.load))
    predictions = predictor(live[0] if live else files, arguments.threshold)
    totals = _Totals()
    first = next(predictions)  # a camera that does not open leaves no folder behind
    with new_folder(arguments.out, Path("runs/predict")) as out:
        if "yolo" in formats:
            write_atomically(out / "classes.txt", "".join(f"{name}\n" for name in predictor.classes))
        names = output_names(files) if files else {}
        written = write_predictions(chain([first], predictions), names, out, formats, predictor, bool(live))
        with contextlib.closing(written):
            unreadable = _watch(written, totals, out) if live else _follow(written, totals, len(files))
    print(f"Wrote {out}" + (f". Unreadable files: {unreadable}." if unreadable else ""))
    return int(unreadable > 0)


class _Totals:
    def __init__(self) -> None:
        self.verdicts = Counter[str]()
        self.found = Counter[str]()
        self.started = time.perf_counter()

    def add(self, prediction: Prediction) -> None:
        self.verdicts[prediction.verdict] += 1
        if not prediction.error:
            self.found.update(prediction.names)

    def __str__(self) -> str:
        passed, failed = self.verdicts["pass"], self.verdicts["fail"]
        rate = (passed + failed) / (time.perf_counter() - self.started)
        counts = "".join(f"\n  {name} boxes: {count}" for name, count in self.found.most_common())
        return f"Of {passed + failed} images, {passed} pass and {failed} fail, at {rate:.0f} images/s.{counts}"


def _follow(predictions: Iterable[Prediction], totals: _Totals, files: int) -> int:
    """Show the progress and the totals. Returns how many files could not be read."""
    from tqdm import tqdm

    for prediction in tqdm(predictions, total=files, unit="image", leave=False, disable=None):
        totals.add(prediction)
        if prediction.error:
            tqdm.write(f"skipped {prediction.error}", sys.stderr)
        elif prediction.verdict == "fail" and totals.verdicts["fail"] <= FAILURES_NAMED:
            tqdm.write(_failure(prediction))
    if totals.verdicts["error"] == totals.verdicts.total():
        raise UserError("None of the files could be read.")
    if totals.verdicts["fail"] > FAILURES_NAMED:
        print(f"and {totals.verdicts['fail'] - FAILURES_NAMED} more")
    print(totals)
    return totals.verdicts["error"]


def _watch(predictions: Iterable[Prediction], totals: _Totals, out: Path) -> int:
    """Name each failure as it comes, until Ctrl-C, which is how this is meant to end."""
    dropped = 0
    print(f"Inspecting until Ctrl-C, into {out}.", flush=True)
    try:
        for prediction in predictions:
            totals.add(prediction)
            if prediction.frame.dropped and not dropped:
                warnings.warn("Frames come faster than they can be inspected, so some are dropped.", stacklevel=1)
            dropped += prediction.frame.dropped
            if prediction.verdict == "fail":
                print(_failure(prediction), flush=True)
    except KeyboardInterrupt:
        pass
    finally:
        print(f"{totals}\nFrames dropped, and so not inspected: {dropped}.")
    return 0


def _failure(prediction: Prediction) -> str:
    return f"FAIL {prediction.frame.name}: {prediction.names[0]} {prediction.scores[0]:.2f}"
