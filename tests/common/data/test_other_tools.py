"""Other tools' exports are read right, or refused with their cause. No labelled image ever becomes a good part."""

import base64
import json
import math
import os

import cv2
import numpy as np
import pycocotools.mask
import pytest

from common.data.readers import read_dataset
from common.data.splits import refuse_if_broken
from common.errors import UserError
from tests.helpers import make, read_json

BOX, ROW = [15, 10, 45, 30], "0 0.5 0.5 0.5 0.5\n"  # the same place in a 60×40 image
UPRIGHT = [20, 5, 40, 35]  # BOX after a quarter turn
DIAMOND = [[15, 20], [30, 10], [45, 20], [30, 30]]


def labels_in(root, source="."):
    dataset = read_dataset(root / source)
    refuse_if_broken(dataset)
    return {
        os.path.relpath(record.path, root): sorted(
            [dataset.classes[label], *np.round(box).tolist()] for label, box in zip(record.labels, record.boxes)
        )
        for records in dataset.splits.values()
        for record in records
    }


def mask(*boxes, values=(255, 255)):
    pixels = np.zeros((40, 60), np.uint8)
    for (x0, y0, x1, y1), value in zip(boxes, values):
        pixels[y0:y1, x0:x1] = value
    return pixels


def labelme(*shapes):
    shapes = [{"label": "dent"} | shape for shape in shapes]
    return json.dumps({"shapes": shapes, "imagePath": "..\\old.jpg", "imageHeight": 40, "imageWidth": 60})


def coco(name="a.jpg", **annotation):
    return json.dumps(
        {
            "images": [{"id": 1, "file_name": name, "width": 60, "height": 40}],
            "annotations": [{"id": 1, "image_id": 1, "category_id": 1} | annotation],
            "categories": [{"id": 1, "name": "dent"}],
        }
    )


def voc(inner):
    return f"<annotation><object><name>dent</name>{inner}</object></annotation>"


def tags(**values):
    return "".join(f"<{key}>{value}</{key}>" for key, value in values.items())


