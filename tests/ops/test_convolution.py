from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from detlight.ops import convolution
from detlight.ops.convolution import Convolution, Depthwise, Direct, Epilogue, Winograd, conv2d, winograd


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def method(kind):
    """Whatever the op would choose itself."""
    return patch.object(convolution, "choose_method", lambda _, w, *others: kind(len(w), w.shape[-1], *others))


def tiles_of(side):
    return patch.object(winograd, "best_tile", lambda _: side)


# Winograd's transforms magnify rounding about five times with tiles of 4, and twenty times with tiles of 6.
TOLERANCES = {torch.float32: 3e-6, torch.bfloat16: 8e-3}
TILE_TOLERANCES = {4: {torch.float32: 3e-6, torch.bfloat16: 2.5e-2}, 6: {torch.float32: 1e-5}}


def check(kind, shape, outputs, side, geometry, density=1.0, extras=True, layout=torch.channels_last, tile=None):
    for dtype, tolerance in TILE_TOLERANCES.get(tile, TOLERANCES).items():
        torch.manual_seed(0)
        x = (torch.randn(shape) * (torch.rand(shape) < max(density, 0.2))).contiguous(memory_format=layout)
        weight, (stride, padding, groups) = torch.randn(outputs, shape[1] // geometry[2], side, side), geometry
        gradient = torch.randn_like(torch.conv2d(x, weight, None, stride, padding, 1, groups)).to(dtype)
        addend, scale = torch.randn_like(gradient), torch.randn(outputs, 1, 1, 1)
        gradient *= torch.rand_like(gradient[:, :1]) < density
        ours = [each.requires_grad_() for each in (x.to(dtype), weight, torch.randn(outputs), addend)][: 2 + 2 * extras]
        exact = [each.detach().double().requires_grad_() for each in ours]

        with method(kind), tiles_of(tile):
            actual = conv2d(*ours[:2], *geometry, *(Epilogue(scale, *ours[2:], True) if extras else Epilogue()))
            gradients = torch.autograd.grad(actual, ours, gradient)
        expected = passed = torch.conv2d(exact[0], exact[1], None, stride, padding, 1, groups)
        if extras:
            sums = expected * scale[..., 0] + exact[2][:, None, None] + exact[3]
            expected, passed = sums.relu(), sums * (actual > 0)  # rounding may move a sum across zero
        assert actual.is_contiguous(memory_format=torch.channels_last) and actual.dtype == dtype
        assert relative_error(actual, expected) < tolerance
        for got, wanted in zip(gradients, torch.autograd.grad(passed, exact, gradient), strict=True):
            assert relative_error(got, wanted) < tolerance


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("density", [1.0, 0.02, 0.0])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 1), (2, 5, 11, 9, 14), (3, 32, 24, 4, 3), (2, 256, 8, 53, 58)])
@pytest.mark.parametrize("tile", winograd.TILES)
def test_winograd_equals_direct_convolution_in_float64(shape, density, layout, tile):
    images, inputs, outputs, *sides = shape
    check(Winograd, (images, inputs, *sides), outputs, 3, (1, 1, 1), density, density != 1, layout, tile)


def test_only_large_float32_maps_get_the_larger_tile():
    large, small = torch.empty(2, 0, 72, 96), torch.empty(2, 0, 20, 28)
    assert [winograd.best_tile(maps) for maps in (large, large.bfloat16(), small)] == [6, 4, 4]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from([Direct, Direct, Direct, Convolution]),
    st.tuples(st.integers(1, 2), st.sampled_from([32, 128, 288]), st.integers(3, 12), st.integers(3, 12)),
    st.sampled_from([32, 160]),
    st.sampled_from([(1, 1, 0), (1, 2, 0), (1, 1, 1), (2, 2, 0), (3, 1, 0), (3, 1, 1), (3, 2, 1), (3, 3, 2)]),
    st.sampled_from([1.0, 0.2, 0.0]),
    st.booleans(),
)
def test_the_other_methods_equal_it_for_any_geometry(kind, shape, outputs, geometry, density, extras):
    check(kind, shape, outputs, geometry[0], (*geometry[1:], 1), density, extras)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (24, 136), (40, 160), (301, 7)])
def test_a_1x1_filter_takes_any_number_of_channels(inputs, outputs):
    check(Direct, (2, inputs, 9, 7), outputs, 1, (1, 0, 1))


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 40, 41, 15), (3, 147, 5, 3), (1, 16, 20, 7)])
def test_the_depthwise_method_equals_it(shape, extras):
    check(Depthwise, shape, shape[1], 7, (1, 3, shape[1]), extras=extras)


@pytest.mark.parametrize("tile", winograd.TILES)
def test_large_offsets_and_uneven_channels_as_after_a_relu(tile):
    torch.manual_seed(0)
    x = (torch.randn(1, 64, 30, 30) + 3).relu() * (3 * torch.randn(64, 1, 1)).exp()
    weight = torch.randn(32, 64, 3, 3) * (3 * torch.randn(32, 1, 1, 1)).exp()
    with method(Winograd), tiles_of(tile):
        actual = conv2d(x, weight, 1, 1, 1, *Epilogue())
    errors = actual - torch.conv2d(x.double(), weight.double(), padding=1)
    assert (errors.abs() / torch.conv2d(x, weight.abs(), padding=1)).max() < 2e-5


@pytest.mark.parametrize(
    ("trained", "side", "groups"), [((True, False), 3, 1), ((False, True), 1, 1), ((True, True), 7, 32)]
)
def test_passes_opcheck(trained, side, groups):
    x = torch.randn(1, 32, 28, 30, requires_grad=trained[0])
    weight = torch.randn(32, 32 // groups, side, side, requires_grad=trained[1])
    epilogue = torch.randn(32, 1, 1, 1), torch.randn(32), torch.randn_like(x, requires_grad=True), True
    arguments = x, weight, 1, side // 2, groups, *epilogue
    assert set(torch.library.opcheck(conv2d, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("side", "groups"), [(1, 1), (3, 1), (7, 32)])
def test_an_empty_batch_gives_a_zero_gradient(side, groups):
    weight = torch.ones(32, 32 // groups, side, side, requires_grad=True)
    conv2d(torch.ones(0, 32, 5, 5), weight, 1, side // 2, groups, *Epilogue()).sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize("tile", winograd.TILES)
def test_a_nan_gradient_is_not_skipped(tile):
    weight = torch.ones(1, 1, 3, 3, requires_grad=True)
    gradient = torch.zeros(1, 1, 8, 8)
    gradient[0, 0, 7, 7] = torch.nan
    with method(Winograd), tiles_of(tile):
        conv2d(torch.ones(1, 1, 8, 8), weight, 1, 1, 1, *Epilogue()).backward(gradient)
    assert weight.grad.isnan().any()
