import pytest
import torch
from torch.testing import assert_close

from common.errors import UserError
from common.inference import Predictor
from common.inference.network import Decoded
from tests.helpers import checkpoint_of, randomise_norms, tiny


@pytest.mark.parametrize("stride", [4, 8])
def test_each_cell_averages_with_the_cell_that_saw_the_same_place(stride):
    model = randomise_norms(tiny("yolov8s", f"finest_stride={stride}").build_model(2))
    images = torch.rand(1, 3, 64, 96)
    boxes, scores = Decoded(model, half_turn=True)(images)
    outputs, turned = model(images), model(images.rot90(2, (2, 3)))
    (own_boxes, own_scores), (other_boxes, other_scores) = model.decode(outputs), model.decode(turned)
    corner = torch.tensor([96.0, 64])
    places = torch.cat([outputs.cells.centres, outputs.cells.strides], 1)
    for cell in range(0, len(places), 7):
        ((other,),) = (places == torch.cat([corner - places[cell, :2], places[cell, 2:]])).all(1).nonzero()
        turned_back = (corner - other_boxes[0, other].view(2, 2)).flip(0).flatten()
        a, b = own_scores[0, cell].max(), other_scores[0, other].max()
        assert_close(scores[0, cell], (own_scores[0, cell] + other_scores[0, other]) / 2)
        assert_close(boxes[0, cell], (a * own_boxes[0, cell] + b * turned_back) / (a + b), atol=1e-2, rtol=1e-4)


def test_it_can_be_switched_after_training_but_not_for_a_detr(tmp_path):
    for name in ("ppfs", "rtdetr_r18"):
        checkpoint = checkpoint_of(tiny(name))
        checkpoint.weights.update(randomise_norms(checkpoint.build_model()).state_dict())
        checkpoint.save(tmp_path / f"{name}.pt")
    pixels = torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8)
    plain, turned = (Predictor.load(tmp_path / "ppfs.pt", half_turn=on).network for on in (False, True))
    assert not torch.equal(plain(pixels)[0], turned(pixels)[0])
    with pytest.raises(UserError, match="fixed places"):
        Predictor.load(tmp_path / "rtdetr_r18.pt", half_turn=True)
