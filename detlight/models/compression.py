"""Truncated SVD of the box head's fully connected layers, a test-time speed-up (Girshick, 2015)."""

from collections.abc import Sequence

import torch
from torch import nn

from detlight.errors import UserError
from detlight.models.head import BoxHead
from detlight.models.layers import Linear


@torch.no_grad()
def compress_head(head: BoxHead, ranks: Sequence[int]) -> None:
    """Replace each hidden layer W by two thin ones whose product is its best approximation of that rank."""
    if len(ranks) != len(head.hidden) or min(ranks, default=0) < 1:
        raise UserError(f"SVD needs one positive rank for each of the head's {len(head.hidden)} hidden layers")
    for number, rank in enumerate(ranks):
        layer = head.hidden[number]
        assert isinstance(layer, nn.Linear)
        u, s, vt = torch.linalg.svd(layer.weight, full_matrices=False)
        rank = min(rank, len(s))
        narrow, widen = Linear(layer.in_features, rank, bias=False), Linear(rank, layer.out_features)
        narrow.load_state_dict({"weight": s[:rank, None] * vt[:rank]})
        widen.load_state_dict({"weight": u[:, :rank], "bias": layer.bias})
        head.hidden[number] = nn.Sequential(narrow, widen).to(layer.weight)
