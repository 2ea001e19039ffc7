"""A setting's value in its three forms: as Python has it, as it is typed, and as it is stored."""

import ast
import collections.abc
import dataclasses
import enum
import functools
import re
import types
import typing
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
COLLECTIONS = (tuple, list, set, frozenset, collections.abc.Sequence)
MAPPINGS = (dict, collections.abc.Mapping)
Size = int | tuple[int, int]
AUTO: Any = "auto"  # leaves a setting to the planner


def to_primitive(value: Any) -> Any:
    """What JSON can hold. Of a function, a class or another object, only the name is kept."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return value.__qualname__
    if isinstance(value, functools.partial):
        return to_primitive([value.func, value.args, value.keywords])
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays
        return value.tolist()
    if dataclasses.is_dataclass(value):
        return {field.name: to_primitive(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, collections.abc.Mapping):
        return {str(to_primitive(key)): to_primitive(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(to_primitive, value), key=repr)
    if isinstance(value, tuple | list | range):
        return [to_primitive(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    is_pytorchs = type(value).__module__.partition(".")[0] == "torch"  # a layer or a dtype, which prints its arguments
    return re.sub(r" at 0x\w+", "", repr(value)) if is_pytorchs else type(value).__qualname__


def as_word(value: Any) -> str:
    """A value as it is typed on the command line."""
    value = to_primitive(value)
    if value is None:
        return "auto"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {as_word(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        is_size = len(value) == 2 and all(type(item) is int for item in value)
        return "x".join(map(str, value)) if is_size else f"[{','.join(map(as_word, value))}]"
    return str(value)


def convert(value: Any, kind: Any, typed: bool = False) -> Any:
    """A primitive, or `typed` text, as a value of the annotation `kind`. Raises ValueError if it cannot be one."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    typed_word = typed and isinstance(value, str)
    if origin in (typing.Union, types.UnionType):
        return _first_that_fits(value, arguments, typed)
    if origin is Literal:
        return _look_up(value, {as_word(option): option for option in arguments})
    if kind in (Any, object):
        return _guess(value) if typed_word else value
    if kind is bool:
        return _look_up(value, BOOLEANS)
    if kind in (int, float) and not isinstance(value, bool):
        return kind(str(value))  # through text, so that 1.5 is not taken for 1
    if kind is str and isinstance(value, str | PurePath):
        return str(value)
    if origin in COLLECTIONS:
        return _collection(_split(value) if typed_word else value, origin, arguments, typed)
    if origin in MAPPINGS:
        key_kind, item_kind = arguments or (Any, Any)
        items = _pairs(value).items()
        return {convert(key, key_kind, typed=True): convert(item, item_kind, typed) for key, item in items}
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return _look_up(value, {as_word(member.value): member for member in kind} | dict(kind.__members__))
    if isinstance(kind, type) and issubclass(kind, PurePath) and isinstance(value, str | PurePath):
        return kind(value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        kinds = typing.get_type_hints(kind)
        return kind(**{key: convert(item, _look_up(key, kinds), typed) for key, item in _pairs(value).items()})
    raise ValueError(value)


def expected(kind: Any) -> str:
    """How a value of this annotation is typed, for an error message."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    plain = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Size: "640 or 512x1024"}
    plain[types.NoneType] = "auto"
    if kind in plain:
        return plain[kind]
    if origin is Literal:
        return "one of " + ", ".join(map(as_word, arguments))
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(map(expected, arguments))
    if origin in COLLECTIONS:
        return "values between commas" + (f", each {expected(arguments[0])}" if arguments else "")
    if origin in MAPPINGS or dataclasses.is_dataclass(kind):
        return "pairs such as {a: 1, b: 2}"
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return "one of " + ", ".join(kind.__members__)
    return "this setting in the experiment file, since it cannot be typed"


def _first_that_fits(value: Any, options: tuple[Any, ...], typed: bool) -> Any:
    if types.NoneType in options and (value is None or (typed and str(value).lower() in ("auto", "none"))):
        return None
    if not typed and type(value) in options:
        return value
    for option in sorted(options, key=lambda option: option is str):  # any word would pass for text
        try:
            return convert(value, option, typed)
        except ValueError:
            continue
    raise ValueError(value)


def _look_up(value: Any, options: dict[str, Any]) -> Any:
    for word, option in options.items():
        if word.lower() == as_word(value).lower():
            return option
    raise ValueError(value)


def _guess(word: str) -> Any:
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError):
        return {"true": True, "false": False}.get(word, word)


def _collection(items: Any, origin: Any, kinds: tuple[Any, ...], typed: bool) -> Any:
    if not isinstance(items, list | tuple):
        raise ValueError(items)
    if len(kinds) < 2 or kinds[-1] is Ellipsis:
        kinds = (kinds[0] if kinds else Any,) * len(items)
    converted = [convert(item, kind, typed) for item, kind in zip(items, kinds, strict=True)]
    return tuple(converted) if origin is collections.abc.Sequence else origin(converted)


def _split(text: str) -> Any:
    if re.fullmatch(r"\d+[x×]\d+", text):
        return re.split("[x×]", text)
    text = text.strip().replace("(", "[").replace(")", "]")
    return _read_nested(text if text.startswith("[") else f"[{text}]")


def _pairs(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        spaced = re.sub(r":(?=\S)(?![/\\])", ": ", value)
        value = _read_nested(spaced if spaced.startswith("{") else f"{{{spaced}}}")
    if not isinstance(value, dict):
        raise ValueError(value)
    return value


def _read_nested(text: str) -> Any:
    """Lists and mappings of words. The annotation, not YAML, then says what each word is."""
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(text) from error
