"""Before a study trains: what is left to do, what its runs must agree on, and whatever can be known to fail."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from detlight.config.files import Config, flatten, tidy
from detlight.config.schema import AUTO
from detlight.data.rotation import rotated_test_set
from detlight.data.settings import ImageSize
from detlight.digests import digest
from detlight.errors import UserError
from detlight.models.checkpoints import Description, describe, read_checkpoint, upgrade
from detlight.runs.folder import RunFolder
from detlight.runs.identity import LENGTH_KEYS, is_free
from detlight.studies.fairness import check_head_starts, count_leaks
from detlight.studies.plan import Study, Survey, Task, read_manifest
from detlight.studies.runs import postprocess_keys
from detlight.studies.work import devices_of, is_trained, needs_rescoring, open_tests, prepare_task
from detlight.training.fits import Fit, Inputs
from detlight.training.trial import Estimate, try_fit


def survey(study: Study) -> Survey:
    inputs, trunks = Inputs(), [replace(task, like=_trained_like(task, [])) for task in study.trunk_tasks()]
    tasks = [replace(task, like=_trained_like(task, task.folder.parent.glob("seed-*"))) for task in study.tasks()]
    own = {variant.name: flatten(tidy(variant.layers[-1])) for variant in study.variants}
    with _blamed_on((trunks or tasks)[0]):
        auto = _agree(study, trunks + tasks, own, inputs)
    checked: dict[str, Fit] = {}  # the last fit of each variant that has work left
    firsts: dict[str, Fit] = {}  # and of every variant, and of the trunk
    frozen: list[list[str]] = []

    def look_at(task: Task, is_ready: bool) -> Task:
        with _blamed_on(task):
            # A variant that itself says `auto` gets a value of its own.
            chosen = {
                stage: _unless_auto(values, own.get(task.variant, {})) for stage, values in auto["values"].items()
            }
            task = replace(task, chosen=chosen)
            if not is_ready and RunFolder(task.folder).trained():
                raise UserError(f"{task.folder} started from a trunk that has changed or is gone. Use a new --run_dir.")
            fits = prepare_task(task if is_ready else _without_weights(task), inputs)
            done = is_trained(task, fits) and not (any(open_tests(task)) or needs_rescoring(task))
            if task.variant not in checked and not done:
                _check(task, list(fits.values()))
                checked[task.variant] = list(fits.values())[-1]
            firsts.setdefault(task.variant, list(fits.values())[-1])
            frozen.extend(fit.config["model"]["frozen"] for fit in fits.values() if task.seed is not None)
            return replace(task, done=done, identities={name: fit.identity for name, fit in fits.items()})

    trunks = [look_at(task, True) for task in trunks]
    missing = {task.fold for task in trunks if not task.done}
    tasks = [look_at(task, task.fold not in missing) for task in tasks]
    for first, task in ((tasks[0], task) for task in tasks if task.fold == tasks[0].fold):
        images = [list(each.identities.values())[-1].contents.get("data.val_images") for each in (first, task)]
        if images[0] != images[1]:
            raise UserError(f"{first.variant!r} and {task.variant!r} would be scored on different images; set data.val")
    for variant in (variant for variant in study.variants if variant.switches and variant.source in checked):
        with _blamed_on(variant.name):
            checked[variant.source].check(postprocess=postprocess_keys(variant.switches))
    of_trunk = firsts.pop(trunks[0].variant) if trunks else None
    notes = []
    if study.trunk:
        starters = {name: fit for name, fit in firsts.items() if "model.weights" not in own[name]}
        notes = check_head_starts(_trunk_description(study.trunk.checkpoint, of_trunk), starters)
    configs = [fit.config for fit in checked.values()]
    gpus = 0 if all(config["trainer"]["accelerator"] == "cpu" for config in configs) else torch.cuda.device_count()
    is_light = study.trunk is not None and all("backbone" in parts for parts in frozen)
    start = "with this trunk's features" if is_light else "when starting from this trunk"
    scopes = [f"{start}, not in training from the start"] if study.trunk else []
    scopes += [f"on test images of which training has seen {seen:,}"] if (seen := count_leaks(firsts)) else []
    scope = ", ".join(scopes) or None
    return Survey(trunks, tasks, auto, max(map(devices_of, configs), default=1), gpus, scope, is_light, notes)


def estimate(found: Survey, threads: int | None) -> dict[str, Estimate]:
    """Try each variant that has work left, and the trunk, for a step."""
    inputs, estimates, everything = Inputs(), dict[str, Estimate](), torch.get_num_threads()
    for task in (task for task in found.trunks + found.tasks if not task.done):
        if task.variant not in estimates:
            torch.set_num_threads(threads if threads and task.seed is not None else everything)
            with _blamed_on(task):
                each = [try_fit(fit) for fit in prepare_task(_without_weights(task), inputs).values()]
            estimates[task.variant] = Estimate(*map(sum, zip(*each, strict=True)))
    return estimates


def _trunk_description(checkpoint: Path | None, fit: Fit | None) -> Description:
    """Only its shapes count, so it need not be trained yet."""
    if checkpoint:
        return upgrade(read_checkpoint(checkpoint)["detlight"])
    assert fit is not None
    return describe(fit.build_blank_module().detector, ImageSize())


def _without_weights(task: Task) -> Task:
    return replace(task, layers=[*task.layers, {"model.weights": None}])


def _trained_like(task: Task, others: Iterable[Path]) -> Path | None:
    """The task's own folder, or else that of another seed, whether or not the study still lists it."""
    folders = [task.folder, *sorted(others)]
    return next((each for each in folders if RunFolder(each).trained() or any(each.glob("*/checkpoints/*"))), None)


