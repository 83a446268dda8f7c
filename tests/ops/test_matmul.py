import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from detlight.ops import matmul

SIZES = st.sampled_from([0, 1, 5, 12, 33, 97, 256, 300])


@pytest.fixture(autouse=True, scope="module")
def own_kernel_on_any_processor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "OWN_KERNEL", True)
        yield


def whole_numbers(*shape, layout="dense"):
    """Their products and sums are exact in float32."""
    if layout == "transposed":
        return whole_numbers(shape[0], shape[2], shape[1]).mT
    if layout == "strided":
        return whole_numbers(shape[0], 2 * shape[1], 3 * shape[2])[:, ::2, ::3]
    return torch.randint(-8, 9, shape).float()


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    st.integers(0, 3), SIZES | st.just(1100), SIZES, SIZES, *[st.sampled_from(["dense", "transposed", "strided"])] * 2
)
def test_equals_torch_for_any_shape_and_layout(batch, rows, depth, columns, left_layout, right_layout):
    left, right = (
        whole_numbers(batch, rows, depth, layout=left_layout),
        whole_numbers(batch, depth, columns, layout=right_layout),
    )
    product = matmul.bmm(left, right)
    assert torch.equal(product, left @ right)
    assert torch.equal(matmul.bmm(left, right, onto=product), 2 * (left @ right))


def test_real_numbers_of_very_different_sizes_lose_only_rounding():
    torch.manual_seed(0)
    left, right = (torch.randn(shape) * (4 * torch.randn(shape)).exp() for shape in ((2, 70, 900), (2, 900, 40)))
    errors = matmul.bmm(left, right) - left.double() @ right.double()
    assert (errors.abs() / (left.abs() @ right.abs())).max() < 3e-6


def test_a_row_does_not_depend_on_the_others_or_on_threads():
    left, right = torch.randn(1, 200, 700), torch.randn(1, 700, 50)
    alone, threads = matmul.bmm(left[:, 150:151], right), torch.get_num_threads()
    torch.set_num_threads(3)
    together = matmul.bmm(left, right)
    torch.set_num_threads(threads)
    assert torch.equal(together[:, 150:151], alone)


def test_shapes_that_do_not_fit_are_an_error():
    with pytest.raises(RuntimeError, match="fit each other"):
        matmul.bmm(torch.ones(1, 2, 3), torch.ones(1, 4, 2))


@pytest.mark.parametrize(("shape", "axis"), [((2, 5, 3, 4), 1), ((7, 5), -1), ((0, 5), -1), ((2, 3, 5), -1)])
@pytest.mark.parametrize("with_bias", [True, False])
def test_mixing_channels_is_a_linear_layer(shape, axis, with_bias):
    x, weight, bias = (whole_numbers(*size).requires_grad_() for size in (shape, (6, 5), (6,)))
    inputs, bias = ((x, weight, bias), bias) if with_bias else ((x, weight), None)
    actual = matmul.mix_channels(x, weight, bias, axis).relu_()
    expected = torch.nn.functional.linear(x.movedim(axis, -1), weight, bias).movedim(-1, axis).relu()
    gradient = whole_numbers(*expected.shape)
    torch.testing.assert_close(
        (actual, *torch.autograd.grad(actual, inputs, gradient)),
        (expected, *torch.autograd.grad(expected, inputs, gradient)),
    )


def test_passes_opcheck():
    arguments = [torch.randn(size, requires_grad=True) for size in ((2, 5, 3, 4), (6, 5), (6,))]
    assert set(torch.library.opcheck(matmul.mix_channels, (*arguments, 1)).values()) == {"SUCCESS"}
