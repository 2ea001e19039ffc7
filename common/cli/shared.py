"""Arguments and printing that several commands have in common."""

import argparse
import inspect
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.overrides import describe, split_words
from common.store.experiment_files import FAMILIES, load_experiment

EXPERIMENT_HELP = "an experiment file, one of ours by its name (such as fast), or `ppfs` or `ffmde`"


def add_settings(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("settings", nargs="*", default=[], metavar="key=value", help=text)


def add_weights(parser: argparse.ArgumentParser, required: bool = True, kinds: str = "a checkpoint") -> None:
    parser.add_argument("--weights", type=Path, required=required, metavar="FILE", help=kinds)
    add_own_experiments(parser)


def add_data(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--data", action="append", metavar="PATH", help=f"{text}; repeat it to join sets by class name")


def one_data_set(given: list[str] | None) -> str | None:
    if given and len(given) > 1:
        raise UserError("This command takes one --data.")
    return given[0] if given else None


def add_own_experiments(parser: argparse.ArgumentParser) -> None:
    text = "only for a model that your own experiment builds: its file; may be repeated"
    parser.add_argument("--exp", action="append", metavar="FILE", help=text)


def keywords(words: Sequence[str], function: Any) -> dict[str, str]:
    """key=value words as keyword arguments. A word must not slip in as one of the function's own."""
    settings = split_words(words)
    options = [key for key in settings if key in inspect.signature(function).parameters]
    if options:
        raise UserError(f"There is no setting '{options[0]}'. Options take dashes, and --help lists them.")
    return settings


def list_settings_in_help(parser: argparse.ArgumentParser) -> None:
    """`--help` then ends with the settings of the experiment that `--exp` names, or of both papers'."""
    plain = parser.format_help

    def format_help() -> str:
        peek = argparse.ArgumentParser(add_help=False)
        peek.add_argument("--exp")
        named = peek.parse_known_args()[0].exp
        try:
            sections = [(name, load_experiment(name)) for name in ([named] if named else FAMILIES)]
        except UserError as error:
            return f"{plain()}\n{error}\n"
        return plain() + "".join(f"\nsettings of {name}:\n{describe(found)}\n" for name, found in sections)

    parser.format_help = format_help  # type: ignore[method-assign]


def split_settings(words: list[str], what: str = "image, folder, glob or video") -> tuple[list[str], list[str]]:
    """Sources and key=value settings. A path that exists is a source, whatever it looks like."""
    settings = [word for word in words if re.fullmatch(r"\w+=[^/\\*]*", word) and not os.path.exists(word)]
    if len(settings) == len(words):
        raise UserError(f"Name at least one {what}.")
    return [word for word in words if word not in settings], settings
