"""The backbone's own short cut: all its norms' scales in one go."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detlight.models.backbone import Backbone
from detlight.models.fast.layers import Fold, scale_and_shift


class FastBackbone(Backbone):
    short_cut_of = Backbone
    folds: list[Fold]

    def body_maps(self, images: Tensor) -> list[Tensor]:
        """The scales are not kept between passes, so they cannot be out of date."""
        if torch.compiler.is_compiling() or not self.folds:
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
    return [scales.split(widths), shifts.split(widths)]
