import pytest
import torch
import torchvision
from torch.testing import assert_close

from common.errors import UserError
from common.layers import fold, merge_blocks
from common.store.experiment_files import load_experiment
from tests.helpers import count, randomise_norms, tiny


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("rtdetr_r18", 19_878_696),
        ("ffmde_cem", 29_525_928),
        ("ffmde_lohcs", 18_155_897),
        ("ffmde_mffn", 28_658_681),
        ("ffmde_bbdes", 19_878_696),
        ("ffmde_tssa", 19_746_864),
        ("ffmde_atup", 20_470_056),
        ("ffmde_mffn_bbdes", 28_658_681),
        ("ffmde_mffn_tssa", 28_526_849),
        ("ffmde_mffn_atup", 28_913_657),
        ("ffmde_mffn_tssa_atup", 28_781_825),
        ("ffmde_full", 28_781_825),
    ],
)
def test_each_row_has_its_count_and_folds_to_the_same_function(name, fused):
    model = randomise_norms(load_experiment(name).build_model(6))
    folded, images = fold(model), torch.rand(1, 3, 64, 160)
    assert count(folded) == fused
    folded = merge_blocks(folded)
    with torch.no_grad():
        assert_close(folded.pyramid(images), model.pyramid(images), atol=1e-4, rtol=1e-4)
        boxes, scores = folded.decode(folded(images))
    assert boxes.shape == (1, 210, 4) and scores.shape == (1, 210, 6)  # fewer tokens than queries


@pytest.mark.parametrize("training", [False, True])
def test_a_pretrained_backbone_computes_what_the_resnet_does(training, tmp_path):
    resnet = randomise_norms(torchvision.models.resnet18()).train(training)
    torch.save(resnet.state_dict(), tmp_path / "resnet.pth")
    experiment = tiny("ffmde", f"pretrained={tmp_path / 'resnet.pth'}", "bbdes_stages=2")
    experiment.load_pretrained(model := experiment.build_model(3).train(training))
    images = torch.rand(4, 3, 64, 96)
    scaled = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(images)
    theirs = torch.nn.Sequential(*list(resnet.children())[:-2])(scaled)
    assert (model.backbone(images)[-1] - theirs).abs().max() < 1e-4 * theirs.abs().max()


def test_other_weights_are_refused(tmp_path):
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "resnet.pth")
    for name, cause in (("resnet.pth", "plain ResNet-18"), ("absent.pth", "no such file")):
        experiment = tiny("ffmde", f"pretrained={tmp_path / name}")
        with pytest.raises(UserError, match=cause):
            experiment.load_pretrained(experiment.build_model(3))
