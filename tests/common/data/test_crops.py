from pathlib import Path
from random import Random

import numpy as np
import pytest

from common.data.effects import change_contrast
from common.data.records import Record
from tests.common.data.test_loader import batches
from tests.helpers import texture


def described(size, boxes, labels=None):
    """For geometry alone: there is no such file."""
    return Record.of(Path("absent.png"), size, boxes, labels or [0] * len(boxes))


def arrangements(records, count, **settings):
    stream = batches(records, **settings)
    order = stream.order(0)
    arrange = stream.augmenter.cropper.arrange
    return [arrange(stream.augmenter.size, order[seed % len(order)], order, Random(seed)) for seed in range(count)]


@pytest.mark.parametrize("seed", range(5))
def test_pieces_tile_the_sample_and_show_their_defects_whole(seed):
    random = np.random.default_rng(seed)
    crop = tuple((32 * random.integers(5, 12, 2)).tolist())
    corners, sides = random.uniform(0, 380, (30, 2)), random.choice([4, 20, 100], (30, 2))
    records = [described((480, 480), [[*corner, *(corner + side)]]) for corner, side in zip(corners, sides)]
    found = arrangements(records, 60, image_size=480, crop=crop, focus=1, zoom=0.3, aspect=0.1)
    whole = []
    for pieces in found:
        covered = np.zeros(crop, int)
        for (x0, y0, x1, y1), view, x, y in pieces:
            covered[y0:y1, x0:x1] += 1
            assert min(x1 - x0, y1 - y0) >= 64
            if view.defect:
                left, top, right, bottom = np.add(view.defect, [x, y, x, y])
                whole.append(min(left, top) > -1 and right < x1 - x0 + 1 and bottom < y1 - y0 + 1)
        assert (covered == 1).all()
    assert all(whole) and len(whole) > 90


def test_a_large_defect_keeps_the_sample_and_small_ones_share_it():
    settings = {"image_size": 512, "crop": 256, "focus": 1, "zoom": 0}
    large = arrangements([described((512, 512), [[100, 100, 320, 320]])], 20, **settings)
    small = [described((512, 512), [[100, 100, 108, 108]])]
    assert {len(pieces) for pieces in large} == {1}
    assert {len(pieces) for pieces in arrangements(small, 20, **settings)} == {4}
    assert {len(pieces) for pieces in arrangements(small, 20, mosaic=0, **settings)} == {1}


def test_focus_is_a_share_of_the_crops_and_lifts_a_rare_class_by_its_root():
    box = [[200, 200, 210, 210]]
    records = [described((512, 512), box, [label]) for label in [0] * 36 + [1] * 4] + [described((512, 512), [])] * 160
    views = [pieces[0].view for pieces in arrangements(records, 2000, image_size=512, crop=64, focus=0.75)]
    focused = [view.item for view in views if view.defect]
    assert len(focused) / len(views) == pytest.approx(0.75, abs=0.03)
    assert np.mean(np.array(focused) >= 36) == pytest.approx(2 / (6 + 2), abs=0.03)
    assert np.mean([view.item >= 40 for view in views if not view.defect]) == pytest.approx(0.8, abs=0.05)


def test_a_defect_in_a_corner_still_moves():
    found = arrangements([described((256, 256), [[0, 0, 8, 8]])], 40, image_size=256, crop=128, focus=1, shift=0.1)
    assert all(0 <= pieces[0].x <= 13 for pieces in found)
    assert len({(pieces[0].x, pieces[0].y) for pieces in found}) > 10


def test_an_epoch_of_a_given_length_shows_the_images_evenly():
    stream = batches([described((96, 96), [[1, 1, 9, 9]])] * 7, epoch_steps=10, epochs=3)
    assert (stream.per_epoch, len(stream)) == (10, 30) and set(np.bincount(stream.order(1))) == {5, 6}


@pytest.mark.parametrize("gain", [0.7, 1.3])
def test_contrast_is_a_gain_about_the_mean(gain):
    image = texture(0)
    expected = ((image - image.mean()) * gain + image.mean()).clip(0, 255)
    change_contrast(image, gain)
    assert np.abs(image - expected).max() <= 0.51
