"""The planner's first decision: how large the images should be, given the sizes of their defects."""

from typing import NamedTuple

from common.data.survey import Survey
from common.settings import STRIDE

ENOUGH_CELLS = 1.5  # of the finest level, across a small defect; images are enlarged to reach this,
MOST_ENLARGED = 2.0  # but by no more than this
LONGEST_DEFECT = 320  # pixels; the coarsest level sees little further,
SMALLEST_DEFECT = 8  # but shrinking stops when the small defects are down to this
LEAST_LONG_SIDE, LEAST_SHORT_SIDE = 160, 2 * STRIDE  # of an image that is shrunk


class Scaling(NamedTuple):
    factor: float  # of the survey's shape
    reason: str


def choose_scaling(survey: Survey, ample_defect: int, finest_cell: int) -> Scaling:
    scaling = _for_the_extreme_classes(survey, ample_defect, finest_cell)
    for_nearly_all = survey.factor_that_keeps(SMALLEST_DEFECT)
    if for_nearly_all > 1.1 * scaling.factor:
        return Scaling(for_nearly_all, "any smaller, and more than one defect in twenty would shrink out of sight")
    return scaling


def _for_the_extreme_classes(survey: Survey, ample_defect: int, finest_cell: int) -> Scaling:
    name, small = survey.smallest()
    found = f"the small {name} boxes have {small:.0f} px"

    def giving_small_defects(pixels: float) -> float:
        return pixels / survey.smallest(survey.shape).size

    unchanged = giving_small_defects(small)
    enough = ENOUGH_CELLS * finest_cell
    if small < enough:
        return Scaling(min(giving_small_defects(enough), MOST_ENLARGED * unchanged), f"{found}, so images are enlarged")

    for_small = giving_small_defects(ample_defect)
    for_large = max(LONGEST_DEFECT / survey.largest(survey.shape), giving_small_defects(max(enough, SMALLEST_DEFECT)))
    least = max(LEAST_LONG_SIDE / survey.shape.max(), LEAST_SHORT_SIDE / survey.shape.min())
    factor = max(min(for_small, for_large), least)
    if factor >= unchanged:
        return Scaling(unchanged, f"{found}; a typical image keeps its size")
    cause = "" if for_small < for_large else ", since others are very large"
    return Scaling(factor, f"{found}; a typical image shrinks to {factor / unchanged:.0%}{cause}")
