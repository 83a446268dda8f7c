"""What happens between two optimiser steps: checking, logging, saving and stopping.

At that point the step before is complete, with its validation, so a checkpoint never holds half of anything.
"""

import sys
import time
from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback

from detlight.data.results import write_coco_results
from detlight.errors import UserError
from detlight.reports.diagnostics import save_diagnostics
from detlight.reports.tables import print_scores
from detlight.runs.folder import RunFolder
from detlight.runs.metrics_file import Row
from detlight.runs.pictures import Example, choose_examples, save_pictures
from detlight.runs.record import Record
from detlight.runs.signals import CANCELLED, UNFINISHED, Stopped, StopRequest
from detlight.storage import write_json
from detlight.training import ranks
from detlight.training.datamodule import DetectionData
from detlight.training.logs import Collector, Logs
from detlight.training.module import DetectionModule
from detlight.training.saving import save_checkpoints
from detlight.training.step_log import StepLog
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
    def __init__(
        self, trainer: Trainer, model: DetectionModule, data: DetectionData, folder: RunFolder, record: Record
    ) -> None:
        """Joins the trainer and the model."""
        self.trainer, self.model, self.data, self.folder, self.record = trainer, model, data, folder, record
        self.stop_request, self.clock, self.collector = StopRequest(), Clock(), Collector()
        self.step_log = model.step_log = StepLog()
        self.best: float | None = None
        self.logs: Logs | None = None
        self.first_step = trainer.global_step
        self.is_adopted, self.is_finished = self.first_step == 0, False
        self.validated_weights: list[float] = []
        trainer.callbacks.insert(0, self)
        trainer.loggers = [*trainer.loggers, self.collector]

    def open(self) -> None:
        self.logs = Logs(self.trainer, self.folder, self.record, self.stop_request)

    def close(self) -> None:
        logs, self.logs = self.logs, None
        if logs is not None:
            logs.close(self.is_finished)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "seconds": dict(self.clock.seconds), "window": self.step_log.window}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.step_log.window = state_dict["best"], state_dict["window"]
        self.clock.seconds.update(state_dict["seconds"])

    def on_train_start(self, *_: Any) -> None:
        self.saved_at, self.last_row = time.monotonic(), (self.first_step, *self.clock.training)
        self.clock.switch("data")

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, batch_idx: int) -> None:
        self.clock.switch("step")
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self._between_steps()

    def on_train_batch_end(self, *_: Any) -> None:
        self.clock.switch("data")

    def on_train_epoch_end(self, *_: Any) -> None:
        self._check()

    def on_validation_start(self, *_: Any) -> None:
        self._check()
        self.clock.switch("validation")

    def on_validation_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, index: int, *_: Any) -> None:
        if index == 0:
            self.validated_weights = self._weight_sums()

    def on_validation_end(self, *_: Any) -> None:
        self.clock.switch("data")

    def finish(self, diagnose: bool) -> None:
        """Write what a finished run leaves behind. results.json marks it as finished, and pictures come after it."""
        self._check()
        # An early stop may come without a validation, and a callback may change the weights at the very end.
        (is_stale,) = ranks.any_rank(self.model.validation is None or self._weight_sums() != self.validated_weights)
        if is_stale and self.data.val is not None:
            self.trainer.validate(self.model, datamodule=self.data, verbose=False)
        self.clock.switch("other")
        validation, steps = self.model.validation or Validation({}), self.trainer.global_step
        row, collected = self._row(validation), self.collector.take()
        results = (validation.scores.to_json() if validation.scores else {}) | {
            "run_version": RESULTS_VERSION,
            "steps": steps,
            "scored_in": "float32",
            **({"stopped_early": True} if 0 < steps < self.trainer.total_steps else {}),
            "train_seconds": self.clock.training[0],
            "validation_seconds": self.clock.seconds["validation"],
            **({"feature_seconds": self.data.storing_seconds} if self.data.storing_seconds else {}),
            "validation": {name: value for name, value in validation.figures.items() if not name.startswith("A")},
        }

        def write() -> None:
            assert self.logs is not None
            self.logs.write(row, collected)
            self._save(validation, results=results, total_steps=self.trainer.total_steps)
            write_json(self.folder.results, results)
            self.is_finished = True
            self.logs.progress.close()
            if validation.scores:
                print_scores(validation.scores)
                print(f"The detector gave at most {self.model.detector.postprocess.max_detections:,} boxes per image.")
            if "stopped_early" in results:
                print(f"A callback stopped the run early, at step {steps} of {self.trainer.total_steps}.")
            per_class = validation.scores.per_class if validation.scores else {}
            self.logs.send_last(row | collected, per_class, self._draw(validation, diagnose))

        ranks.on_first(write)

    def requested_status(self) -> int | None:
        """The exit status that a request to stop, on any rank, calls for."""
        return self._vote()[0]

    def _vote(self, *flags: bool) -> tuple[Any, ...]:
        request = self.stop_request
        # Each start gets somewhere, however little time it is given.
        is_late = request.is_overdue and self.trainer.global_step > self.first_step
        cancelled, stop, *others = ranks.any_rank(request.cancelled, request.signal is not None or is_late, *flags)
        return CANCELLED if cancelled else UNFINISHED if stop else None, *others

    def _between_steps(self) -> None:
        step = self.trainer.global_step
        validation, self.model.validation = self.model.validation, None
        overdue = time.monotonic() - self.saved_at >= 60 * self.record.config["checkpoint_minutes"]
        status, overdue, collected = self._vote(overdue, bool(self.collector.pending))
        moved = step > self.first_step
        log = moved and (validation is not None or collected or step % self.trainer.log_every_n_steps == 0)
        save = moved and (validation is not None or status is not None or overdue)
        if self.logs is not None:
            self.logs.progress.move_to(step, self.trainer.current_epoch)
        if log or save:
            self._check()
            self.clock.switch("other")
            row = self._row(validation) if log else None

            def write() -> None:
                assert self.logs is not None
                if row is not None:
                    self.logs.wandb.log(row | self.collector.pending)
                    self.logs.write(row, self.collector.pending)
                if save:
                    self._save(validation)

            ranks.on_first(write)
            self.saved_at = time.monotonic() if save else self.saved_at
            self.clock.switch("step")
        self.collector.take()
        if status is not None:
            message = f"Stopped and saved at step {step} of {self.trainer.total_steps}."
            raise Stopped(message, status, self.stop_request.signal)

    def _check(self) -> None:
        """Fetch the losses, and show their means to callbacks such as EarlyStopping and a progress bar."""
        activity = self.clock.activity
        self.clock.switch("step")  # this is where the host catches up with a GPU
        self.step_log.check(self.data.train.files)
        self.clock.switch(activity)
        means = self.step_log.means()
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in means.items()})
        self.trainer.progress_bar_metrics.update({name: means[name] for name in means.keys() & {"train/loss"}})

    def _row(self, validation: Validation | None) -> Row:
        step = self.trainer.global_step
        row: Row = {"step": step, "epoch": -(-step // self.trainer.steps_per_epoch)}
        if self.step_log.window:
            now = step, *self.clock.training
            steps, seconds, waited = (new - old for new, old in zip(now, self.last_row, strict=True))
            row |= {"lr": self.model.last_lr, **self.step_log.means()}
            row |= {"images_per_second": steps * self.data.batch_size / seconds, "data_wait": waited / seconds}
            self.last_row, self.step_log.window = now, []
        return row | {f"val/{name}": value for name, value in (validation.figures if validation else {}).items()}

    def _weight_sums(self) -> list[float]:
        """Of the bits, so that they are the same on any device."""
        weights = (weight.detach().flatten().view(torch.int16) for weight in self.model.parameters())
        return torch.stack([weight.sum() for weight in weights]).tolist()

    def _save(self, validation: Validation | None, **extras: Any) -> None:
        figures = validation.figures if validation else {}
        merit = figures.get("AP", -figures["loss"]) if figures else None
        improved = merit is not None and (self.best is None or merit >= self.best)
        self.best = merit if improved else self.best
        checkpoint = self.trainer.checkpoint() | {"config": self.record.config} | extras
        checkpoint["code"] = {"python": self.record.identity.python, "digests": self.record.identity.contents}
        checkpoint["detlight"]["automatic"] = list(self.record.chosen)
        if validation and validation.scores and validation.scores.best_threshold:
            checkpoint["detlight"]["best_threshold"] = float(validation.scores.best_threshold["score"])

        def commit() -> None:
            if not self.is_adopted:  # only now, so that the folder never describes a run that did not happen
                self.folder.adopt(self.record)
                self.is_adopted = True
            if extras and validation and validation.detections is not None and self.data.val is not None:
                write_coco_results(self.folder.detections, validation.detections, self.data.val)

        save_checkpoints(self.folder, checkpoint, improved or (bool(extras) and self.best is None), commit)

    def _draw(self, validation: Validation, diagnose: bool) -> list[Example]:
        examples: list[Example] = []
        try:
            if self.data.val is not None and validation.detections is not None:
                examples = choose_examples(self.data.val, validation.detections)
                with self.folder.guard().check(self.folder.picture_files()).writing(clear=True):
                    save_pictures(self.folder, examples)
                    if diagnose and validation.scores:
                        save_diagnostics(self.folder.diagnostics, validation.scores)
        except (UserError, OSError) as error:
            print(f"warning: the results are saved, but not all pictures: {error}", file=sys.stderr)
        return examples
