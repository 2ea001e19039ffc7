import colorsys
import multiprocessing
import random as global_random
import resource
from random import Random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from common.data import workers
from common.data.cache import Room
from common.data.effects import recolour
from common.data.loader import Batches
from common.data.records import Record
from common.data.tiles import tile_windows
from common.errors import UserError
from common.experiment import Experiment
from common.training.inputs import build_batches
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


def batches(records, cache=0, kind=Experiment, **settings):
    return build_batches(records, ["a", "b"], kind(**PLAIN | settings), Room(cache))


@pytest.fixture
def records(tmp_path):
    return marked(
        tmp_path, [(10, 8, 40, 30), (60, 90, 200, 160), (20, 30, 70, 90)] * 3, [(40, 60), (200, 300), (120, 80)] * 3
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"mosaic": 0}, {"stretch": True, "image_size": (64, 128), "flip_vertical": 0.5}, {"tile": 100}]
    + [{"mosaic_zoom": 0.5}, {"quarter_turns": 1}, {"quarter_turns": 1, "image_size": (64, 128)}]
    + [{"aspect": 0.3}, {"crop": 64, "aspect": 0.3}, {"crop": (192, 256), "image_size": 256, "quarter_turns": 0.5}],
)
def test_boxes_follow_their_pixels(records, settings):
    stream, checked = batches(records, min_visible=0, **settings), 0
    for step in range(12):
        batch = stream[step]
        for image, boxes, valid in zip(batch.pixels.numpy(), batch.boxes, batch.valid):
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


def test_dense_mosaics_multiply_the_boxes_until_their_share_of_the_run_is_over(records):
    stream = batches(records, mosaic_zoom=0.5, mosaic_until=0.5, epochs=10, mosaic_off_epochs=0)
    counts = np.array([stream[step].valid.sum(1).float().mean() for step in range(len(stream))])
    early, late = np.split(counts, 2)
    assert early.mean() > 3 and late.max() <= 1


def test_neither_workers_nor_the_cache_change_a_batch_and_workers_share_the_cache(records):
    settings = {"epochs": 2, "mosaic_off_epochs": 0, "mixup": 0.5, "hue": 0.1}
    direct, cached = batches(records, **settings), batches(records, cache=60_000, **settings)
    assert_close(
        list(workers.stream(cached, 1, workers=2, pinned=False)), [direct[step] for step in range(1, 6)], atol=0, rtol=0
    )
    assert (
        0 < len(cached.source.cache) < len(records)
        and cached.source.cache.filled.all()
        and len(cached.source.cache.memory) <= 60_000
    )


def test_ranks_share_out_the_batch_of_one_process(records):
    whole = batches(records)
    halves = [Batches(whole.augmenter, whole.repeats, whole.settings, rank, 2) for rank in (0, 1)]
    assert len(halves[0]) == len(whole) and torch.cat([half[4].pixels for half in halves]).equal(whole[4].pixels)
    with pytest.raises(UserError, match="batch_size=6"):
        Batches(whole.augmenter, whole.repeats, whole.settings, 0, 3)


@pytest.mark.parametrize("size", [96, (96, 160)])
def test_a_turned_box_just_encloses_its_pixels(size, tmp_path):
    records = marked(tmp_path, [(30, 40, 70, 56)], [(96, 96)])
    stream = batches(records, image_size=size, mosaic=0, zoom=0, shift=0, rotation=40, quarter_turns=0.5)
    widths = set()
    for step in range(8):
        for image, (box,) in zip(stream[step].pixels.numpy(), stream[step].boxes.numpy()):
            y, x = np.nonzero(image[..., 0] > 127)
            np.testing.assert_allclose(box, [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=1.2)
            widths.add(round(box[2] - box[0]))
    assert len(widths) > 8


def test_blur_and_noise_reach_their_limits_and_leave_the_boxes(tmp_path):
    records, still = marked(tmp_path, [(30, 40, 70, 56)], [(96, 96)]), {"mosaic": 0, "batch_size": 40}
    plain, blurred, noisy = (batches(records, **still, **more)[0] for more in ({}, {"blur": 2}, {"noise": 0.04}))
    assert plain.boxes.equal(blurred.boxes) and plain.boxes.equal(noisy.boxes)
    steepest = blurred.pixels.float().diff(dim=2).abs().amax((1, 2, 3))
    assert steepest.min() == pytest.approx(255 / (2 * np.sqrt(2 * np.pi)), rel=0.2) and steepest.max() > 110
    added = noisy.pixels.float() - plain.pixels
    spreads = [change[image == 114].std() for change, image in zip(added, plain.pixels) if (image == 114).sum() > 900]
    assert 0.8 * 0.04 * 255 < max(spreads) < 1.1 * 0.04 * 255 and added[..., 0].equal(added[..., 2])


class Scribbling(Experiment):
    def augment(self, image, boxes, labels, random):
        image[0, 0] = random.integers(256), global_random.randrange(256), np.random.randint(256)
        image[0, 1] = torch.randint(256, (3,)).numpy()
        return image, boxes + 500 * (labels[:, None] == 0), labels


def test_a_users_augmentation_repeats_with_any_generator_and_leaves_the_models_alone(records):
    stream, state = batches(records, kind=Scribbling, epochs=1), torch.get_rng_state()
    direct = [stream[step] for step in reversed(range(3))][::-1]
    assert torch.get_rng_state().equal(state) and len(direct[0].pixels[:, 0, :2].unique()) > 15
    assert (direct[0].labels[direct[0].valid] == 1).all()  # the others were pushed out of the image
    assert_close(list(workers.stream(stream, 0, workers=1, pinned=False)), direct, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda image, boxes, labels: image, "three values"),
        (lambda image, boxes, labels: (image / 255, boxes, labels), "uint8"),
        (lambda image, boxes, labels: (image, boxes, labels[1:]), "each of its"),
        (lambda image, boxes, labels: (image, 96 - boxes, labels), "swapped"),
    ],
)
def test_a_wrong_augmentation_is_told_what_is_wrong(result, cause, records):
    kind = type("Wrong", (Experiment,), {"augment": lambda self, *sample: result(*sample[:3])})
    with pytest.raises(UserError, match=cause):
        batches(records, kind=kind)[0]


@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="the limit must reach the workers")
@pytest.mark.parametrize("room", [20_000, 0])
def test_full_shared_memory_neither_hangs_the_loader_nor_changes_a_batch(room, records):
    """A limit on the size of files fails shared memory as a full /dev/shm does. At 0, not even a queue can be made."""

    def load(results):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        found = list(workers.stream(batches(records, cache=60_000, epochs=1), 0, workers=2, pinned=False))
        results.send([batch.pixels.numpy() for batch in found])

    received, sent = multiprocessing.Pipe()
    process = multiprocessing.Process(target=load, args=[sent])
    process.start()
    try:
        assert received.poll(30)
        np.testing.assert_equal(received.recv(), [batches(records, epochs=1)[step].pixels.numpy() for step in range(3)])
    finally:
        process.kill()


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
