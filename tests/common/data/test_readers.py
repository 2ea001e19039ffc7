"""Layouts and label files as people have them. Every image is 60×40, with one `dent` at (15, 10, 45, 30)."""

import json
import struct
import tarfile
import unicodedata
import zlib
from collections import Counter

import numpy as np
import pytest

from common.data.readers import read_dataset
from common.errors import UserError
from tests.helpers import make, texture

ROW, BOX, NAMES = "0 0.5 0.5 0.5 0.5\n", [15, 10, 45, 30], "names: [dent]\n"


def xml(*names, size=(60, 40), box=(16, 11, 45, 30)):
    corners = "".join(f"<{key}>{value}</{key}>" for key, value in zip(("xmin", "ymin", "xmax", "ymax"), box))
    objects = "".join(f"<object><name>{name}</name><bndbox>{corners}</bndbox></object>" for name in names)
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{objects}</annotation>"


def coco(*files, categories=({"id": 7, "name": "dent"},), category=7):
    images = [{"id": number, "file_name": name, "width": 60, "height": 40} for number, name in enumerate(files)]
    boxes = [{"id": n, "image_id": n, "category_id": category, "bbox": [15, 10, 30, 20]} for n in range(len(files))]
    return json.dumps({"images": images, "annotations": boxes, "categories": categories})


def yolo(*pairs):
    return {name: content for image, label in pairs for name, content in ((image, None), (label, ROW))}


BY_KIND = yolo(("images/train/a.jpg", "labels/train/a.txt"), ("images/val/a.JPG", "labels/val/a.txt"))
BY_SPLIT = yolo(("train/images/a.png", "train/labels/a.txt"), ("valid/images/a.b.png", "valid/labels/a.b.txt"))
FLAT = yolo(("images/a.jpg", "labels/a.txt"), ("images/缺陷 b.jpg", "labels/缺陷 b.txt"))
VOC = {
    "JPEGImages/a.jpg": None,
    "JPEGImages/b.jpg": None,
    "Annotations/a.xml": xml("dent"),
    "Annotations/b.XML": xml("dent"),
}
PARENT = [{"id": 0, "name": "all", "supercategory": "none"}, {"id": 1, "name": "dent", "supercategory": "all"}]
STRAY = {
    "._a.jpg": b"\0",
    "images/train/._a.jpg": b"\0",
    "images/train/Thumbs.db": b"\0",
    "labels/train/classes.txt": "Dent",
}
STRAY |= {
    "__MACOSX/images/z.jpg": b"\0",
    "README.txt": "hello",
    "preview.png": None,
    "notes.json": "{",
    "labels/train.cache": b"",
}
LAYOUTS = {
    "no yaml": BY_KIND | {"classes.txt": "dent"},
    "yaml": BY_KIND | {"data.yaml": "train: images/train\nval: images/val\nnames:\n  0: dent"},
    "yaml from another machine": BY_KIND
    | {"d.yml": f"path: /gone\ntrain: C:\\x\\images\\train\nval: [images/val]\n{NAMES}"},
    "strays": BY_KIND | STRAY | {"data.yaml": NAMES},
    "roboflow": BY_SPLIT
    | {"data.yaml": f"train: old-1/train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES}"},
    "named splits": yolo(("Steel-train/a.jpg", "Steel-train/a.txt"), ("Steel-eval/a.jpg", "Steel-eval/a.txt"))
    | {"classes.txt": "dent"},
    "a forgotten val, and keypoints": BY_KIND
    | {
        "labels/val/a.txt": "0 .5 .5 .5 .5 .4 .4 .6 .6",
        "data.yaml": f"train: images/train\nkpt_shape: [2, 2]\n{NAMES}",
    },
    "other tools' files": BY_KIND
    | {
        "classes.txt": "dent",
        "runs/detect/train/batch.jpg": None,
        "camera.yml": "%YAML:1.0\nk: !!x",
        "val_gt.json": coco("val/a.JPG"),
    },
    "voc with segmentation, two spellings": VOC
    | {
        "Annotations/b.XML": xml("Dent"),
        "SegmentationClass/a.png": None,
        "ImageSets/Main/train.txt": "a",
        "ImageSets/Main/val.txt": "b",
    },
    "in a wrapper": {f"my-test-set/{name}": content for name, content in (BY_SPLIT | {"data.yaml": NAMES}).items()},
    "beside": yolo(("train/a.bmp", "train/a.txt"), ("validation/b.tif", "validation/b.txt"))
    | {"obj.names": "dent\r\n"},
    "lists": FLAT
    | {"train.txt": "\ufeff.\\images\\a.jpg \r\n\r\n", "val.txt": "/old/images/缺陷 b.jpg", "classes.txt": "dent"},
    "yaml lists": FLAT
    | {"1.txt": "./images/a.jpg", "2.txt": "images/缺陷 b.jpg", "data.yaml": f"train: 1.txt\nval: 2.txt\n{NAMES}"},
    "decomposed names": yolo(("train/é.jpg", unicodedata.normalize("NFD", "train/é.txt")), ("val/b.jpg", "val/b.txt"))
    | {"classes.txt": "dent"},
    "voc": VOC
    | {
        f"ImageSets/Main/{name}.txt": text
        for name, text in (("train", "a"), ("val", "b"), ("trainval", "a\nb"), ("dent_val", "b 1"))
    },
    "voc in class folders, an XML astray": {
        "train/images/dent/a.jpg": None,
        "validation/images/dent/b.jpg": None,
        "train/annotations/a.xml": xml("dent"),
        "train/annotations/b.xml": xml("dent"),
    },
    "voc resized": {"train/a.jpg": None, "val/b.jpg": None}
    | dict.fromkeys(("train/a.xml", "val/b.xml"), "\ufeff" + xml("dent", size=(200, 200), box=(51, 51, 150, 150))),
    "coco": {"train2017/a.jpg": None, "val2017/a.jpg": None}
    | {f"annotations/instances_{split}2017.json": coco("a.jpg") for split in ("train", "val")},
    "coco in one file": {
        "img/train/a.jpg": None,
        "img/val/a.jpg": None,
        "all.json": "\ufeff" + coco("train\\a.jpg", "val/a.jpg"),
    },
    "coco from roboflow": {"train/a.jpg": None, "valid/a.jpg": None}
    | {f"{split}/_annotations.coco.json": coco("a.jpg", categories=PARENT, category=1) for split in ("train", "valid")},
}


