"""A YOLO label file: rows `class cx cy w h` or `class x1 y1 x2 y2 x3 y3 ...`, in shares of the image."""

from pathlib import Path

from common.data.readers.files import read_lines
from common.data.readers.labels import Annotation, Label
from common.data.readers.shapes import enclosing, in_pairs, round_centre
from common.data.records import Problem

MAX_CLASSES = 10_000
LOOKS_LIKE_PIXELS = 1.5
EXPECTED = "expected `class cx cy w h` or a polygon, as numbers with decimal points and spaces between them"
EXTRA_COLUMNS = (
    "the rows hold a box and then more, such as a confidence, a track or keypoints. Keep the first five values; "
    "or for keypoints, give kpt_shape in data.yaml"
)


class RowReader:
    """A long row may be a polygon, or a box with more columns. Only all the rows together can tell which."""

    def __init__(self, has_keypoints: bool, problems: list[Problem]) -> None:
        self.has_keypoints = has_keypoints
        self.problems = problems
        self.polygons = 0
        self.doubtful: list[str] = []  # where they stand
        self.could_be_corners = True  # all the boxes so far
        self.overshooting: list[str] = []

    def parse(self, path: Path, names: list[str]) -> Annotation:
        annotation = Annotation(relative=True)
        for number, line in read_lines(path):
            where = f"{path}:{number}"
            try:
                annotation.labels.append(self._parse_row(line.split(), names, where))
            except ValueError as error:
                self.problems.append(Problem("malformed label", where, f"{error}: {line[:60]!r}.", fatal=True))
        return annotation

    def finish(self) -> None:
        if self.could_be_corners and len(self.overshooting) > 2:
            detail = "the boxes overshoot their images, and look like corners x0 y0 x1 y1. YOLO's are cx cy w h."
            self.problems += [Problem("malformed label", where, detail, True) for where in self.overshooting]
        if self.doubtful and len(self.doubtful) >= self.polygons / 2:
            self.problems += [Problem("malformed label", where, f"{EXTRA_COLUMNS}.", True) for where in self.doubtful]

    def _parse_row(self, words: list[str], names: list[str], where: str) -> Label:
        try:
            index, *values = map(float, words[:5] if self.has_keypoints else words)
        except ValueError:
            raise ValueError(EXPECTED) from None
        are_shares = [abs(value) <= LOOKS_LIKE_PIXELS for value in values]
        if len(values) > 4 and all(are_shares[:4]) and (len(values) % 2 or not all(are_shares)):
            raise ValueError(f"found {len(values) + 1} values, so {EXTRA_COLUMNS}")
        if len(values) < 4 or len(values) % 2:
            raise ValueError(f"{EXPECTED}, but found {len(values) + 1} values")
        if not (index.is_integer() and 0 <= index < (len(names) or MAX_CLASSES)):
            raise ValueError(f"the class must be a whole number from 0 to {(len(names) or MAX_CLASSES) - 1}")
        if not all(are_shares):
            raise ValueError("coordinates must be shares of the image from 0 to 1, not pixels")
        name = names[int(index)] if names else f"class{int(index)}"
        if len(values) == 4:
            x, y, width, height = values
            box = round_centre(*values)
            self.could_be_corners &= x < width and y < height
            if min(box) < -0.02 or max(box) > 1.02:
                self.overshooting.append(where)
            return Label(name, box, where)
        self.polygons += 1
        if _is_box_and_more(values):
            self.doubtful.append(where)
        return Label(name, enclosing(in_pairs(values)), where)


def _is_box_and_more(values: list[float]) -> bool:
    x0, y0, x1, y1 = round_centre(*values[:4])
    if min(x0, y0) < -0.05 or max(x1, y1) > 1.05:
        return False
    if len(values) == 6 and (values[4].is_integer() or values[5].is_integer()):  # a track's number
        return True

    def is_inside(x: float, y: float) -> bool:
        return x0 - 0.01 <= x <= x1 + 0.01 and y0 - 0.01 <= y <= y1 + 0.01

    # Keypoints lie in their box, or at zero if unseen. Read as a corner, (w, h) would lie far from all the others.
    rest = values[4:]
    as_triples = len(rest) % 3 == 0 and all(flag in (0, 1) for flag in rest[2::3])
    points = list(zip(rest[::3], rest[1::3])) if as_triples else in_pairs(rest)
    return all(is_inside(x, y) or x == y == 0 for x, y in points) and not is_inside(*values[2:4])
