"""Float32 matrix products on the CPU, by our own kernel where that is the faster one; csrc/matmul.h says why it can be.

It is used only on AMD's processors, where it was measured. No choice depends on a timing, so runs repeat exactly.
"""

from typing import Any

import torch
from torch import Tensor

from detlight.native import plain_library
from detlight.ops.arguments import BACKENDS, kernel

OWN_KERNEL = BACKENDS.cpu != "baseline" and bool(plain_library().is_amd_processor())
IS_WIDE = BACKENDS.cpu == "avx512"  # on AMD's processors oneDNN uses such vectors, but MKL keeps to AVX2
SPARSE = 0.7  # with a larger share of values that are not zero, skipping the zeros gains nothing


@kernel("allocate(Tensor like, int[] shape, bool channels_last=False) -> Tensor")
def allocate(*_: Any) -> None:
    """`like.new_empty(shape)`, in huge pages."""


@kernel(
    "matmul(Tensor(a!) result, Tensor left, Tensor right, Tensor? bias=None, bool accumulate=False,"
    " Tensor? left_windows=None, Tensor? right_windows=None) -> ()"
)
def matmul(*_: Any) -> None:
    """Writes or adds `left @ right + bias`, for [B, M, K] and [B, K, N]."""


def bmm(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """`left @ right` by the faster kernel. It is added in place to `onto` if that is given."""
    result = allocate(left, [*left.shape[:2], right.shape[2]]) if onto is None else onto
    multiply(result, left, right, accumulate=onto is not None)
    return result


def multiply(
    result: Tensor,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    accumulate: bool = False,
    **windows: Tensor | None,
) -> None:
    """`matmul`, but a plain product of dense factors goes to MKL wherever ours is no faster."""
    if any(each is not None for each in windows.values()) or (OWN_KERNEL and (IS_WIDE or _is_sparse(left))):
        matmul(result, left, right, bias, accumulate, **windows)
    else:
        result.baddbmm_(left, right, beta=int(accumulate))
        if bias is not None:
            result += bias


def _is_sparse(matrices: Tensor) -> bool:
    sample = matrices[:1, :: matrices.shape[1] // 32 | 1, :: matrices.shape[2] // 32 | 1]
    return int(torch.count_nonzero(sample)) < SPARSE * sample.numel()
