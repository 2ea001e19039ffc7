import pytest
import torch
from torch.testing import assert_close

from common.errors import UserError
from common.store.checkpoint import load_checkpoint
from common.store.foreign import adopt, read_foreign
from common.store.transfer import Transfer
from tests.helpers import tiny


@pytest.fixture
def foreign(real_data):
    path = real_data("peer-yolo12n-neu.pt")
    return read_foreign(path, torch.serialization.get_unsafe_globals_in_checkpoint(path))


def test_a_bias_in_the_position_convolution_is_absorbed(foreign):
    clean = adopt(foreign)[1]
    for name in [name for name in foreign.tensors if name.endswith("pe.bn.running_mean")]:
        bias = foreign.tensors[name.replace("bn.running_mean", "conv.bias")] = torch.randn_like(foreign.tensors[name])
        foreign.tensors[name] = foreign.tensors[name] + bias
    assert_close(adopt(foreign)[1], clean)


@pytest.mark.parametrize(
    ("extra", "cause"), [("model.6.m.0.0.attn.qk.conv.weight", "turbo"), ("model.21.proto.x", "not a")]
)
def test_other_networks_are_refused(foreign, extra, cause):
    foreign.tensors[extra] = torch.zeros(1)
    with pytest.raises(UserError, match=cause):
        adopt(foreign)


def test_another_activation_is_refused_since_tensors_do_not_show_it(tmp_path):
    model = torch.nn.Sequential(torch.nn.ModuleDict({"conv": torch.nn.Conv2d(3, 4, 1), "act": torch.nn.ReLU()}))
    torch.save({"model": model, "train_args": {}}, tmp_path / "relu.pt")
    with pytest.raises(UserError, match="ReLU activations"):
        load_checkpoint(tmp_path / "relu.pt")


def test_fine_tuning_keeps_known_classes_by_name_and_says_what_is_new(real_data):
    source, model = load_checkpoint(real_data("peer-yolo12n-neu.pt")), tiny("ppfs").build_model(2)
    transfer = Transfer(source, model, ["dent", "Pitted Surface"])
    transfer.apply()
    report = str(transfer)
    assert "neck.pair_p3" in report and "New classes: dent." in report and "backbone" not in report
    assert model.head.class_branches[0][2].weight[1].equal(source.weights["head.class_branches.0.2.weight"][3])
    with pytest.raises(UserError, match="less than half"):
        Transfer(source, tiny("ppfs", "scale=s").build_model(2), ["a", "b"])
