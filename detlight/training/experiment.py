"""From a config to a finished run folder."""

import shlex
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import lightning.pytorch as pl

from detlight.config.files import Config
from detlight.errors import UserError
from detlight.runs.folder import RunFolder, fresh_folder, write_json
from detlight.runs.signals import UNFINISHED, Stopped
from detlight.training import ranks
from detlight.training.cli import Parts
from detlight.training.recorder import Recorder
from detlight.training.stages import conclude, is_finished, resolve, stage_configs


def run_experiment(config: Config, name: str = "run") -> int:
    """Train as `config` says, or go on doing so, and return the exit status. `name` is for a folder in runs/."""
    config = resolve(config)
    stages = stage_configs(config, Path()) if "stages" in config else {}
    checked = [Parts(stage) for stage in stages.values() or [config]]  # any bad value shows before any training
    first = checked[0]
    try:
        ranks.join(first.trainer)
        if not stages:
            ranks.on_each(lambda: first.datamodule.load(first.trainer, config["seed_everything"]))
        path = ranks.on_first(lambda: Path(config["run_dir"]).resolve() if config["run_dir"] else fresh_folder(name))
        config["run_dir"], folder = str(path), RunFolder(path)
        if stages:
            _fit_stages(
                config, folder, {name: each.model.fingerprints() for name, each in zip(stages, checked, strict=True)}
            )
        else:
            _fit(config, first, folder)
    except Stopped as stop:
        ranks.say(f"{stop} To go on, run the same command with --run_dir {shlex.quote(config['run_dir'])}")
        return ranks.exit_status(UNFINISHED)
    except ranks.SharedError:
        if ranks.rank() > 0:
            return ranks.exit_status(2)
        raise
    except RuntimeError as error:
        if not ranks.lost_contact(error):
            raise
        # A traceback from every other rank would bury the one line that gives the cause.
        raise UserError(f"rank {ranks.rank()} stops because another rank has failed or was killed") from None
    ranks.say(f"Finished. Results, metrics and checkpoints are in {folder.path}")
    if folder.pictures.exists():
        ranks.say(f"Pictures of the detections are in {folder.pictures}")
    return 0


def _fit_stages(config: Config, top: RunFolder, fingerprints: dict[str, dict[str, int]]) -> None:
    stages = stage_configs(config, top.path)
    with ExitStack() as cleanup:
        cleanup.callback(top.release)
        run_id = ranks.on_first(lambda: top.claim(config, {}))
        if ranks.on_first(lambda: is_finished(top, stages, fingerprints)):
            ranks.say(f"{top.path} is finished already; nothing to do.")
            return
        ranks.on_first(lambda: top.results.unlink(missing_ok=True))  # the last stage keeps its own
        ranks.on_first(lambda: top.note_start(run_id, config, {}))
        for number, (name, stage) in enumerate(stages.items(), start=1):
            ranks.say(f"Stage {number} of {len(stages)}: {name}")
            parts = Parts(stage)
            ranks.on_each(partial(parts.datamodule.load, parts.trainer, stage["seed_everything"]))
            asked_to_stop = _fit(stage, parts, RunFolder(stage["run_dir"]))
            if asked_to_stop and number < len(stages):
                raise Stopped(f"Stopped after stage {name}.")
        ranks.on_first(lambda: conclude(top, list(stages)))


def _fit(config: Config, parts: Parts, folder: RunFolder) -> bool:
    """One ordinary fit. Returns whether a request to stop came too late to be acted on."""
    trainer, model, data = parts.trainer, parts.model, parts.datamodule
    recorder = Recorder(trainer, model, folder, config["checkpoint_minutes"])
    fingerprints = data.fingerprints() | model.fingerprints()
    with ExitStack() as cleanup:
        cleanup.callback(folder.release)
        run_id = ranks.on_first(lambda: folder.claim(config, fingerprints))
        step = ranks.on_first(lambda: _first_step(folder, trainer.total_steps))
        if step is None:
            ranks.say(f"{folder.path} is finished already; nothing to do.")
            return False

        device = trainer.strategy.root_device
        if device.type == "cuda":
            from detlight.ops.selftest import check_ops

            ranks.on_each(lambda: check_ops(device))
        pl.seed_everything(config["seed_everything"], verbose=False)
        ranks.on_each(lambda: model.build(data, config))
        ranks.on_first(
            lambda: folder.note_start(run_id, config, fingerprints, step=step, ranks=ranks.count(), device=str(device))
        )
        data.load_proposals(folder.path / "proposals")

        trainer.move_to(step)
        trainer.callbacks.append(recorder)
        descends = config["solver"] == "gradient"
        if descends:
            cleanup.enter_context(recorder.stop_request.listening())
            ranks.say(
                f"Training on {len(data.train)} images of {len(data.train.classes)} classes, steps {step + 1} to"
                f" {trainer.total_steps}, on {ranks.count()} x {device.type}, in {folder.path}"
            )
        cleanup.callback(recorder.close)
        ranks.on_first(lambda: recorder.open(parts.wandb, run_id))
        if descends:
            trainer.fit(model, datamodule=data, ckpt_path=folder.last if step else None, weights_only=True)
        else:
            _solve(config["solver"], parts, recorder)
        return ranks.any_rank(recorder.stop_request.signal is not None)[0]


def _first_step(folder: RunFolder, total_steps: int) -> int | None:
    """How many steps are done, or None if the run is finished."""
    position = folder.position()
    step, results = position["global_step"], position.get("results")
    if results is not None and total_steps == position["total_steps"]:
        if not folder.results.exists():  # killed between the two files
            write_json(folder.results, results)
        return None
    if step >= total_steps:
        raise UserError(f"{folder.path} has taken {step} steps already, and this config asks for only {total_steps}")
    if results is not None:
        folder.set_aside(step, results)
    return step


def _solve(solver: str, parts: Parts, recorder: Recorder) -> None:
    """R-CNN's linear steps: the first rank fits them in place, and Lightning hands its weights to the others."""
    from detlight.training import linear_stages  # needs scikit-learn, which is optional

    trainer, model, data = parts.trainer, parts.model, parts.datamodule
    device = trainer.strategy.root_device
    solve = {"svm": linear_stages.fit_svms, "ridge": linear_stages.fit_box_ridge}[solver]
    model.average = None
    recorder.clock.switch("step")
    ranks.on_first(lambda: solve(model.detector.to(device).eval(), data.unaugmented_dataloader()))
    if data.val is None:
        trainer.strategy.connect(model)
    else:
        trainer.validate(model, datamodule=data, verbose=False)
    recorder.finish()
