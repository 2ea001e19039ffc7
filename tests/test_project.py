"""Rules about the project as a whole."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from packaging.requirements import Requirement

from common.cli import COMMANDS
from common.errors import UserError
from common.store.checkpoint import load_checkpoint
from tests.helpers import ROOT, TINY, read_json

LAYERS = [  # each imports only itself and those below it
    {"tools", "experiments"},
    {"common.cli"},
    {"common.studies"},
    {"common.training"},
    {"common.reports"},
    {"common.inference"},
    {"common.store"},
    {"ppfs", "ffmde"},
    {"common.scoring"},
    {"common.data"},
    {"common"},
]
HEIGHTS = {package: -index for index, packages in enumerate(LAYERS) for package in packages}
SOURCES = sorted(path for top in HEIGHTS if "." not in top for path in (ROOT / top).rglob("*.py"))


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def package_of(module):
    parts = module.split(".")
    return (
        ".".join(parts[:2]) if (ROOT / "common" / "".join(parts[1:2])).is_dir() and parts[0] == "common" else parts[0]
    )


def imports_of(path):
    """Wherever they stand: in a function, or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            submodules = {f"{node.module}.{alias.name}" for alias in node.names} & set(map(module_of, SOURCES))
            yield from submodules or [node.module]


def test_each_layer_imports_only_those_below_it():
    for path in SOURCES:
        importer = package_of(module_of(path))
        for imported in map(package_of, imports_of(path)):
            assert imported not in ("ultralytics", "transformers", "tests"), path
            assert imported == importer or HEIGHTS.get(imported, -99) < HEIGHTS[importer], (path, imported)
            assert not (importer.startswith("common") and imported in ("ppfs", "ffmde")), (path, imported)


def test_no_modules_import_each_other_in_a_circle():
    graph = {module_of(path): set(imports_of(path)) for path in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(SOURCES)


def test_no_unsafe_pytorch_is_admitted_or_allowed_to_open_a_file(monkeypatch, tmp_path):
    (torch_requirement,) = re.findall(r"^ +(torch[<>=].*)$", (ROOT / "setup.cfg").read_text(), re.MULTILINE)
    assert "2.9.1" not in Requirement(torch_requirement).specifier
    assert [path.name for path in SOURCES if "torch.load(" in path.read_text("utf-8")] == ["weights.py"]
    torch.save({}, tmp_path / "model.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu128"))
    with pytest.raises(UserError, match="2.11 or later"):
        load_checkpoint(tmp_path / "model.pt")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command, tmp_path):
    words = [sys.executable, "-X", "importtime", ROOT / "tools" / f"{command}.py", "--help"]
    result = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert "usage:" in result.stdout and not {"torch", "numpy", "cv2"} & set(result.stderr.split())
    assert command != "train" or all(word in result.stdout for word in ("epochs=200", "scale=s", "queries=300"))


def test_a_wheel_built_from_a_git_url_trains_outside_the_checkout(tiny_data, tmp_path):
    def run(*words, **options):
        return subprocess.run(list(map(str, words)), check=True, cwd=options.pop("cwd", tmp_path), **options)

    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=ignored)
    for git in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.com commit -qm copy"):
        run("git", *git.split(), cwd=clone)
    pip = [sys.executable, "-m", "pip", "-q"]
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", f"git+{clone.as_uri()}")
    (wheel,) = tmp_path.glob("*.whl")
    folders = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in folders if not name.endswith("dist-info")} == {"common", "ppfs", "ffmde"}
    run(*pip, "install", "--no-deps", "--no-index", "--target", "site", wheel)
    shipped = {str(path.relative_to(ROOT)).replace("experiments", "common/recipes") for path in SOURCES}
    assert {name for name in shipped if not name.startswith("tools")} <= set(zipfile.ZipFile(wheel).namelist())

    installed = [tmp_path / "site/bin/defectdet"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    quick = [*TINY["ppfs"], "epochs=1", "pretrained=none"]
    run(*installed, "train", "--exp", "fast", "--data", tiny_data, *quick, env=environment)
    assert read_json(tmp_path / "runs/fast/config.json")["settings"]["optimizer"] == "muon"
    assert (tmp_path / "runs/fast/best.pt").exists()
    assert b"ppfs_full" in run(*installed, "reproduce", "ppfs-8", "--dry-run", env=environment, stdout=-1).stdout
