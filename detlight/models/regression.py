"""Box regression as the RPN and the box head share it: the layers, the coder and the loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from detlight.coders import CODERS
from detlight.errors import UserError
from detlight.geometry import paired_iou
from detlight.losses import BoxLoss, BoxMatch
from detlight.models.report import filled_rows, masked_mean
from detlight.models.targets import Targets
from detlight.structures import PADDING_BOX

LOG_VARIANCE_BOUND = 12.0


class Offsets(NamedTuple):
    deltas: Tensor  # [..., 4]
    log_variances: Tensor | None  # [..., 4]


class BoxRegressor(nn.Module):
    """Predicts K boxes from a feature, one per class or anchor shape. The loss decides the coder and the variance."""

    padding_box: Tensor

    def __init__(self, width: int, count: int, loss: BoxLoss, weights: tuple[float, float], std: float) -> None:
        super().__init__()
        self.loss = loss
        self.coder_name = self.loss.coder or "center"
        if self.coder_name not in CODERS:
            raise UserError(f"{type(self.loss).__name__}.coder must be one of {list(CODERS)}, not {self.coder_name!r}")
        least = max(getattr(inner, "min_coder_weight", 0.0) for inner in loss.modules())
        self.coder = CODERS[self.coder_name]((max(weights[0], least), max(weights[1], least)))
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

    def match(self, features: Tensor, which: Tensor, targets: Targets, angles: Tensor, progress: Tensor) -> BoxMatch:
        """Pair box number `which` of each of [B, S] samples with its target. The positives are the real rows."""
        positive = targets.labels.flatten() > 0
        rows, some = filled_rows(positive), positive.any()

        def filled(values: Tensor, blank: Tensor | float) -> Tensor:
            return values.flatten(0, 1).index_select(0, rows).where(some, blank)  # harmless if there is no positive

        def chosen(offsets: Tensor) -> Tensor:
            return filled(offsets.gather(2, which[..., None, None].expand(-1, -1, 1, 4)).squeeze(2), 0.0)

        offsets = self(features)
        deltas = chosen(offsets.deltas)
        references, boxes = filled(targets.rois.boxes, self.padding_box), filled(targets.boxes, self.padding_box)
        return BoxMatch(
            deltas=deltas,
            target_deltas=self.coder.encode(boxes, references),
            boxes=self.coder.decode(deltas, references),
            target_boxes=boxes,
            log_variances=torch.zeros_like(deltas) if offsets.log_variances is None else chosen(offsets.log_variances),
            angles=angles[rows // which.shape[1]],
            references=references,
            valid=positive,
            labels=filled(targets.labels, 1),
            progress=progress,
        )


def box_metrics(match: BoxMatch) -> dict[str, Tensor]:
    """These do not depend on the choice of loss, so runs can be compared by them."""
    boxes = match.boxes.detach()
    return {
        "box_iou": masked_mean(paired_iou(boxes, match.target_boxes), match.valid),
        "edge_error": masked_mean((boxes - match.target_boxes).abs().mean(-1), match.valid),
    }


def at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def output_layer(inputs: int, outputs: int, std: float) -> nn.Linear:
    """With `std` 0 it draws no random numbers, so adding such a layer changes no other initial weight."""
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs)
    nn.init.zeros_(layer.bias)
    nn.init.normal_(layer.weight, std=std) if std else nn.init.zeros_(layer.weight)
    return layer
