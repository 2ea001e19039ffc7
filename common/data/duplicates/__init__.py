"""Finding images that show the same picture: saved again, resized, flipped, turned, cropped, or a frame later.

`sketches` looks at each image once, `candidates` proposes pairs and how they line up, and `verdict` decides.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from common.data.duplicates.candidates import Candidate, by_features, by_neighbouring_names, by_thumbnail
from common.data.duplicates.sketches import Sketch, read_grey, sketch_all
from common.data.duplicates.verdict import Picture, is_a_shift, same_picture
from common.data.images import map_ahead
from common.data.records import Problem, Record

REFUSALS = 2  # an image's best candidates are tried until this many have failed, which bounds a fixed camera's cost
RARE_SCENE = 3  # so few look-alikes are copies, even where compression has left nothing finer to tell by
MAX_ROBOFLOW_COPIES = 10  # more files of one source name are namesakes, such as image.jpg


class Duplicates(NamedTuple):
    links: list[tuple[int, int]]  # pairs that show the same picture, enough to join each family of them
    sketches: list[Sketch]


def find_duplicates(
    records: Sequence[Record],
    problems: list[Problem],
    held_out: Sequence[bool],
    among_the_rest: bool,
    known: Mapping[Path, Sketch],
) -> Duplicates:
    """Of the `held_out` images, and perhaps `among_the_rest`. It decodes all but the `known`, and names the damaged."""
    sketches = sketch_all(records, problems, known)
    first_of_digest: dict[str, int] = {}
    links = [(first_of_digest.setdefault(sketch.digest, index), index) for index, sketch in enumerate(sketches)]
    held_digests = {sketch.digest for sketch, held in zip(sketches, held_out) if held}
    distinct = [index for index in first_of_digest.values() if sketches[index].readable]
    twins = _twins(
        [records[index] for index in distinct],
        [sketches[index] for index in distinct],
        [sketches[index].digest in held_digests for index in distinct],
        among_the_rest,
    )
    links += [(distinct[a], distinct[b]) for a, b in twins]
    links += _roboflow_copies(records)
    links = list(dict.fromkeys((a, b) for a, b in links if a != b))
    return Duplicates(links, [sketch._replace(grey=None) for sketch in sketches])


def _twins(
    records: list[Record], sketches: list[Sketch], held_out: list[bool], among_the_rest: bool
) -> Iterator[tuple[int, int]]:
    if len(records) < 2:
        return
    alike = by_thumbnail(sketches)
    scenes = DisjointSet(range(len(records)))
    for candidate in alike:
        scenes.merge(candidate.first, candidate.second)
    proposed = [*alike, *by_features(sketches), *by_neighbouring_names(records, sketches)]

    @functools.lru_cache(maxsize=16)
    def picture(index: int) -> Picture:
        grey = sketches[index].grey
        return Picture.of(read_grey(records[index].path) if grey is None else grey, records[index].boxes)

    def verify(candidate: Candidate) -> bool:
        first, second, whole, place = candidate
        placement, is_rare = place(), scenes.subset_size(first) <= RARE_SCENE
        if placement is None:
            return False
        are_good = not len(records[first].boxes) and not len(records[second].boxes)
        if are_good and not is_rare and is_a_shift(placement):
            return False  # a fixed camera's good parts may differ in nothing that can be seen
        return same_picture(picture(first), picture(second), placement, whole, whole and is_rare)

    # Those that touch a held-out image go first, so that the same leaks are found with or without the rest.
    yield from _confirmed([each for each in proposed if held_out[each.first] or held_out[each.second]], verify)
    if among_the_rest:
        yield from _confirmed(
            [each for each in proposed if not (held_out[each.first] or held_out[each.second])], verify
        )


def _confirmed(waiting: list[Candidate], verify: Callable[[Candidate], bool]) -> Iterator[tuple[int, int]]:
    """A round tries each image's best remaining candidate, so that the result does not depend on the threads."""
    joined = DisjointSet(index for candidate in waiting for index in (candidate.first, candidate.second))
    refusals = Counter[tuple[int, bool]]()
    while waiting:
        tried, waiting = _next_round(waiting, joined, refusals)
        for candidate, same in zip(tried, map_ahead(verify, tried)):
            if same:
                joined.merge(candidate.first, candidate.second)
                yield candidate.first, candidate.second
            else:
                refusals.update([(candidate.first, candidate.whole), (candidate.second, candidate.whole)])


def _next_round(
    waiting: list[Candidate], joined: DisjointSet, refusals: Counter[tuple[int, bool]]
) -> tuple[list[Candidate], list[Candidate]]:
    busy: set[int] = set()
    now, later = [], []
    for candidate in waiting:
        pair = candidate.first, candidate.second
        if joined.connected(*pair) or min(refusals[index, candidate.whole] for index in pair) >= REFUSALS:
            continue
        if busy.issuperset(pair):
            later.append(candidate)
        else:
            now.append(candidate)
            busy.update(pair)
    return sorted(now, key=lambda candidate: candidate.first), later


def _roboflow_copies(records: Sequence[Record]) -> Iterator[tuple[int, int]]:
    """Roboflow names each augmented copy SOURCE_jpg.rf.HASH, however unlike the source it has become."""
    by_source = defaultdict(list)
    for index, record in enumerate(records):
        found = re.fullmatch(r"(.+)\.rf\.[0-9a-zA-Z]{20,}", record.path.stem)
        if found:
            by_source[found[1]].append(index)
    for first, *others in by_source.values():
        if len(others) < MAX_ROBOFLOW_COPIES:
            classes = set(records[first].labels)
            for other in others:
                if not classes or not len(records[other].labels) or classes.intersection(records[other].labels):
                    yield first, other
