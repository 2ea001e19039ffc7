"""Labels that we do not read: recognising them, so as to say what they are instead of passing them over."""

import re
from pathlib import Path
from typing import NamedTuple

from common.data.readers.files import head_of

CONVERT = "Convert it to COCO, YOLO or Pascal VOC."


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    sign: bytes  # a pattern near its start
    cure: str = CONVERT


FORMATS = [
    Format("CVAT's own XML", (".xml",), rb"<annotations>", "In CVAT, export as COCO 1.0 or YOLO 1.1."),
    Format(
        "Label Studio's own JSON",
        (".json", ".csv", ".tsv"),
        rb'"+(from_name|rectanglelabels|polygonlabels|original_width)"',
        "In Label Studio, export as COCO or YOLO with images.",
    ),
    Format("VGG Image Annotator's format", (".json", ".csv"), rb"shape_attributes", "In VIA, export as COCO."),
    Format(
        "Supervisely's JSON", (".json",), rb'"(classTitle|geometryType)"', "In Supervisely, export as COCO or YOLO."
    ),
    Format("Datumaro's JSON", (".json",), rb'"items"\s*:.*"annotations"', "Export as COCO instead."),
    Format("Create ML's JSON", (".json",), rb'"coordinates"\s*:\s*{', "Export as COCO or YOLO instead."),
    Format("a CSV table of run-length masks", (".csv",), rb"(?i)EncodedPixels|\brle\b", "Draw them as PNG masks."),
    Format(
        "a CSV table of boxes",
        (".csv", ".tsv"),
        rb"(?i)x_?min|\bx1\b|bbox|\.(jpe?g|png|bmp|tiff?)\"?([,;\t][^,;\t\n]*)*?([,;\t] ?[\d.]+){4}",
        "Export or convert it as COCO, YOLO or Pascal VOC.",
    ),
    Format("DOTA's text format", (".txt",), rb"(?m)^([\d.-]+ +){8}[^\W\d]", "Convert it to YOLO polygons."),
    Format("KITTI's text format", (".txt",), rb"(?m)^[^\W\d]\S* +([\d.-]+ +){13}[\d.-]"),
    Format("a text list of images and boxes", (".txt",), rb"(?i)\.(jpe?g|png|bmp) +(\d+[, ]){4}"),
    Format("TensorFlow's TFRecord", (".tfrecord", ".record"), b"", "Export as COCO or YOLO instead."),
    Format(
        "JSON labels of a kind that we do not know",
        (".json", ".jsonl", ".ndjson", ".geojson"),
        rb'(?i)"(b?box(es)?|bndbox|bounding_?box(es)?|x_?min|points|polygons?|coordinates|segmentation)"\s*:\s*(?!\[\s*\])',
    ),
    Format("XML labels of a kind that we do not know", (".xml",), rb"(?i)<(object|b?box|polygon|defect)\b"),
]
SUFFIXES = tuple({suffix for known in FORMATS for suffix in known.suffixes})
OPAQUE_SUFFIXES = (".mat", ".npy", ".npz", ".pkl", ".h5", ".roi", ".xlsx", ".rtf")  # they may hold labels


def recognise_format(path: Path) -> Format | None:
    if not path.name.lower().endswith(SUFFIXES):
        return None
    head = head_of(path)
    fitting = (known for known in FORMATS if path.name.lower().endswith(known.suffixes))
    return next((known for known in fitting if re.search(known.sign, head, re.DOTALL)), None)


def describe(known: Format) -> str:
    return f"this is {known.name}, which we do not read. {known.cure}"
