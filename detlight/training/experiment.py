"""The one way from layers of settings to a trained run, for `fit`, `study` and `detlight.train`."""

import shlex
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import lightning.pytorch as pl

from detlight.config import code
from detlight.config.build import build
from detlight.config.files import Config, listed
from detlight.data.recipes import without_foreign_validation
from detlight.errors import UserError
from detlight.memory import memory_explained
from detlight.models.checkpoints import read_checkpoint
from detlight.ops.selftest import check_ops
from detlight.runs.folder import RunFolder, fresh_folder
from detlight.runs.record import Record, describe_start
from detlight.runs.signals import Stopped
from detlight.storage import write_json
from detlight.training import ranks, stages
from detlight.training.advice import advice_for
from detlight.training.auto.choices import describe_choices
from detlight.training.capacity import shortage_explained
from detlight.training.datamodule import DetectionData
from detlight.training.fits import Fit, Inputs, prepare, resolve, run_dir_of
from detlight.training.module import DetectionModule
from detlight.training.recorder import Recorder
from detlight.training.trainer import HARDWARE_KEYS, Trainer


def plan(layers: Sequence[Config], name: str = "run") -> tuple[RunFolder, dict[str, Fit]]:
    """Check the settings, start any other ranks and read the data. `name` is for a new folder in runs/."""
    given = run_dir_of(layers)
    resolved = resolve(without_foreign_validation(layers), like=given)
    options = next(iter(resolved.values())).config["trainer"]
    ranks.join(build(Trainer, {key: options[key] for key in HARDWARE_KEYS}, "trainer"))
    inputs = Inputs()
    for config, _ in resolved.values():  # before a new folder is made, which bad data would leave empty
        ranks.together(partial(inputs.read, config))
    top = ranks.on_first(lambda: given or fresh_folder(name))
    return RunFolder(top), prepare(resolved, top, inputs, like=top)


def carry_out(top: RunFolder, fits: dict[str, Fit]) -> None:
    """Train, or go on doing so. Raises `Stopped` if the run was saved before its end."""
    began = time.monotonic()
    digests = {path: digest for fit in fits.values() for path, digest in fit.code.items()}
    try:
        with code.state_ignored(digests), ranks.failures_explained():
            if stages.ONLY in fits:
                _train(fits[stages.ONLY], began)
            else:
                _train_stages(top, fits, began)
    except Stopped as stop:
        ranks.say(f"{stop} To go on, run the same command with --run_dir {shlex.quote(str(top.path))}")
        raise
    ranks.say(f"Finished. Results, metrics and checkpoints are in {top.path}")
    if top.pictures.exists():
        ranks.say(f"Pictures of the detections are in {top.pictures}")
    if top.diagnostics.exists():
        ranks.say(f"The worst images and a plot for choosing the score threshold are in {top.diagnostics}")


def is_finished(top: RunFolder, fits: dict[str, Fit]) -> bool:
    """Whether `top` holds these fits, trained to their end. If it holds another experiment, that is an error."""
    if stages.ONLY not in fits:
        return stages.is_finished(top, {name: fit.identity for name, fit in fits.items()})
    record, wanted = top.record(), fits[stages.ONLY].identity
    if record and (names := [stage["name"] for stage in record.config.get("stages", ())]):
        top.refuse({"stages": (names, None)})
    if record and top.trained():
        top.refuse(record.identity.conflicts(wanted))
    return record is not None and top.results.exists() and record.identity.length == wanted.length


def _train_stages(top: RunFolder, fits: dict[str, Fit], began: float) -> None:
    def record(identities: Any) -> Record:
        earlier, last = top.record(), list(fits.values())[-1]
        starts = [start for fit in fits.values() if (own := fit.folder.record()) for start in own.starts]
        config = stages.join_stages({name: fit.portable for name, fit in fits.items()})
        return Record(earlier.id if earlier else _new_id(), config, last.identity, last.chosen, starts, identities)

    def conclude() -> None:
        stages.conclude(top, record({name: own.identity for name, fit in fits.items() if (own := fit.folder.record())}))

    with ExitStack() as cleanup:
        if ranks.on_first(lambda: _claim(top, fits, cleanup)):
            return
        for fit in list(fits.values())[1:]:
            ranks.together(fit.check)
        ranks.on_first(lambda: None if top.results.exists() else top.adopt(record({})))
        for number, (name, fit) in enumerate(fits.items(), start=1):
            ranks.say(f"Stage {number} of {len(fits)}: {name}")
            if (status := _train(fit, began)) and number < len(fits):
                raise Stopped(f"Stopped after stage {name}.", status)
        ranks.on_first(conclude)


