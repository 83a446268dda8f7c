"""Calling the parts that only training uses, and collecting what the losses give."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from detlight.errors import UserError
from detlight.losses.base import Match


@dataclass
class LossReport:
    """Scalars from one batch."""

    progress: Tensor  # the share of the run that is done, which the losses are told
    terms: dict[str, Tensor] = field(default_factory=dict)  # the losses
    counts: dict[str, Tensor] = field(default_factory=dict)  # the number of samples that each term is a mean over
    metrics: dict[str, Tensor] = field(default_factory=dict)  # logged, but not trained on

    def add(self, name: str, values: Tensor, valid: Tensor) -> None:
        """Add the mean of `values` over the `valid` rows as a term."""
        self.terms[name], self.counts[name] = masked_mean(values, valid), valid.sum()

    def add_loss(self, name: str, loss: nn.Module, match: Match, samples: Tensor) -> None:
        """Add the sum of `loss` over the real rows of `match`, divided by the number of `samples` (a mask)."""
        with torch.autocast(samples.device.type, enabled=False):
            values = loss(match)
        if values.shape != match.valid.shape:
            kind, shape = type(loss).__name__, list(values.shape)
            raise UserError(f"{kind} must return one value per row, shape {list(match.valid.shape)}, not {shape}")
        self.add(name, torch.where(match.valid, values, 0), samples.flatten())
        self.metrics.update({f"{name}_{key}": value for key, value in match.logged.items()})


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Zero, and still in the graph, if no row is valid."""
    return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)
