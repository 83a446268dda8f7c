"""How much larger a study would have to be to settle an undecided verdict."""

from dataclasses import dataclass

from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.verdicts import Verdict, decide

FEWEST_SEEDS, MOST_SEEDS = 3, 30  # to advise
IMAGE_FACTORS = (1.5, 2, 3, 5, 10, 20, 50, 100)


@dataclass(frozen=True)
class Needed:
    seeds: int  # more than now
    images: int  # more than now
    seconds: float | None  # for all of the study's variants, one run after another


def needed(comparison: Comparison, verdict: Verdict) -> Needed | None:
    """If the difference stays as it is. More seeds alone where they can do it, since images are harder to come by."""
    if verdict.outcome != "undecided" or verdict.unlearned:
        return None
    seeds = min(len(verdict.variant.runs), len(verdict.against.runs))
    if seeds == 1:
        return _larger_study(comparison, seeds, FEWEST_SEEDS, 1)

    def decides(total: int, factor: float) -> bool:
        larger = verdict.contest.chosen.enlarged(total / seeds, factor)
        below, above = map(larger.half_width, verdict.contest.tails(verdict.tail))
        return decide(larger.mean - below, larger.mean + above, comparison.margin) != "undecided"

    totals = range(seeds, max(MOST_SEEDS, 2 * seeds) + 1)
    both = sorted(((total, factor) for total in totals for factor in IMAGE_FACTORS), key=lambda each: each[0] * each[1])
    plans = [*((total, 1.0) for total in totals[1:]), *both]
    return next((_larger_study(comparison, seeds, *plan) for plan in plans if decides(*plan)), None)


def _larger_study(comparison: Comparison, seeds: int, total: int, factor: float) -> Needed:
    training, validation = (
        sum(point.cost(key) or 0 for point in comparison.points) for key in ("train_seconds", "validation_seconds")
    )
    seconds = (total - seeds) * training + (total * factor - seeds) * validation
    return Needed(total - seeds, round((factor - 1) * comparison.images), seconds or None)
