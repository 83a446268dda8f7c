"""Verdicts and figures as text. AP is shown in points, which are hundredths."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from detlight.studies.analysis.advice import IMAGE_FACTORS, MOST_SEEDS, Needed, needed
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.multiplicity import Difference
from detlight.studies.analysis.results import Variant
from detlight.studies.analysis.verdicts import Verdict, decide

VERSION = 1  # of verdicts.json
FINE = 0.02  # an interval that is shorter than this gets two decimals


def decimals_for(differences: Iterable[Difference | None]) -> int:
    return 2 if any(each and 0 < each.high - each.low < FINE for each in differences) else 1


def points(fraction: float, decimals: int) -> str:
    """With as many more decimals as it takes to show the sign, which can decide a verdict."""
    for_sign = math.ceil(-math.log10(200 * abs(fraction))) if fraction else 0
    return f"{100 * fraction + 0.0:+.{min(max(decimals, for_sign), 4)}f}"


def sentences(comparison: Comparison, verdicts: Sequence[Verdict]) -> list[str]:
    """One line for each verdict, and for each variant that has no finished run."""
    lines = [_sentence(comparison, verdict, len(verdicts)) for verdict in verdicts]
    return lines + [
        f"{name} has no verdict, since no seed finished: {_seeds(why)}." for name, why in comparison.unfinished.items()
    ]


def as_json(comparison: Comparison, verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """AP as fractions."""
    entries = [
        {
            "variant": verdict.variant.name,
            "against": verdict.against.name,
            "angle": verdict.angle,
            "outcome": verdict.outcome,
            "difference": verdict.difference.mean,
            "interval": [verdict.difference.low, verdict.difference.high],
            "joint_interval": [verdict.joint.low, verdict.joint.high],
            "best_values": {each.name: {each.key: each.value} for each in _pair(verdict) if each.key},
            "left_out": {name: why for each in _pair(verdict) for name, why in each.failed.items()},
            "collapsed": _collapsed(verdict),
            "hardly_learned": [each.name for each in verdict.unlearned],
            "needed": asdict(more) if (more := needed(comparison, verdict)) else None,
            "text": _sentence(comparison, verdict, len(verdicts)),
        }
        for verdict in verdicts
    ]
    study = {"data": comparison.data, "images": comparison.images, "max_detections": comparison.cap}
    study |= {"scope": comparison.scope, "margin": comparison.margin, "notes": comparison.notes}
    return {"version": VERSION, **study, "verdicts": entries, "unfinished": comparison.unfinished}


def _sentence(comparison: Comparison, verdict: Verdict, count: int) -> str:
    name, other, change = verdict.variant.label, verdict.against.label, verdict.difference
    claim = {
        "better": f"{name} is better than {other}",
        "worse": f"{name} is worse than {other}",
        "equal": f"{name} is equal to {other} within {100 * comparison.margin:g} points",
        "undecided": f"{name} against {other} is undecided",
    }[verdict.outcome]
    angle = "" if verdict.angle == comparison.angle else f"At {verdict.angle:g}°: "
    scope = f", {comparison.scope}" if comparison.scope else ""
    decimals = decimals_for([change])

    def interval(of: Difference) -> str:
        return f"{points(of.low, decimals)} to {points(of.high, decimals)}"

    parts = [f"{angle}{claim}{scope}: {points(change.mean, decimals)} AP points (95% interval {interval(change)})."]
    if change.seed_error is None:
        parts.append("With one seed, training noise cannot be judged, and the interval covers only the test images.")
    elif not verdict.unlearned and decide(change.low, change.high, comparison.margin) != verdict.outcome:
        parts.append(f"Allowing for all {count} verdicts, the interval is {interval(verdict.joint)}.")
    if verdict.unlearned:
        names, have = " and ".join(each.name for each in verdict.unlearned), ("has", "have")[len(verdict.unlearned) - 1]
        values = " and ".join(f"{100 * each.mean('AP'):.1f}" for each in verdict.unlearned)
        parts.append(f"{names} {have} hardly learned (AP {values}); train for longer, or check the config.")
    elif change.low == change.high:
        parts.append(
            "Their AP is exactly the same in every run. Does the change take effect? In a frozen part it has none."
        )
    elif verdict.outcome == "undecided":
        parts.append(_advice(needed(comparison, verdict), judged=change.seed_error is not None))
    failed = {name: why for each in _pair(verdict) for name, why in each.failed.items()}
    parts += [f"Left out of {name}, which may flatter it: {_seeds(why)}." for name, why in failed.items()]
    for name, values_by_seed in _collapsed(verdict).items():
        seeds = _seeds({seed: f"AP {100 * value:.1f}" for seed, value in values_by_seed.items()})
        parts.append(f"Collapsed in {name}, and counted: {seeds}.")
    return " ".join(parts)


def _advice(larger: Needed | None, judged: bool) -> str:
    if larger is None:
        return f"Even {MOST_SEEDS} seeds and {IMAGE_FACTORS[-1]} times the images would not decide it; widen --margin."
    more = [f"{larger.seeds} more seed{'s' * (larger.seeds > 1)}"] if larger.seeds else []
    if larger.images:
        more.append(f"{int(float(f'{larger.images:.2g}')):,} more test images")
    time = f" (about {_duration(larger.seconds)} for the whole study)" if larger.seconds else ""
    return (
        f"If the difference holds, {' and '.join(more)} would decide it{time}." if judged else f"Run {more[0]}{time}."
    )


def _duration(seconds: float) -> str:
    unit, name = (3600, "hours") if seconds >= 7200 else (60, "minutes") if seconds >= 120 else (1, "seconds")
    return f"{max(round(seconds / unit), 2):,} {name}"


def _pair(verdict: Verdict) -> tuple[Variant, Variant]:
    return verdict.variant, verdict.against


def _collapsed(verdict: Verdict) -> dict[str, dict[int, float]]:
    return {point.name: point.collapsed for each in _pair(verdict) for point in each.points if point.collapsed}


def _seeds(reasons: dict[int, str]) -> str:
    return ", ".join(f"seed {seed} ({why})" for seed, why in sorted(reasons.items()))
