"""What a run keeps so that it can be traced: the user's code, our commit, the libraries and the ranks."""

import contextlib
import importlib.metadata
import json
import platform
import subprocess
import warnings
from pathlib import Path
from typing import Any

import cv2

from common import ranks
from common.files import write_atomically
from common.runtime import Runtime
from common.store.blueprint import Blueprint
from common.store.experiment_files import imported_siblings
from common.training.request import Request

LIBRARIES = ("defectdet", "torch", "torchvision", "timm", "numpy", "pillow", "scipy")
CLONE = Path(__file__).resolve().parents[2]


def record_launch(
    request: Request, folder: Path, first_epoch: int, runtime: Runtime, earlier: list[dict]
) -> dict[str, Any]:
    """Copies the code into the run's folder, and returns the launch's entry for config.json."""
    return {
        "first_epoch": first_epoch,
        "world_size": ranks.world_size(),
        "device": str(runtime),
        "commit": _commit(),
        "versions": _versions(),
        "code": _keep_code(request, folder, [launch["code"] for launch in earlier if launch["code"]]),
    }


def _keep_code(request: Request, folder: Path, earlier_copies: list[str]) -> str | None:
    """In code/, and after each edit in code-2/ and so on. The copy can be given to `--exp` as it is."""
    if request.file is None:
        return None
    file = request.file.resolve()
    code = {path.relative_to(file.parent): path.read_bytes() for path in (file, *imported_siblings(file))}
    class_file = Blueprint.of_experiment(request.experiment).source.get("path")
    if class_file:  # it may lie elsewhere
        code.setdefault(Path(Path(class_file).name), Path(class_file).read_bytes())
    if earlier_copies:
        latest = folder / earlier_copies[-1]
        if all((latest / name).is_file() and (latest / name).read_bytes() == text for name, text in code.items()):
            return latest.name
    name = f"code-{len(set(earlier_copies)) + 1}" if earlier_copies else "code"
    if earlier_copies:
        warnings.warn(
            f"{file.name} or what it imports has changed. The run goes on with it: see {name}/.", stacklevel=1
        )
    for relative, text in code.items():
        write_atomically(folder / name / relative, text)
    return name


def _commit() -> str | None:
    """Of the clone, ending in `-dirty` if it has been changed; or of the URL that pip installed from."""
    with contextlib.suppress(OSError, subprocess.SubprocessError, ImportError, KeyError):
        if (CLONE / ".git").exists():
            words = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(words, cwd=CLONE, capture_output=True, text=True, check=True).stdout.strip()
        origin = importlib.metadata.distribution("defectdet").read_text("direct_url.json")
        return json.loads(origin or "{}")["vcs_info"]["commit_id"]
    return None


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "opencv": cv2.__version__}
    for library in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions
