"""A table whose models are timed, not trained."""

from typing import Any

from common.runtime import Runtime
from common.store.tables import Row, Table, as_words
from common.studies.benchmark import Benchmark
from common.text import markdown_table, markdown_text

COCO_CLASSES = 80  # as the PPFS-YOLO paper counts in its Table 9


def latency_table(table: Table, rows: list[Row], settings: dict[str, Any]) -> str:
    """As Markdown."""
    cells = [["", "parameters (M)", "latency (ms)", "10% to 90%", "paper (ms)"]]
    for row in rows:
        experiment = row.experiment_under(settings)
        runtime = Runtime.choose(experiment)
        benchmark = Benchmark(experiment, runtime, COCO_CLASSES)
        figures = benchmark.size() | benchmark.latency()
        parameters = f"{figures['training_parameters'] / 1e6:.2f}"
        spread = f"{figures['latency_p10_ms']:.2f} to {figures['latency_p90_ms']:.2f}"
        cells.append(
            [row.label, parameters, f"{figures['latency_ms']:.2f}", spread, str(row.paper.get("latency_ms", ""))]
        )
    changed = f" Changed: {' '.join(as_words(settings))}." if settings else ""
    return f"{markdown_text(table.title)}\n\n{markdown_table(cells)}\n\nOurs on {runtime}.{changed}"
