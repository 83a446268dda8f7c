"""The optimiser, its learning-rate schedule and the moving average of the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from detlight.config.build import build
from detlight.config.classes import Choice
from detlight.errors import UserError

KEY = "model.optimization"


@dataclass(frozen=True)
class Optimization:
    """The defaults are the usual 1x recipe for 16 images a step.

    Args:
        optimizer: `sgd`, `adamw`, or any torch optimiser, which is given `lr`, `momentum` and `weight_decay`.
        lr: The learning rate after the warm-up.
        momentum: For `adamw`, the first beta.
        weight_decay: Of all trained weights.
        decay_norms_and_biases: False exempts these, and all other one-dimensional parameters, from weight decay.
        backbone_lr_factor: Scales the rate of the timm model, but not of the neck on it.
        warmup_steps: Linear, and at most a third of the run. It multiplies any schedule.
        schedule: `step`, `cosine`, or any torch scheduler, which counts optimiser steps and is given `total_steps`.
        milestones: At these fractions of the run, `step` multiplies the rate by `gamma`.
        gamma: See `milestones`.
        ema_decay: Keep a moving average of the weights, and use it for validation, results and prediction.
    """

    optimizer: Literal["sgd", "adamw"] | Choice[Optimizer] = "sgd"
    lr: float = 0.02
    momentum: float = 0.9
    weight_decay: float = 1e-4
    decay_norms_and_biases: bool = True
    backbone_lr_factor: float = 1.0
    warmup_steps: int = 500
    schedule: Literal["step", "cosine"] | Choice[LRScheduler] = "step"
    milestones: tuple[float, ...] = (2 / 3, 8 / 9)
    gamma: float = 0.1
    ema_decay: float | None = None

    def __post_init__(self) -> None:
        rules = {
            "lr must be above 0": self.lr > 0,
            "momentum must be at least 0 and below 1": 0 <= self.momentum < 1,
            "weight_decay must not be negative": self.weight_decay >= 0,
            "backbone_lr_factor must not be negative": self.backbone_lr_factor >= 0,
            "warmup_steps must not be negative": self.warmup_steps >= 0,
            "milestones are fractions of the run, between 0 and 1": all(0 < at < 1 for at in self.milestones),
            "gamma must be above 0": self.gamma > 0,
            "ema_decay must be between 0 and 1, or null": self.ema_decay is None or 0 < self.ema_decay < 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise UserError(f"{KEY}.{rule}")

    def build_optimizer(self, new: list[nn.Parameter], pretrained: list[nn.Parameter]) -> Optimizer:
        groups: list[dict] = [
            {"params": new, "lr_factor": 1.0, "name": "new"},
            {"params": pretrained, "lr_factor": self.backbone_lr_factor, "name": "backbone"},
        ]
        for group in [] if self.decay_norms_and_biases else list(groups):
            exempt = [weight for weight in group["params"] if weight.ndim < 2]
            groups.append(group | {"params": exempt, "weight_decay": 0.0, "name": f"{group['name']}, no decay"})
            group["params"] = [weight for weight in group["params"] if weight.ndim >= 2]
        stock = {
            "sgd": {"class_path": SGD, "fused": True},
            "adamw": {"class_path": AdamW, "fused": True, "betas": [self.momentum, 0.999]},
        }
        choice = stock.get(str(self.optimizer), self.optimizer)
        shared = {"lr": self.lr, "momentum": self.momentum, "weight_decay": self.weight_decay}
        optimizer = build(Optimizer, choice, f"{KEY}.optimizer", params=groups, **shared)
        # Fused SGD fills its momentum in the first step. If a loss scaler skips that step, it stays uninitialised.
        for group in optimizer.param_groups if isinstance(optimizer, SGD) else ():
            for weight in group["params"] if group["fused"] and group["momentum"] else ():
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return optimizer

    def rates(self, optimizer: Optimizer, total_steps: int) -> Callable[[int], float]:
        """The rate for the step that follows so many finished ones. Having no state, it resumes exactly."""
        table = None if self.schedule in ("step", "cosine") else self._tabulate(optimizer, total_steps)
        return partial(self._rate, total_steps, table)

    def _rate(self, total_steps: int, table: list[float] | None, step: int) -> float:
        warmup = min(1.0, (step + 1) / max(1, min(self.warmup_steps, total_steps // 3)))
        if table is not None:
            return warmup * table[min(step, total_steps - 1)]
        if self.schedule == "cosine":
            return self.lr * warmup * (1 + math.cos(math.pi * step / total_steps)) / 2
        return self.lr * warmup * self.gamma ** sum(step >= round(at * total_steps) for at in self.milestones)

    def _tabulate(self, optimizer: Optimizer, total_steps: int) -> list[float]:
        """Run a torch scheduler from start to end, on an optimiser that has nothing to train."""
        stand_in = SGD([optimizer.defaults | {"params": [torch.zeros(0)], "lr": self.lr}])
        stand_in.defaults, (group,) = optimizer.defaults, stand_in.param_groups
        scheduler = build(LRScheduler, self.schedule, f"{KEY}.schedule", optimizer=stand_in, total_steps=total_steps)
        if isinstance(scheduler, ReduceLROnPlateau):
            raise UserError(f"{KEY}.schedule: the rate must follow from the step alone, and not from a metric")
        table = []
        for step in range(total_steps):
            if any(group[name] != value for name, value in optimizer.defaults.items() if name != "lr"):
                raise UserError(f"{KEY}.schedule may change only the learning rate; try cycle_momentum: false")
            table.append(float(group["lr"]))
            stand_in.step()
            if step + 1 < total_steps:
                scheduler.step()
        return table


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Move `average` towards the trainable weights of `model`; faster at first, to forget the initial weights."""
    pairs = [pair for pair in zip(average.parameters(), model.parameters(), strict=True) if pair[1].requires_grad]
    averaged, current = zip(*pairs, strict=True)
    torch._foreach_lerp_(averaged, current, 1 - min(decay, (1 + step) / (10 + step)))
