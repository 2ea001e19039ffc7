"""Find defects in images, folders, globs and videos. It ends with status 1 if some of the files could not be read."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from common.cli.shared import add_weights, keywords, split_settings
from common.errors import UserError
from common.files import new_folder, refuse_if_taken, require_path, write_atomically

if TYPE_CHECKING:
    from common.inference import Prediction

FORMATS = ("images", "json", "csv", "yolo")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser, kinds="a checkpoint or an .onnx file")
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="and any key=value settings, such as tile=512")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/predict, then -2, -3, ...")
    parser.add_argument("--threshold", type=float, help="one score for all classes, instead of the stored ones")
    parser.add_argument("--save", default=",".join(FORMATS), metavar="KINDS", help="default: %(default)s")


def main(arguments: argparse.Namespace) -> int:
    require_path(arguments.weights, "checkpoint")
    refuse_if_taken(arguments.out)
    if not set(formats := arguments.save.split(",")) <= set(FORMATS):
        raise UserError(f"--save takes some of {','.join(FORMATS)}, not '{arguments.save}'.")
    sources, settings = split_settings(arguments.sources)
    from common.inference import Predictor
    from common.inference.outputs import output_names, write_predictions
    from common.inference.sources import find_files

    files = list({os.path.abspath(file): file for source in sources for file in find_files(source)}.values())
    predictor = Predictor.load(arguments.weights, arguments.exp, **keywords(settings, Predictor.load))
    predictions = predictor(files, arguments.threshold)
    with new_folder(arguments.out, Path("runs/predict")) as out:
        if "yolo" in formats:
            write_atomically(out / "classes.txt", "".join(f"{name}\n" for name in predictor.classes))
        written = write_predictions(predictions, output_names(files), out, formats, predictor.category_ids)
        with contextlib.closing(written):
            unreadable = _follow(written, len(files))
    print(f"Wrote {out}" + (f". Unreadable files: {unreadable}." if unreadable else ""))
    return int(unreadable > 0)


def _follow(predictions: Iterable[Prediction], files: int) -> int:
    """Show the progress and the totals. Returns how many files could not be read."""
    from tqdm import tqdm

    found = Counter[str]()
    images = flagged = unreadable = 0
    started = time.perf_counter()
    for prediction in tqdm(predictions, total=files, unit="image", leave=False, disable=None):
        if prediction.error:
            tqdm.write(f"skipped {prediction.error}", sys.stderr)
            unreadable += 1
        else:
            found.update(prediction.names)
            images += 1
            flagged += bool(prediction.names)
    if not images:
        raise UserError("None of the files could be read.")
    counts = "".join(f"\n  {name}: {count}" for name, count in found.most_common())
    rate = images / (time.perf_counter() - started)
    print(f"Defects in {flagged} of {images} images, at {rate:.0f} images/s.{counts}")
    return unreadable