def _train(fit: Fit, began: float) -> int | None:
    """One ordinary fit. Returns the status of a request to stop that came too late to be acted on."""
    folder, config = fit.folder, fit.config
    with ExitStack() as cleanup:
        if ranks.on_first(lambda: _claim(folder, {stages.ONLY: fit}, cleanup)):
            return None
        data = fit.build_data()
        trainer = build(Trainer, config["trainer"], "trainer", default_root_dir=folder.path)
        trainer.plan(data)
        step = ranks.on_first(lambda: _first_step(folder, trainer.total_steps))
        if step is None:
            return None
        device = trainer.strategy.root_device
        if device.type == "cuda":
            ranks.together(lambda: check_ops(device))
        pl.seed_everything(config["seed_everything"], verbose=False)
        model = ranks.together(fit.build_module)
        record = ranks.on_first(lambda: _start(fit, step, ranks=ranks.count(), device=str(device)))
        _introduce(fit)
        data.trainer = trainer
        data.setup("fit")

        trainer.move_to(step)
        recorder = Recorder(trainer, model, data, folder, record)
        recorder.stop_request.deadline = began + trainer.seconds_allowed
        if config["model"]["cache_features"]:  # before signals are put off to the next step
            store_features(trainer, model, data)
        if config["solver"] == "gradient":
            cleanup.enter_context(recorder.stop_request.listening())
            ranks.say(
                f"Training on {len(fit.train)} images of {len(fit.train.classes)} classes, steps {step + 1} to"
                f" {trainer.total_steps}, on {ranks.count()} x {device.type}, in {folder.path}"
            )
        cleanup.callback(recorder.close)  # while signals are still heard, since an upload can take long
        ranks.on_first(recorder.open)
        if config["solver"] == "gradient":
            with shortage_explained(data):
                trainer.fit(model, datamodule=data, ckpt_path=folder.last if step else None, weights_only=True)
        else:
            _solve(config["solver"], recorder)
        recorder.finish(fit.diagnoses)
        status = recorder.requested_status()
        ranks.on_first(recorder.close)  # the others wait for the upload, or srun would take their exit for a failure
        return status


def _introduce(fit: Fit) -> None:
    if ranks.rank() > 0:
        return
    if fit.val is not None and str(listed(fit.config["data"]["val"])[0]).startswith("holdout:"):
        print(f"{len(fit.val):,} of the images are held out for validation. --data.val names other data.")
    for text in filter(None, [describe_choices(fit.chosen)]):
        print(text, flush=True)
    if fit.seen_images:
        print(f"warning: training has seen {fit.seen_images:,} validation images, which inflates AP.", file=sys.stderr)
    for text in advice_for(fit.config, fit.train, fit.val):
        print(f"warning: {text}", file=sys.stderr)


def store_features(trainer: Trainer, model: DetectionModule, data: DetectionData) -> None:
    trainer.strategy.connect(model.to(trainer.strategy.root_device))
    model.trainer = data.trainer = trainer
    data.setup("fit")
    with memory_explained("storing the frozen features", "lower data.size"):
        data.train_dataloader()
        data.val_dataloader()


def _claim(folder: RunFolder, fits: dict[str, Fit], cleanup: ExitStack) -> bool:
    """Lock the folder, and return whether the run in it is finished."""
    cleanup.enter_context(folder.claimed())
    if finished := is_finished(folder, fits):
        print(f"{folder.path} is finished already; nothing to do.", flush=True)
    else:
        folder.guard().check(folder.picture_files())
    return finished


def _first_step(folder: RunFolder, total_steps: int) -> int | None:
    """How many steps are done, or None if that is all of them."""
    if not folder.last.exists():
        if folder.results.exists():
            raise UserError(f"{folder.path} holds a finished run, but not {folder.last}. Choose another --run_dir.")
        return 0
    try:
        checkpoint = read_checkpoint(folder.last)
        step, results, _ = checkpoint["global_step"], checkpoint.get("results"), checkpoint["optimizer_states"]
    except (UserError, KeyError):
        raise UserError(f"{folder.last} is damaged. Remove it to train again from the start.") from None
    if results is not None and not folder.results.exists():  # killed between the two files
        write_json(folder.results, results)
    if results is not None and total_steps == checkpoint["total_steps"]:
        return None
    if step >= total_steps:
        raise UserError(f"{folder.path} has taken {step} steps already, and this config asks for only {total_steps}")
    return step


def _start(fit: Fit, step: int, **circumstances: Any) -> Record:
    """Note this start. A trained run's folder takes the returned record only together with its next checkpoint."""
    folder, start = fit.folder, describe_start(step=step, **circumstances)
    if not (step and (earlier := folder.record())):
        folder.adopt(record := Record(_new_id(), fit.config, fit.identity, fit.chosen, [start]))
        return record
    if earlier.detlight_code != {start["detlight_source"]}:
        print("detlight's own code has changed since this run began; `compare` will say so.", flush=True)
    earlier = replace(earlier, starts=[*earlier.starts, start])
    earlier.write(folder.path)
    extended = [step] if earlier.identity.length != fit.identity.length else []
    identity = replace(fit.identity, extensions=earlier.identity.extensions + extended)
    return Record(earlier.id, fit.config, identity, fit.chosen, earlier.starts)


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


def _solve(solver: str, recorder: Recorder) -> None:
    """R-CNN's linear steps: the first rank fits them in place, and validation hands its weights to the others."""
    from detlight.training import linear_stages  # needs scikit-learn, which is optional

    trainer, model, data = recorder.trainer, recorder.model, recorder.data
    solve = {"svm": linear_stages.fit_svms, "ridge": linear_stages.fit_box_ridge}[solver]
    model.average = None
    recorder.clock.switch("step")
    ranks.on_first(lambda: solve(model.detector.to(trainer.strategy.root_device).eval(), data.unaugmented_dataloader()))
    trainer.strategy.connect(model)
