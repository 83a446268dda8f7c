"""Float32 matrix products on the CPU, by our own kernel where that is the faster one.

torch multiplies with Intel's MKL, which does not use its fast kernels on AMD's processors. Everywhere else,
`matmul_pays` says no.
"""

from typing import Any

import torch
from torch import Tensor

from detlight.native import plain_library
from detlight.ops.arguments import BACKENDS, kernel

OWN_KERNEL = BACKENDS.cpu != "baseline" and bool(plain_library().is_amd_processor())


@kernel("matmul(Tensor left, Tensor right, Tensor? bias) -> Tensor")
def _matmul(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return left.new_empty(*left.shape[:2], right.shape[2])


@kernel("add_matmul(Tensor(a!) result, Tensor left, Tensor right) -> ()")
def _add_matmul(*_: Any) -> None:
    return None


def is_cpu_float32(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def matmul_pays(x: Tensor, weight: Tensor) -> bool:
    return OWN_KERNEL and is_cpu_float32(x, weight)


def bmm(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """`left @ right` for [B, M, K] and [B, K, N], added in place to `onto` if that is given."""
    if not matmul_pays(left, right):
        return left.bmm(right) if onto is None else onto.baddbmm_(left, right)
    if onto is None:
        return _matmul(left, right, None)
    _add_matmul(onto, left, right)
    return onto


@torch.library.custom_op("detlight::mix_channels", mutates_args=(), device_types="cpu")
def mix_channels(x: Tensor, weight: Tensor, bias: Tensor | None, axis: int) -> Tensor:
    """A linear layer along `axis`. On channels-last maps, that is a 1x1 convolution without any copy.

    It is one op, since autograd would copy whole maps for each in-place change to a mere view of the product.
    """
    return _mixed(x, weight, bias, axis)


def _mixed(x: Tensor, weight: Tensor, bias: Tensor | None, axis: int) -> Tensor:
    rows = _matmul(_rows(x, axis), weight.mT[None], bias)
    return rows.view(*x.movedim(axis, -1).shape[:-1], len(weight)).movedim(-1, axis).detach()


def _rows(x: Tensor, axis: int) -> Tensor:
    return x.movedim(axis, -1).flatten(0, -2)[None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.axis = inputs[3]


def _differentiate(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), axis = context.saved_tensors, context.axis
    for_x, for_weight, for_bias, _ = context.needs_input_grad
    rows = _rows(gradient, axis)
    return (
        _mixed(gradient, weight.mT, None, axis) if for_x else None,
        _matmul(rows.mT, _rows(x, axis), None)[0] if for_weight else None,
        rows.sum((0, 1)) if for_bias else None,
        None,
    )


mix_channels.register_fake(_mixed)
mix_channels.register_autograd(_differentiate, setup_context=_remember)
