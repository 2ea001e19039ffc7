import pytest
import torch
from torch.testing import assert_close

from common.boxes import to_centre_size, to_corners
from common.data.loader import pad_targets
from common.detector import Batch
from common.layers import fold
from common.store.checkpoint import load_checkpoint
from common.store.experiment_files import load_experiment
from ppfs.model import Pair
from tests.helpers import count, randomise_norms, tiny


@pytest.mark.parametrize(
    ("name", "training", "folded_outside_pairs"),
    [
        ("yolo12s", 9_254_297, 9_232_041),
        ("ppfs_fsf_only", 9_369_009, 9_346_753),
        ("ppfs_fim_only", 9_719_708, 9_697_452),
        ("ppfs_no_physics", 9_834_420, 9_812_164),
        ("ppfs_full", 9_834_420, 9_812_164),
        ("ppfs_dense", 10_048_884, 10_026_628),
    ],
)
def test_parameter_counts(name, training, folded_outside_pairs):
    model = load_experiment(name).build_model(3)
    unfolded = sum(count(pair) - count(fold(pair)) for pair in model.modules() if isinstance(pair, Pair))
    bin_table = 16  # a frozen parameter in the papers' framework, and none in ours
    assert (count(model) + bin_table, count(fold(model)) + unfolded + bin_table) == (training, folded_outside_pairs)


def test_folding_keeps_the_function():
    model, images = randomise_norms(tiny("ppfs").build_model(3)), torch.rand(2, 3, 64, 96)
    folded = fold(model)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    assert_close(fold(folded)(images), model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", ["real", "overlapping", "thin"])
def test_outputs_and_losses_match_ultralytics(case, real_data):
    model = load_checkpoint(real_data("peer-yolo12n-neu.pt")).build_model()
    reference = torch.load(real_data("peer-yolo12n-neu.reference.pt"))[case]
    with torch.no_grad():
        outputs = model(reference["images"] / 255)
    boxes, scores = model.decode(outputs)
    assert_close(to_centre_size(boxes), reference["decoded"].mT[..., :4], atol=0.05, rtol=0)
    assert_close(scores, reference["decoded"].mT[..., 4:], atol=1e-7, rtol=2e-3)

    table = reference["targets"]
    rows = torch.cat([to_corners(table[:, 2:]) * 224, table[:, 1:2]], 1)
    targets = pad_targets([rows[table[:, 0] == image].tolist() for image in range(len(boxes))])
    losses = load_experiment("ppfs").build_criterion()(outputs, Batch(reference["images"], *targets))
    assert_close(torch.stack([losses[name] for name in ("box", "class", "dfl")]), reference["loss"], atol=0, rtol=2e-3)
