"""The same rows on several data sets: each one's mean difference from the first."""

import numpy as np

from common.scoring.bootstrap import difference, margin_of
from common.studies.comparison import Entry
from common.studies.comparison_tables import DIFFERENCE_HEADING, Cells, difference_cells

METHOD = (
    "Each data set counts equally. The intervals over images and seeds, and the verdict, hold for these sets. "
    "That over data sets is Student's, and says what to expect of the mean over others like them."
)


def pooled_table(by_data_set: dict[str, list[Entry]]) -> Cells:
    bases, *rows = zip(*by_data_set.values(), strict=True)
    cells = [[f"against {bases[0].label}", *by_data_set, *DIFFERENCE_HEADING, "95% over data sets"]]
    for entries in rows:
        pairs = list(zip(entries, bases))
        pooled = difference(*((entry.samples["map50"], base.samples["map50"]) for entry, base in pairs))
        unequal_starts = any(entry.starts_unlike(base) for entry, base in pairs)
        points = np.array([100 * entry.differences["map50"].value for entry in entries])
        margin = margin_of(points.var(ddof=1) / len(points), freedom=len(points) - 1)
        each = [f"{value:+.1f}" for value in points]
        cells.append([entries[0].label, *each, *difference_cells(pooled, unequal_starts), f"± {margin:.1f}"])
    return cells
