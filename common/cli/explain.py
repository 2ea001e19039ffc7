"""Draw the papers' figures for a trained model.

Grad-CAM for any model; spectral masks, gates and edge maps for PPFS-YOLO; the receptive field for FF-MDE.
"""

import argparse
import sys
from pathlib import Path

from common.cli.shared import add_weights, own_experiment, require_path, split_settings
from common.errors import UserError
from common.files import new_folder, refuse_if_taken, write_atomically

IMAGES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help=f"images, of which {IMAGES} are used; and key=value"
    )
    parser.add_argument("--beside", type=Path, metavar="FILE", help="a second checkpoint, to compare receptive fields")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/explain, then -2, -3, ...")


def main(arguments: argparse.Namespace) -> None:
    require_path(arguments.weights, "checkpoint")
    refuse_if_taken(arguments.out)
    sources, settings = split_settings(arguments.sources)
    import numpy as np
    import torch

    from common.data.images import UnreadableImage, to_eight_bits
    from common.data.tiles import tile_windows
    from common.engine.checkpoint import load_checkpoint
    from common.inference.loading import for_inference
    from common.inference.predictor import View
    from common.inference.sources import find_files, frames
    from common.plots.charts import as_png
    from common.plots.gradcam import grad_cam_figure

    files = [file for source in sources for file in find_files(source)]
    checkpoint = load_checkpoint(arguments.weights, own_experiment(arguments))
    experiment = for_inference(checkpoint.experiment, settings)
    views = []
    for frame in frames(files[:: max(1, len(files) // IMAGES)]):
        try:
            image = to_eight_bits(frame.read(), experiment.bit_depth)
        except UnreadableImage as error:
            print(f"skipped {error}", file=sys.stderr)
            continue
        windows = tile_windows(image.shape[:2], experiment.tile, experiment.tile_overlap)
        views += [View.of(image, window, experiment).pixels for window in windows]
        if len(views) >= IMAGES:
            break
    if not views:
        raise UserError("None of the files could be read.")
    images = torch.from_numpy(np.stack(views[:IMAGES])).permute(0, 3, 1, 2) / 255
    model = checkpoint.build_model()
    other = load_checkpoint(arguments.beside, own_experiment(arguments)).build_model() if arguments.beside else None
    figures = {"grad-cam": grad_cam_figure(model, images, checkpoint.classes)} | experiment.figures(
        model, images, other
    )
    out = new_folder(arguments.out or Path("runs/explain"))
    for name, figure in figures.items():
        write_atomically(out / f"{name}.png", as_png(figure))
        print(f"Wrote {out / name}.png")
