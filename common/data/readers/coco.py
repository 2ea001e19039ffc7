"""COCO: one JSON file for the data set or for each split."""

import math
from pathlib import Path
from typing import Any

from common.data.readers.files import SPLIT_WORDS, images_among, read_json, split_of, tidy_name, with_suffix, words
from common.data.readers.labels import Annotated, Annotation, Label
from common.data.readers.pairing import ImageIndex
from common.data.readers.shapes import Box, enclosing, in_pairs, turned
from common.data.records import Problem
from common.errors import UserError

SAVED_INFO = {"description": "Labels as defectdet read them"}


def coco_documents(files: list[Path]) -> dict[Path, dict[str, Any]]:
    paths = with_suffix(files, ".json")
    paths = [path for path in paths if "keypoints" not in path.name] or paths  # beside others, they repeat a part
    documents = ((path, read_json(path)) for path in paths)
    return {
        path: found for path, found in documents if isinstance(found, dict) and {"images", "categories"} <= set(found)
    }


def read_coco(
    root: Path, files: list[Path], documents: dict[Path, dict[str, Any]], problems: list[Problem]
) -> tuple[Annotated, dict[str, int]]:
    """The images of each split, and each class's category id."""

    def split_named_by(path: Path) -> str | None:
        named = [SPLIT_WORDS[word] for word in words(path.stem) if word in SPLIT_WORDS]
        return named[-1] if named else split_of(path.parent, root)

    splits = {path: split_named_by(path) for path in documents}
    present = images_among(files)
    index = ImageIndex(present, root)
    annotated: dict[str, dict[Path, Annotation]] = {}
    category_ids: dict[str, int] = {}
    sources: dict[Path, Path] = {}  # the file that labels each image
    # A file that names no split comes last: beside per-split files it is often the whole set over again.
    for path in sorted(documents, key=lambda path: (splits[path] is None, splits[path] != "train")):
        try:
            categories, images = _parse(path, documents[path], problems)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{path} is not a COCO detection file: it has a missing or bad field ({error}).") from None
        if not any(annotation.labels for _, annotation in images):
            problems.append(Problem("unlabelled split", str(path), "it holds no annotations."))
            continue
        for name, number in categories.items():  # files may number their classes differently; ours stay distinct
            category_ids.setdefault(name, max(category_ids.values()) + 1 if number in category_ids.values() else number)
        for (name, annotation), entry in zip(images, documents[path]["images"]):
            image = index.find_one(name, path, splits[path], str(path))
            if isinstance(image, Problem):
                problems.append(image)
                continue
            folder_split, earlier = split_of(image.parent, root), sources.get(image)
            split = SPLIT_WORDS.get(str(entry.get("split"))) or splits[path] or folder_split or "train"
            if earlier and splits[earlier] and not splits[path]:
                if annotation.labels and not any(own[image].labels for own in annotated.values() if image in own):
                    detail = f"it has boxes for '{name}', which {earlier.name} has as a good part. Mend or remove one."
                    problems.append(Problem("ambiguous label", str(path), detail, fatal=True))
                continue
            listed = annotated.get(split, {}).get(image)
            if listed and earlier != path and _boxes(listed) == _boxes(annotation):
                continue  # the same file, kept in two places
            if earlier and (image in annotated.get(split, {}) or folder_split not in (None, split) and "/" not in name):
                detail = f"'{name}' means {image}, which {earlier.name} lists too. Restore its own image, or unlist it."
                problems.append(Problem("ambiguous label", str(path), detail, fatal=True))
            annotated.setdefault(split, {})[image], sources[image] = annotation, path
    folders = {image.parent for image in sources}
    for image in (image for image in present if image.parent in folders and image not in sources):
        problems.append(Problem("image left out", str(image), "no COCO file lists it."))
    by_id = dict(sorted(category_ids.items(), key=lambda item: item[1]))
    return {split: list(images.items()) for split, images in annotated.items()}, by_id


