"""Matrix products on the CPU, by our own kernel where that is the faster one; csrc/matmul.h says why it can be.

It is used only on AMD's processors, where it was measured. No choice depends on a timing, so runs repeat exactly.
"""

from typing import Any

import torch
from torch import Tensor

from detlight.native import plain_library
from detlight.ops.arguments import BACKENDS, kernel

OWN_KERNEL = BACKENDS.cpu != "baseline" and bool(plain_library().is_amd_processor())
WINDOW_CHANNELS = 32  # as in csrc/matmul.h
EPILOGUE = "Tensor? scale=None, Tensor? bias=None, Tensor? addend=None, bool relu=False"  # see csrc/maps.h


@kernel("allocate(Tensor like, int[] shape, bool channels_last=False) -> Tensor")
def allocate(*_: Any) -> None:
    """`like.new_empty(shape)`, in huge pages."""


@kernel(
    f"matmul(Tensor(a!) result, Tensor left, Tensor right, {EPILOGUE},"
    " Tensor? left_windows=None, Tensor? right_windows=None) -> ()"
)
def matmul(*_: Any) -> None:
    """Writes `left @ right`, for [B, M, K] and [B, K, N]. Each is float32 or bf16, with dense rows or columns."""


def bmm(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` by the faster kernel."""
    result = allocate(left, [*left.shape[:2], right.shape[2]])
    if OWN_KERNEL:
        matmul(result, left, right)
        return result
    return torch.bmm(left, right, out=result)


def add_bmm(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right` in float32, in place if there is a total yet."""
    result = left.new_empty(*left.shape[:2], right.shape[2], dtype=torch.float32) if total is None else total
    if OWN_KERNEL:
        matmul(result, left, right, addend=total)
    elif left.dtype == result.dtype:
        result.baddbmm_(left, right, beta=int(total is not None))
    else:
        (result.copy_ if total is None else result.add_)(left @ right)
    return result
