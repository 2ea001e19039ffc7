"""Finding an experiment by its name or its file, and running that file."""

import hashlib
import importlib
import sys
import traceback
import types
from pathlib import Path

from common.errors import UserError, suggest
from common.experiment import Experiment

FAMILIES = ("ppfs", "ffmde")  # the only packages that a name in a stored file can make us import
MODULE_PREFIX = "experiment_file_"

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the clone's experiments/ inside the package.
EXPERIMENTS = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "experiments"

_folders_on_path: list[str] = []  # those that we put there, the latest first


def load_experiment(source: str | Path) -> Experiment:
    """The `experiment` of a Python file, of one of our experiments by its name, or of a paper by its package's."""
    path = find_file(source)
    if path is None:
        return importlib.import_module(f"{source}.experiment").experiment
    experiment = getattr(run_file(path), "experiment", None)
    if not isinstance(experiment, Experiment):
        raise UserError(f"{source} must define `experiment`, as in `experiment = PPFSExperiment(epochs=100)`.")
    return experiment


def find_file(source: str | Path) -> Path | None:
    """None for a paper's package."""
    if source in FAMILIES:
        return None
    path = Path(source).expanduser()
    ours = EXPERIMENTS / f"{path.stem}.py"
    if path.is_file() and path.suffix == ".py":
        return path
    if ours.is_file() and path in (Path(path.stem), Path("experiments", ours.name)):
        return ours
    known = [*map(str, path.parent.glob("*.py")), *FAMILIES, *(file.stem for file in EXPERIMENTS.glob("*.py"))]
    hint = f" Did you mean experiments/{ours.name}?" if ours.is_file() else suggest(str(source), known)
    raise UserError(f"There is no experiment file {source}.{hint}")


def run_file(path: Path) -> types.ModuleType:
    """Always from its text: Python's bytecode cache would miss an edit made within the same second."""
    location = path.resolve()
    module = types.ModuleType(MODULE_PREFIX + hashlib.sha256(bytes(location)).hexdigest()[:12])
    module.__file__ = str(location)
    sys.modules[module.__name__] = module
    _let_siblings_be_imported(location.parent)
    try:
        exec(compile(location.read_bytes(), location, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == module.__file__]
        raise UserError(f"{path}{f':{lines[-1]}' if lines else ''}: {error}") from error
    return module


def file_behind(experiment: Experiment) -> Path | None:
    """The experiment file that defines its class, if one does."""
    name = type(experiment).__module__
    return Path(str(sys.modules[name].__file__)) if name.startswith(MODULE_PREFIX) else None


def imported_siblings(file: Path) -> list[Path]:
    """The modules and packages beside `file` that have been imported, but for our own."""
    if file.resolve().parent.name == "site-packages":  # its neighbours are libraries
        return []
    found = (_file_in(file.resolve().parent, name) for name in sorted(sys.modules))
    return [path for path in found if path]


def _let_siblings_be_imported(folder: Path) -> None:
    """Installed packages keep their names; among experiments' folders, the latest wins."""
    others = [other for other in _folders_on_path if other != str(folder)]
    earlier_folders = [Path(other) for other in others]
    for name in list(sys.modules):
        if any(_file_in(other, name) for other in earlier_folders):
            namesake = folder / name.partition(".")[0]
            if namesake.is_dir() or namesake.with_suffix(".py").exists():
                del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if entry not in _folders_on_path]
    _folders_on_path[:] = others if str(folder) in sys.path else [str(folder), *others]
    sys.path.extend(_folders_on_path)
    importlib.invalidate_caches()


def _file_in(folder: Path, module_name: str) -> Path | None:
    """The module's source, if it was imported from `folder` itself, and not from an environment somewhere below."""
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not file.startswith(str(folder)):
        return None
    parts = module_name.split(".")
    stem = folder.joinpath(*parts)
    is_sibling = Path(file) in (stem.with_suffix(".py"), stem / "__init__.py")
    return Path(file) if is_sibling and parts[0] not in ("common", *FAMILIES) else None
