"""A comparison as charts."""

import numpy as np
from matplotlib.figure import Figure

from common.figures import panels
from common.reports.charts import name_ticks, show_names
from common.studies.comparison import Entry


def bars(entries: list[Entry]) -> Figure:
    figure, [[ax]] = panels(1, 1, 8, 1.5 + 0.5 * len(entries))
    series = {
        name: title
        for name, title in (("map50", "whole split"), ("unseen_map50", "unseen"))
        if name in entries[0].scores
    }
    height, places = 0.8 / len(series), np.arange(len(entries))
    for index, (name, title) in enumerate(series.items()):
        rows = places + height * (index + 0.5) - 0.4
        ax.barh(rows, [100 * entry.scores[name].mean() for entry in entries], height, label=title)
        seeds = [(100 * value, row) for entry, row in zip(entries, rows) for value in entry.scores[name]]
        ax.plot(*zip(*seeds), "k.", label=None if index else "a seed")
    if any("map50" in entry.paper for entry in entries):
        ax.plot([entry.paper.get("map50", np.nan) for entry in entries], places, "rx", label="the paper's")
    name_ticks(ax, [entry.label for entry in entries], "y", "row")
    ax.set(xlabel="mAP50")
    ax.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def radar(entries: list[Entry]) -> Figure:
    spokes = {"map50": "mAP50", "map": "mAP50:95", "map75": "mAP75", "precision": "precision", "recall": "recall"}
    figure = Figure((7.5, 5), dpi=100, layout="constrained")
    ax, angles = figure.add_subplot(polar=True), np.linspace(0, 2 * np.pi, len(spokes) + 1)
    lines = [ax.plot(angles, [100 * entry.scores[name].mean() for name in [*spokes, "map50"]])[0] for entry in entries]
    ax.set_xticks(angles[:-1], list(spokes.values()))
    ax.tick_params(axis="x", pad=14)
    ax.set_ylim(0)
    _legend(figure, lines, entries)
    return figure


def accuracy_against_latency(entries: list[Entry]) -> Figure:
    figure, [[ax]] = panels(1, 1, 7.5, 4.2)
    timed = [entry for entry in entries if entry.costs]
    points = [
        ax.errorbar(
            entry.costs["latency_ms"], own.mean(), [[own.mean() - own.min()], [own.max() - own.mean()]], fmt="o"
        )
        for entry in timed
        for own in [(100 * entry.scores["map50"]).round(6)]
    ]
    ax.set(
        xlabel="latency at batch 1 (ms)",
        ylabel="mAP50, and its range over seeds",
        xlim=(0, 1.1 * max(entry.costs["latency_ms"] for entry in timed)),
    )
    ax.grid(alpha=0.3)
    _legend(figure, points, timed)
    return figure


def _legend(figure: Figure, handles: list, entries: list[Entry]) -> None:
    legend = figure.legend(handles, ["x"] * len(handles), loc="outside right upper")
    show_names(legend.get_texts(), [entry.label for entry in entries], "row")
