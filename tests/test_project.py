"""Rules about the project as a whole."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from common.cli import COMMANDS
from tests.helpers import ROOT, TINY

MAY_IMPORT = {
    "common": {"common"},
    "ppfs": {"common", "ppfs"},
    "ffmde": {"common", "ffmde"},
    "experiments": {"common", "ppfs", "ffmde", "experiments"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_one_way(package):
    for path in (ROOT / package).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        ours = {name.partition(".")[0] for name in names} & {
            *MAY_IMPORT,
            "tools",
            "tests",
            "ultralytics",
            "transformers",
        }
        assert ours <= MAY_IMPORT[package], path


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
    words = ["train", "--exp", "ppfs", "--data", tiny_data, *TINY["ppfs"], "epochs=1"]
    run(tmp_path / "site/bin/defectdet", *words, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert (tmp_path / "runs/ppfs/best.pt").exists()
