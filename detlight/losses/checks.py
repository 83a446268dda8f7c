"""Catching a user's box loss that would train without complaint, and not do what its config says."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from detlight.coders import CODERS
from detlight.errors import UserError
from detlight.losses.base import BoxLoss, BoxMatch
from detlight.losses.state import state_kept


@torch.inference_mode(False)
def check_box_losses(detector: nn.Module) -> None:
    """Try copies of each of the user's box losses on a few boxes, both close to their targets and far off."""
    device = next(detector.parameters()).device
    for loss in detector.modules():
        if isinstance(loss, BoxLoss) and not type(loss).__module__.startswith("detlight."):
            with device:
                match = _trial(loss)
            _check(loss, match)


def _check(loss: BoxLoss, match: BoxMatch) -> None:
    name, values = type(loss).__name__, _values(deepcopy(loss), match)
    inputs = match.deltas, match.log_variances
    for_boxes, for_variances = (
        torch.autograd.grad(values.sum(), inputs, allow_unused=True) if values.requires_grad else (None, None)
    )
    if for_boxes is None and for_variances is None:
        raise UserError(f"{name} has no gradient, so it would teach nothing: compute it from `match` with torch")
    if for_variances is not None and not loss.needs_variance:
        raise UserError(f"{name} uses match.log_variances, which stay zero unless it sets needs_variance = True")
    used = deepcopy(loss)
    with state_kept(used):
        _values(used, match)
    for buffer, start in zip(used.buffers(), loss.buffers(), strict=False):
        buffer.data = start.clone()
    if not torch.allclose(values, _values(used, match), rtol=0, atol=0, equal_nan=True):
        reason = "which validation would change and a resumed run would lose"
        raise UserError(f"{name} keeps a state, {reason}: store it in a buffer or in an attribute of self")
    if isinstance(weight := getattr(loss, "weight", None), int | float) and weight != 1 and not _hands_on(loss):
        heavier = deepcopy(loss)
        heavier.weight = weight + 1
        if values.any() and torch.equal(values, _values(heavier, match)):
            raise UserError(f"{name} ignores its weight of {weight}: multiply what it returns by self.weight")


def _hands_on(loss: BoxLoss) -> bool:
    """Whether it gave its weight to a loss inside it."""
    return any(isinstance(inner, BoxLoss) and inner.weight == loss.weight for inner in loss.children())


def _trial(loss: BoxLoss) -> BoxMatch:
    coder = CODERS.get(loss.coder or "center", CODERS["center"])((10.0, 5.0))
    targets = torch.tensor([[10.0, 20, 50, 80]]).repeat(3, 1)
    references = targets + torch.tensor([[1.0, -2, 3, 1], [-6, 8, 4, 9], [25, 30, 40, 20]])
    deltas, log_variances = torch.full((3, 4), 0.1, requires_grad=True), torch.zeros(3, 4, requires_grad=True)
    boxes, target_deltas = coder.decode(deltas, references), coder.encode(targets, references)
    rest: dict[str, Any] = {
        "labels": torch.tensor([1, 1, 1]),
        "valid": torch.ones(3) > 0,
        "progress": torch.tensor(0.5),
    }
    return BoxMatch(deltas, target_deltas, boxes, targets, log_variances, torch.zeros(3), references, **rest)


def _values(loss: BoxLoss, match: BoxMatch) -> Tensor:
    with torch.random.fork_rng(devices=[match.deltas.device] if match.deltas.is_cuda else []):
        return loss.train()(match)
