"""What YOLO's class numbers mean: data.yaml and classes.txt, of which a merged set may have several."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from common.data.readers.files import read_bytes, read_lines, read_text, tidy_name, with_suffix
from common.data.records import Problem, class_key
from common.errors import UserError

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels")
CONFIG_STEMS = ("data", "dataset")
HEADING = re.compile(r"#.*|(class(es)?|names?|labels?|categor(y|ies)|class[ _]names?):?", re.IGNORECASE)


class ClassList(NamedTuple):
    names: list[str]
    source: Path
    is_config: bool = False

    def starts_with(self, other: "ClassList") -> bool:
        """A labelling tool only ever adds to its list."""
        return [*map(class_key, self.names[: len(other.names)])] == [*map(class_key, other.names)]


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # all text, so that a class `no` or `007` keeps its name
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or not {"names", "train", "val", "test", "nc"} & config.keys():
        raise UserError(f"{path} describes no data set: it needs lines such as `names: [dent, hole]`, spaces and all.")
    return config


def is_config(path: Path) -> bool:
    describing = re.compile(rb"""^(\xef\xbb\xbf|{)?["']?(names|train)["']? *:""", re.MULTILINE)
    if not with_suffix([path], ".yaml", ".yml"):
        return False
    return path.stem.lower() in CONFIG_STEMS or bool(describing.search(read_bytes(path)))


def find_config(files: list[Path]) -> Path | None:
    """The topmost YAML file that describes a data set."""
    configs = _topmost([path for path in with_suffix(files, ".yaml", ".yml") if is_config(path)])
    if len({path.parent for path in configs}) > 1:
        raise UserError(f"Both {configs[0]} and {configs[-1]} describe a data set: name the one that you mean.")
    return min(configs, key=lambda path: path.stem != "data", default=None)


def read_names(path: Path) -> list[str]:
    """A name a line, after any heading. Numbers in front are dropped if they count the lines from 0."""
    lines = [tidy_name(line) for _, line in read_lines(path) if not line.startswith("#")]
    if len(lines) > 1 and HEADING.fullmatch(lines[0]):
        del lines[0]
    numbered = [re.fullmatch(rf"{number}(?:\s*[:,=]\s*|\s+)(.+)", line) for number, line in enumerate(lines)]
    return [found[1] for found in numbered if found] if all(numbered) else lines


class ClassLists:
    """The data set's own list, and for each folder of labels the nearest one above it. They meet by name."""

    def __init__(self, root: Path, config: Path | None, files: list[Path], problems: list[Problem]) -> None:
        self.root = root
        self.problems = problems
        self.by_folder: dict[Path, list[str]] = {}
        listings = _topmost([path for path in files if path.name.lower() in NAME_FILES])
        self.main = (config and _from_config(config)) or max(map(_from_listing, listings), key=_length, default=None)
        self.names = list(self.main.names) if self.main else []

    def names_for(self, folder: Path) -> list[str]:
        if folder not in self.by_folder:
            self.by_folder[folder] = self._reconciled(self._nearest(folder))
        return self.by_folder[folder]

    def _nearest(self, folder: Path) -> ClassList | None:
        for place in (folder, *folder.parents):
            is_top = self.root.is_relative_to(place)
            if is_top and place != self.root:
                break
            files = sorted(path for path in place.iterdir() if path.suffix.lower() in (".yaml", ".yml") or _lists(path))
            lists = [_from_listing(path) for path in files if _lists(path)]
            if is_top:
                lists += [self.main] if self.main and self.main.is_config else []
            else:
                lists += filter(None, (_from_config(path) for path in files if is_config(path)))
            lists = [found for found in lists if found.names]
            if lists:
                longest = max(lists, key=_length)
                for other in lists:
                    if not longest.starts_with(other):
                        raise _disagreement(longest, other)
                return longest
        return None

    def _reconciled(self, nearest: ClassList | None) -> list[str]:
        if nearest is None or self.main is None or self.main.starts_with(nearest):
            return self.main.names if self.main else []
        known = {class_key(name): name for name in self.names}
        is_reordering = all(class_key(name) in known for name in nearest.names)
        if not nearest.starts_with(self.main):
            # A set that was merged in has its own list. Unrelated names in a stray file could mean anything.
            if not (is_reordering or nearest.is_config):
                raise _disagreement(self.main, nearest)
            detail = f"its labels follow this list, and are matched by name to those of {self.main.source}."
            self.problems.append(Problem("own class list", str(nearest.source), detail))
        self.names += [name for name in nearest.names if class_key(name) not in known]
        return [known.get(class_key(name), name) for name in nearest.names]


def _lists(path: Path) -> bool:
    return path.name.lower() in NAME_FILES and path.is_file()


def _length(found: ClassList) -> int:
    return len(found.names)


def _disagreement(a: ClassList, b: ClassList) -> UserError:
    return UserError(f"{a.source} and {b.source} number the classes differently: remove or mend the wrong one.")


def _from_listing(path: Path) -> ClassList:
    return _checked(ClassList(read_names(path), path))


def _from_config(path: Path) -> ClassList | None:
    config = read_config(path)
    names = config.get("names")
    if not names:
        return None
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise UserError(f"{path}: `names` must be a list of class names, or map 0, 1, 2, ... to them without gaps.")
    if config.get("nc", str(len(names))) != str(len(names)):
        raise UserError(f"{path}: `nc` says {config['nc']} classes, but `names` lists {len(names)}. Mend one of them.")
    return _checked(ClassList([*map(tidy_name, names)], path, is_config=True))


def _checked(found: ClassList) -> ClassList:
    if len(set(found.names)) < len(found.names):
        raise UserError(
            f"{found.source}: two classes are called '{max(found.names, key=found.names.count)}'; rename one."
        )
    return found


def _topmost(paths: list[Path]) -> list[Path]:
    depth = min((len(path.parts) for path in paths), default=0)
    return [path for path in paths if len(path.parts) == depth]
