"""A comparison as tables."""

import numpy as np

from common.studies.comparison import Entry

Cells = list[list[str]]


def _spread(values: np.ndarray) -> str:
    if np.isnan(values).any():
        return "-"
    return f"{100 * values.mean():.1f}" + (f" ± {100 * values.std(ddof=1):.1f}" if len(values) > 1 else "")


def _from_columns(entries: list[Entry], columns: dict[str, list[str]]) -> Cells:
    """Columns that are blank throughout are left out."""
    kept = {"detector": [entry.label for entry in entries]} | {
        name: cells for name, cells in columns.items() if any(cells)
    }
    return [list(kept), *map(list, zip(*kept.values()))]


def score_table(entries: list[Entry]) -> Cells:
    def ours(name: str) -> list[str]:
        return [_spread(entry.scores[name]) if name in entry.scores else "" for entry in entries]

    def cost(name: str, unit: float) -> list[str]:
        return [f"{entry.costs[name] / unit:.2f}" if entry.costs else "" for entry in entries]

    return _from_columns(
        entries,
        {
            "seeds": [str(len(entry.detections)) for entry in entries],
            "mAP50": ours("map50"),
            "unseen mAP50": ours("unseen_map50"),
            "paper's mAP50": _paper(entries, "map50"),
            "mAP50:95": ours("map"),
            "unseen mAP50:95": ours("unseen_map"),
            "paper's mAP50:95": _paper(entries, "map"),
            "precision": ours("precision"),
            "recall": ours("recall"),
            "parameters (M)": cost("parameters", 1e6),
            "multiply-adds (G)": cost("multiply_adds", 1e9),
            "latency (ms)": cost("latency_ms", 1),
        },
    )


def class_table(entries: list[Entry]) -> Cells:
    columns = {}
    for name in entries[0].classes:
        columns[f"{name} AP50"] = [_spread(entry.classes[name]) for entry in entries]
        columns[f"paper's {name}"] = _paper(entries, name)
    return _from_columns(entries, columns)


def difference_table(entries: list[Entry]) -> Cells:
    cells = [
        [f"against {entries[0].label}", "images", "mAP50 difference", "95% over images", "95% over seeds", "verdict"]
    ]
    for entry in entries[1:]:
        for name, own in entry.differences.items():
            seeds = "" if own.seed_margin is None else f"± {100 * own.seed_margin:.1f}"
            interval = f"[{100 * own.low:+.1f}, {100 * own.high:+.1f}]"
            which = "all" if name == "map50" else "unseen"
            cells.append([entry.label, which, f"{100 * own.value:+.1f}", interval, seeds, own.verdict])
    return cells


def _paper(entries: list[Entry], name: str) -> list[str]:
    return [f"{entry.paper[name]:.1f}" if name in entry.paper else "" for entry in entries]
