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
        return whole_numbers(shape[0], 2 * shape[1], 3 * shape[2])[:, ::2, : shape[2]]
    values = torch.randint(-8, 9, shape).float()
    return values * (torch.rand(shape) < 0.2) if layout == "sparse" else values


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    st.integers(0, 3),
    SIZES | st.just(1300),
    SIZES,
    SIZES | st.just(600),
    *[st.sampled_from(["dense", "transposed", "strided", "sparse"])] * 2,
)
def test_equals_torch_for_any_shape_and_layout(batch, rows, depth, columns, left_layout, right_layout):
    left, right = (
        whole_numbers(batch, rows, depth, layout=left_layout),
        whole_numbers(batch, depth, columns, layout=right_layout),
    )
    product = matmul.bmm(left, right)
    assert torch.equal(product, left @ right)
    assert torch.equal(matmul.add_bmm(product, left, right), 2 * (left @ right))


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    SIZES | st.just(700),
    SIZES,
    SIZES,
    *[st.sampled_from(["dense", "transposed", "sparse"])] * 2,
    st.lists(st.sampled_from([torch.float32, torch.bfloat16, torch.bfloat16]), min_size=3, max_size=3),
)
def test_any_of_the_three_may_be_bf16(rows, depth, columns, left_layout, right_layout, types):
    left = whole_numbers(2, rows, depth, layout=left_layout)
    right = whole_numbers(2, depth, columns, layout=right_layout)
    result = torch.empty(2, rows, columns, dtype=types[2])
    matmul.matmul(result, left.to(types[0]), right.to(types[1]))
    assert torch.equal(result, (left @ right).to(types[2]))


def test_results_round_to_bf16_as_in_torch():
    torch.manual_seed(0)
    edges = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, torch.inf, torch.nan])
    full_nan = torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)
    values = torch.cat([edges, -edges, full_nan, (20 * torch.randn(500)).exp()])[None, None]
    result = torch.empty_like(values, dtype=torch.bfloat16)
    matmul.matmul(result, torch.ones(1, 1, 1), values)
    torch.testing.assert_close(result, values.bfloat16(), atol=0, rtol=0, equal_nan=True)


def test_real_numbers_of_very_different_sizes_lose_only_rounding():
    torch.manual_seed(0)
    left, right = (torch.randn(shape) * (4 * torch.randn(shape)).exp() for shape in ((2, 70, 900), (2, 900, 40)))
    errors = matmul.bmm(left, right) - left.double() @ right.double()
    assert (errors.abs() / (left.abs() @ right.abs())).max() < 3e-6


@pytest.mark.parametrize(("columns", "more_threads"), [(50, 3), (330, 2), (700, 3), (1100, 16)])
def test_a_row_does_not_depend_on_the_others_or_on_threads(columns, more_threads):
    left, right = torch.randn(1, 200, 700), torch.randn(1, 700, columns)
    alone, threads = matmul.bmm(left[:, 150:151], right), torch.get_num_threads()
    torch.set_num_threads(more_threads)
    together = matmul.bmm(left, right)
    torch.set_num_threads(threads)
    assert torch.equal(together[:, 150:151], alone)


def test_shapes_that_do_not_fit_are_an_error():
    with pytest.raises(RuntimeError, match="fit each other"):
        matmul.bmm(torch.ones(1, 2, 3), torch.ones(1, 4, 2))


@pytest.mark.parametrize("density", [0.0, 0.05, 0.25])
def test_skipping_zeros_changes_no_bit(density):
    torch.manual_seed(0)
    left, right = torch.randn(1, 200, 700), torch.randn(1, 700, 330)
    left[:, 100] *= torch.rand(700) < density
    among_dense_rows = matmul.bmm(left, right)[:, 100]
    assert torch.equal(matmul.bmm(left[:, [100] * 9], right)[:, 4], among_dense_rows)


def test_a_nan_is_not_skipped():
    left, result = torch.zeros(1, 9, 70), torch.empty(1, 9, 200)
    left[0, 3, 69] = torch.nan
    matmul.matmul(result, left, torch.ones(1, 70, 200), relu=True)
    assert torch.equal(result.isnan(), (torch.arange(9) == 3)[:, None].expand_as(result))


def test_a_window_outside_the_matrix_is_an_error():
    with pytest.raises(RuntimeError, match="out of range"):
        matmul.matmul(*torch.ones(3, 1, 2, 2), left_windows=torch.tensor([[0], [2]]))
