"""How often `compare`'s verdicts are false, and how often it finds half an AP point, in simulated studies.

python -m benchmarks.intervals
"""

from dataclasses import replace

import numpy as np

from benchmarks.simulation import MARGIN, Design, Detectors
from detlight.reports.tables import Cell, Table
from detlight.studies.analysis.resampling import draw_images
from detlight.studies.analysis.verdicts import Verdict, judge

STUDIES = 1000
GAIN = 0.5  # AP points
COUNTS = draw_images(150, 300)  # the noise is given for the whole test set, so its size hardly matters
VOC = Design()  # with five seeds, a difference has standard errors of 0.07 from the seeds and 0.10 from the images
SEEDS_ONLY = Design(variants=7, seeds=3, training_noise=0.2, interaction=0.02, image_noise=0)
DESIGNS: dict[str, Design | Detectors] = {
    "VOC's noise, 4 variants, 5 seeds": VOC,
    "8 variants": replace(VOC, variants=8),
    "3 seeds": replace(VOC, seeds=3),
    "2 seeds": replace(VOC, seeds=2),
    "2 seeds, 2 variants": replace(VOC, seeds=2, variants=2),
    "Standard errors of 0.11 and 0.13": replace(VOC, training_noise=0.123, interaction=0.123, image_noise=0.092),
    "Sweeps of 3 values": replace(VOC, values=3),
    "Sweeps of 3 values, the baseline's too": replace(VOC, values=3, baseline_values=3),
    "Test-time variants and an angle: 15 verdicts": replace(VOC, extras=True),
    "One variant's training is 3 times as noisy": replace(VOC, noisier=3),
    "Only training noise, 7 variants, 3 seeds": SEEDS_ONLY,
    "The same, with one variant 3 times as noisy": replace(SEEDS_ONLY, noisier=3),
    "The same, 10 times as noisy": replace(SEEDS_ONLY, noisier=10),
    "The same, 10 times as noisy, with 2 seeds": replace(SEEDS_ONLY, noisier=10, seeds=2),
    "The real evaluator, 4 variants, 3 seeds": Detectors(),
}


def simulate(design: Design | Detectors, gain: float, studies: int) -> dict[str, float]:
    """Shares of the studies. All but `false` are of the first variant against the baseline."""
    random, rows = np.random.default_rng(0), []

    def truth(verdict: Verdict) -> float:
        return gain / 100 * (verdict.variant.name in ("1", "1+") and verdict.against.name == "0")

    def is_false(verdict: Verdict) -> bool:
        true = {"better": truth(verdict) > 0, "worse": False, "equal": truth(verdict) < MARGIN, "undecided": True}
        return not true[verdict.outcome]

    for _ in range(studies):
        verdicts = judge(design.study(random, COUNTS, gain))
        first, interval = verdicts[0], verdicts[0].difference
        found = interval.low <= truth(first) <= interval.high, first.outcome == "equal", first.outcome == "better"
        rows.append([any(map(is_false, verdicts)), *found, 50 * (interval.high - interval.low)])
    shares = dict(zip(("false", "covered", "equal", "better"), np.mean(rows, axis=0).tolist(), strict=False))
    return shares | {"half_width": float(np.median(rows, axis=0)[-1])}


def main() -> None:
    rows: list[list[Cell]] = []
    for name, design in DESIGNS.items():
        same = simulate(design, 0, STUDIES)
        apart = simulate(design, GAIN, STUDIES) if isinstance(design, Design) else {}
        shares = same["false"], same["covered"], same["equal"], *map(apart.get, ("false", "covered", "better"))
        rows.append([name, f"{same['half_width']:.2f}", *(None if each is None else f"{each:.1%}" for each in shares)])
    header = ["study", "half-width", "0: false", "0: covered", "0: equal", "0.5: false", "0.5: covered", "0.5: better"]
    print(Table(f"{STUDIES:,} studies each, with a true difference of 0 and of 0.5 points", header, rows).markdown())


if __name__ == "__main__":
    main()
