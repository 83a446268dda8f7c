"""Checks the built kernels on the machine that is about to use them, in a fraction of a second."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from detlight import ops
from detlight.errors import UserError
from detlight.native import REBUILD
from detlight.ops.convolution.cudnn import finish_

Checks = dict[str, Callable[[], tuple[object, object]]]  # each gives what an op computed, and what it should have
CHANNELS = 344  # reaches every width of vector loop, and the remainder after them
TYPES = torch.float32, torch.float16, torch.bfloat16


def check_ops(device: torch.device | str) -> None:
    """Raise UserError if an op fails on `device`, or disagrees with its CPU twin."""
    for name, problem in diagnose(device):
        if problem:
            raise UserError(f"{name} fails its self-test on {device}: {problem}")


def diagnose(device: torch.device | str) -> Iterator[tuple[str, str | None]]:
    """Each op's name, with its problem or None. The CPU is held to worked examples, and a GPU to the CPU."""
    device = torch.device(device)
    for name, check in (_worked_examples() if device.type == "cpu" else _twins(device)).items():
        try:
            with torch.inference_mode(False):
                torch.testing.assert_close(*check(), check_device=False)
        except AssertionError:
            yield name, f"its result is wrong; {REBUILD}"
        except (RuntimeError, UserError) as error:
            yield name, str(error).partition("\n")[0]
        else:
            yield name, None


def _with_gradient(pool: Callable[[Tensor], Tensor], features: Tensor) -> tuple[Tensor, Tensor]:
    features = features.clone().requires_grad_()
    pooled = pool(features)
    return pooled.detach(), torch.autograd.grad(pooled.sum(), features)[0]


def _worked_examples() -> Checks:
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5], [50, 50, 60, 60]])  # the first two have an IoU of 0.5
    scores, yes = torch.tensor([0.9, 0.8, 0.6]), torch.tensor([[True]])

    def row(*values: float) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).expand(1, CHANNELS, 1, -1)

    def pooled(op: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        return _with_gradient(lambda ramp: op(ramp, [torch.tensor([[0.0, 0, 4, 0]])], (1, 2)), row(0, 1, 2, 3, 4))

    return {
        "NMS": lambda: (ops.nms(boxes, scores, 0.4), torch.tensor([0, 2])),
        "soft-NMS": lambda: (ops.soft_nms(boxes, scores)[1], torch.tensor([0.9, 0.6, 0.8 * math.exp(-0.5)])),
        "variance voting": lambda: (
            ops.variance_voting(boxes, torch.ones(3, 4), torch.tensor([0]), sigma_t=0.25),
            torch.tensor([[0, 0, 10, 10 - 5 / (1 + math.e)]]),
        ),
        "matching": lambda: (ops.match_boxes(boxes, boxes[None, :1], yes, ~yes).iou, torch.tensor([[1, 0.5, 0]])),
        "RoIAlign": lambda: (pooled(ops.roi_align), (row(1, 3), row(0.25, 0.5, 0.5, 0.5, 0.25))),
        "RoIPool": lambda: (pooled(ops.roi_pool), (row(2, 4), row(0, 0, 1, 0, 1))),
    }


def _twins(device: torch.device) -> Checks:
    random = partial(torch.rand, generator=torch.Generator().manual_seed(0))  # leaves the global generator alone
    corners = random(2, 1100, 2) * 100
    boxes, scores = torch.cat([corners, corners + 5 + random(2, 1100, 2) * 40], 2), random(2, 1100)
    targets, kinds = boxes[:, :9] + 1, random(2, 9) > 0.3
    rois = torch.cat([(random(12, 1) * 2).floor(), boxes[0, :12]], 1)
    features, levels = random(2, CHANNELS, 18, 15), torch.arange(12) % 3 - 1

    def pooled(op: Callable[..., Tensor], features: Tensor, rois: Tensor, levels: Tensor) -> list[tuple[Tensor, ...]]:
        def pyramid(fine: Tensor) -> Tensor:
            return op([fine, fine.detach()[..., ::2, ::2]], rois, levels, [1 / 8, 1 / 16], 7)

        return [_with_gradient(pyramid, features.to(dtype)) for dtype in TYPES]

    def finished(maps: Tensor, bias: Tensor) -> list[Tensor]:
        results = [maps.to(dtype, memory_format=torch.channels_last, copy=True) for dtype in TYPES]
        for each in results:
            if maps.is_cuda:
                finish_(each, bias, each.clone(), True)
            else:  # the CPU has no such kernel
                each.copy_((2 * each.float() + bias[:, None, None]).relu())
        return results

    def twins(op: Callable[..., object], *tensors: Tensor) -> Callable[[], tuple[object, object]]:
        return lambda: (op(*(tensor.to(device) for tensor in tensors)), op(*tensors))

    return {
        "NMS": twins(partial(ops.padded_nms, iou_threshold=0.5, top_k=1000), boxes, scores),
        "soft-NMS": twins(partial(ops.padded_soft_nms, top_k=20), boxes, scores),
        "variance voting": twins(ops.padded_variance_voting, boxes, boxes + 1, scores > 0, torch.arange(8).view(2, 4)),
        "matching": twins(ops.match_boxes, boxes, targets, kinds, ~kinds),
        "RoIAlign": twins(partial(pooled, ops.pyramid_roi_align), features, rois, levels),
        "RoIPool": twins(partial(pooled, ops.pyramid_roi_pool), features, rois, levels),
        "bias and ReLU": twins(finished, features, -random(CHANNELS)),
    }
