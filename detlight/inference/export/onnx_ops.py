"""The kernels that ONNX has operators for, which runtimes execute much faster than the forms in torch_ops.py."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.onnx.ops import symbolic

from detlight.inference.export import torch_ops
from detlight.inference.export.torch_ops import by_level

OPSET = 18


def roi_align(
    features: Sequence[Tensor], rois: Tensor, levels: Any, scales: Any, rows: int, columns: int, _: bool, *method: Any
) -> Tensor:
    sampling_ratio, aligned = method
    settings = {"output_height": rows, "output_width": columns, "sampling_ratio": sampling_ratio}
    settings["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"

    def pool(level: Tensor, images: Tensor, boxes: Tensor) -> Tensor:
        shape = boxes.shape[0], level.shape[1], rows, columns
        return symbolic("RoiAlign", (level, boxes, images), settings, dtype=level.dtype, shape=shape, version=OPSET)

    return by_level(pool, features, rois, levels, scales)


def roi_pool(
    features: Sequence[Tensor], rois: Tensor, levels: Any, scales: Any, rows: int, columns: int, _: bool
) -> tuple[Tensor, None]:
    def pool(level: Tensor, images: Tensor, boxes: Tensor) -> Tensor:
        inputs = level, torch.cat([images[:, None].float(), boxes], 1)
        shape = boxes.shape[0], level.shape[1], rows, columns
        settings: Any = {"pooled_shape": [rows, columns]}
        return symbolic("MaxRoiPool", inputs, settings, dtype=level.dtype, shape=shape, version=OPSET)

    return by_level(pool, features, rois, levels, scales), None


def padded_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, top_k: int, iou_threshold: float, score_threshold: float
) -> Tensor:
    """Segments are the operator's images, and groups its classes."""
    by_group = scores[:, None]
    if groups is not None:
        first: Any = groups - groups.min()
        by_group = by_group.where(first[..., None, :] == torch.arange(first.max().item() + 1)[:, None], -torch.inf)
    limits = torch.full((1,), top_k), torch.tensor([iou_threshold]), torch.tensor([max(score_threshold, -3e38)])
    boxes = boxes.index_select(2, torch.arange(4))  # OpenVINO must see that this axis has a fixed size
    count = scores.nonzero().shape[0]  # only for a symbol that depends on the data; the file does not compute it
    chosen = symbolic(
        "NonMaxSuppression", (boxes, by_group, *limits), dtype=torch.int64, shape=(count, 3), version=OPSET
    )
    places = chosen[:, 0] * scores.shape[1] + chosen[:, 2]
    kept = torch.full_like(scores, -torch.inf).flatten().scatter(0, places, scores.flatten()[places])
    best, indices = kept.view_as(scores).topk(top_k)
    return indices.where(best > -torch.inf, -1)


def translations() -> dict[Any, Callable[..., Any]]:
    """For ops of torch that its exporter lacks."""
    from onnxscript import opset18 as op

    def stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
        count = op.Shape(values, start=dim, end=dim + 1 or None)
        return op.TopK(values, count, axis=dim, largest=descending)

    def hypot(x: Any, y: Any) -> Any:
        return op.Sqrt(op.Add(op.Mul(x, x), op.Mul(y, y)))

    return {torch.ops.aten.sort.stable: stable_sort, torch.ops.aten.hypot.default: hypot}


OPS = torch_ops.OPS | {op.__name__: op for op in (roi_align, roi_pool, padded_nms)}
