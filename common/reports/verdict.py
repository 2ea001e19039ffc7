"""An evaluation for someone who runs a line: what happened to the parts, how sure that is, and what to try next."""

import math
from typing import Any, Literal, NamedTuple

from common.scoring.rates import parts_needed
from common.settings import Wishes

FEW_PARTS = 30  # with fewer of a kind, even no error leaves an interval of over a tenth
WEAK_CLASS = 0.5  # AP50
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
        findings.append("These validation parts also choose the thresholds, so new parts may fare a little worse.")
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
        findings.append(f"To show that it errs on under {_percent(TOLERABLE)} takes {needed}.")
    if standing == "good" and report["leaked"]:
        return Verdict("unsure", "Promising, but it has seen some of these parts before.", findings)
    return Verdict(standing, headline, findings)


def next_steps(report: dict[str, Any], wishes: Wishes) -> list[str]:
    """The most useful first."""
    parts = report["inspection"]
    escapes = parts["defective_parts"] - parts["caught_parts"]
    steps = []
    if not parts["good_parts"]:
        steps.append(
            "Add photographs of good parts to the data, without labels, or score some: evaluate --good FOLDER."
        )
    if escapes or parts["falsely_rejected_parts"]:
        steps.append(
            "Look at the parts that it got wrong, below. Where the label is at fault, mend it and train again."
        )
    if escapes and parts["good_parts"] and wishes.min_caught is None:
        steps.append(
            "If an escape costs more than scrap, choose a stricter threshold, without training again: "
            "evaluate --weights best.pt min_caught=0.99 --calibrate strict.pt."
        )
    elif parts["falsely_rejected_parts"] and wishes.max_false_rejects is None:
        steps.append(
            "If scrap costs more than an escape, choose a milder threshold, without training again: "
            "evaluate --weights best.pt max_false_rejects=0.01 --calibrate mild.pt."
        )
    if 0 < parts["defective_parts"] < FEW_PARTS:
        cure = (
            "Label more." if report["out_of_fold"] else "Label more, or train with folds=5, which checks on them all."
        )
        steps.append(f"Only {_count(parts['defective_parts'], 'defective part')} could be checked. {cure}")
    scored = {name: scores["ap50"] for name, scores in report["classes"].items() if scores["ap50"] is not None}
    weakest = min(scored, key=lambda name: scored[name], default=None)
    if weakest is not None and scored[weakest] < WEAK_CLASS:
        steps.append(f"It is weakest at {weakest}. Label more of those, or train for longer (minutes=60 with fast.py).")
    if report["split"] == "val":
        steps.append("Confirm it on parts that had no say in its threshold: evaluate --split test, or --data NEW.")
    return steps or ["Try it on the line beside your present inspection: export --end-to-end."]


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
        text += f" Another {parts['rejected_by_luck']} would be rejected by luck, for a box that is not on a defect."
    return text


def _falsely_rejected(parts: dict[str, Any]) -> str:
    if not parts["good_parts"]:
        return "False rejects are unknown, since there are no good parts here (evaluate --good adds some)."
    text = f"Falsely rejected {parts['falsely_rejected_parts']} of {_count(parts['good_parts'], 'good part')} "
    return text + _rate(parts["falsely_rejected"], parts["falsely_rejected_interval"])


def _support(wish: str, limit: float, tally: _Tally, kind: str) -> str:
    if tally.at_most <= limit:
        return f"You asked for {wish}, and these parts bear that out."
    start = f"You asked for {wish}, " + ("which these parts miss." if _exceeds(tally, limit) else "which they meet.")
    needed = parts_needed(limit)
    if needed is None:
        return f"{start} No number of parts can show that there will never be an error."
    if tally.of < needed:
        return f"{start} But {tally.of} are too few to show it: that takes {needed} {kind} parts without an error."
    return start if _exceeds(tally, limit) else f"{start} But the margin is too small to be sure."


def _rate(rate: float, interval: list[float]) -> str:
    """The interval is rounded outwards."""
    low, high = math.floor(1000 * interval[0]) / 1000, math.ceil(1000 * interval[1]) / 1000
    return f"({_percent(round(rate, 3))}; the true rate is {_percent(low)} to {_percent(high)}, with 95% confidence)."


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
