"""The CUDA kernel that follows a convolution, and the convolution around it, against plain torch in float64."""

import pytest
import torch
from torch.testing import assert_close

from detlight.ops.convolution.cudnn import CudnnConv2d, finish_


@pytest.fixture(autouse=True)
def only_cuda_kernels(runs_cuda_kernels):
    if not runs_cuda_kernels:
        pytest.skip("the CPU's convolutions have no such kernel")
    torch.manual_seed(0)


def maps(*shape, device, dtype=torch.float32):
    return torch.randn(*shape).to(device, dtype, memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(2, 24, 9, 7), (1, 5, 31, 3), (3, 8, 1, 1), (0, 8, 2, 2)])
@pytest.mark.parametrize(("adds", "relu"), [(False, False), (False, True), (True, True)])
def test_it_rounds_once_and_keeps_nan(device, dtype, shape, adds, relu):
    values, bias = maps(*shape, device=device, dtype=dtype), torch.randn(shape[1], device=device)
    values[:1, 0, 0, 0] = torch.nan
    addend = torch.randn(shape).to(values) if adds else None
    expected = values.float() + bias[:, None, None] + (addend if adds else 0)
    finish_(values, bias, addend, relu)
    assert_close(values, (expected.relu() if relu else expected).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_tensors_that_do_not_fit_are_refused(device):
    values, bias = maps(2, 8, 3, 3, device=device), torch.zeros(8, device=device)
    for arguments in [(values.contiguous(), bias, None), (values, bias[1:], None), (values, bias, values[1:])]:
        with pytest.raises(RuntimeError, match="expected"):
            finish_(*arguments, True)


@pytest.mark.parametrize(("side", "stride", "groups", "scaled"), [(1, 1, 1, True), (3, 2, 1, False), (7, 1, 8, True)])
def test_the_convolution_and_its_gradients(device, side, stride, groups, scaled):
    x, weight = maps(2, 8, 6, 10, device=device), maps(8, 8 // groups, side, side, device=device)
    addend, bias = maps(2, 8, 6 // stride, 10 // stride, device=device), torch.randn(8, device=device)
    scale, gradient = torch.randn(8, 1, 1, 1, device=device) if scaled else None, torch.randn_like(addend)

    def plain(x, weight, bias, addend):
        return (
            torch.conv2d(x, weight * scale if scaled else weight, bias, stride, side // 2, 1, groups) + addend
        ).relu()

    def fused(x, weight, bias, addend):
        return CudnnConv2d.apply(x, weight, stride, side // 2, groups, scale, bias, addend, True)

    def with_gradients(function, dtype):
        inputs = [each.detach().to(dtype).requires_grad_() for each in (x, weight, bias, addend)]
        output = function(*inputs)
        return output, torch.autograd.grad(output, inputs, gradient.to(dtype))

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = with_gradients(fused, torch.float32)
    assert_close(found, with_gradients(plain, torch.float64), check_dtype=False, rtol=1e-4, atol=1e-4)
