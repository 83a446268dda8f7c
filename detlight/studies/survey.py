"""Before a study trains: what is left to do, what its runs must agree on, and whatever can be known to fail."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from detlight.config.files import Config, flatten, tidy
from detlight.config.schema import AUTO
from detlight.data.rotation import rotated_test_set
from detlight.errors import UserError
from detlight.runs.contents import digest
from detlight.runs.folder import RunFolder
from detlight.runs.identity import LENGTH_KEYS, is_free
from detlight.studies.plan import Study, Survey, Task, read_manifest
from detlight.studies.runs import postprocess_keys
from detlight.studies.work import devices_of, is_trained, open_tests, prepare_task
from detlight.training.fits import Fit, Inputs


def survey(study: Study) -> Survey:
    inputs, tasks = Inputs(), [replace(task, like=_trained_like(task)) for task in study.tasks()]
    own = {variant.name: flatten(tidy(variant.layers[-1])) for variant in study.variants}
    with _blamed_on(tasks[0].variant):
        auto = _agree(study, tasks, own, inputs)
    last_fits: dict[str, Fit] = {}
    for number, task in enumerate(tasks):
        with _blamed_on(task.variant):
            # A variant that itself says `auto` gets a value of its own.
            chosen = {stage: _unless_auto(values, own[task.variant]) for stage, values in auto["values"].items()}
            fits = prepare_task(task := replace(task, chosen=chosen), inputs)
            done = is_trained(task, fits) and not any(open_tests(task))
            tasks[number] = replace(task, done=done, identities={name: fit.identity for name, fit in fits.items()})
            if task.variant not in last_fits and not done:
                _check(task, list(fits.values()))
                last_fits[task.variant] = list(fits.values())[-1]
    for variant in (variant for variant in study.variants if variant.switches and variant.source in last_fits):
        with _blamed_on(variant.name):
            last_fits[variant.source].check(postprocess=postprocess_keys(variant.switches))
    configs = [fit.config for fit in last_fits.values()]
    on_cpu = all(config["trainer"]["accelerator"] == "cpu" for config in configs)
    return Survey(tasks, auto, max(map(devices_of, configs), default=1), 0 if on_cpu else torch.cuda.device_count())


def _trained_like(task: Task) -> Path | None:
    """The task's own folder, or else that of another seed, whether or not the study still lists it."""
    folders = [task.folder, *sorted(task.folder.parent.glob("seed-*"))]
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
    for task in reversed(tasks):
        for stage in values:
            if task.like and (record := RunFolder(task.like / stage).trained()):
                values[stage] = values[stage] | _unless_auto(record.chosen, own[task.variant])
    return {"basis": basis, "values": values}


def _unless_auto(values: Config, own: Config) -> Config:
    return {key: value for key, value in values.items() if own.get(key) != AUTO}


def _check(task: Task, fits: list[Fit]) -> None:
    """These would otherwise fail only after a whole training."""
    last = fits[-1]
    if last.val is None or last.config["model"]["head"] is None:
        raise UserError("a study compares detections, so it needs data.val and model.head")
    if task.angles:
        rotated_test_set(last.val, task.angles[0])
    try:
        for fit in fits:
            fit.check()
    except UserError:
        raise
    except Exception:  # a crash in the user's code fails this variant's runs, whose logs show it, and no others
        return


@contextmanager
def _blamed_on(variant: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"variant {variant!r}: {error}") from None
