"""Box regression as the RPN and the box head share it: the layers, the coder and the masked loss."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detlight.coders import CODERS
from detlight.errors import UserError
from detlight.geometry import paired_iou
from detlight.losses import BoxLoss, BoxMatch, SmoothL1Loss
from detlight.structures import PADDING_BOX

LOG_VARIANCE_BOUND = 12.0


@dataclass
class LossReport:
    """Scalars from one batch."""

    terms: dict[str, Tensor] = field(default_factory=dict)  # the losses
    counts: dict[str, Tensor] = field(default_factory=dict)  # the number of samples that each term is a mean over
    yardsticks: dict[str, Tensor] = field(default_factory=dict)  # comparable between runs with different losses

    def add(self, name: str, values: Tensor, valid: Tensor) -> None:
        """Add the mean of `values` over the `valid` rows as a term."""
        self.terms[name], self.counts[name] = masked_mean(values, valid), valid.sum()


class Offsets(NamedTuple):
    deltas: Tensor  # [..., 4]
    log_variances: Tensor | None  # [..., 4]


class BoxRegressor(nn.Module):
    """Predicts K boxes from a feature, one a class or anchor shape. The loss decides the coder and the variance."""

    padding_box: Tensor

    def __init__(self, width: int, count: int, loss: BoxLoss | None, weights: tuple[float, float], std: float) -> None:
        super().__init__()
        self.loss = SmoothL1Loss() if loss is None else loss
        self.coder_name = self.loss.coder or "center"
        if self.coder_name not in CODERS:
            raise UserError(f"{type(self.loss).__name__}.coder must be one of {list(CODERS)}, not {self.coder_name!r}")
        self.coder = CODERS[self.coder_name](weights)
        self.deltas = output_layer(width, 4 * count, std)
        self.log_variances = output_layer(width, 4 * count, std=0) if self.loss.needs_variance else None
        self.register_buffer("padding_box", torch.tensor(PADDING_BOX), persistent=False)

    def forward(self, features: Tensor) -> Offsets:
        """[..., width] -> [..., K, 4], in float32 whatever the features' type."""
        deltas = at_least_float32(self.deltas(features)).unflatten(-1, (-1, 4))
        if self.log_variances is None:
            return Offsets(deltas, None)
        raw = at_least_float32(self.log_variances(features)).unflatten(-1, (-1, 4))
        # Unlike a clamp, this bound always leaves a gradient that leads back.
        return Offsets(deltas, raw / (1 + (raw / LOG_VARIANCE_BOUND).square()).sqrt())

    def match(
        self, features: Tensor, which: Tensor, references: Tensor, targets: Tensor, positive: Tensor, angles: Tensor
    ) -> BoxMatch:
        """Pair box number `which` of each of [B, S] samples with its target; other than `positive` ones are blanked."""

        def blanked(rows: Tensor, blank: Tensor | float) -> Tensor:
            return torch.where(positive[..., None], rows, blank).flatten(0, 1)

        def chosen(offsets: Tensor) -> Tensor:
            return blanked(offsets.gather(2, which[..., None, None].expand(-1, -1, 1, 4)).squeeze(2), 0.0)

        offsets = self(features)
        deltas = chosen(offsets.deltas)
        references, targets = blanked(references, self.padding_box), blanked(targets, self.padding_box)
        return BoxMatch(
            deltas=deltas,
            target_deltas=self.coder.encode(targets, references),
            boxes=self.coder.decode(deltas, references),
            target_boxes=targets,
            log_variances=torch.zeros_like(deltas) if offsets.log_variances is None else chosen(offsets.log_variances),
            angles=angles[:, None].expand_as(positive).flatten(),
        )

    def losses(self, match: BoxMatch, positive: Tensor) -> Tensor:
        """[B, S] losses, zero where not `positive`."""
        with torch.autocast(positive.device.type, enabled=False):
            values = self.loss(match)
        if values.shape != match.angles.shape:
            name, shape = type(self.loss).__name__, list(values.shape)
            raise UserError(f"{name} must return one value a row, shape {list(match.angles.shape)}, not {shape}")
        return torch.where(positive, values.view_as(positive), 0)


def box_yardsticks(match: BoxMatch, positive: Tensor) -> dict[str, Tensor]:
    boxes, positive = match.boxes.detach(), positive.flatten()
    return {
        "box_iou": masked_mean(paired_iou(boxes, match.target_boxes), positive),
        "edge_error": masked_mean((boxes - match.target_boxes).abs().mean(-1), positive),
    }


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Zero, and still in the graph, if no row is valid."""
    return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def output_layer(inputs: int, outputs: int, std: float) -> nn.Linear:
    """With `std` 0 it draws no random numbers, so adding such a layer changes no other initial weight."""
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs)
    nn.init.zeros_(layer.bias)
    nn.init.normal_(layer.weight, std=std) if std else nn.init.zeros_(layer.weight)
    return layer