def kinds(dataset, fatal=False):
    return Counter(problem.kind for problem in dataset.problems if problem.fatal == fatal)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, tmp_path):
    dataset = read_dataset(make(tmp_path, LAYOUTS[layout]))
    assert dataset.classes == ["dent"] and list(dataset.splits) == ["train", "val"] and not kinds(dataset, fatal=True)
    (train,), (val,) = dataset.splits.values()
    assert train.path != val.path and train.size == (40, 60)
    np.testing.assert_allclose([train.boxes, val.boxes], [[BOX]] * 2)


def one_label(tmp_path, text, name="a.txt"):
    return read_dataset(make(tmp_path, {"a.jpg": None, name: text, "classes.txt": "dent\nhole"}))


@pytest.mark.parametrize(
    "text",
    ["\ufeff0 .5 .5 .5 .5\r\n", "\n \n0\t0.5\t0.5  0.5 0.5 \n\n", "0.0 5e-1 0.5 0.5 0.5\r", "0 .25 .25 .75 .25 .5 .75"],
)
def test_untidy_rows_and_polygons_read_as_clean_ones(text, tmp_path):
    dataset = one_label(tmp_path, text + "\n1 .5 .5 .5 .5")
    assert dataset.splits["train"][0].boxes.tolist() == [BOX, BOX] and not dataset.problems


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0,0.3,0.2,0.1,0.1", "class cx cy w h"),
        ("dent .5 .5 .1 .1", "class cx cy w h"),
        ("0 .5 .5 .1 .1 .93", "6 values"),
        ("0 30 20 10 10", "not pixels"),
        ("0 nan .5 .1 .1", "shares"),
        ("2 .5 .5 .1 .1", "from 0 to 1"),
        ("0.5 .5 .5 .1 .1", "whole number"),
        ("0 .5 .5 -.1 .1", "positive size"),
        ("0 1.3 .5 .1 .1", "outside"),
    ],
)
def test_a_malformed_row_is_an_error_with_its_file_and_line(row, cause, tmp_path):
    (problem,) = one_label(tmp_path, f"{ROW}\n{row}").problems
    assert problem.fatal and problem.where.endswith("a.txt:3") and cause in problem.detail


