"""Geometry, with a stand-in network that boxes whatever is white."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms

from common.errors import UserError
from common.inference.network import select
from common.inference.predictor import Predictor
from common.settings import Preprocessing
from common.store.description import Description

SQUARE = np.zeros((64, 64), np.uint8)
SQUARE[8:24, 8:24] = 255


def white_things(images):
    boxes, scores = torch.zeros(len(images), 8, 4), torch.zeros(len(images), 8, 1)
    for index, image in enumerate(images.numpy()):
        for slot, (x, y, w, h, _) in enumerate(
            cv2.connectedComponentsWithStats((image[..., 0] > 180).astype("uint8"))[2][1:]
        ):
            boxes[index, slot], scores[index, slot] = torch.tensor([x, y, x + w, y + h]), 0.9
    return boxes, scores


def predictor(**settings):
    return Predictor(
        white_things, Description(None, Preprocessing(**settings), 0.7, ["white"], [0], [0.5]), batch_size=3
    )


@pytest.mark.parametrize("seed", range(40))
def test_boxes_come_back_in_the_upright_images_coordinates(seed, tmp_path):
    random = np.random.default_rng(seed)
    size = random.integers(60, 500, 2)
    low = random.integers(0, size - 30)
    high = random.integers(low + 25, size + 1)
    image = np.zeros((*size, 3), np.uint8)
    image[low[0] : high[0], low[1] : high[1]] = 255
    turns, exif = seed % 4, Image.Exif()
    exif[274] = [1, 6, 3, 8][turns]
    Image.fromarray(np.rot90(image, turns)).save(tmp_path / "a.png", exif=exif)
    settings = {"tile": int(random.choice([0, 96, 200])), "tile_overlap": random.choice([0, 0.2, 0.5])}
    (found,) = predictor(image_size=(192, 256), stretch=random.random() < 0.5, **settings)(tmp_path / "a.png")
    np.testing.assert_allclose(found.boxes, [[*low[::-1], *high[::-1]]], atol=3)


def test_a_slanting_scratch_is_joined_across_seams_and_its_neighbours_stay_apart():
    image = np.zeros((200, 700, 3), np.uint8)
    cv2.line(image, (20, 20), (680, 110), (255, 255, 255), 5)
    image[170:190, 100:120] = image[170:190, 130:150] = 255
    (found,) = predictor(image_size=128, tile=128)(image)
    np.testing.assert_allclose(
        sorted(found.boxes.tolist()), [[17, 17, 684, 114], [100, 170, 120, 190], [130, 170, 150, 190]], atol=2
    )


@pytest.mark.parametrize(("limit", "held"), [(SQUARE.size, range(3, 7)), (2**27, range(20, 27))])
def test_few_images_are_held_at_a_time_if_they_are_large(limit, held, monkeypatch):
    for module in ("data.images", "inference.predictor"):
        monkeypatch.setattr(f"common.{module}.HELD_BYTES", limit)
    model, drawn = predictor(image_size=64), []
    model.batch_size = 8
    images = (drawn.append(None) or SQUARE for _ in range(60))
    in_hand = [len(drawn) - done for done, found in enumerate(model(images)) if len(found.boxes) == 1]
    assert len(in_hand) == 60 and max(in_hand) in held


def test_a_stream_is_lazy_in_order_and_safe_from_a_reused_buffer():
    drawn, buffer = [], np.zeros((64, 64), np.uint8)

    def camera():
        for left in range(50):
            buffer[:], buffer[:8, left : left + 8] = 0, 255
            drawn.append(left)
            yield buffer

    stream = predictor(image_size=64)(camera())
    assert next(stream).boxes[0, 0] == 0 and len(drawn) < 12
    assert [found.boxes[0, 0] for found in stream] == list(range(1, 50))


@pytest.mark.parametrize(
    "source", [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), torch.zeros(8, 8), 5, "absent.jpg"]
)
def test_what_is_not_an_image_is_refused(source):
    with pytest.raises(UserError):
        list(predictor()(source))


def test_a_colour_arrays_order_is_stated_never_assumed():
    red = np.zeros((64, 64, 3), np.uint8)
    red[8:24, 8:24, 0] = 255
    boxing_red = predictor(image_size=64)
    with pytest.raises(UserError, match='colour="bgr"'):
        next(boxing_red(red))
    for source, colour in ((red, "rgb"), (red[..., ::-1], "bgr"), (Image.fromarray(red), None), (red[..., 0], None)):
        assert next(boxing_red(source, colour=colour)).boxes.tolist() == [[8, 8, 24, 24]]


def test_every_image_in_a_folder_is_inspected_or_an_error(tmp_path):
    pages = [Image.fromarray(np.roll(SQUARE, 16 * n, axis=1)) for n in range(3)]
    for name in ("a.avif", "b.jp2", "c.gif"):
        pages[0].save(tmp_path / name)
    pages[0].save(tmp_path / "d.tif", save_all=True, append_images=pages[1:])
    pages[0].save(tmp_path / "e", "PNG")
    (tmp_path / "f.heic").write_bytes(b"\0\0\0\x18ftypheic")
    *read, phone = predictor(image_size=64)(tmp_path)
    assert [round(found.boxes[0, 0]) for found in read] == [8, 8, 8, 8, 24, 40, 8]
    assert "convert it" in phone.error
    for ask in (lambda: phone.boxes, lambda: phone.names, lambda: phone.scores, phone.draw):
        with pytest.raises(UserError, match=r"f\.heic"):
            ask()


def test_selection_equals_torchvisions_nms_by_class():
    low = 50 * torch.rand(1, 90, 2)
    boxes, scores = torch.cat([low, low + 40], -1), torch.rand(1, 90, 3)
    flat = boxes[0].repeat_interleave(3, 0), scores.flatten(), torch.arange(3).repeat(90)
    assert select(boxes, scores, 0.7, 0)[0].equal(torch.column_stack(flat)[batched_nms(*flat, 0.7)])
    assert len(select(boxes.repeat(1, 2, 1), scores.repeat(1, 2, 1), None)[0]) == 300
