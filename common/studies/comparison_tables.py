"""A comparison as tables."""

import numpy as np

from common.scoring.bootstrap import Difference
from common.studies.comparison import UNEQUAL_STARTS, Entry

Cells = list[list[str]]
Columns = dict[str, list[str]]
DIFFERENCE_HEADING = ["mAP50 difference", "95% over images", "95% over seeds", "verdict"]
COSTS = {  # each with its heading and its unit
    "parameters": ("parameters (M)", 1e6),
    "multiply_adds": ("multiply-adds (G)", 1e9),
    "flops": ("FLOPs (G)", 1e9),
    "latency_ms": ("latency (ms)", 1),
}


def score_table(entries: list[Entry]) -> Cells:
    headings = {"map50": "mAP50", "unseen_map50": "unseen mAP50", "map": "mAP50:95", "unseen_map": "unseen mAP50:95"}
    headings |= {"last_map50": "last epoch's mAP50", "precision": "precision", "recall": "recall"}
    seeds = {"seeds": [str(len(entry.detections)) for entry in entries]}
    return _from_columns(entries, seeds | _scores(entries, headings))


def size_table(entries: list[Entry]) -> Cells:
    return _from_columns(
        entries, _scores(entries, {f"map_{size}": f"AP {size}" for size in ("small", "medium", "large")})
    )


def class_table(entries: list[Entry]) -> Cells:
    columns = {}
    for name in entries[0].classes:
        columns[f"{name} AP50"] = [_spread(entry.classes.get(name)) for entry in entries]
        columns[f"paper's {name}"] = _paper(entries, name)
    return _from_columns(entries, columns)


def cost_table(entries: list[Entry]) -> Cells:
    """The last columns are those of the PPFS-YOLO paper's Table 11."""

    def ours_for_the_work(entry: Entry) -> str:
        work = entry.costs.get("multiply_adds")
        return f"{100 * entry.scores['map50'].mean() / (work / 1e9):.2f}" if work else ""

    def papers_for_the_work(entry: Entry) -> str:
        work = entry.paper.get("multiply_adds")
        return f"{entry.paper['map50'] / work:.2f}" if work and "map50" in entry.paper else ""

    columns = {}
    for name, (heading, unit) in COSTS.items():
        columns[heading] = [f"{entry.costs[name] / unit:.2f}" if entry.costs else "" for entry in entries]
        columns[f"paper's {heading}"] = _paper(entries, name)
    columns["mAP50 for each G multiply-adds"] = list(map(ours_for_the_work, entries))
    columns["the paper's"] = list(map(papers_for_the_work, entries))
    return _from_columns(entries, columns)


def difference_table(entries: list[Entry]) -> Cells:
    cells = [[f"against {entries[0].label}", "images", *DIFFERENCE_HEADING]]
    for entry in entries[1:]:
        for name, difference in entry.differences.items():
            which = "all" if name == "map50" else "unseen"
            cells.append([entry.label, which, *difference_cells(difference, entry.starts_unlike(entries[0]))])
    return cells


def difference_cells(difference: Difference, unequal_starts: bool) -> list[str]:
    return [
        f"{100 * difference.value:+.1f}",
        f"[{100 * difference.low:+.1f}, {100 * difference.high:+.1f}]",
        "" if difference.seed_margin is None else f"± {100 * difference.seed_margin:.1f}",
        UNEQUAL_STARTS if unequal_starts else difference.verdict,
    ]


def _scores(entries: list[Entry], headings: dict[str, str]) -> Columns:
    """Ours, each beside the paper's."""
    columns = {}
    for name, heading in headings.items():
        columns[heading] = [_spread(entry.scores.get(name)) for entry in entries]
        columns[f"paper's {heading}"] = _paper(entries, name)
    return columns


def _spread(values: np.ndarray | None) -> str:
    if values is None:
        return ""
    if np.isnan(values).any():
        return "-"
    return f"{100 * values.mean():.1f}" + (f" ± {100 * values.std(ddof=1):.1f}" if len(values) > 1 else "")


def _paper(entries: list[Entry], name: str) -> list[str]:
    return [str(entry.paper[name]) if name in entry.paper else "" for entry in entries]


def _from_columns(entries: list[Entry], columns: Columns) -> Cells:
    """Columns and rows that are blank throughout are left out."""
    kept = {name: cells for name, cells in columns.items() if any(cells)}
    rows = [[entry.label, *cells] for entry, cells in zip(entries, zip(*kept.values())) if any(cells)]
    return [["detector", *kept], *rows]
