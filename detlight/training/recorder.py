"""What happens between two optimiser steps: checking, logging, saving and stopping.

At that point the step before is complete, with its validation, so a checkpoint never holds half of anything.
"""

import time
from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback

from detlight.data.results import write_coco_results
from detlight.errors import UserError
from detlight.reports.tables import print_scores
from detlight.runs.folder import RunFolder, save_checkpoint, write_json
from detlight.runs.metrics_file import MetricsFile, Row, read_rows
from detlight.runs.pictures import choose_examples, save_pictures
from detlight.runs.progress import Progress
from detlight.runs.signals import Stopped, StopRequest
from detlight.runs.wandb_run import WandbRun, WandbSettings
from detlight.training import ranks
from detlight.training.module import DetectionModule
from detlight.training.trainer import Trainer
from detlight.training.validation import Validation

RESULTS_VERSION = 1


class Clock:
    """Seconds spent on each activity."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.activity, self.since = "other", time.perf_counter()

    def switch(self, activity: str) -> None:
        now = time.perf_counter()
        self.seconds[self.activity] += now - self.since
        self.activity, self.since = activity, now

    @property
    def training(self) -> tuple[float, float]:
        """All time spent on training, and the part of it spent waiting for data."""
        return self.seconds["step"] + self.seconds["data"], self.seconds["data"]


class Recorder(Callback):
    def __init__(self, trainer: Trainer, model: DetectionModule, folder: RunFolder, checkpoint_minutes: float) -> None:
        self.trainer, self.model, self.folder = trainer, model, folder
        self.checkpoint_seconds = 60 * checkpoint_minutes
        self.stop_request = StopRequest()
        self.clock = Clock()
        self.best: float | None = None
        self.wandb: WandbRun | None = None
        self.progress: Progress | None = None

    def open(self, wandb: WandbSettings, run_id: str) -> None:
        """Take up the logs at the trainer's step. Only the first rank does."""
        step = self.trainer.global_step
        self.metrics = MetricsFile(self.folder.metrics, resumed_at=step)
        self.wandb = WandbRun(wandb, self.folder.path, run_id, self.model.config, read_rows(self.folder.metrics))
        if self.wandb.where:
            print(f"W&B: {self.wandb.where}", flush=True)
        show_bar = self.model.config["trainer"]["enable_progress_bar"] is not False
        self.progress = Progress(step, self.trainer.total_steps, show_bar)

    def close(self) -> None:
        if self.progress is not None:
            self.progress.close()
        if self.wandb is not None:
            self.wandb.close(finished=self.folder.results.exists())

    def state_dict(self) -> dict[str, Any]:
        log = self.model.step_log
        return {"best": self.best, "seconds": dict(self.clock.seconds), "window": log.window}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.model.step_log.window = state_dict["best"], state_dict["window"]
        self.clock.seconds.update(state_dict["seconds"])

    def on_train_start(self, *_: Any) -> None:
        self.first_step, self.saved_at = self.trainer.global_step, time.monotonic()
        self.last_row = self.first_step, *self.clock.training
        self.clock.switch("data")

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, batch_idx: int) -> None:
        self.clock.switch("step")
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self._between_steps()

    def on_train_batch_end(self, *_: Any) -> None:
        self.clock.switch("data")

    def on_validation_start(self, *_: Any) -> None:
        self._check()
        self.clock.switch("validation")

    def on_validation_end(self, *_: Any) -> None:
        self.clock.switch("data")

    def on_train_end(self, *_: Any) -> None:
        self._check()
        self.finish()

    def finish(self) -> None:
        """Write what a finished run leaves behind; results.json, which marks it as finished, comes last."""
        self.clock.switch("other")
        validation = self.model.validation or Validation({})
        row = self._row(validation)
        results = (validation.scores.to_json() if validation.scores else {}) | {
            "run_version": RESULTS_VERSION,
            "steps": self.trainer.global_step,
            "train_seconds": self.clock.training[0],
            "validation_seconds": self.clock.seconds["validation"],
            "validation": {name: value for name, value in validation.figures.items() if not name.startswith("A")},
        }

        def write() -> None:
            assert self.wandb is not None and self.progress is not None
            examples, val = [], self.model.data.val
            if val is not None and validation.detections is not None:
                write_coco_results(self.folder.detections, validation.detections, val)
                save_pictures(self.folder.pictures, examples := choose_examples(val, validation.detections))
            self.wandb.log_last(row, validation.scores.per_class if validation.scores else {}, examples)
            self._log(row)
            self._save(validation, results=results, total_steps=self.trainer.total_steps)
            write_json(self.folder.results, results)
            self.progress.close()
            if validation.scores:
                print_scores(validation.scores)

        ranks.on_first(write)

    def _between_steps(self) -> None:
        step = self.trainer.global_step
        validation, self.model.validation = self.model.validation, None
        overdue = time.monotonic() - self.saved_at >= self.checkpoint_seconds
        stop, overdue = ranks.any_rank(self.stop_request.signal is not None, overdue)
        moved = step > self.first_step
        log = moved and (validation is not None or step % self.trainer.log_every_n_steps == 0)
        save = moved and (validation is not None or stop or overdue)
        if self.progress is not None:
            self.progress.move_to(step, self.trainer.current_epoch)
        if log or save:
            self._check()
            self.clock.switch("other")
            row = self._row(validation) if log else None

            def write() -> None:
                if row is not None and self.wandb is not None:
                    self.wandb.log(row)
                    self._log(row)
                if save:
                    self._save(validation)

            ranks.on_first(write)
            self.saved_at = time.monotonic() if save else self.saved_at
            self.clock.switch("step")
        if stop:
            raise Stopped(f"Stopped and saved at step {step} of {self.trainer.total_steps}.")

    def _check(self) -> None:
        self.clock.switch("step")  # fetching the losses is where the host catches up with a GPU
        self.model.step_log.check(self.model.data.train.files)

    def _row(self, validation: Validation | None) -> Row:
        step, trainer = self.trainer.global_step, self.trainer
        row: Row = {"step": step, "epoch": -(-step // trainer.steps_per_epoch)}
        if self.model.step_log.window:
            now = step, *self.clock.training
            steps, seconds, waited = (new - old for new, old in zip(now, self.last_row, strict=True))
            self.last_row = now
            row["lr"] = self.model.optimization.lr_at(step - 1, trainer.total_steps)
            row |= {f"train/{name}": value for name, value in self.model.step_log.take_means().items()}
            row |= {"images_per_second": steps * self.model.data.batch_size / seconds, "data_wait": waited / seconds}
        return row | {f"val/{name}": value for name, value in (validation.figures if validation else {}).items()}

    def _log(self, row: Row) -> None:
        assert self.progress is not None
        self.metrics.append(row)
        self.progress.show(row)
        for logger in self.trainer.loggers:
            logger.log_metrics(row, int(row["step"]))

    def _save(self, validation: Validation | None, **extras: Any) -> None:
        """Write last.ckpt and, before it, best.ckpt if `validation` beats all earlier ones."""
        step, figures = self.trainer.global_step, validation.figures if validation else {}
        # The last update can overflow before any loss shows it.
        if not torch.stack([weight.isfinite().all() for weight in self.model.detector.parameters()]).all():
            raise UserError(
                f"step {step} made the weights non-finite. They were not saved; try a lower model.optimization.lr."
            )
        merit = figures.get("AP", -figures["loss"]) if figures else None
        improved = merit is not None and (self.best is None or merit >= self.best)
        self.best = merit if improved else self.best
        checkpoint = self.trainer.checkpoint() | extras
        if improved or (extras and self.best is None):
            save_checkpoint(self.folder.best, {key: checkpoint[key] for key in ("detlight", "config", "global_step")})
        save_checkpoint(self.folder.last, checkpoint)
