"""A rate that was counted on a few parts, and how far the true one may lie from it."""

import math

from scipy.special import betaincinv

TAIL = 0.025  # on each side of a 95% interval


def exact_interval(count: int, of: int) -> tuple[float, float]:
    """Clopper and Pearson's, which holds for any count, even 0."""
    low = betaincinv(count, of - count + 1, TAIL) if count else 0.0
    high = betaincinv(count + 1, of - count, 1 - TAIL) if count < of else 1.0
    return float(low), float(high)


def parts_needed(error_rate: float) -> int | None:
    """How many parts it takes, without one error, for the interval to end at this rate. None if no number does."""
    return math.ceil(math.log(TAIL) / math.log1p(-error_rate)) if 0 < error_rate < 1 else None