def _parse(
    path: Path, document: dict[str, Any], problems: list[Problem]
) -> tuple[dict[str, int], list[tuple[str, Annotation]]]:
    names = {int(category["id"]): tidy_name(category["name"]) for category in document["categories"]}
    images = {
        str(image["id"]): (
            str(image["file_name"]),
            Annotation(
                size=(float(image.get("height") or 0), float(image.get("width") or 0)),
                image_id=image["id"],
                source=path,
            ),
        )
        for image in document["images"]
    }
    if len(images) < len(document["images"]):
        problems.append(Problem("malformed label", str(path), "two images have the same id.", fatal=True))
    if any(names[int(category["id"])] != tidy_name(category["name"]) for category in document["categories"]):
        problems.append(Problem("malformed label", str(path), "two categories have the same id.", fatal=True))
    used = set()
    for number, item in enumerate(document.get("annotations", []), 1):
        where = f"{path} (annotation {item.get('id', number)})"
        try:
            category = int(item["category_id"])
            crowd, area = bool(int(item.get("iscrowd") or 0)), float(item.get("area") or 0) or None
            label = Label(names[category], _box_of(item), where, crowd, area)
            images[str(item["image_id"])][1].labels.append(label)
            used.add(category)
        except (KeyError, TypeError, ValueError):
            detail = "it needs a listed image_id, a listed category_id, and a bbox [x, y, w, h] or a segmentation."
            problems.append(Problem("malformed label", where, detail, fatal=True))
    problems += _other_units(path, [annotation for _, annotation in images.values()])
    # Roboflow adds a category that is only the parent of the others.
    parents = {category.get("supercategory") for category in document["categories"] if int(category["id"]) in used}
    kept = {name: number for number, name in names.items() if number in used or name not in parents}
    return kept, list(images.values())


def _box_of(item: dict[str, Any]) -> Box:
    """Its bbox; or its segmentation's, where that is absent, blank, or has an angle in one of several conventions."""
    bbox, segmentation = item.get("bbox") or (), item.get("segmentation")
    if segmentation and (len(bbox) != 4 or not any(bbox)):
        if not isinstance(segmentation, dict):
            rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
            return enclosing(point for ring in rings for point in in_pairs(ring))
        bbox = _run_length_bbox(segmentation)
    x, y, width, height = map(float, bbox)
    box = x, y, x + width, y + height
    attributes = item.get("attributes")
    degrees = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0  # CVAT's
    return turned(box, math.radians(degrees)) if degrees else box


def _run_length_bbox(mask: dict[str, Any]) -> list[float]:
    from pycocotools.mask import frPyObjects, toBbox

    return toBbox(frPyObjects(mask, *mask["size"]) if isinstance(mask["counts"], list) else mask).tolist()


def _boxes(annotation: Annotation) -> list[tuple[str, Box]]:
    return sorted((label.name, label.box) for label in annotation.labels)


def _other_units(path: Path, annotations: list[Annotation]) -> list[Problem]:
    """Converters often leave shares of the image, or corners, where COCO has [x, y, w, h] in pixels."""
    boxes = [
        (*label.box, *annotation.size) for annotation in annotations for label in annotation.labels if annotation.size
    ]
    if boxes and all(max(x0, y0, x1 - x0, y1 - y0) <= 1 for x0, y0, x1, y1, _, _ in boxes):
        detail = "its boxes are shares of the image from 0 to 1, where COCO's are pixels. Multiply them by its size."
        return [Problem("malformed label", str(path), detail, fatal=True)]
    could_be_corners = all(x0 < x1 - x0 <= w + 1 and y0 < y1 - y0 <= h + 1 for x0, y0, x1, y1, h, w in boxes)
    overshooting = sum(x1 > w + 2 or y1 > h + 2 for _, _, x1, y1, h, w in boxes)
    if could_be_corners and overshooting > len(boxes) / 10:
        detail = "its boxes overshoot their images, and look like corners [x0, y0, x1, y1]. COCO's are [x, y, w, h]."
        return [Problem("malformed label", str(path), detail, fatal=True)]
    return []
