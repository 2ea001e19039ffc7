"""Arguments and printing that several commands have in common."""

import argparse
import os
import re
from pathlib import Path

from common.errors import UserError
from common.experiment import Experiment
from common.settings import DETECTOR_PACKAGES, describe, load_experiment


def add_settings(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("settings", nargs="*", default=[], metavar="key=value", help=text)


def add_weights(parser: argparse.ArgumentParser, required: bool = True, kinds: str = "a checkpoint") -> None:
    parser.add_argument("--weights", type=Path, required=required, metavar="FILE", help=kinds)
    parser.add_argument("--exp", metavar="FILE", help="only if the run used an experiment class of your own: its file")


def own_experiment(arguments: argparse.Namespace) -> Experiment | None:
    return load_experiment(arguments.exp) if arguments.exp else None


def list_settings_in_help(parser: argparse.ArgumentParser) -> None:
    """`--help` then ends with the settings of the experiment that `--exp` names, or of both papers'."""
    plain = parser.format_help

    def format_help() -> str:
        peek = argparse.ArgumentParser(add_help=False)
        peek.add_argument("--exp")
        named = peek.parse_known_args()[0].exp
        try:
            sections = [(name, load_experiment(name)) for name in ([named] if named else DETECTOR_PACKAGES)]
        except UserError as error:
            return f"{plain()}\n{error}\n"
        return plain() + "".join(f"\nsettings of {name}:\n{describe(found)}\n" for name, found in sections)

    parser.format_help = format_help  # type: ignore[method-assign]


def require_path(path: str | Path, what: str) -> Path:
    """Checked before anything heavy is imported, so that a slip is answered at once."""
    found = Path(path).expanduser().absolute()
    if not str(path) or not found.exists():
        raise UserError(f"There is no {what} at '{path}'.")
    return found


def split_settings(words: list[str], what: str = "image, folder, glob or video") -> tuple[list[str], list[str]]:
    """Sources and key=value settings. A path that exists is a source, whatever it looks like."""
    settings = [word for word in words if re.fullmatch(r"\w+=[^/\\*]*", word) and not os.path.exists(word)]
    if len(settings) == len(words):
        raise UserError(f"Name at least one {what}.")
    return [word for word in words if word not in settings], settings
