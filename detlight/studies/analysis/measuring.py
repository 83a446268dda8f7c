"""From finished runs to a comparison."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby

from detlight.errors import UserError
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.quantities import choose_metrics
from detlight.studies.analysis.resampling import draw_images
from detlight.studies.analysis.results import Result, Variant, as_text, at_its_best
from detlight.studies.analysis.scoring import score_seed
from detlight.studies.analysis.validation import read_validation
from detlight.studies.runs import Found, Run, changes_from, weights_source

SAMPLES = 500  # which gives a standard error to about 3%
THREADS = min(8, os.cpu_count() or 1)  # each holds one seed's detections
FEW_IMAGES = 20
MARGIN = 0.5  # AP points


def measure(
    found: Found, angle: float = 0.0, moved: Sequence[str] = (), images: str | None = None, pictures: bool = True
) -> Comparison:
    """`moved` and `images` say where the validation data is, if not where the runs' configs say."""
    metrics, margin = choose_metrics(found.metrics), MARGIN if found.margin is None else found.margin
    if not 0 <= margin < math.inf:
        raise UserError(f"margin must be a number of AP points, 0 or more, such as {MARGIN}; got {margin:g}")
    complete, failed = _complete_seeds(found)
    seeds = [runs for own in complete.values() for runs in own]
    angles = sorted(set.intersection(*(run.angles() for runs in seeds for run in runs), *filter(None, [found.angles])))
    if angle not in angles:
        raise UserError(f"--angle {angle:g}: all runs were tested only at {', '.join(f'{each:g}' for each in angles)}")

    validation = read_validation(seeds, angles, moved, images, pictures)
    counts = draw_images(len(validation.whole[angle]), SAMPLES)
    values = {name: value for sweep in found.sweeps.values() for name, value in sweep.points.items()}
    with ThreadPoolExecutor(THREADS) as pool:  # the evaluator's loops release the GIL
        measured = pool.map(lambda runs: score_seed(runs, validation, counts, angle, metrics), seeds)
        results = [
            Result(name, [next(measured) for _ in own], weights_source(found.variants[name], found), values.get(name))
            for name, own in complete.items()
        ]
    variants = _variants(results, found, failed, {name: own[0][0] for name, own in complete.items()})
    notes = [*found.notes, *_notes(found, variants, angles, len(counts))]
    if validation.missing_images:
        notes.append(f"No pictures are shown. {validation.missing_images}")
    named = {name for variant in variants for name in variant.failed}
    return Comparison(
        name=found.name,
        results=variants,
        unfinished={name: own for name, own in failed.items() if name not in named},
        data=validation.name,
        ground_truth=validation.whole[angle],
        counts=counts,
        cap=validation.cap,
        angle=angle,
        angles=angles,
        metrics=metrics,
        margin=margin / 100,
        scope=found.scope,
        pictures=pictures and not validation.missing_images,
        notes=notes,
    )


def _complete_seeds(found: Found) -> tuple[dict[str, list[list[Run]]], dict[str, dict[int, str]]]:
    """Each variant's runs by seed and fold, for the seeds that have all folds; and why the other seeds are left out."""
    folds = {run.fold for runs in found.variants.values() for run in runs}
    if None in folds and len(folds) > 1:
        raise UserError("runs with cross-validation and runs without it were scored on different data")
    complete: dict[str, list[list[Run]]] = {}
    failed = {name: dict(own) for name, own in found.failed.items() if own}
    for name, runs in found.variants.items():
        for seed, group in groupby(sorted(runs, key=lambda run: (run.seed, run.fold)), lambda run: run.seed):
            if len(own := list(group)) == len(folds):
                complete.setdefault(name, []).append(own)
            else:
                failed.setdefault(name, {}).setdefault(seed, f"only {len(own)} of its {len(folds)} folds have finished")
    baseline = _owner(next(iter(found.variants)), found)
    if not complete or _owner(next(iter(complete)), found) != baseline:
        raise UserError(f"the baseline, {baseline!r}, has no seed whose folds have all finished")
    return complete, failed


def _owner(point: str, found: Found) -> str:
    return next((name for name, sweep in found.sweeps.items() if point in sweep.points), point)


def _variants(
    results: Sequence[Result], found: Found, failed: dict[str, dict[int, str]], first_runs: dict[str, Run]
) -> list[Variant]:
    """With the points of each sweep gathered under its name."""
    by_name = {result.name: result for result in results}
    variants: list[Variant] = []
    for name in dict.fromkeys(_owner(point, found) for point in by_name):
        sweep = found.sweeps.get(name)
        names = list(sweep.points) if sweep else [name]
        variant = at_its_best(name, [by_name[each] for each in names if each in by_name], sweep.key if sweep else None)
        baseline = variants[0] if variants else variant
        changes = changes_from(first_runs[baseline.best.name], first_runs[variant.best.name])
        own = {each: failed[each] for each in [*names, variant.source] if each and each in failed}
        variants.append(replace(variant, changes=changes, failed=own))
    return variants


def _notes(found: Found, variants: Sequence[Variant], angles: Sequence[float], images: int) -> list[str]:
    baseline, *others = variants
    notes = [
        f"{each.name} has the seeds {each.seeds} and {baseline.name} has {baseline.seeds}, so they are not paired."
        for each in others
        if each.seeds != baseline.seeds
    ]
    for name, runs in found.variants.items():
        if early := sorted({run.seed for run in runs if run.results.get("stopped_early")}):
            notes.append(f"{name} stopped early with the seeds {early}, at a step chosen on the validation data.")
    for each in variants:
        values = [point.value for point in each.points]
        numeric = len(values) > 1 and all(point.is_numeric for point in each.points)
        if numeric and each.value in (min(values), max(values)):
            notes.append(f"{each.name} is best at an end of its sweep, {as_text(each.value)}; try values beyond that.")
    if missing := sorted((found.angles or set()) - set(angles)):
        notes.append(f"Not all runs were tested at {', '.join(f'{each:g}°' for each in missing)}; that is left out.")
    if images < FEW_IMAGES:
        notes.append(f"With fewer than {FEW_IMAGES} test images, the intervals themselves are rough.")
    if not others:
        notes.append("There is only one variant, and so nothing to compare it with.")
    return notes
