import os

import pytest
import torch

from common.errors import UserError
from common.overrides import values_of
from common.store.blueprint import Blueprint
from common.store.checkpoint import load_checkpoint
from common.store.experiment_files import load_experiment
from common.training import Run
from ppfs.experiment import PPFSExperiment
from tests.helpers import ROOT, checkpoint_of, make, tiny

MINE = """
from dataclasses import dataclass
from ppfs.experiment import PPFSExperiment

@dataclass(kw_only=True, frozen=True)
class Mine(PPFSExperiment):
    extra: int = 1

    def build_model(self, num_classes):
        model = super().build_model(num_classes)
        model.mark = (MARK, self.extra)
        return model

experiment = Mine(scale="n", extra=2)
"""


@pytest.fixture
def saved(tmp_path):
    checkpoint_of(tiny("ppfs", "image_size=64x96", "fim=false"), ["a", "缺陷"]).save(tmp_path / "model.pt")
    return tmp_path / "model.pt"


def rewritten(path, change):
    stored = torch.load(path, weights_only=True)
    change(stored)
    torch.save(stored, path)
    return load_checkpoint(path)


def test_it_rebuilds_its_model_and_its_experiment_by_itself(saved):
    checkpoint = load_checkpoint(saved)
    assert checkpoint.recipe.experiment() == tiny("ppfs", "image_size=64x96", "fim=false")
    assert (checkpoint.description.classes, checkpoint.description.preprocessing.size) == (["a", "缺陷"], (64, 96))
    assert checkpoint.build_model().neck.pair_p3.fim is None


def test_it_has_the_keys_that_the_docs_promise(saved):
    promised = "format_version experiment classes category_ids weights thresholds cut metrics training"
    assert set(promised.split()) < torch.load(saved, weights_only=True).keys()


def test_inference_needs_nothing_of_the_recipe(saved):
    checkpoint = rewritten(saved, lambda stored: stored["experiment"]["settings"].update(renamed=1, fim=True))
    assert checkpoint.build_model().neck.pair_p3.fim is None
    with pytest.raises(UserError, match="no setting renamed"):
        checkpoint.recipe.experiment()


def test_no_default_stands_in_for_a_missing_setting(saved):
    with pytest.raises(UserError, match="lack fim"):
        rewritten(saved, lambda stored: stored["model"]["settings"].pop("fim")).build_model()


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:5_000_000] + b"?" * 900 + b[5_000_900:]]
)
def test_a_damaged_file_is_refused(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(UserError, match="damaged"):
        load_checkpoint(saved)


@pytest.mark.parametrize("function", [os.mkdir, os.makedirs])
def test_a_file_that_names_code_is_refused_without_running_it(function, tmp_path):
    class Payload:
        def __reduce__(self):
            return function, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / "model.pt")
    with pytest.raises(UserError, match="Nothing in it was run"):
        load_checkpoint(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_a_later_format_is_refused(saved):
    with pytest.raises(UserError, match="later release"):
        rewritten(saved, lambda stored: stored.update(format_version=99))


def test_a_file_chooses_no_import_and_no_download(saved):
    for name in ("timm:hf-hub:someone/model", "timm:local-dir:/tmp", "timm:timm/resnet18"):
        with pytest.raises(UserError, match="no such model"):
            rewritten(saved, lambda stored, name=name: stored["model"]["settings"].update(backbone=name)).build_model()
    with pytest.raises(UserError, match="--exp"):
        rewritten(saved, lambda stored: stored["model"].update(family="antigravity")).build_model()


@pytest.mark.parametrize("name", ["PPFSExperiment", "Mine"])
def test_a_subclass_kept_in_our_package_is_not_taken_for_ours(name):
    kind = type(name, (PPFSExperiment,), {"__module__": "ppfs.mine", "build_backbone": lambda self: None})
    for restore in (Blueprint.of_model(kind()).architecture, Blueprint.of_experiment(kind()).experiment):
        assert type(restore(kind())) is kind
        with pytest.raises(UserError, match="--exp"):
            restore()


def test_of_several_files_the_one_that_made_the_model_rebuilds_it(tmp_path):
    sources = {f"{mark}/mine.py": f"from marks import MARK\n{MINE}" for mark in "ab"}
    make(tmp_path, sources | {f"{mark}/marks.py": f"MARK = '{mark}'" for mark in "ab"})
    files = [tmp_path / name for name in sources]
    for mark, file in zip("ab", files):
        checkpoint_of(load_experiment(file)).save(tmp_path / f"{mark}.pt")
    assert [load_checkpoint(tmp_path / f"{mark}.pt").build_model(files).mark for mark in "ab"] == [("a", 2), ("b", 2)]
    with pytest.raises(UserError, match=r"Mine.*mine\.py"):
        load_checkpoint(tmp_path / "a.pt").build_model()


def test_a_users_class_may_gain_a_setting_but_not_lose_one(tmp_path):
    file = make(tmp_path, {"mine.py": f"MARK = 0\n{MINE}"}) / "mine.py"
    checkpoint = checkpoint_of(load_experiment(file))
    file.write_text(file.read_text().replace("extra=2", "").replace("= 1\n", "= 1\n    more: int = 0\n"))
    with pytest.warns(UserWarning, match="gained more"):
        assert checkpoint.build_model(file).mark == (0, 2)
    file.write_text(file.read_text().replace("extra", "renamed"))
    with pytest.raises(UserError, match="no setting extra.*code/"):
        checkpoint.build_model(file)


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/stored").glob("*/*")), ids=lambda path: str(path)[-14:])
def test_the_settings_of_every_format_open_whole(folder):
    """If this fails, users' files would too: raise the format version and add a migration. Leave tests/stored alone."""
    recipe = Run(folder).config.recipe
    assert recipe.settings.keys() == values_of(recipe.experiment()).keys()


def test_a_namesake_from_another_file_is_refused_and_an_edit_is_mentioned(tmp_path):
    make(tmp_path, {f"{mark}.py": f"MARK = '{mark}'\n{MINE}" for mark in "ab"})
    checkpoint = checkpoint_of(load_experiment(tmp_path / "a.py"))
    with pytest.raises(UserError, match=r"a\.py"):
        checkpoint.build_model(tmp_path / "b.py")
    with pytest.warns(UserWarning, match="has changed"):
        checkpoint.build_model(make(tmp_path, {"a.py": f"MARK = 0\n{MINE}"}) / "a.py")
