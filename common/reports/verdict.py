"""An evaluation for someone who runs a line: what happened to the parts, and how sure that is."""

import math
from typing import Any, Literal, NamedTuple

from common.scoring.rates import parts_needed
from common.settings import Wishes

TOLERABLE = 0.05  # share of escapes or of false rejects, where the user has stated no wish


class Verdict(NamedTuple):
    standing: Literal["good", "unsure", "poor"]
    headline: str
    findings: list[str]


def judge(report: dict[str, Any], wishes: Wishes) -> Verdict:
    parts = report["inspection"]
    findings = [_caught(parts), _falsely_rejected(parts)]
    if not parts["good_parts"]:
        findings.reverse()
    if report["split"] == "val":
        findings.append("The thresholds were chosen on these same parts, so new ones may fare much worse.")
    if report["leaked"]:
        findings.append(
            f"{report['leaked']} of these parts, or near-copies of them, were trained on, which flatters it."
        )
    if wishes.max_false_rejects is not None and parts["good_parts"]:
        wish = f"at most {_percent(wishes.max_false_rejects)} false rejects"
        findings.append(_support(wish, wishes.max_false_rejects, _false_reject_errors(parts), "good"))
    if wishes.min_caught is not None and parts["defective_parts"]:
        wish = f"at least {_percent(wishes.min_caught)} caught"
        findings.append(_support(wish, 1 - wishes.min_caught, _escape_errors(parts), "defective"))
    standing, headline = _headline(parts, wishes)
    if standing == "unsure" and wishes.min_caught is None and wishes.max_false_rejects is None:
        needed = f"{parts_needed(TOLERABLE)} parts of each kind without an error, or more with some"
        findings.append(f"Our default limit is {_percent(TOLERABLE)} errors. Showing that takes {needed}.")
    if standing == "good" and report["leaked"]:
        return Verdict("unsure", "Promising, but it has seen some of these parts before.", findings)
    return Verdict(standing, headline, findings)


class _Tally(NamedTuple):
    errors: int
    of: int
    at_most: float  # the end of their rate's interval


def _escape_errors(parts: dict[str, Any]) -> _Tally:
    least_caught = parts["caught_interval"][0] if parts["defective_parts"] else 0
    return _Tally(parts["defective_parts"] - parts["caught_parts"], parts["defective_parts"], 1 - least_caught)


def _false_reject_errors(parts: dict[str, Any]) -> _Tally:
    at_most = parts["falsely_rejected_interval"][1] if parts["good_parts"] else 1
    return _Tally(parts["falsely_rejected_parts"], parts["good_parts"], at_most)


def _headline(parts: dict[str, Any], wishes: Wishes) -> tuple[Literal["good", "unsure", "poor"], str]:
    escapes, rejects = _escape_errors(parts), _false_reject_errors(parts)
    escape_limit = TOLERABLE if wishes.min_caught is None else 1 - wishes.min_caught
    reject_limit = TOLERABLE if wishes.max_false_rejects is None else wishes.max_false_rejects
    faults = []
    if _exceeds(escapes, escape_limit):
        faults.append(f"misses {escapes.errors} of {_count(escapes.of, 'defective part')}")
    if _exceeds(rejects, reject_limit):
        faults.append(f"rejects {rejects.errors} of {_count(rejects.of, 'good part')}")
    if not rejects.of:
        rest = f", and it {faults[0]}" if faults else ""
        return "poor" if faults else "unsure", f"False rejects are unknown: no good part was checked{rest}."
    if faults:
        return "poor", f"Not ready to decide alone: it {' and '.join(faults)}."
    if escapes.at_most > escape_limit or rejects.at_most > reject_limit:
        return "unsure", "Promising, but too few parts were checked to be sure."
    limits = f"{_percent(escape_limit)} of defective parts, and rejects under {_percent(reject_limit)} of good ones"
    return "good", f"Ready for a trial: on parts like these it misses under {limits}."


def _exceeds(tally: _Tally, limit: float) -> bool:
    return tally.errors > limit * tally.of + 1e-9


def _caught(parts: dict[str, Any]) -> str:
    if not parts["defective_parts"]:
        return "Escapes are unknown, since there are no defective parts here."
    text = f"Caught {parts['caught_parts']} of {_count(parts['defective_parts'], 'defective part')} "
    text += _rate(parts["caught"], parts["caught_interval"])
    if parts["rejected_by_luck"]:
        luck = parts["rejected_by_luck"]
        passing = parts["defective_parts"] - parts["caught_parts"] - luck
        text += f" Of those missed, {passing} would escape, and {luck} be rejected by luck, for a box elsewhere."
    return text


def _falsely_rejected(parts: dict[str, Any]) -> str:
    if not parts["good_parts"]:
        return "False rejects are unknown, since there are no good parts here (evaluate --good adds some)."
    text = f"Falsely rejected {parts['falsely_rejected_parts']} of {_count(parts['good_parts'], 'good part')} "
    return text + _rate(parts["falsely_rejected"], parts["falsely_rejected_interval"])


def _support(wish: str, limit: float, tally: _Tally, kind: str) -> str:
    if tally.at_most <= limit:
        return f"You asked for {wish}, and these parts bear that out."
    start = f"You asked for {wish}, " + ("which these parts miss." if _exceeds(tally, limit) else "which holds here.")
    needed = parts_needed(limit)
    if needed is None:
        return f"{start} No number of parts can show that there will never be an error."
    if tally.of < needed:
        return f"{start} But {tally.of} are too few to show it: that takes {needed} {kind} parts without an error."
    return start if _exceeds(tally, limit) else f"{start} But the margin is too small to be sure."


def _rate(rate: float, interval: list[float]) -> str:
    """The interval is rounded outwards."""
    low, high = math.floor(1000 * interval[0]) / 1000, math.ceil(1000 * interval[1]) / 1000
    return f"({_percent(round(rate, 3))}; chance alone allows {_percent(low)} to {_percent(high)}, at 95% confidence)."


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
