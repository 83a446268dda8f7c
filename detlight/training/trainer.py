"""Lightning's Trainer, changed where it would not resume exactly. All use of its internals is in this file.

A run's position is one number, the count of optimiser steps. The epoch, the next batch and the learning rate follow
from it, whatever the number of devices was before.
"""

from inspect import signature
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel


class Trainer(pl.Trainer):
    callbacks: list[pl.Callback]
    log_every_n_steps: int
    steps_per_epoch: int
    total_steps: int

    def plan(self, steps_per_epoch: int, accumulation: int) -> None:
        """Fix the length of the run. Lightning counts some limits in batches; here they count optimiser steps."""
        limit = self.limit_train_batches
        self.steps_per_epoch = max(
            1, min(steps_per_epoch, limit if isinstance(limit, int) else int(limit * steps_per_epoch))
        )
        self.limit_train_batches = 1.0  # the loader applies it
        self.accumulate_grad_batches = accumulation
        interval = self.val_check_interval
        if isinstance(interval, float):
            interval = max(1, int(interval * self.steps_per_epoch))
        elif isinstance(interval, int) and interval > self.steps_per_epoch:
            self.check_val_every_n_epoch = None  # count across epochs
        if isinstance(interval, int):
            self.val_check_interval = interval * accumulation
        limits = ((self.max_epochs or 0) * self.steps_per_epoch, self.max_steps)
        self.total_steps = min(steps for steps in limits if steps > 0)

        self.fit_loop.epoch_loop = _EpochLoop(self, self.min_steps, self.max_steps)
        # Lightning's handlers communicate and save at whatever point a signal lands, and can deadlock.
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        if isinstance(self.strategy, DDPStrategy):  # nearly all buffers are constant, so not worth sending each step
            renamed = "forward_sync_buffers" in signature(DistributedDataParallel).parameters  # in newer torch
            self.strategy._ddp_kwargs.setdefault("forward_sync_buffers" if renamed else "broadcast_buffers", False)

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

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Validate only between optimiser steps, and always after the last."""
        if not self.trainer.enable_validation or self._should_accumulate():
            return False
        stops_early = self.trainer.should_stop and self.trainer.fit_loop._can_stop_early
        return stops_early or self.global_step == self.trainer.total_steps or super()._should_check_val_fx(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """Left out: it makes the host wait for the GPU in every step, and hears only the first rank."""


def _set(progress: Any, count: int) -> None:
    progress.ready = progress.started = progress.processed = progress.completed = count
