import pytest
import torch
from torch.nn.functional import conv2d

from detlight.ops.winograd import winograd_conv2d


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("density", [1.0, 0.02, 0.0])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 1), (2, 5, 11, 9, 14), (3, 32, 24, 4, 3), (2, 256, 16, 61, 70)])
def test_equals_direct_convolution_in_float64(shape, density, layout):
    torch.manual_seed(0)
    images, inputs, outputs, height, width = shape
    x = torch.randn(images, inputs, height, width).contiguous(memory_format=layout)
    arguments = [t.requires_grad_() for t in (x, torch.randn(outputs, inputs, 3, 3), torch.randn(outputs))]
    exact = [t.detach().double().requires_grad_() for t in arguments]
    gradient = torch.randn(images, outputs, height, width) * (torch.rand(images, 1, height, width) < density)
    actual, expected = winograd_conv2d(*arguments), conv2d(*exact, padding=1)
    actual.backward(gradient)
    expected.backward(gradient.double())
    assert relative_error(actual, expected) < 3e-6
    for ours, reference in zip(arguments, exact, strict=True):
        assert relative_error(ours.grad, reference.grad) < 3e-6


def test_large_offsets_and_uneven_channels_as_after_a_relu():
    torch.manual_seed(0)
    x = (torch.randn(1, 64, 30, 30) + 3).relu() * (3 * torch.randn(64, 1, 1)).exp()
    weight = torch.randn(32, 64, 3, 3) * (3 * torch.randn(32, 1, 1, 1)).exp()
    errors = winograd_conv2d(x, weight, None) - conv2d(x.double(), weight.double(), padding=1)
    assert (errors.abs() / conv2d(x, weight.abs(), padding=1)).max() < 2e-5


@pytest.mark.parametrize("trained", [(True, False), (False, True), (True, True)])
def test_passes_opcheck(trained):
    x, weight = torch.randn(1, 3, 5, 6, requires_grad=trained[0]), torch.randn(2, 3, 3, 3, requires_grad=trained[1])
    assert set(torch.library.opcheck(winograd_conv2d, (x, weight, None)).values()) == {"SUCCESS"}


def test_a_nan_gradient_is_not_skipped():
    weight = torch.ones(1, 1, 3, 3, requires_grad=True)
    gradient = torch.zeros(1, 1, 8, 8)
    gradient[0, 0, 7, 7] = torch.nan
    winograd_conv2d(torch.ones(1, 1, 8, 8), weight, None).backward(gradient)
    assert weight.grad.isnan().any()
