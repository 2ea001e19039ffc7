"""A comparison as charts."""

from collections import defaultdict

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from common.figures import panels
from common.reports.charts import name_ticks, show_names
from common.studies.comparison import Entry


def all_charts(entries: list[Entry]) -> dict[str, Figure]:
    pairs = matplotlib.color_sequences["tab20"]  # each of the usual ten, then its paler twin
    with matplotlib.rc_context({"axes.prop_cycle": cycler(color=pairs[::2] + pairs[1::2])}):
        return _charts(entries)


def _charts(entries: list[Entry]) -> dict[str, Figure]:
    charts = {"bars": bars(entries), "radar": radar(entries), "classes": class_bars(entries)}
    trained = [entry for entry in entries if entry.histories]
    if trained:
        charts |= {"latency": accuracy_against_latency(trained), "curves": training_curves(trained)}
        sweeps = _sweeps(trained)
        if sweeps:
            charts["sensitivity"] = sensitivity(sweeps)
    return charts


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


def class_bars(entries: list[Entry]) -> Figure:
    classes = list(entries[0].classes)
    figure, [[ax]] = panels(1, 1, min(24, 5 + 0.2 * len(classes) * (len(entries) + 1)), 4.2)
    width = 0.8 / len(entries)
    handles = []
    for index, entry in enumerate(entries):
        places = np.arange(len(classes)) + width * (index + 0.5) - 0.4
        points = 100 * np.array(list(entry.classes.values()))  # (classes, seeds)
        handles.append(ax.bar(places, points.mean(1), width))
        ax.plot(places, points, "k.", markersize=3)
    name_ticks(ax, classes)
    ax.set(ylabel="AP50; a dot is a seed")
    _legend(figure, handles, entries)
    return figure


def training_curves(entries: list[Entry]) -> Figure:
    """The mean over seeds, and their range, for as long as all of them ran."""
    figure, [axes] = panels(1, 2, 5.5, 4)
    handles = []
    for entry in entries:
        by_epoch = list(zip(*entry.histories))
        scores = [[100 * line["map50"] for line in seeds] for seeds in by_epoch]
        losses = [[sum(line[key] for key in line if key.startswith("loss/")) for line in seeds] for seeds in by_epoch]
        epochs = 1 + np.arange(len(by_epoch))
        for ax, values in zip(axes, (np.array(scores), np.array(losses))):
            (curve,) = ax.plot(epochs, values.mean(1), marker="." if len(epochs) < 20 else "")
            ax.fill_between(epochs, values.min(1), values.max(1), color=curve.get_color(), alpha=0.2, linewidth=0)
        handles.append(curve)
    for ax, title in zip(axes, ("validation mAP50", "training loss, each by its own criterion")):
        ax.set(title=title, xlabel="epoch", ylim=(0, None))
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        ax.grid(alpha=0.3)
    _legend(figure, handles, entries)
    return figure


def sensitivity(sweeps: dict[str, list[Entry]]) -> Figure:
    figure, [axes] = panels(1, len(sweeps))
    for ax, (key, entries) in zip(axes, sweeps.items()):
        values = [entry.settings[key] for entry in entries]
        means, ranges = zip(*map(_mean_and_range, entries))
        ax.errorbar(values, means, np.transpose(ranges), fmt="o-", capsize=3)
        ax.set(xlabel=key, xscale="log" if 0 < 20 * values[0] <= values[-1] else "linear")
        ax.grid(alpha=0.3)
    axes[0].set(ylabel="mAP50, and its range over seeds")
    return figure


def accuracy_against_latency(entries: list[Entry]) -> Figure:
    figure, [[ax]] = panels(1, 1, 7.5, 4.2)
    points = []
    for entry in entries:
        mean, below_and_above = _mean_and_range(entry)
        points.append(ax.errorbar(entry.costs["latency_ms"], mean, below_and_above[:, None], fmt="o"))
    ax.set(
        xlabel="latency at batch 1 (ms)",
        ylabel="mAP50, and its range over seeds",
        xlim=(0, 1.1 * max(entry.costs["latency_ms"] for entry in entries)),
    )
    ax.grid(alpha=0.3)
    _legend(figure, points, entries)
    return figure


def _sweeps(entries: list[Entry]) -> dict[str, list[Entry]]:
    """For each number that two rows or more change alone, those rows and the first, in its order."""
    base, *others = entries
    changing = defaultdict(list)
    for entry in others:
        differing = [key for key, value in entry.settings.items() if value != base.settings.get(key)]
        if len(differing) == 1 and type(entry.settings[differing[0]]) in (int, float):
            changing[differing[0]].append(entry)
    sweeps = {}
    for key, rows in changing.items():
        if type(base.settings.get(key)) in (int, float):  # and was not left to the plan
            rows = [base, *rows]
        if len(rows) > 2:
            sweeps[key] = sorted(rows, key=lambda entry: entry.settings[key])
    return sweeps


def _mean_and_range(entry: Entry) -> tuple[float, np.ndarray]:
    """Of its mAP50; the range as distances below and above the mean."""
    points = 100 * entry.scores["map50"]
    return points.mean(), np.abs([points.min(), points.max()] - points.mean())


def _legend(figure: Figure, handles: list, entries: list[Entry]) -> None:
    legend = figure.legend(handles, ["x"] * len(handles), loc="outside right upper")
    show_names(legend.get_texts(), [entry.label for entry in entries], "row")
