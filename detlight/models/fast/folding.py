"""Finding the frozen norms that the convolution before them can absorb."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

from detlight.models.fast.layers import FastConv2d, Fold, FoldedNorm
from detlight.models.norms import FrozenNorm
from detlight.models.tracing import edges, probe


def fold_norms(backbone: nn.Module) -> list[Fold]:
    places = {child: (parent, name) for parent in backbone.modules() for name, child in parent.named_children()}
    convs = [module for module in places if type(module) is FastConv2d]
    if norms := [module for module in places if type(module) is FrozenNorm]:
        for conv, norm in _pairs(backbone, convs, norms):
            conv.fold = norm.fold = Fold(conv, norm, [places[conv], places[norm]])
            norm.__class__ = FoldedNorm
    return [module.fold for module in places if type(module) is FoldedNorm]


def _pairs(backbone: nn.Module, convs: list[FastConv2d], norms: list[FrozenNorm]) -> list[tuple[Any, Any]]:
    """Each convolution whose output goes to one norm and nowhere else, with that norm."""
    producers: dict[Any, nn.Module] = {}
    sources: dict[nn.Module, Any] = {}
    calls: Counter[nn.Module] = Counter()

    def note_conv(conv: nn.Module, _: Any, output: Tensor) -> None:
        producers[output.grad_fn] = conv
        calls[conv] += 1

    def note_norm(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        sources[norm] = inputs[0].grad_fn
        calls[norm] += 1

    hooks = [conv.register_forward_hook(note_conv) for conv in convs]
    hooks += [norm.register_forward_pre_hook(note_norm) for norm in norms]
    readers = Counter(edges(probe(backbone, backbone)))
    for hook in hooks:
        hook.remove()
    return [
        (producers[node], norm)
        for norm, node in sources.items()
        if node in producers and readers[node] == calls[norm] == calls[producers[node]] == 1
    ]
