"""Truncated SVD of the box head's fully connected layers, a test-time speed-up (Girshick, 2015)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from detlight.errors import UserError
from detlight.models.towers import ConvFCTower


@torch.no_grad()
def compress_head(head: nn.Module, ranks: Sequence[int]) -> None:
    """Replace each hidden layer W by two thin ones whose product is its best approximation of that rank."""
    towers = [module for module in head.modules() if isinstance(module, ConvFCTower)]
    count = len(towers[0].hidden) if towers else 0
    if len(ranks) != count or min(ranks, default=0) < 1:
        raise UserError(f"SVD needs one positive rank for each of the head's {count} hidden layers")
    for tower in towers:
        tower.hidden = nn.ModuleList(map(_factorized, tower.hidden, ranks))


def _factorized(layer: Any, rank: int) -> nn.Module:
    u, s, vt = torch.linalg.svd(layer.weight, full_matrices=False)
    rank = min(rank, len(s))
    narrow, widen = nn.Linear(layer.in_features, rank, bias=False), nn.Linear(rank, layer.out_features)
    narrow.load_state_dict({"weight": s[:rank, None] * vt[:rank]})
    widen.load_state_dict({"weight": u[:, :rank], "bias": layer.bias})
    return nn.Sequential(narrow, widen).to(layer.weight)
