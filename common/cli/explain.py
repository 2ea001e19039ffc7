"""Draw the papers' figures for a trained model.

Grad-CAM for any model; spectral masks, gates and edge maps for PPFS-YOLO; the receptive field for FF-MDE.
"""

import argparse
from pathlib import Path

from common.cli.shared import add_weights, keywords, split_settings
from common.files import new_folder, refuse_if_taken, require_path, write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="images, of which a few are used; and key=value")
    parser.add_argument("--beside", type=Path, metavar="FILE", help="a second checkpoint, to compare receptive fields")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/explain, then -2, -3, ...")


def main(arguments: argparse.Namespace) -> None:
    require_path(arguments.weights, "checkpoint")
    refuse_if_taken(arguments.out)
    sources, settings = split_settings(arguments.sources)
    from common.figures import as_png
    from common.reports.explain import explain

    figures = explain(arguments.weights, sources, arguments.beside, arguments.exp, **keywords(settings, explain))
    with new_folder(arguments.out, Path("runs/explain")) as out:
        for name, figure in figures.items():
            write_atomically(out / f"{name}.png", as_png(figure))
            print(f"Wrote {out / name}.png")
