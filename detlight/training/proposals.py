"""Stored proposals for a detector without an RPN. The first rank computes what is missing; then all ranks read it."""

from pathlib import Path

import torch

from detlight.annotations import Annotations
from detlight.data.proposals import Proposals, cached_selective_search
from detlight.data.selective_search import SelectiveSearch
from detlight.inference.datasets import propose_data_set
from detlight.inference.predictor import load
from detlight.training import ranks


def find_proposals(
    source: SelectiveSearch | str, annotations: Annotations, cache: Path, device: torch.device
) -> Proposals:
    """From selective search, from the RPN of a `.ckpt` file (kept in `cache`), or from a file that `propose` wrote."""
    if isinstance(source, SelectiveSearch):
        return ranks.on_first(lambda: cached_selective_search(annotations, source))
    if Path(source).suffix != ".ckpt":
        return ranks.on_first(lambda: Proposals.load(Path(source), annotations))

    def from_rpn() -> Proposals:
        if not cache.exists():
            propose_data_set(load(source, device), annotations).save(cache, annotations)
        return Proposals.load(cache, annotations)

    return ranks.on_first(from_rpn)
