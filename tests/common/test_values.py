"""Users' own settings, of any ordinary type: typed, stored and restored."""

import enum
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, Optional

import numpy as np
import pytest
import torch
from torch import nn

from common.errors import UserError
from common.overrides import describe, override, split_words
from common.store.blueprint import Blueprint
from common.values import as_word, to_primitive
from ppfs.experiment import PPFSExperiment


class Mode(enum.Enum):
    FAST = "quick"
    SLOW = "thorough"


@dataclass(frozen=True)
class Inner:
    size: int = 1
    folder: Path = Path("a")


@dataclass(kw_only=True, frozen=True)
class Mine(PPFSExperiment):
    offset: float = -1.5  # may be negative
    widths: tuple[int, ...] = (1, 2, 3)
    pair: tuple[float, str] = (0.5, "a")
    names: list[str] = field(default_factory=list)
    nested: Sequence[tuple[int, int]] = ((1, 2),)
    kinds: frozenset[str] = frozenset({"a"})
    costs: dict[str, float] = field(default_factory=lambda: {"dent": 1.0})
    by_level: dict[int, bool] = field(default_factory=dict)
    teacher: Path | None = None
    note: Optional[str] = "auto"  # noqa: UP045
    either: str | int = "x"
    level: Literal[3, 4] = 3
    mode: Mode = Mode.FAST
    inner: Inner = Inner()
    loose: list = field(default_factory=list)
    activation: type[nn.Module] = nn.GELU
    schedule: Callable[[float], float] = lambda x: x
    unknown: "NotImported" = 3  # noqa: F821


TYPED = {
    "offset=-2": -2.0,
    "widths=32,64": (32, 64),
    "widths=(8)": (8,),
    "pair=[1, b]": (1.0, "b"),
    "names=no,1,b c": ["no", "1", "b c"],
    "names=": [],
    "nested=[[1,2],[3,4]]": ((1, 2), (3, 4)),
    "kinds=b,a": frozenset("ab"),
    "costs={hole: 2.5, rust: 1}": {"hole": 2.5, "rust": 1.0},
    "costs=hole:2.5": {"hole": 2.5},
    "by_level={3: true}": {3: True},
    "teacher=runs/a b/best.pt": Path("runs/a b/best.pt"),
    "note=none": None,
    "either=5": 5,
    "level=4": 4,
    "mode=slow": Mode.SLOW,
    "mode=thorough": Mode.SLOW,
    "inner={size: 2, folder: b/c}": Inner(2, Path("b/c")),
    "loose=1,2.5,x": [1, 2.5, "x"],
    "unknown=4": 4,
    "image_size=64x96": (64, 96),
}


@pytest.mark.parametrize("word", TYPED)
def test_a_value_is_typed_printed_stored_and_restored(word):
    ((key, _),) = split_words([word]).items()
    experiment = override(Mine(), split_words([word]))
    assert getattr(experiment, key) == TYPED[word] and type(getattr(experiment, key)) is type(TYPED[word])
    assert override(Mine(), {key: as_word(TYPED[word])}) == experiment
    stored = json.loads(json.dumps(Blueprint.of_experiment(experiment).to_stored()))
    assert Blueprint.from_stored(stored).experiment(Mine()) == experiment


@pytest.mark.parametrize(
    ("word", "cure"),
    [
        ("widths=1,x", "each a whole number"),
        ("pair=1", "between commas"),
        ("costs=[1", "pairs such as"),
        ("mode=medium", "FAST, SLOW"),
        ("inner={depth: 1}", "pairs such as"),
        ("activation=ReLU", "cannot be typed"),
    ],
)
def test_a_wrong_value_is_told_what_is_expected(word, cure):
    with pytest.raises(UserError, match=cure):
        override(Mine(), split_words([word]))


@pytest.mark.parametrize("settings", [{"scale": "x"}, {"epochs": 2.5}, {"lr": -1}, {"fsf": "perhaps"}])
def test_values_written_in_python_are_checked_too(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        PPFSExperiment(**settings)


def test_help_lists_a_users_settings():
    assert "offset=-1.5                may be negative" in describe(Mine()) and "activation=GELU" in describe(Mine())


def test_numpys_numbers_become_pythons():
    experiment = PPFSExperiment(batch_size=np.int64(4), lr=np.float32(0.5))
    assert (type(experiment.batch_size), type(experiment.lr)) == (int, float)


@pytest.mark.parametrize(
    "body", [{"epochs": 5}, {"epochs": 5, "__annotations__": {"epochs": int}}, {"loss_factor": id}]
)
def test_what_a_subclass_says_is_never_ignored(body):
    with pytest.raises(UserError, match=next(iter(body))):
        type("Forgetful", (PPFSExperiment,), body)()


def test_objects_that_differ_are_stored_differently():
    values = [partial(nn.LeakyReLU, 0.1), partial(nn.LeakyReLU, 0.2), nn.ELU(1), nn.ELU(2), torch.half, torch.float]
    assert len({json.dumps(to_primitive(value)) for value in values}) == len(values)
