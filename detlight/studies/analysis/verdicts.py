"""What the differences in AP mean: better, worse, equal within a margin, or undecided."""

from dataclasses import dataclass
from typing import Literal

from detlight.metrics.scoring import LEARNED
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.multiplicity import Contest, Difference, joint_tail
from detlight.studies.analysis.results import Variant

Outcome = Literal["better", "worse", "equal", "undecided"]


@dataclass(frozen=True)
class Verdict:
    variant: Variant
    against: Variant
    angle: float
    outcome: Outcome
    difference: Difference  # with its own 95% interval
    joint: Difference  # with an interval that holds together with those of all other verdicts; it decides
    unlearned: list[Variant]  # those of the two that have hardly learned
    contest: Contest
    tail: float  # of `joint`


def judge(comparison: Comparison) -> list[Verdict]:
    """Each variant against the baseline, against the same weights, and at the widest test angle."""
    baseline, *others = comparison.results
    pairs = [*((variant, baseline) for variant in others), *comparison.reuses()]
    questions = [(variant, other, comparison.angle) for variant, other in pairs]
    if (widest := max(comparison.angles, key=abs)) != comparison.angle:
        questions += [(variant, baseline, widest) for variant in others]
    contests = list(filter(None, (comparison.contest(variant, angle, other) for variant, other, angle in questions)))
    tail, verdicts = joint_tail(contests), []
    for (variant, other, angle), contest in zip(questions, contests, strict=True):
        joint = contest.difference(tail)
        outcome = "undecided" if joint.seed_error is None else decide(joint.low, joint.high, comparison.margin)
        unlearned = [each for each in (variant, other) if each.mean(comparison.angle) < LEARNED]
        if unlearned and outcome == "equal":  # two models that find nothing say nothing of their losses
            outcome = "undecided"
        verdicts.append(Verdict(variant, other, angle, outcome, contest.difference(), joint, unlearned, contest, tail))
    return verdicts


def decide(low: float, high: float, margin: float) -> Outcome:
    if low > 0 or high < 0:
        return "better" if low > 0 else "worse"
    return "equal" if -margin <= low and high <= margin else "undecided"
