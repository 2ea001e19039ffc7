import colorsys
from random import Random

import numpy as np
import pytest
from torch.testing import assert_close

from common.data.augment import recolour
from common.data.loader import Batches
from common.data.records import Record
from common.data.source import ImageSource
from common.data.tiles import tile_windows
from common.errors import UserError
from common.experiment import Experiment
from tests.helpers import make, texture

PLAIN = {"hue": 0, "saturation": 0, "brightness": 0, "mixup": 0, "batch_size": 4, "image_size": 96}


def marked(folder, boxes, sizes):
    """Black images in which the box is white."""
    records = []
    for index, (box, size) in enumerate(zip(boxes, sizes)):
        image = np.zeros((*size, 3), np.uint8)
        image[box[1] : box[3], box[0] : box[2]] = 255
        records.append(Record.of(make(folder, {f"{index}.png": image}) / f"{index}.png", size, [box], [index % 2]))
    return records


def batches(records, cache=0, ranks=(), **settings):
    experiment = Experiment(**PLAIN | settings)
    return Batches(ImageSource(records, experiment, cache), ["a", "b"], experiment, *ranks)


@pytest.fixture
def records(tmp_path):
    return marked(
        tmp_path, [(10, 8, 40, 30), (60, 90, 200, 160), (20, 30, 70, 90)] * 3, [(40, 60), (200, 300), (120, 80)] * 3
    )


@pytest.mark.parametrize(
    "settings", [{}, {"mosaic": 0}, {"stretch": True, "image_size": (64, 128), "flip_vertical": 0.5}, {"tile": 100}]
)
def test_boxes_follow_their_pixels(records, settings):
    stream, checked = batches(records, min_visible=0, **settings), 0
    for step in range(12):
        images, targets = stream[step]
        for image, boxes, valid in zip(images.numpy(), targets.boxes, targets.valid):
            white, covered = image[..., 0] > 200, np.zeros(image.shape[:2], bool)
            for x0, y0, x1, y1 in boxes[valid].round().int().tolist():
                assert white[y0 + 2 : max(0, y1 - 2), x0 + 2 : max(0, x1 - 2)].all()
                covered[max(0, y0 - 1) : y1 + 1, max(0, x0 - 1) : x1 + 1] = True
                checked += 1
            assert "tile" in settings or not (white & ~covered).any()  # a tile may drop a sliver
    assert checked > 20


def test_hairlines_survive(tmp_path):
    stream = batches(marked(tmp_path, [(48, 10, 49, 86)], [(96, 96)]), mosaic=0)
    assert all(stream[step].targets.valid.all() for step in range(20))


def test_mosaic_and_mixup_stop_for_the_last_epochs(records):
    stream = batches(records, mixup=1, epochs=3, mosaic_off_epochs=1)
    most = [stream[epoch * stream.per_epoch].targets.valid.shape[1] for epoch in range(3)]
    assert min(most[:2]) > 2 and most[2] == 1


def test_neither_workers_nor_the_cache_change_a_batch_and_workers_share_the_cache(records):
    settings = {"epochs": 2, "mosaic_off_epochs": 0, "mixup": 0.5, "hue": 0.1}
    direct, cached = batches(records, **settings), batches(records, cache=60_000, **settings)
    assert_close(
        list(cached.stream(1, workers=2, pinned=False)), [direct[step] for step in range(1, 6)], atol=0, rtol=0
    )
    assert (
        0 < len(cached.source.filled) < len(records)
        and cached.source.filled.all()
        and len(cached.source.cache) <= 60_000
    )


def test_ranks_share_out_the_batch_of_one_process(records):
    whole, halves = (
        batches(records)[1].images,
        [batches(records, 0, (rank, 2), batch_size=2)[1].images for rank in (0, 1)],
    )
    assert whole[:2].equal(halves[0]) and whole[2:].equal(halves[1])


def test_repeat_sampling_shows_a_class_as_often_as_asked(records):
    stream = batches(records, repeat="B:2.5", batch_size=1)
    counts = np.array([np.bincount(stream.order(epoch)) for epoch in range(200)])
    np.testing.assert_allclose(counts.mean(0), [1, 2.5] * 4 + [1], atol=0.12)
    assert counts.min() == 1 and counts.max() == 3
    with pytest.raises(UserError, match="no class 'c'"):
        batches(records, repeat="c:2")


@pytest.mark.parametrize("turn", [0.015, -0.015, 0.4, -0.4])
def test_recolouring_is_a_change_in_hsv(turn):
    image = texture(0)
    hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3) / 255)
    expected = [colorsys.hsv_to_rgb((h + turn) % 1, min(1, 1.3 * s), 0.8 * v) for h, s, v in hsv]
    recolour(image, turn, 1.3, 0.8)
    assert np.abs(255 * np.array(expected) - image.reshape(-1, 3)).max() < 8


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_image_with_the_overlap_asked_for(seed):
    random = Random(seed)
    size, tile, overlap = (random.randint(1, 900), random.randint(1, 900)), random.randint(32, 400), random.random() / 2
    covered, windows = np.zeros(size, bool), tile_windows(size, tile, overlap)
    for x0, y0, x1, y1 in windows:
        assert (y1 - y0, x1 - x0) == (min(tile, size[0]), min(tile, size[1])) == covered[y0:y1, x0:x1].shape
        covered[y0:y1, x0:x1] = True
    assert (
        covered.all() and np.diff(sorted({window[0] for window in windows})).max(initial=0) <= tile * (1 - overlap) + 1
    )
