"""What all ops share: declaring a kernel, and the checks that keep it inside its tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from detlight.errors import UserError
from detlight.native import load_kernels

BACKENDS = load_kernels()
MAX_SIZE = 2**30  # kernels count boxes and a map's cells in 32 bits; offsets in memory have 64


def kernel(schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare an op that csrc/bindings implements. The decorated function is its fake kernel; the op replaces it."""
    name, bracket, rest = schema.partition("(")

    def declare(fake: Callable[..., Any]) -> Callable[..., Any]:
        torch.library.define(f"detlight::{name}", bracket + rest, tags=torch.Tag.pt2_compliant_tag)
        torch.library.register_fake(f"detlight::{name}", fake)
        return getattr(torch.ops.detlight, name).default

    return declare


def check_device(tensor: Tensor) -> None:
    if tensor.is_cuda and BACKENDS.cuda_problem:
        raise UserError(BACKENDS.cuda_problem)
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise UserError(f"detlight's kernels run on the CPU and on CUDA, not on {tensor.device}")


def check_boxes(name: str, boxes: Tensor, axes: str, columns: int = 4) -> None:
    """`axes` has one letter for each axis before the coordinates."""
    shape = boxes.shape
    if len(shape) != len(axes) + 1 or shape[-1] != columns:
        raise UserError(f"{name} must have shape [{', '.join(axes)}, {columns}], not {list(shape)}")
    if shape[-2] > MAX_SIZE:
        raise UserError(f"{name} has {shape[-2]:,} rows, and the limit is {MAX_SIZE:,}")
    check_device(boxes)


def checked(
    name: str, tensor: Tensor, shape: tuple[int, ...], like: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """`tensor`, which must have `shape` and be on the device of `like`, as `dtype` or else the type of `like`."""
    if tensor.shape != shape:
        raise UserError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.device != like.device:
        raise UserError(f"{name} is on {tensor.device}, but the other arguments are on {like.device}")
    return constant(tensor, dtype or like.dtype)


def constant(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` as `dtype`, without a gradient."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def box_type(first: Tensor, second: Tensor) -> torch.dtype:
    """Box arithmetic is never done in half precision, where an area overflows."""
    return torch.float64 if torch.float64 in (first.dtype, second.dtype) else torch.float32


def scored_boxes(boxes: Tensor, scores: Tensor, axes: str) -> tuple[Tensor, Tensor]:
    check_boxes("boxes", boxes, axes)
    boxes = constant(boxes, box_type(boxes, scores))
    return boxes, checked("scores", scores, boxes.shape[:-1], boxes)


def check_positive(name: str, value: float, *, or_zero: bool = False) -> None:
    if not (value >= 0 if or_zero else value > 0):
        raise UserError(f"{name} must be {'zero or ' if or_zero else ''}positive, not {value}")


def check_indices(name: str, indices: Tensor, low: int, high: int) -> None:
    """Reads the values, so this waits for a GPU. A compiled graph cannot, and leaves bad indices to the kernel."""
    if torch.compiler.is_compiling() or indices.is_meta or is_fake(indices):
        return
    inside = (indices >= low) & (indices < high)
    if not inside.all():
        raise UserError(f"{name} must be at least {low} and below {high}, not {indices[~inside][0].item():g}")
