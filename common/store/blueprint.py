"""An experiment, or just its architecture, as stored: the exact class, and every one of its settings."""

import dataclasses
import hashlib
import inspect
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.experiment import Architecture, Experiment
from common.overrides import read_value, values_of
from common.settings import DataSettings, RuntimeSettings, names_of
from common.store.experiment_files import FAMILIES, load_experiment
from common.values import to_primitive

# What `--exp` gives: the experiments, or their files, among which a class of the user's is looked for.
Supplied = Experiment | str | Path | Sequence[Experiment | str | Path] | None


@dataclasses.dataclass(frozen=True)
class Blueprint:
    family: str | None  # the paper's package, if the class is exactly one of its own
    class_name: str
    settings: dict[str, Any]  # as primitives
    source: dict[str, str] = dataclasses.field(default_factory=dict)  # of a user's class: its file's path and digest

    @classmethod
    def of_experiment(cls, experiment: Experiment) -> "Blueprint":
        kind = type(experiment)
        settings = {key: to_primitive(value) for key, value in values_of(experiment).items()}
        for family in FAMILIES:
            if kind is type(load_experiment(family)):
                return cls(family, kind.__name__, settings)
        return cls(None, kind.__name__, settings, _source_of(kind))

    @classmethod
    def of_model(cls, experiment: Experiment) -> "Blueprint":
        """An experiment that changes only how a model is trained leaves a model that opens without its file."""
        whole = cls.of_experiment(experiment)
        for family in FAMILIES:
            stock = stock_architecture(family)
            if isinstance(experiment, stock) and not _overrides_a_method(type(experiment), stock):
                return cls(family, stock.__name__, {key: whole.settings[key] for key in names_of(stock)})
        incidental = names_of(DataSettings, RuntimeSettings)  # the user's methods may read any of the others
        settings = {key: value for key, value in whole.settings.items() if key not in incidental}
        return dataclasses.replace(whole, settings=settings)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Blueprint":
        return cls(stored["family"], stored["class"], dict(stored["settings"]), dict(stored["source"]))

    def to_stored(self) -> dict[str, Any]:
        return {"family": self.family, "class": self.class_name, "settings": self.settings, "source": self.source}

    @property
    def is_tested(self) -> bool:
        """Whether all of its code is ours."""
        return self.family is not None and not self.settings.get("backbone")

    def public(self) -> "Blueprint":
        """Without the folders of this machine, or a user's own settings, which may hold anything."""
        if self.family is None:
            return Blueprint(None, self.class_name, {})
        return self.changed({key: Path(value).name for key, value in self.settings.items() if isinstance(value, str)})

    def changed(self, settings: dict[str, Any]) -> "Blueprint":
        return dataclasses.replace(self, settings=self.settings | settings)

    def architecture(self, supplied: Supplied = None) -> Architecture:
        if self.family in FAMILIES:
            return self._restore(stock_architecture(self.family)())
        found = self._find(supplied)
        source = _source_of(type(found))
        if source and self.source and source["digest"] != self.source["digest"]:
            name = Path(source["path"]).name
            warnings.warn(
                f"{name} has changed since this model trained; its run's code/ has it as it was.", stacklevel=1
            )
        return self._restore(found, may_lack=names_of(DataSettings, RuntimeSettings))

    def experiment(self, supplied: Supplied = None) -> Experiment:
        return self._restore(load_experiment(self.family) if self.family in FAMILIES else self._find(supplied))

    def _restore(self, base: Any, may_lack: Sequence[str] = ()) -> Any:
        """`base` gives the class. Its values stand in only for those that cannot be stored, such as functions."""
        current = values_of(base)
        unknown = [key for key in self.settings if key not in current]
        absent = [key for key in current if key not in self.settings and key not in may_lack]
        if unknown:
            raise UserError(
                f"{type(base).__name__} has no setting {', '.join(unknown)}, which was stored. "
                + ("Upgrade defectdet." if self.family else "Give --exp the copy in the run's code/ folder.")
            )
        if absent and self.family:
            raise UserError(f"The stored settings lack {', '.join(absent)}, and no default can stand in for that.")
        if absent:
            warnings.warn(f"{self.class_name} has gained {', '.join(absent)}: taking its file's values.", stacklevel=1)
        differing = {key: value for key, value in self.settings.items() if value != to_primitive(current[key])}
        return dataclasses.replace(base, **{key: read_value(base, key, value) for key, value in differing.items()})

    def _find(self, supplied: Supplied) -> Experiment:
        """A stored name is never imported. Among several classes of that name, the one from the same file is meant."""
        supplied = candidates(supplied)
        likeness = {}
        for index, candidate in enumerate(supplied):
            kind = type(_loaded(candidate))
            if kind.__name__ == self.class_name:
                likeness[index] = _likeness(_source_of(kind), self.source)
        best = max(likeness, key=lambda index: likeness[index], default=None)
        # Without a record of the file, as in format 1, a class of that name will do if it is the only one.
        if best is None or not (any(likeness[best]) or (len(likeness) == 1 and not self.source)):
            file = f" ({Path(self.source['path']).name})" if self.source else ""
            raise UserError(
                f"This run used its own experiment class, {self.class_name}: name its file{file} with --exp."
            )
        return _loaded(supplied[best])  # again, so that what it imports later are its own siblings


def candidates(supplied: Supplied) -> list[Experiment | str | Path]:
    if not supplied:
        return []
    return [supplied] if isinstance(supplied, Experiment | str | Path) else list(supplied)


def stock_architecture(family: str) -> type[Architecture]:
    bases = type(load_experiment(family)).__mro__
    return next(base for base in bases if issubclass(base, Architecture) and not issubclass(base, Experiment))


def file_of(kind: type) -> Path | None:
    """None for a class that was typed into a notebook."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return Path(file).resolve() if file and Path(file).is_file() else None


def _loaded(candidate: Experiment | str | Path) -> Experiment:
    return candidate if isinstance(candidate, Experiment) else load_experiment(candidate)


def _overrides_a_method(kind: type, stock: type) -> bool:
    methods = [name for name, _ in inspect.getmembers(stock, inspect.isfunction) if not name.startswith("__")]
    return any(getattr(kind, name) is not getattr(stock, name) for name in methods)


def _source_of(kind: type) -> dict[str, str]:
    file = file_of(kind)
    return {"path": str(file), "digest": hashlib.sha256(file.read_bytes()).hexdigest()[:20]} if file else {}


def _likeness(source: dict[str, str], stored: dict[str, str]) -> tuple[bool, ...]:
    if not (source and stored):
        return (False,)
    same_name = Path(source["path"]).name == Path(stored["path"]).name
    return source["digest"] == stored["digest"], source["path"] == stored["path"], same_name
