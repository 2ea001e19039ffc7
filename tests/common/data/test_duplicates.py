"""The same picture is found however it was copied; the same scene with another part in it is not."""

import cv2
import numpy as np
import pytest

from common.data.readers import read_dataset
from common.data.splits import open_dataset, read_backgrounds
from common.data.twins import Twins
from common.errors import UserError
from common.experiment import Experiment
from tests.helpers import labelled, make, photo


def surface(seed, size=(256, 256)):
    """Grey, with detail at every scale."""
    random = np.random.default_rng(seed)
    layers = (sigma * cv2.GaussianBlur(random.normal(0, 70, size), (0, 0), sigma) for sigma in (1, 2, 4, 8))
    return (128 + sum(layers)).clip(8, 255).astype(np.uint8)


def part_under_the_camera(seed, defective=True):
    """The same fixture each time, with fresh sensor noise and a small pit somewhere. Returns its label too."""
    random = np.random.default_rng(seed)
    image = cv2.GaussianBlur(surface(0), (0, 0), 3).astype(float)
    cv2.rectangle(image, (30, 40), (220, 210), 230, 5)
    x, y = random.integers(50, 200, 2).tolist()
    if defective:
        cv2.circle(image, (x, y), 4, 30, -1)
    image = (image + random.normal(0, 2, image.shape)).clip(0, 255).astype(np.uint8)
    return image, f"0 {(x + 0.5) / 256} {(y + 0.5) / 256} 0.04 0.04" if defective else ""


def parts(folder, seeds, suffix):
    files = {}
    for seed in seeds:
        files[f"{folder}/{seed}{suffix}"], files[f"{folder}/{seed}.txt"] = part_under_the_camera(seed)
    return files


def leaks(root, group=""):
    dataset = read_dataset(root)
    leaked = Twins.find(dataset, group).leaked(dataset, "val")
    return {record.path.stem for record, leak in zip(dataset.splits["val"], leaked) if leak}


def test_copies_are_found_in_any_pose_and_look_alikes_are_not(tmp_path):
    random, lamp = np.random.default_rng(0), np.outer(np.linspace(60, 200, 128), np.linspace(0.7, 1, 128))
    copies = [np.rot90(side, turns) for side in (photo(0), photo(0)[::-1]) for turns in range(4)]
    copies += [cv2.resize(photo(0), (200, 150)), (0.8 * photo(0)).astype(np.uint8)]
    plain = [(lamp + random.normal(0, 4, lamp.shape)).astype(np.uint8) for _ in range(6)]
    images = [*copies, *plain, photo(1), 0 * photo(1)]
    files = {f"{n}.jpg": np.ascontiguousarray(image) for n, image in enumerate(images)}
    twins = Twins.find(read_dataset(make(tmp_path, labelled(files))))
    near = [twins.near[tmp_path / name] for name in files]
    assert len(set(near[:10])) == 1 and len(set(near)) == 9


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_parts_under_a_fixed_camera_are_different_pictures(suffix, tmp_path):
    data = make(tmp_path / "data", parts(".", range(30), suffix))
    dataset, twins = open_dataset(data, Experiment())
    assert len(set(twins.near.values())) == 30 and len(dataset.splits["val"]) >= 3
    make(data, {f"good{n}{suffix}": part_under_the_camera(50 + n, defective=False)[0] for n in range(10)})
    dataset, twins = open_dataset(data, Experiment())
    assert len(set(twins.near.values())) == 40
    good = {f"{n}{suffix}": part_under_the_camera(100 + n, defective=False)[0] for n in range(8)}
    make(tmp_path / "good", good | {"misfiled.jpg": part_under_the_camera(3)[0]})
    with pytest.warns(UserWarning, match="1 of the 9 images .* misfiled.jpg"):
        assert [record.path.name for record in read_backgrounds(tmp_path / "good", dataset)] == list(good)