def test_overshoots_are_clipped_and_missing_labels_counted_apart_from_empty_ones(tmp_path):
    dataset = read_dataset(
        make(tmp_path, {"a.jpg": None, "a.txt": "0 .75 .5 .5042 .5", "b.jpg": None, "b.txt": "", "c.jpg": None})
    )
    assert kinds(dataset) == dict.fromkeys(("clipped box", "empty label", "missing label", "unnamed classes"), 1)
    assert dataset.splits["train"][0].boxes[0, 2] == 60 and len(dataset.splits["train"]) == 3


def test_an_edited_label_is_read_anew(tmp_path):
    assert [one_label(tmp_path, f"{n} .5 .5 .5 .5").splits["train"][0].labels[0] for n in (0, 1)] == [0, 1]


def test_a_label_is_never_borrowed_from_a_namesake_or_guessed(tmp_path):
    files = {name: content for name, content in BY_KIND.items() if name != "labels/val/a.txt"}
    assert "val" not in read_dataset(make(tmp_path / "1", files)).splits
    assert kinds(read_dataset(make(tmp_path / "2", BY_KIND | {"images/train/a.txt": ""})), True) == {
        "ambiguous label": 1
    }
    different = {"images/x/a.jpg": None, "images/y/a.jpg": None, "label/a.xml": xml("dent")}
    assert kinds(read_dataset(make(tmp_path / "3", different)), True) == {"ambiguous label": 1}


def test_labels_that_contradict_each_other_are_refused(tmp_path):
    mixed = yolo(("a.jpg", "a.txt")) | {"b.jpg": None, "b.xml": xml("dent")}
    assert kinds(read_dataset(make(tmp_path / "1", mixed)), True) == {"mixed formats": 1}
    borrowed = {"train/0.jpg": None, "val/1.jpg": None, "train.json": coco("0.jpg"), "val.json": coco("0.jpg", "1.jpg")}
    assert kinds(read_dataset(make(tmp_path / "2", borrowed)), True) == {"ambiguous label": 1}
    with pytest.raises(UserError, match="differently"):
        read_dataset(
            make(tmp_path / "3", BY_KIND | {"labels/train/classes.txt": "a\nb", "labels/val/classes.txt": "b\nc"})
        )
    with pytest.raises(UserError, match="name the one"):
        read_dataset(make(tmp_path / "4", {"x/data.yaml": NAMES, "y/data.yaml": NAMES}))


def test_a_neighbouring_set_is_read_as_written_and_a_link_is_not_read_twice(tmp_path):
    (
        make(tmp_path / "v1", BY_KIND | {"data.yaml": f"train: [images/train, ../v2/images/train]\n{NAMES}"}),
        make(tmp_path / "v2", BY_KIND),
    )
    assert {record.path.parts[-4] for record in read_dataset(tmp_path / "v1").splits["train"]} == {"v1", "v2"}
    (make(tmp_path / "voc", VOC) / "images").symlink_to("JPEGImages")
    assert len(read_dataset(tmp_path / "voc").splits["train"]) == 2


def test_a_missing_training_folder_lists_the_paths_tried(tmp_path):
    problem, _ = read_dataset(
        make(tmp_path, BY_KIND | {"data.yaml": f"train: ../x/train\nval: images/val\n{NAMES}"})
    ).problems
    assert (
        problem.fatal
        and str(tmp_path / "x/train") in problem.detail
        and str(tmp_path.parent / "x/train") in problem.detail
    )


def test_a_yaml_may_point_outside_its_folder(tmp_path):
    (
        make(tmp_path / "set", BY_KIND),
        make(tmp_path / "config", {"a.yaml": "path: ../set\ntrain: images/train\nnames: [no]"}),
    )
    dataset = read_dataset(tmp_path / "config/a.yaml")
    assert dataset.classes == ["no"] and dataset.splits["train"][0].boxes.tolist() == [BOX]


