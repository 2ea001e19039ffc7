import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from common import backbones
from common.errors import UserError
from common.inference import Predictor
from common.layers import fold
from common.training import train
from ppfs.experiment import PPFSExperiment
from tests.helpers import learner_for, random_batch, randomise_norms, tiny, update


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A timm model as the hub would serve it, and the names that were asked for."""
    model, asked = randomise_norms(timm.create_model("test_resnet")), []
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    monkeypatch.setattr(backbones, "fetch_from_hub", lambda name: asked.append(name) or tmp_path / "model.safetensors")
    return model, asked


@pytest.mark.filterwarnings("ignore:BBDES")
@pytest.mark.parametrize("family", ["ppfs", "ffmde"])
def test_a_timm_backbone_computes_what_its_model_does_and_trains(family, published):
    original, asked = published
    experiment = tiny(family, "backbone=timm:test_resnet.r160_in1k")
    model, images = experiment.build_model(3).eval(), torch.rand(2, 3, 64, 96)
    experiment.load_pretrained(model)
    mean, deviation = (torch.tensor(original.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    assert_close(fold(model).backbone(images)[-1], original.forward_features((images - mean) / deviation))
    assert asked == ["timm/test_resnet.r160_in1k"]
    learner = learner_for(experiment)
    stem = next(learner.model.backbone.parameters())
    before = stem.clone()
    update(learner, random_batch(0, [1, 2]), 60)
    assert (stem - before).abs().max() > 1e-5


def test_weights_are_fetched_only_when_nothing_replaces_them(published, tiny_data, tmp_path):
    experiment = tiny("ppfs", "backbone=timm:test_resnet", "pretrained=imagenet", "epochs=1")
    first = train(experiment, tiny_data, out=tmp_path / "first")
    train(experiment, tiny_data, out=tmp_path / "first", resume=True, epochs=2)
    train(experiment, tiny_data, out=tmp_path / "tuned", weights=first.best)
    assert Predictor.load(first.best).classes and len(published[1]) == 1


def test_a_bare_name_says_that_it_starts_from_random_weights(published):
    experiment = tiny("ppfs", "backbone=timm:test_resnet")
    with pytest.warns(UserWarning, match="random weights"):
        experiment.load_pretrained(experiment.build_model(3))
    assert not published[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("backbone=resnet18", "write timm:NAME"),
        ("backbone=timm:resnet188", "Did you mean resnet18"),
        ("backbone=timm:test_vit", "strides 8, 16 and 32"),
        ("backbone=timm:test_convnext pretrained=imagenet", "does not hold the weights"),
        ("pretrained=imagenet", "--weights"),
    ],
)
def test_what_cannot_be_a_backbone_is_refused(words, cause, published):
    experiment = tiny("ppfs", *words.split())
    with pytest.raises(UserError, match=cause):
        experiment.load_pretrained(experiment.build_model(3))


def test_a_module_without_a_pyramid_is_told_what_it_gave():
    flat = type("Flat", (PPFSExperiment,), {"build_backbone": lambda _: torch.nn.Conv2d(3, 8, 1)})()
    with pytest.raises(UserError, match=r"strides \[8, 16, 32\]"):
        flat.build_model(3)
