"""Changing the settings of a dataclass by name: `key=value` words, keyword arguments, and their list for `--help`."""

import dataclasses
import functools
import inspect
import re
import sys
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any, TypeVar

from common.errors import UserError, suggest
from common.values import AUTO, as_word, convert, expected

Group = TypeVar("Group")


def split_words(words: Iterable[str]) -> dict[str, str]:
    changes = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            cure = f"Did you mean --data {word}?" if Path(word).exists() else "Settings are written as in epochs=30."
            raise UserError(f"Cannot read '{word}'. {cure}")
        changes[key] = text
    return changes


def override(settings: Group, changes: Mapping[str, Any]) -> Group:
    """A copy with the changes, each of which is a value or the text that stands for it."""
    return dataclasses.replace(settings, **read_changes(settings, changes))  # type: ignore[type-var]


def read_changes(settings: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    known = list(values_of(settings))
    values = {}
    for key, value in changes.items():
        if key in ("threshold", "conf") and key not in known:
            raise UserError(
                f"Write --threshold {value}, for predict or evaluate; in Python, predictor(source, {value})."
            )
        if key not in known:
            raise UserError(f"There is no setting '{key}'.{suggest(key, known)} train --help lists them all.")
        is_text = isinstance(value, str | PurePath)
        values[key] = read_value(settings, key, value, typed=True) if is_text else value
    return values


def read_value(settings: Any, key: str, value: Any, typed: bool = False) -> Any:
    """`value` as the type that the setting is declared with."""
    if key in getattr(settings, "plannable", ()) and isinstance(value, str) and value.lower() == AUTO:
        return AUTO
    kind = _declared_types(type(settings)).get(key, Any)  # type: ignore[arg-type]
    try:
        return convert(value, kind, typed)
    except (ValueError, TypeError):
        raise UserError(f"{key}={as_word(value)}: expected {expected(kind)}.") from None


def values_of(settings: Any) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings) if field.init}


def extract(group: type[Group], values: Mapping[str, Any]) -> Group:
    """One group's settings out of many."""
    return group(**{field.name: values[field.name] for field in dataclasses.fields(group)})  # type: ignore[arg-type]


def describe(settings: Any) -> str:
    """The settings with their values and the comments that stand beside them in the source."""
    comments: dict[str, str] = {}
    for group in reversed(type(settings).__mro__):
        if dataclasses.is_dataclass(group):
            comments |= re.findall(r"^    (\w+): [^#\n]*# (.*)$", inspect.getsource(group), re.MULTILINE)
    lines = (f"  {f'{key}={as_word(value)}':<26} {comments.get(key, '')}" for key, value in values_of(settings).items())
    return "\n".join(line.rstrip() for line in lines)


@functools.cache
def _declared_types(group: type) -> dict[str, Any]:
    """One at a time, since a user's annotation may name something that is imported only for the type checker."""
    kinds: dict[str, Any] = {}
    for base in reversed(group.__mro__):
        namespace = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for key, annotation in inspect.get_annotations(base).items():
            holder = type("Holder", (), {"__annotations__": {key: annotation}})
            try:
                kinds |= typing.get_type_hints(holder, namespace, namespace)
            except (NameError, TypeError):
                kinds[key] = Any
    return kinds
