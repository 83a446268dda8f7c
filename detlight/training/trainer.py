"""Lightning's Trainer, changed where it would not resume exactly. All use of its internals is in this file.

A run's position is one number, the count of optimiser steps. The epoch, the next batch and the learning rate follow
from it, whatever the number of devices was before.
"""

import logging
import math
import warnings
from contextlib import nullcontext
from functools import partial
from inspect import signature
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import disable_possible_user_warnings
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.nn.parallel import DistributedDataParallel

from detlight.config.files import listed
from detlight.errors import UserError
from detlight.precision import tf32
from detlight.training import ranks
from detlight.training.datamodule import DetectionData

HARDWARE_KEYS = ("accelerator", "devices", "num_nodes", "strategy", "plugins")
# Callbacks that change the steps of a run or its optimiser as it goes, and what serves instead.
UNSUPPORTED = {
    callbacks.GradientAccumulationScheduler: "data.batch_size is fixed for a run; stages can each have their own",
    callbacks.StochasticWeightAveraging: "use WeightAveraging, EMAWeightAveraging or model.optimization.ema_decay",
    callbacks.BaseFinetuning: "use stages, with model.frozen in the first",
    callbacks.BatchSizeFinder: "set data.max_images_per_device",
    callbacks.LearningRateFinder: "sweep model.optimization.lr in a study",
    callbacks.Timer: "set trainer.max_time, which saves the run so that it can resume",
}


