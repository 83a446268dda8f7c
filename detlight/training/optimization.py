"""The optimiser, its learning-rate schedule and the moving average of the weights."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from detlight.errors import UserError


@dataclass(frozen=True)
class Optimization:
    """The defaults are the usual 1x recipe for 16 images a step."""

    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: float = 0.02
    momentum: float = 0.9  # AdamW's first beta
    weight_decay: float = 1e-4
    backbone_lr_factor: float = 1.0  # for the pretrained layers; the pyramid on top of them is new
    warmup_steps: int = 500  # at most a third of the run
    schedule: Literal["step", "cosine"] = "step"
    milestones: tuple[float, ...] = (2 / 3, 8 / 9)  # fractions of the run at which `step` multiplies by gamma
    gamma: float = 0.1
    ema_decay: float | None = None  # validate and predict with a moving average of the weights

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
                raise UserError(f"model.optimization.{rule}")

    def build(self, new: list[nn.Parameter], pretrained: list[nn.Parameter]) -> torch.optim.Optimizer:
        groups = [{"params": new, "lr_factor": 1.0}, {"params": pretrained, "lr_factor": self.backbone_lr_factor}]
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, self.lr, self.momentum, weight_decay=self.weight_decay, fused=True)
        return torch.optim.AdamW(groups, self.lr, (self.momentum, 0.999), weight_decay=self.weight_decay, fused=True)

    def lr_at(self, step: int, total_steps: int) -> float:
        """The rate for the step that follows `step` finished ones. Having no state, it resumes exactly."""
        warmup = min(1.0, (step + 1) / max(1, min(self.warmup_steps, total_steps // 3)))
        if self.schedule == "cosine":
            return self.lr * warmup * (1 + math.cos(math.pi * step / total_steps)) / 2
        return self.lr * warmup * self.gamma ** sum(step >= round(at * total_steps) for at in self.milestones)


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Move `average` towards the trainable weights of `model`; faster at first, to forget the initial weights."""
    pairs = [pair for pair in zip(average.parameters(), model.parameters(), strict=True) if pair[1].requires_grad]
    averaged, current = zip(*pairs, strict=True)
    torch._foreach_lerp_(averaged, current, 1 - min(decay, (1 + step) / (10 + step)))
