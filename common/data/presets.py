"""What is particular to the papers' four data sets. Each is recognised by its class names."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from common.data.records import class_key


@dataclass(frozen=True, kw_only=True)
class Preset:
    name: str
    classes: tuple[str, ...]
    aliases: dict[str, str | None] = field(default_factory=dict)  # None: a slip of the keyboard, to be dropped
    held_out: dict[str, float] = field(default_factory=lambda: {"val": 0.1})  # cut where the data has no such split

    def canonical(self, name: str) -> str | None:
        return self._spellings().get(class_key(name), name)

    def covers(self, names: Iterable[str]) -> bool:
        return {class_key(name) for name in names} <= self._spellings().keys()

    def _spellings(self) -> dict[str, str | None]:
        return {class_key(name): to for name, to in ({name: name for name in self.classes} | self.aliases).items()}


GENERIC = Preset(name="", classes=())
NEU_DET = Preset(
    name="NEU-DET",
    classes=("crazing", "inclusion", "patches", "pitted_surface", "rolled-in_scale", "scratches"),
    held_out={"test": 0.1, "val": 0.1},
)
GC10_DET = Preset(
    name="GC10-DET",
    classes=(
        "1_chongkong",  # punching hole
        "2_hanfeng",  # welding line
        "3_yueyawan",  # crescent gap
        "4_shuiban",  # water spot
        "5_youban",  # oil spot
        "6_siban",  # silk spot
        "7_yiwu",  # inclusion
        "8_yahen",  # rolled pit
        "9_zhehen",  # crease
        "10_yaozhe",  # waist folding
    ),
    aliases={"10_yaozhed": "10_yaozhe", "d": None},
    held_out={"test": 0.1, "val": 0.1},
)
CONTAINER = Preset(
    name="container damage",
    classes=("Dent", "Hole", "Rusty"),
    aliases={"Dent（凹陷）标记为0": "Dent", "Hole（破洞）标记为1": "Hole", "Rusty（锈蚀）标记为2": "Rusty"},
)
KOLEKTOR = Preset(name="KolektorSDD2", classes=("defect",), held_out={"val": 333 / 2331})


def recognise(names: Iterable[str]) -> Preset:
    """The preset that knows all of these names and has all of its classes among them.

    Someone's own set of `scratches` and `inclusion` is not NEU-DET; GC10-DET's numbered pinyin is unmistakable.
    """
    names = set(names)
    for preset in (NEU_DET, GC10_DET, CONTAINER):
        present = {preset.canonical(name) for name in names} & set(preset.classes)
        if preset.covers(names) and len(present) >= (1 if preset is GC10_DET else len(preset.classes)):
            return preset
    return GENERIC