def _agree(study: Study, tasks: list[Task], own: dict[str, Config], inputs: Inputs) -> Config:
    """What `auto` comes to: as in the runs that exist, or as another job chose, or else as for the baseline."""
    fits = prepare_task(replace(tasks[0], like=None), inputs)
    values = {stage: fit.chosen for stage, fit in fits.items()}
    skipped = ("seed_everything", *LENGTH_KEYS, *(key for chosen in values.values() for key in chosen))
    settings = [item for fit in fits.values() for item in fit.identity.settings.items()]
    kept = [(key, value) for key, value in settings if key not in skipped and not is_free(key)]
    basis = digest([kept, *(fit.identity.contents for fit in fits.values())])
    if (stored := read_manifest(study.folder).get("auto", {})).get("basis") == basis:
        values = {stage: chosen | stored["values"].get(stage, {}) for stage, chosen in values.items()}
    if study.trunk and study.trunk.checkpoint:  # the variants must have its architecture
        trained = flatten(read_checkpoint(study.trunk.checkpoint).get("config", {}))
        values = {
            stage: {key: trained.get(key, value) for key, value in each.items()} for stage, each in values.items()
        }
    for task in reversed(tasks):
        for stage in values:
            if task.like and (record := RunFolder(task.like / stage).trained()):
                values[stage] = values[stage] | _unless_auto(record.chosen, own.get(task.variant, {}))
    return {"basis": basis, "values": values}


def _unless_auto(values: Config, own: Config) -> Config:
    return {key: value for key, value in values.items() if own.get(key) != AUTO}


def _check(task: Task, fits: list[Fit]) -> None:
    """These would otherwise fail only after a whole training."""
    last = fits[-1]
    if task.seed is not None and (last.val is None or last.config["model"]["head"] is None):
        raise UserError("a study compares detections, so it needs data.val and model.head")
    if task.angles and last.val is not None:
        rotated_test_set(last.val, task.angles[0])
    try:
        for fit in fits:
            fit.check()
    except UserError:
        raise
    except Exception:  # a crash in the user's code fails this variant's runs, whose logs show it, and no others
        return


@contextmanager
def _blamed_on(culprit: Task | str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        name = culprit if isinstance(culprit, str) else culprit.variant if culprit.seed is not None else None
        raise UserError(f"{'trunk' if name is None else f'variant {name!r}'}: {error}") from None
