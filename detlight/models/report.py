"""Calling the parts that only training uses, and collecting what the losses give."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from detlight.errors import UserError
from detlight.losses.base import Match
from detlight.precision import tf32


@dataclass
class LossReport:
    """Scalars from one batch."""

    progress: Tensor  # the share of the run that is done, which the losses are told
    terms: dict[str, Tensor] = field(default_factory=dict)  # the losses
    counts: dict[str, Tensor] = field(default_factory=dict)  # the number of samples that each term is a mean over
    metrics: dict[str, Tensor] = field(default_factory=dict)  # logged, but not trained on

    def add(self, name: str, values: Tensor, valid: Tensor, samples: Tensor | None = None) -> None:
        """Add a term: the sum of the `valid` rows of `values`, divided by their number or by that of the `samples`."""
        self.counts[name] = (valid if samples is None else samples).sum()
        self.terms[name] = torch.where(valid, values, 0).sum() / self.counts[name].clamp(min=1)

    def add_loss(self, name: str, loss: nn.Module, match: Match, samples: Tensor) -> None:
        """Add the sum of `loss` over the real rows of `match`, divided by the number of `samples` (a mask)."""
        with torch.autocast(samples.device.type, enabled=False), tf32(False):
            values = call_guarded(loss, match.valid, match)
        if values.shape != match.valid.shape:
            kind, shape = type(loss).__name__, list(values.shape)
            raise UserError(f"{kind} must return one value per row, shape {list(match.valid.shape)}, not {shape}")
        self.add(name, values, match.valid, samples)
        for key, value in match.logged.items():
            self.metrics[f"{name}_{key}"] = value.where(match.valid.any(), torch.nan)  # which no average counts


def call_guarded(part: nn.Module, valid: Tensor, *arguments: Any) -> Any:
    """Call `part`. Its buffers, such as a running mean, change only in training and only if some row is `valid`."""
    buffers = dict(part.named_buffers())
    if not buffers:
        return part(*arguments)
    copies = {name: buffer.clone() for name, buffer in buffers.items()}
    result = torch.func.functional_call(part, copies, arguments)
    if part.training:
        for name, buffer in buffers.items():
            buffer.copy_(copies[name].detach().where(valid.any(), buffer))
    return result


def filled_rows(valid: Tensor) -> Tensor:
    """[N] indices that keep each `valid` row in its place, and spread repeats of them evenly over the other rows."""
    rows, seen = torch.arange(len(valid), device=valid.device), valid.cumsum(0)
    real = seen[-1]
    repeated = (rows - seen) * real // (len(valid) - real).clamp(min=1)
    return torch.where(valid, rows, torch.searchsorted(seen[:-1], repeated, right=True))


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Zero if no row is valid."""
    return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)