def test_any_category_ids_become_dense_and_are_remembered(tmp_path):
    categories = [{"id": 40, "name": "hole"}, {"id": 0, "name": "dent"}]
    dataset = read_dataset(make(tmp_path, {"a.jpg": None, "a.json": coco("a.jpg", categories=categories, category=40)}))
    assert (dataset.classes, dataset.category_ids, dataset.splits["train"][0].labels[0]) == (
        ["dent", "hole"],
        [0, 40],
        1,
    )


def test_gc10s_typos_and_twice_filed_images(tmp_path):
    files = {
        "1/a.jpg": texture(0),
        "2/a.jpg": texture(0),
        "2/b.jpg": None,
        "lable/a.xml": xml("10_yaozhed", "d", "1_chongkong"),
    }
    dataset = read_dataset(make(tmp_path, files | {"1/c.jpg": None, "lable/b.xml": xml()}))
    assert len(dataset.classes) == 10 and [record.labels.tolist() for record in dataset.splits["train"]] == [
        [9, 0],
        [],
        [],
    ]
    assert {"renamed class", "dropped class", "image filed twice"} < set(kinds(dataset))


def test_masks_give_a_box_for_each_region(tmp_path):
    mask = np.zeros((40, 60), np.uint8)
    mask[10:30, 15:45], mask[0, 0] = 255, 1
    files = {f"{name}.png": None for name in ("train/1", "train/2", "train/1 (copy)", "test/3")}
    files |= {
        "train/1_GT.png": mask,
        "train/2_GT.png": 0 * mask,
        "train/1_GT (copy).png": mask,
        "test/3_GT.png": 0 * mask,
    }
    dataset = read_dataset(make(tmp_path, files))
    assert [sorted(record.boxes.tolist()) for record in dataset.splits["train"]] == [[[0, 0, 1, 1], BOX], []]
    assert len(dataset.splits["test"]) == 1


def test_a_size_on_its_side_is_reported_and_not_scaled(tmp_path):
    (upright,) = one_label(tmp_path, xml("dent", size=(40, 60)), "a.xml").problems
    (unsure,) = one_label(tmp_path, xml("dent", size=(40, 60), box=(1, 1, 9, 9)), "a.xml").problems
    assert upright.where.endswith("a.jpg") and (upright.fatal, unsure.fatal) == (False, True)


def test_bombs_are_refused_quickly(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    png = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", 30_000, 30_000, 8, 0, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    laughs = f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]>{xml("&e9;")}'
    dataset = read_dataset(make(tmp_path, {"a.png": png, "a.xml": xml("dent"), "b.jpg": None, "b.xml": laughs}))
    assert [cause in str(problem) for problem, cause in zip(dataset.problems, ("DOCTYPE", "megapixels"))] == [
        True,
        True,
    ]


def test_no_data_set_is_a_clear_error(tmp_path):
    with pytest.raises(UserError, match="no labelled images"):
        read_dataset(make(tmp_path, {"images/a.jpg": None}))


@pytest.mark.parametrize(
    ("name", "images", "boxes"),
    [
        ("NEU-DET", [1440, 180, 180], [689, 1011, 881, 432, 628, 548]),
        ("container-320", [3300, 413], [4438, 1098, 3568]),
        ("roboflow-yolo", [71], [95]),
    ],
)
def test_real_sets_open_with_their_published_counts(name, images, boxes, real_data):
    splits = read_dataset(real_data(name)).splits.values()
    assert list(map(len, splits)) == images
    assert np.bincount(np.concatenate([record.labels for split in splits for record in split])).tolist() == boxes


def test_all_of_gc10s_labels(real_data, tmp_path):
    with tarfile.open(real_data("GC10-DET-all-labels.tar.gz")) as archive:
        labels = {
            item.name.rpartition("/")[2]: archive.extractfile(item).read()
            for item in archive
            if item.name.endswith(".xml")
        }
    images = {f"images/{name[:-4]}.png": np.zeros((1, 1), np.uint8) for name in labels}
    dataset = read_dataset(make(tmp_path, images | {f"lable/{name}": text for name, text in labels.items()}))
    records = dataset.splits["train"]
    assert (len(dataset.classes), len(records), sum(len(record.labels) for record in records)) == (10, 2280, 3542 - 1)
