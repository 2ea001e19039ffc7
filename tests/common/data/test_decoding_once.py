"""How often an image is decoded, and how many are held at a time."""

import multiprocessing
import os
import shutil
import sys
from collections import Counter

import numpy as np
import pytest

from common import machine
from common.data import decoding
from common.data.cache import PixelCache, Room, cache_room
from common.data.duplicates.search import SEARCH_FILE, question_of
from common.data.readers import read_dataset
from common.inference import evaluate
from common.training import messages
from common.training.inputs import TrainingData, build_batches
from tests.helpers import labelled, make, photo, texture, tiny

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the temporary file is for Linux")


@pytest.fixture
def decoded(monkeypatch):
    """Counts by the name of the file."""
    counts, decode = Counter(), decoding._decode_jpeg
    monkeypatch.setattr(decoding, "_decode_jpeg", lambda path: counts.update([path.name]) or decode(path))
    return counts


def test_a_start_decodes_each_image_once_though_it_has_copies_and_backgrounds(decoded, tmp_path):
    images = {f"{n}.jpg": photo(n) for n in range(20)} | {f"turned-{n}.jpg": np.rot90(photo(n)) for n in range(5)}
    good = make(tmp_path / "good", {"good.jpg": photo(99)})
    data = TrainingData.read([make(tmp_path / "data", labelled(images))], tiny("ppfs", f"backgrounds={good}"), None)
    assert len(data.twins.links) == 5 and decoded == dict.fromkeys([*images, "good.jpg"], 1)


def test_evaluate_decodes_only_its_split(trained, easy_data, decoded):
    evaluate(trained / "best.pt", split="test")
    assert decoded == {path.name: 1 for path in easy_data.glob("images/test/*")}


def test_a_kept_search_is_not_trusted_once_a_file_has_changed(trained, tmp_path, decoded):
    data = make(tmp_path / "data", labelled({"train/a.jpg": photo(0), "val/b.jpg": photo(1), "val/c.jpg": photo(2)}))
    make(data, {"classes.txt": "dent"})
    weights = shutil.copy(trained / "best.pt", tmp_path)
    TrainingData.read([data], tiny("ppfs"), None).twins.search.save(tmp_path)
    assert evaluate(weights, data).metrics["leaked"] == 0 and decoded["a.jpg"] == 1
    shutil.copy2(data / "val/b.jpg", data / "train/a.jpg")
    assert evaluate(weights, data).metrics["leaked"] == 1
    make(tmp_path, {SEARCH_FILE: (tmp_path / SEARCH_FILE).read_bytes()[:200]})
    assert evaluate(weights, data).metrics["leaked"] == 1


def test_a_label_or_a_rewrite_that_keeps_the_size_and_date_changes_the_question(tmp_path):
    records = read_dataset(make(tmp_path, labelled({"a.bmp": photo(0)}))).splits["train"]
    questions = [question_of(records, [False], True) for _ in range(2)]
    before = records[0].path.stat()
    os.utime(make(tmp_path, {"b.bmp": photo(1)}) / "b.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "b.bmp").replace(records[0].path)
    questions.append(question_of(records, [False], True))
    records[0].boxes += 1
    questions.append(question_of(records, [False], True))
    assert questions[0] == questions[1] and len(set(questions)) == 3


def test_a_folder_in_memory_is_no_disk(tmp_path, monkeypatch):
    mounts = f"/dev/a / ext4 rw 0 0\ntmpfs {tmp_path.resolve()}/memory tmpfs rw 0 0"
    monkeypatch.setattr(machine, "MOUNTS", make(tmp_path, {"mounts": mounts, "memory/inner/file": ""}) / "mounts")
    assert machine.free_disk_bytes(tmp_path / "memory/inner") == 0 < machine.free_disk_bytes(tmp_path)


@on_linux
@pytest.mark.parametrize("memory", [0, 700_000])
def test_tiles_that_do_not_fit_in_memory_are_still_decoded_once(memory, decoded, tmp_path, monkeypatch):
    data = make(tmp_path / "data", labelled({f"{n}.jpg": texture(n, (300, 400)) for n in range(3)}))
    records, experiment = read_dataset(data).splits["train"], tiny("ppfs", "tile=64")
    plain = build_batches(records, ["a"], experiment)
    expected = [plain[step].pixels for step in range(8)]
    assert "Only 0%" in messages.cache_note(plain.source)
    decoded.clear()

    (tmp_path / "disk").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "disk"))
    cached = build_batches(records, ["a"], experiment, Room(memory, disk=2**24))
    assert all(cached[step].pixels.equal(pixels) for step, pixels in enumerate(expected))
    assert set(decoded.values()) == {1} and not list((tmp_path / "disk").iterdir())
    assert messages.cache_note(cached.source).endswith(f"temporary file in {tmp_path / 'disk'}.")
    assert cache_room(0, workers=0) == (0, 0)


@on_linux
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_share_the_temporary_file(start):
    cache = PixelCache(np.array([10, 20, 30]), Room(memory=10, disk=25))
    worker = multiprocessing.get_context(start).Process(target=exec, args=["cache.slot(1).fill(7)", {"cache": cache}])
    worker.start()
    worker.join()
    assert len(cache) == 2 and cache.slot(1).tolist() == [7] * 20