def test_a_copy_is_still_found_among_parts_under_a_fixed_camera(tmp_path):
    image, row = part_under_the_camera(5)
    files = parts("train", range(20), ".png") | parts("val", range(20, 30), ".png")
    assert leaks(make(tmp_path, files | {"val/again.jpg": image, "val/again.txt": row})) == {"again"}


@pytest.mark.parametrize("seed", range(3))
def test_turned_and_cropped_copies_and_overlapping_crops_are_leaks(seed, tmp_path):
    random = np.random.default_rng(seed)
    sources = [surface(10 * seed + n) for n in range(8)]
    strip = surface(100 + seed, (256, 800))
    turn = cv2.getRotationMatrix2D((128, 128), random.uniform(5, 45), 1)
    cropped = sources[1][random.integers(10, 40) : -20, random.integers(10, 40) : -20]
    images = {f"train/{n}.jpg": image for n, image in enumerate([*sources[:6], strip[:, :256]])}
    images |= {
        "val/turned.jpg": cv2.warpAffine(sources[0], turn, (256, 256)),
        "val/cropped.jpg": cv2.resize(cropped, (256, 256)),
        "val/mirrored.jpg": cv2.warpAffine(sources[2][:, ::-1], turn, (256, 256)),
        "val/overlapping.jpg": strip[:, 128:384],
        "val/further.jpg": strip[:, 500:756],
        "val/other.jpg": sources[7],
    }
    assert leaks(make(tmp_path, labelled(images))) == {"turned", "cropped", "mirrored", "overlapping"}


def test_neighbouring_frames_of_a_video_are_leaks(tmp_path):
    random, belt, files = np.random.default_rng(0), surface(0, (256, 600)), {}
    for frame in range(16):
        pixels = belt[:, 20 * frame :][:, :256] + random.normal(0, 3, (256, 256))
        files[f"{'train' if frame % 4 else 'val'}/f{frame}.jpg"] = pixels.clip(0, 255).astype(np.uint8)
    assert leaks(make(tmp_path, labelled(files | {"val/other.jpg": surface(1)}))) == {"f0", "f4", "f8", "f12"}


def test_a_group_stays_in_one_split_and_is_a_leak_across_given_ones(tmp_path):
    images = {f"coil{coil}_{n}.png": photo(10 * coil + n) for coil in range(12) for n in range(3)}
    data = make(tmp_path / "whole", labelled(images))
    for seed in range(3):
        splits = open_dataset(data, Experiment(group=r"coil(\d+)_", split_seed=seed))[0].splits
        train, val = ({record.path.name.split("_")[0] for record in splits[name]} for name in ("train", "val"))
        assert val and not train & val
    images = {"train/coil1_a.png": photo(0), "val/coil1_b.png": photo(1), "val/coil11_a.png": photo(2)}
    assert leaks(make(tmp_path / "split", labelled(images)), r"coil(\d+)") == {"coil1_b"}
    with pytest.raises(UserError, match="not a regular expression"):
        Experiment(group="coil(")


def test_a_memory_of_a_fixed_camera_knows_its_own_parts_and_no_others(tmp_path):
    before = read_dataset(make(tmp_path / "before", parts(".", range(20), ".png")))
    memory = Twins.find(before).remember(before.splits["train"])
    after = read_dataset(make(tmp_path / "after", parts(".", range(10, 30), ".jpg")))
    assert Twins.find(after).leaked(after, "train", memory).tolist() == [True] * 10 + [False] * 10


def test_the_container_sets_leak_is_found(real_data):
    dataset = read_dataset(real_data("container-320"))
    assert 250 <= Twins.find(dataset, within_train=False).leaked(dataset, "test").sum() <= 320


def test_neu_dets_two_pairs_of_copies_are_found(real_data):
    dataset = read_dataset(real_data("NEU-DET"))
    for name, records in dataset.splits.items():
        dataset.splits[name] = [record for record in records if record.path.name.startswith(("patches", "scratches"))]
    family = {path.stem: number for path, number in Twins.find(dataset).near.items()}
    assert family["patches_101"] == family["patches_105"] != family["scratches_232"] == family["scratches_247"]
