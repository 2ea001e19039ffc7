"""Getting an experiment from a file, from `key=value` words, and to and from a checkpoint."""

import dataclasses
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from common.errors import UserError, suggest
from common.experiment import Experiment

DETECTOR_PACKAGES = ("ppfs", "ffmde")  # the only modules that a name on the command line or in a checkpoint imports
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def load_experiment(source: str) -> Experiment:
    """The `experiment` that a Python file defines, or a paper's full experiment by its package's name."""
    if source in DETECTOR_PACKAGES:
        return importlib.import_module(f"{source}.experiment").experiment
    path = Path(source)
    spec = importlib.util.spec_from_file_location(f"experiment_file_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        neighbours = [*map(str, path.parent.glob("*.py")), *DETECTOR_PACKAGES]
        meant = Path("experiments", f"{path.stem}.py")
        hint = f" Did you mean {meant}?" if meant.exists() else suggest(source, neighbours)
        raise UserError(f"There is no experiment file {source}.{hint}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        raise UserError(f"{source}{f':{lines[-1]}' if lines else ''}: {error}") from error
    if not isinstance(getattr(module, "experiment", None), Experiment):
        raise UserError(f"{source} must define `experiment`, as in `experiment = PPFSExperiment(epochs=100)`.")
    return override(module.experiment, [f"{key}={as_word(value)}" for key, value in _simple(module.experiment)])


def parse_overrides(experiment: Experiment, words: Sequence[str]) -> dict[str, Any]:
    types, known = get_type_hints(type(experiment)), [field.name for field in dataclasses.fields(experiment)]
    changes = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            cure = f"Did you mean --data {word}?" if Path(word).exists() else "Settings are written as in epochs=30."
            raise UserError(f"Cannot read '{word}'. {cure}")
        if key in ("threshold", "conf"):
            raise UserError(f"Write predict --threshold {text}, or in Python, predictor(source, threshold={text}).")
        if key not in known:
            raise UserError(f"There is no setting '{key}'.{suggest(key, known)} train --help lists them all.")
        try:
            changes[key] = _parse(text, types[key])
        except (ValueError, KeyError):
            raise UserError(f"{word}: expected {_expected(types[key])}.") from None
    return changes


def override(experiment: Experiment, words: Sequence[str]) -> Experiment:
    return dataclasses.replace(experiment, **parse_overrides(experiment, words))


def as_word(value: Any) -> str:
    """A setting's value as it is typed on the command line."""
    if isinstance(value, tuple | list):
        return "x".join(map(str, value))
    return "auto" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _simple(experiment: Experiment) -> list[tuple[str, Any]]:
    """The settings whose values can be typed, and so checked, as words."""
    plain = (str, int, float, Path)
    return [(key, value) for key, value in vars(experiment).items() if isinstance(value, plain)]


def _parse(text: str, kind: Any) -> Any:
    options = get_args(kind)
    if get_origin(kind) is Literal:
        return {option.lower(): option for option in options}[text.lower()]
    if type(None) in options:
        return None if text.lower() in ("auto", "none") else _parse(text, options[0])
    if kind == int | tuple[int, int]:
        sides = [int(side) for side in re.split("[x×,]", text.strip("()[]"), maxsplit=1)]
        return sides[0] if len(sides) == 1 else tuple(sides)
    return BOOLEANS[text.lower()] if kind is bool else {int: int, float: float, str: str}[kind](text)


def _expected(kind: Any) -> str:
    options = get_args(kind)
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(options)
    if type(None) in options:
        return f"{_expected(options[0])}, or auto"
    names = {int: "a whole number", float: "a number", bool: "true or false", int | tuple[int, int]: "640 or 512x1024"}
    return names.get(kind, "to find this setting in the experiment file: it cannot be typed")


def describe(experiment: Experiment) -> str:
    """The settings with their values and the comments that stand beside them in the source, for `--help`."""
    own = [cls for cls in reversed(type(experiment).__mro__) if issubclass(cls, Experiment)]
    sources = "".join(inspect.getsource(cls) for cls in own)
    found = re.findall(r"^    (\w+): [^#\n]*(?:# (.*))?$", sources, re.MULTILINE)
    comments = {key: "" for key, _ in found} | {key: comment for key, comment in found if comment}
    settings = vars(experiment)
    lines = [f"  {f'{key}={as_word(settings[key])}':<26} {comments[key]}" for key in comments if key in settings]
    return "\n".join(line.rstrip() for line in lines)


def to_primitives(experiment: Experiment) -> dict[str, Any]:
    cls = type(experiment)
    package = cls.__module__.partition(".")[0]
    family = package if package in DETECTOR_PACKAGES else None
    return {"family": family, "class": cls.__name__, "settings": dataclasses.asdict(experiment)}


def from_primitives(stored: dict[str, Any], own: Experiment | None = None) -> Experiment:
    """Rebuild an experiment. A class from outside our packages is never imported: it has to be given as `own`."""
    if stored["family"] in DETECTOR_PACKAGES:
        base = load_experiment(stored["family"])
    elif own is not None and type(own).__name__ == stored["class"]:
        base = own
    else:
        raise UserError(f"This run used its own experiment class, {stored['class']}: name its file with --exp.")
    settings = dict(stored["settings"])
    if isinstance(settings["image_size"], list):  # JSON has no tuples
        settings["image_size"] = tuple(settings["image_size"])
    return dataclasses.replace(base, **settings)