RECTANGLE = {"shape_type": "rectangle", "points": [[45, 30], [15, 10]]}
PATCH = base64.b64encode(cv2.imencode(".png", mask([5, 5, 35, 25]))[1]).decode()
RUNS = pycocotools.mask.encode(np.asfortranarray(mask(BOX) // 255))
CORNERS = tags(xmin=16, ymin=11, xmax=45, ymax=30)
ONE_DEFECT = {
    "labelme rectangle drawn backwards": ("json", labelme(RECTANGLE), BOX),
    "x-anylabeling rectangle": ("json", labelme(RECTANGLE | {"points": [[15, 10], [45, 10], [45, 30], [15, 30]]}), BOX),
    "x-anylabeling rotation": ("json", labelme({"shape_type": "rotation", "points": DIAMOND, "direction": 1}), BOX),
    "polygon of an old labelme": ("json", labelme({"points": DIAMOND}), BOX),
    "linestrip": ("json", labelme({"shape_type": "linestrip", "points": DIAMOND}), BOX),
    "circle": ("json", labelme({"shape_type": "circle", "points": [[30, 20], [36, 28]]}), [20, 10, 40, 30]),
    "mask": ("json", labelme({"shape_type": "mask", "points": [[10, 5], [70, 45]], "mask": PATCH}), BOX),
    "grouped": ("json", labelme(*({"points": DIAMOND[n : n + 3], "group_id": 1} for n in (0, 1))), BOX),
    "coco turned": ("json", coco(bbox=[15, 10, 30, 20], attributes={"rotation": 90}), UPRIGHT),
    "coco polygon": ("json", coco(segmentation=[np.ravel(DIAMOND).tolist()]), BOX),
    "coco runs": ("json", coco(bbox=[], segmentation=RUNS | {"counts": RUNS["counts"].decode()}), BOX),
    "rolabelimg": ("xml", voc(tags(robndbox=tags(cx=30, cy=20, w=30, h=20, angle=math.pi / 2))), UPRIGHT),
    "cvat voc": (
        "xml",
        voc(tags(bndbox=CORNERS, attributes=tags(attribute=tags(name="rotation", value=270)))),
        UPRIGHT,
    ),
    "yolo obb": ("txt", "0 .25 .5 .5 .25 .75 .5 .5 .75", BOX),
}


@pytest.mark.parametrize("case", ONE_DEFECT)
def test_every_shape_becomes_its_enclosing_box(case, tmp_path):
    suffix, text, box = ONE_DEFECT[case]
    make(tmp_path, {"a.jpg": None, f"a.{suffix}": text, "classes.txt": "dent"})
    assert labels_in(tmp_path) == {"a.jpg": [["dent", *box]]}


SMALL = [2, 2, 8, 8]
READ = {
    "a png mask beside each jpg": (
        {"a.jpg": None, "a.png": mask(BOX), "b.jpg": None, "b.png": mask()},
        {"a.jpg": [["defect", *BOX]], "b.jpg": []},
    ),
    "classes from mask values": (
        {"images/a.jpg": None, "masks/a.png": mask(BOX, SMALL, values=(1, 2)), "classes.txt": "background\ndent\nhole"},
        {"images/a.jpg": [["dent", *BOX], ["hole", *SMALL]]},
    ),
    "classes from folders, with masks in jpeg": (
        {f"{kind}/images/a.jpg": None for kind in ("dent", "hole")}
        | {"dent/masks/a.jpg": mask(BOX), "hole/masks/a.jpg": mask(SMALL)},
        {"dent/images/a.jpg": [["dent", *BOX]], "hole/images/a.jpg": [["hole", *SMALL]]},
    ),
    "a mask for each class": (
        {"images/a.jpg": None, "masks/dent/a.png": mask(BOX), "masks/hole/a.png": mask(SMALL)},
        {"images/a.jpg": [["dent", *BOX], ["hole", *SMALL]]},
    ),
    "numbered masks": (
        {"a.jpg": None, "a_mask1.png": mask(BOX), "a_mask2.png": mask(SMALL)},
        {"a.jpg": [["defect", *SMALL], ["defect", *BOX]]},
    ),
    "a folder of masks for each image": (
        {f"test/{name}.png": None for name in ("good/0", "dent/0", "dent/1")}
        | {"ground_truth/dent/0/0.png": mask(BOX), "ground_truth/dent/1/0.png": mask(SMALL)},
        {"test/good/0.png": [], "test/dent/0.png": [["dent", *BOX]], "test/dent/1.png": [["dent", *SMALL]]},
    ),
    "a class list outranks folders, and leaves 255 to be ignored": (
        {"monday/images/a.jpg": None, "monday/masks/a.png": mask(BOX, SMALL, values=(2, 255))}
        | {"friday/images/b.jpg": None, "friday/masks/b.png": mask(BOX, values=(1,))}
        | {"classes.txt": "unlabeled\ndent\nhole"},
        {"monday/images/a.jpg": [["hole", *BOX]], "friday/images/b.jpg": [["dent", *BOX]]},
    ),
    "cvat's masks": (
        {"JPEGImages/a.jpg": None, "labelmap.txt": "background:0,0,0::\ndent:90,90,90::"}
        | {"SegmentationClass/a.png": mask(BOX, values=(90,)), "SegmentationObject/a.png": mask(BOX)},
        {"JPEGImages/a.jpg": [["dent", *BOX]]},
    ),
    "a dim region beside a bright one in a jpeg": (
        {"images/a.png": None, "masks/a.jpg": mask(BOX, [53, 2, 58, 8], values=(255, 100))},
        {"images/a.png": [["defect", 15, 10, 45, 30], ["defect", 53, 2, 58, 8]]},
    ),
    "a black stroke on a clear layer": (
        {"images/a.jpg": None, "masks/a.png": np.dstack([mask()] * 3 + [mask(BOX)])},
        {"images/a.jpg": [["defect", *BOX]]},
    ),
    "nested and deleted objects": (
        {"a.jpg": None, "a.xml": tags(annotation=tags(objects=tags(object=tags(name="dent", bndbox=CORNERS))))}
        | {"b.jpg": None, "b.xml": voc(tags(deleted=1, bndbox=CORNERS))},
        {"a.jpg": [["dent", *BOX]], "b.jpg": []},
    ),
    "names that differ in case or escapes": (
        {"images/A 1.jpg": None, "labels/a%201.txt": ROW, "classes.txt": "Classes:\ndent"},
        {"images/A 1.jpg": [["dent", *BOX]]},
    ),
    "joined sets that number their classes differently": (
        {"data.yaml": "train: x/images\nval: y/images\nnames: [dent, hole]", "y/data.yaml": "names: [hole, dent]"}
        | {"x/images/a.jpg": None, "x/labels/a.txt": ROW, "y/images/b.jpg": None, "y/labels/b.txt": ROW},
        {"x/images/a.jpg": [["dent", *BOX]], "y/images/b.jpg": [["hole", *BOX]]},
    ),
    "a coco file kept twice": (
        {"train/a.jpg": None}
        | dict.fromkeys(("train/labels.json", "annotations/train.json"), coco(bbox=[15, 10, 30, 20])),
        {"train/a.jpg": [["dent", *BOX]]},
    ),
    "a no-break space in a name, and numbers as text": (
        {"a.jpg": None, "a.json": labelme({"label": "a\xa0b", "shape_type": "circle", "points": [["9", 9], [9, "4"]]})},
        {"a.jpg": [["a b", 4, 4, 14, 14]]},
    ),
    "a good part that nothing speaks against": (
        {"a.jpg": None, "a.txt": ROW, "b.jpg": None, "b.json": '{"exposure": 3}', "classes.txt": "dent"},
        {"a.jpg": [["dent", *BOX]], "b.jpg": []},
    ),
}


@pytest.mark.parametrize("case", READ)
def test_what_is_certain_is_read(case, tmp_path):
    files, expected = READ[case]
    assert labels_in(make(tmp_path, files)) == expected


HALF = {"a.jpg": None, "a.txt": ROW, "b.jpg": None}
REFUSED = {
    "In CVAT, export": {"a.jpg": None, "annotations.xml": '<annotations><image name="a.jpg"/></annotations>'},
    "In Label Studio, export": {"a.jpg": None, "export.json": '[{"result": [{"from_name": "label"}]}]'},
    "CSV table of boxes": {"a.jpg": None, "labels.csv": "filename,class,xmin,ymin,xmax,ymax\na.jpg,dent,1,2,3,4"},
    "Found no labelled images": {"a.jpg": None, "b.jpg": None},
    "no image in .* has its name": {"a.jpg": None, "z.xml": voc(tags(bndbox=CORNERS))},
    "no image has this label's name": HALF | {"b_old.txt": ROW},
    "boxes only in": HALF | {"b.json": labelme(RECTANGLE)},
    r"seems to label b\.jpg": HALF | {"more.csv": "filename,xmin,ymin,xmax,ymax\nb.jpg,1,2,3,4"},
    "may hold the labels": HALF | {"b.mat": b"\0"},
    "not valid YAML": HALF | {"data.yaml": "names: [dent\ntrain: ."},
    "number the classes differently": HALF | {"data.yaml": "names: [dent, hole]", "classes.txt": "hole\ndent"},
    "such as a confidence": {"a.jpg": None, "a.txt": "0 .5 .5 .5 .5 .93 1"},
    "give kpt_shape": {"a.jpg": None, "a.txt": "0 .6 .6 .2 .2 .55 .55 .65 .65"},
    "shares of the image": {"a.jpg": None, "a.json": coco(bbox=[0.25, 0.25, 0.5, 0.5])},
    "annotation 1.*has no name": {"a.jpg": None, "a.json": coco(bbox=[1, 2, 3, 4]).replace("dent", "")},
    "shape 1.*has no name": {"a.jpg": None, "a.json": labelme(RECTANGLE | {"label": None})},
    "YOLO's are cx": {"a.jpg": None, "a.txt": "0 .6 .6 .9 .9\n0 .1 .1 .4 .4\n0 .7 .2 .9 .6"},
    "folder of defective parts": {
        "NG/a.jpg": None,
        "NG/a.txt": ROW,
        "NG/b.jpg": None,
        "OK/c.jpg": None,
        "OK/c.txt": "",
    },
    "has as a good part": {"a.jpg": None, "b.jpg": None, "mended.json": coco("b.jpg", bbox=[5, 5, 9, 9])}
    | {"train.json": coco(bbox=[5, 5, 9, 9]).replace('}], "ann', '}, {"id": 2, "file_name": "b.jpg"}], "ann')},
    "same id": {"a.jpg": None, "a.json": coco(bbox=[5, 5, 9, 9]).replace('"dent"}', '"dent"}, {"id": 1, "name": "x"}')},
    "bad `flags`": {"a.jpg": None, "a.json": '{"shapes": [], "flags": ["x"]}'},
    "black background": {"a.jpg": None, "a_mask.png": ~mask([20, 0, 23, 30])},
    "too faint": {"images/a.png": None, "masks/a.jpg": mask(BOX, values=(3,))},
    "blurred": {"a.jpg": None, "a_mask.png": mask(BOX, SMALL, values=(100, 200))}
    | {"b.jpg": None, "b_mask.png": cv2.GaussianBlur(mask(BOX), (0, 0), 2)},
    "look like corners": {"a.jpg": None, "a.json": coco(bbox=[30, 20, 55, 38])},
    "'spline', which we do not know": {"a.jpg": None, "a.json": labelme({"shape_type": "spline", "points": DIAMOND})},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_in_doubt_is_refused_with_its_cause(cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        labels_in(make(tmp_path, REFUSED[cause]))


def test_exports_of_real_tools_are_read_as_expected(real_data):
    cases = real_data("field-cases")
    for name, case in read_json(cases / "expected.json").items():
        try:
            found = labels_in(cases / name, case["data"])
        except UserError:
            assert case["refusal_ok"], name
            continue
        assert found.keys() == case["labels"].keys(), name
        for image, expected in case["labels"].items():
            for ours, theirs in zip(found[image], sorted(expected), strict=True):
                assert ours == pytest.approx(theirs, abs=1.5), (name, image)
