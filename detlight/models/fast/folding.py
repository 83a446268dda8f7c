"""Finding the frozen norms that the convolution before them can absorb."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detlight.models.backbone import Backbone
from detlight.models.fast.layers import FastConv2d, Fold, FoldedNorm, gpu_autocast_type, scale_and_shift
from detlight.models.norms import FrozenNorm
from detlight.models.tracing import edges, probe


class _FoldingBackbone(Backbone):
    """Computes the scales of all its norms in one go. Nothing is kept between passes, so nothing can be out of date."""

    short_cut_of = Backbone
    folds: list[Fold]

    def body_maps(self, images: Tensor) -> list[Tensor]:
        if torch.compiler.is_compiling():
            return super().body_maps(images)
        eps = self.folds[0].norm.eps
        folds = [fold for fold in self.folds if fold.holds() and fold.norm.eps == eps]
        try:
            for fold, *ready in zip(folds, *_scales_and_shifts(folds, eps), strict=True):
                fold.ready = ready
            return super().body_maps(images)
        finally:
            for fold in folds:
                fold.ready = ()


def _scales_and_shifts(folds: list[Fold], eps: float) -> list[Sequence[Tensor]]:
    if not folds:
        return []
    columns = zip(*(fold.norm.tensors() for fold in folds), strict=True)
    widths = [fold.norm.weight.shape[0] for fold in folds]
    scales, shifts = scale_and_shift(map(torch.cat, columns), eps)
    return [scales.split(widths), shifts.to(gpu_autocast_type(shifts) or shifts.dtype).split(widths)]


def fold_norms(backbone: nn.Module) -> None:
    places = {child: (parent, name) for parent in backbone.modules() for name, child in parent.named_children()}
    convs = [module for module in places if type(module) is FastConv2d]
    if norms := [module for module in places if type(module) is FrozenNorm]:
        for conv, norm in _pairs(backbone, convs, norms):
            conv.fold = norm.fold = Fold(conv, norm, [places[conv], places[norm]])
            norm.__class__ = FoldedNorm
    folds = [module.fold for module in places if type(module) is FoldedNorm]
    if folds and type(backbone) is Backbone:
        backbone.__class__ = _FoldingBackbone
        vars(backbone)["folds"] = folds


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