class Trainer(pl.Trainer):
    """The options of Lightning's Trainer, less those that `fit` sets itself. [Configs](configs.md#trainer) has more."""

    context = (
        *("default_root_dir", "enable_checkpointing", "use_distributed_sampler", "reload_dataloaders_every_n_epochs"),
        *("overfit_batches", "limit_test_batches", "limit_predict_batches", "inference_mode", "barebones"),
        *("enable_autolog_hparams", "model_registry"),
    )
    callbacks: list[pl.Callback]
    log_every_n_steps: int
    steps_per_epoch: int
    total_steps: int
    _val_check_time_interval: float | None
    val_check_interval: Any = None  # Lightning leaves it unset for a duration

    def __init__(
        self,
        *,
        num_sanity_val_steps: int = 0,
        log_every_n_steps: int = 20,
        enable_model_summary: bool = False,
        **options: Any,
    ) -> None:
        _quieten_lightning()
        given = listed(options.get("callbacks"))
        _check(options | {"log_every_n_steps": log_every_n_steps}, given)
        shape = ranks.launched_shape()
        if shape and options["devices"] == "auto":
            options["devices"] = shape[0]
        if shape and options["num_nodes"] == 1:
            options["num_nodes"] = shape[1]
        if options["accelerator"] == "auto":  # the kernels have no other back end
            options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
        options |= {
            "logger": options["logger"] if options["logger"] not in (None, True) else False,
            "enable_checkpointing": any(isinstance(each, callbacks.Checkpoint) for each in given),
            "enable_progress_bar": any(isinstance(each, callbacks.ProgressBar) for each in given),
            "use_distributed_sampler": False,
            "inference_mode": False,
        }
        try:
            limit = callbacks.Timer(options.pop("max_time")).time_remaining()
            self.seconds_allowed = math.inf if limit is None else limit  # for this start; Lightning's would end the run
            super().__init__(
                num_sanity_val_steps=num_sanity_val_steps,
                log_every_n_steps=log_every_n_steps,
                enable_model_summary=enable_model_summary,
                **options,
            )
        except (MisconfigurationException, ValueError, TypeError, ModuleNotFoundError) as error:
            raise UserError(f"trainer: {' '.join(str(error).split())}") from error
        if shape and shape != (self.num_devices, self.num_nodes):
            raise UserError(
                f"the launcher started {shape[0]} processes on each of {shape[1]} nodes, but trainer.devices and"
                f" trainer.num_nodes ask for {self.num_devices} on {self.num_nodes}; leave both keys out"
            )

    @property
    def estimated_stepping_batches(self) -> int:
        return self.total_steps

    def plan(self, data: DetectionData) -> None:
        """Fix the length of the run. Lightning counts some limits in batches; here they count optimiser steps."""
        limit, steps = self.limit_train_batches, data.steps_per_epoch
        self.steps_per_epoch = max(1, min(steps, limit if isinstance(limit, int) else int(limit * steps)))
        self.accumulate_grad_batches = data.passes_needed(ranks.count(), at_least=self.accumulate_grad_batches)
        data.follow(lambda: self.global_step, self.steps_per_epoch, self.accumulate_grad_batches)
        data.limit_validation(self.limit_val_batches)
        self.limit_train_batches, self.limit_val_batches = 1.0, float(data.val is not None)  # the data applies them
        interval = self.val_check_interval
        if isinstance(interval, float):
            interval = max(1, int(interval * self.steps_per_epoch))
        elif isinstance(interval, int) and interval > self.steps_per_epoch:
            self.check_val_every_n_epoch = None  # count across epochs
        if isinstance(interval, int):
            self.val_check_interval = interval * self.accumulate_grad_batches
        limits = ((self.max_epochs or 0) * self.steps_per_epoch, self.max_steps)
        self.total_steps = min(steps for steps in limits if steps > 0)

        self.fit_loop.epoch_loop = _EpochLoop(self, self.min_steps, self.max_steps)
        # Lightning's handlers communicate and save at whatever point a signal lands, and can deadlock.
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        if isinstance(self.strategy, DDPStrategy):  # nearly all buffers are constant, so not worth sending each step
            renamed = "forward_sync_buffers" in signature(DistributedDataParallel).parameters  # in newer torch
            self.strategy._ddp_kwargs.setdefault("forward_sync_buffers" if renamed else "broadcast_buffers", False)
            self.strategy._ddp_kwargs.setdefault("gradient_as_bucket_view", True)
            if type(self.strategy)._setup_model is DDPStrategy._setup_model:
                self.strategy._setup_model = partial(_wrap_in_ddp, self.strategy)  # type: ignore[method-assign]

    def move_to(self, step: int) -> None:
        """Make `fit` go on after `step` finished steps."""
        loop = self.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop._batches_that_stepped = step
        _set(loop.batch_progress.total, step * self.accumulate_grad_batches)
        _set(self.fit_loop.epoch_progress.total, step // self.steps_per_epoch)
        _set(self.fit_loop.epoch_progress.current, step // self.steps_per_epoch)

    def checkpoint(self) -> dict[str, Any]:
        """The state of training, without Lightning's loop counters, which `move_to` replaces."""
        state = self._checkpoint_connector.dump_checkpoint(weights_only=False)
        del state["loops"]
        return state


class _EpochLoop(_TrainingEpochLoop):
    trainer: Trainer

    def reset(self) -> None:
        super().reset()
        done = self.global_step % self.trainer.steps_per_epoch
        _set(self.batch_progress.current, done * self.trainer.accumulate_grad_batches)

    def advance(self, data_fetcher: Any) -> None:
        """One pass. Under mixed precision, the only products left in float32 are those that should be exact."""
        with tf32(True) if self.trainer.precision == "32-true" else nullcontext():
            super().advance(data_fetcher)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Validate only between optimiser steps, and always after the last."""
        if not self.trainer.enable_validation or self._should_accumulate():
            return False
        stops_early = self.trainer.should_stop and self.trainer.fit_loop._can_stop_early
        due = stops_early or self.global_step == self.trainer.total_steps or super()._should_check_val_fx(data_fetcher)
        # Each rank has a clock of its own.
        return due if self.trainer._val_check_time_interval is None else ranks.any_rank(due)[0]

    def _broadcast_sigterm_tensor(self) -> None:
        """Left out: it makes the host wait for the GPU in every step, and hears only the first rank."""


def _wrap_in_ddp(strategy: DDPStrategy, model: torch.nn.Module) -> DistributedDataParallel:
    """Lightning does so on a side stream. Every gradient is then added on that one, and torch warns of the waits."""
    return DistributedDataParallel(model, device_ids=strategy.determine_ddp_device_ids(), **strategy._ddp_kwargs)


def _set(progress: Any, count: int) -> None:
    progress.ready = progress.started = progress.processed = progress.completed = count


def _check(options: dict[str, Any], given: list[pl.Callback]) -> None:
    for name in ("log_every_n_steps", "accumulate_grad_batches", "num_nodes"):
        if options[name] < 1:
            raise UserError(f"trainer.{name} must be at least 1")
    if options["precision"] in ("16-true", "bf16-true"):
        raise UserError(f"trainer.precision {options['precision']} would round the boxes. Did you mean 'bf16-mixed'?")
    for callback in given:
        for advice in (advice for kind, advice in UNSUPPORTED.items() if isinstance(callback, kind)):
            raise UserError(f"trainer.callbacks: {type(callback).__name__} cannot work in a run; {advice}")


def _quieten_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    disable_possible_user_warnings()
    for message in ("GPU available but not used", ".*LeafSpec.* is deprecated"):
        warnings.filterwarnings("ignore", message=message)
    # A 1 x 1 convolution's gradient lies in memory in the same way, whatever the strides of its last two axes.
    warnings.filterwarnings("ignore", message=r"(?s)Grad strides do not match.*grad.sizes\(\) = \[\d+, \d+, 1, 1\]")
