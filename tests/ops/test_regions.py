from functools import partial

import numpy as np
import pytest
import torch
import torchvision.ops as tv
from torch.testing import assert_close

from detlight import ops
from detlight.errors import UserError
from tests.ops import references
from tests.ops.references import AWKWARD_BOXES, BROKEN_BOXES, NAN, random_boxes, seeded

ALIGN = ("roi_align", {"sampling_ratio": 2, "aligned": True})
POOL = ("roi_pool", {})
both = pytest.mark.parametrize(("name", "settings"), [ALIGN, POOL], ids=["align", "pool"])
every_mode = pytest.mark.parametrize(
    ("name", "settings"),
    [POOL, *(("roi_align", {"sampling_ratio": ratio, "aligned": a}) for ratio in (-1, 2, 3) for a in (False, True))],
    ids=str,
)


def feature_map(*shape, seed=0):
    return torch.randn(shape, generator=seeded(seed)).contiguous(memory_format=torch.channels_last)


def as_rois(boxes, images=2):
    return torch.cat([torch.arange(len(boxes))[:, None] % images, boxes], 1)


def with_gradients(function, features):
    """The result and the gradient of each map, on the CPU. The upstream gradient is exact in half precision."""
    features = [feature.detach().requires_grad_() for feature in features]
    result = function(features)
    upstream = torch.randn(result.shape, generator=seeded(1)).mul(8).round().div(8).to(result)
    return [tensor.cpu() for tensor in (result.detach(), *torch.autograd.grad(result, features, upstream))]


def assert_same_as_torchvision(name, settings, feature, rois, size, scale, device):
    ours = with_gradients(
        lambda f: getattr(ops, name)(f[0], rois.to(device), size, scale, **settings), [feature.to(device)]
    )
    theirs = with_gradients(lambda f: getattr(tv, name)(f[0], rois, size, scale, **settings), [feature])
    tolerance = 1e-12 if feature.dtype == torch.float64 else 2e-5
    assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


@every_mode
def test_equals_torchvision_on_ordinary_and_awkward_boxes(device, name, settings):
    boxes = random_boxes(10, extent=40, side=40)
    rois = as_rois(torch.cat([boxes, boxes[:4].round(), AWKWARD_BOXES]))
    if settings == {"sampling_ratio": -1, "aligned": True}:
        rois = rois[(rois[:, 3] < rois[:, 1]) == (rois[:, 4] < rois[:, 2])]  # torchvision fails on one reversed axis
    assert_same_as_torchvision(name, settings, feature_map(2, 4, 11, 13), rois, (3, 4), 0.25, device)


@both
@pytest.mark.parametrize(
    ("channels", "dtype"),
    [(1, torch.float32), (35, torch.float32), (340, torch.float32), (170, torch.float64), (3, torch.float64)],
)
def test_any_channel_count(device, name, settings, channels, dtype):
    rois = as_rois(random_boxes(4, extent=6, side=6)).to(dtype)
    assert_same_as_torchvision(name, settings, feature_map(2, channels, 7, 6).to(dtype), rois, 3, 1.0, device)


@both
@pytest.mark.parametrize(("height", "width", "size"), [(1, 1, 2), (3, 2, (35, 9)), (20, 9, 1), (4, 4, 1)])
def test_any_map_and_output_size(device, name, settings, height, width, size):
    rois = as_rois(torch.tensor([[0, 0, width, height], [0.3, 0.2, 1.7, 2.4]]), images=1)
    assert_same_as_torchvision(name, settings, feature_map(1, 4, height, width), rois, size, 1.0, device)


@both
@pytest.mark.parametrize("size", [np.int64(2), np.array([2, 3]), (np.int32(2), 3), torch.tensor([2, 3])], ids=repr)
def test_output_size_may_come_from_numpy_or_torch(name, settings, size):
    assert_same_as_torchvision(name, settings, feature_map(2, 1, 4, 4), as_rois(random_boxes(2)), size, 0.02, "cpu")


@both
def test_a_batch_with_rois_in_any_order_and_images_without_any(device, name, settings):
    """Image 1 has more RoIs than a CUDA block reads at once, and there are more maps than it has threads."""
    images = torch.tensor([1] * 260 + [3, 128, 129, 130])[torch.randperm(264, generator=seeded(0))]
    rois = torch.cat([images[:, None], random_boxes(264, extent=8, side=4)], 1)
    features, levels = [feature_map(131, 1, side, side) for side in (2, 1)], (images > 128).long()
    pool, scales = getattr(ops, f"pyramid_{name}"), [1 / 4, 1 / 8]
    ours = with_gradients(
        lambda f: pool(f, rois.to(device), levels.to(device), scales, 1, **settings), [f.to(device) for f in features]
    )
    theirs = with_gradients(
        lambda f: references.pyramid(getattr(tv, name), f, rois, levels, scales, 1, **settings), features
    )
    assert_close(ours, theirs, atol=2e-5, rtol=2e-5)


def test_adaptive_sampling_of_a_box_far_larger_than_the_map(device):
    rois = as_rois(torch.tensor([[-130.3, -95.1, 170.7, 99.2], [2.2, -70.4, 150.1, 4.3]]), images=1).double()
    assert_same_as_torchvision("roi_align", {}, feature_map(1, 2, 6, 7).double(), rois, 2, 1.0, device)
    vast = torch.tensor([[0, -1e7, -1e7, 1e7, 1e7]], device=device)  # 1e14 samples, if all were visited
    assert ops.roi_align(torch.ones(1, 1, 4, 4, device=device), vast, 1).item() == pytest.approx(
        25 / 4e14, rel=0.5, abs=0
    )


@both
def test_any_layout_and_lists_of_boxes(device, name, settings):
    feature, boxes = feature_map(2, 8, 9, 7), [random_boxes(3, extent=8, side=5), random_boxes(2, extent=8, side=5)]
    expected = getattr(tv, name)(feature, boxes, 3, **settings)
    pool = partial(getattr(ops, name), boxes=[part.to(device) for part in boxes], output_size=3, **settings)
    feature = feature.to(device)
    for layout in (feature, feature.contiguous(), feature.repeat_interleave(2, 3)[..., ::2]):
        result = pool(layout)
        assert_close(result.cpu(), expected)
        assert result.is_contiguous(memory_format=torch.channels_last if layout is feature else torch.contiguous_format)


@both
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 3, 2, 1), torch.float32), ((2, 70, 5, 13), torch.float32), ((2, 5, 3, 3), torch.float64)]
)
def test_channels_first_in_both_passes(device, name, settings, shape, dtype):
    feature, rois = feature_map(*shape).to(dtype).contiguous(), as_rois(random_boxes(3, extent=3, side=6)).to(dtype)
    assert_same_as_torchvision(name, settings, feature, rois, (2, 3), 1.0, device)


@both
@pytest.mark.parametrize(("dtype", "channels"), [(torch.float16, 8), (torch.bfloat16, 16), (torch.bfloat16, 4)])
def test_half_precision_features_are_summed_in_float32(device, name, settings, dtype, channels):
    feature, rois = feature_map(1, channels, 7, 8).to(dtype), as_rois(random_boxes(12, extent=1300, side=900), images=1)
    with torch.autocast(device.type, dtype):
        ours = with_gradients(
            lambda f: getattr(ops, name)(f[0], rois.to(device), 3, 1 / 160, **settings), [feature.to(device)]
        )
    exact = with_gradients(lambda f: getattr(tv, name)(f[0], rois, 3, 1 / 160, **settings), [feature.float()])
    assert {tensor.dtype for tensor in ours} == {dtype}
    assert_close([tensor.float() for tensor in ours], exact, atol=1e-5, rtol=torch.finfo(dtype).eps * 0.51)


@both
def test_pyramid_with_padded_rows_and_an_unused_level(device, name, settings):
    features = [feature_map(2, 4, side, side + 1, seed=side) for side in (10, 5, 2)]
    scales, rois = [1 / 4, 1 / 8, 1 / 16], as_rois(random_boxes(300, extent=40, side=20))
    levels = torch.full((300,), -1)
    levels[::13], levels[5::29] = 0, 1
    rois[levels == -1] = NAN
    pool = getattr(ops, f"pyramid_{name}")
    ours = with_gradients(
        lambda f: pool(f, rois.to(device), levels.to(device), scales, 2, **settings), [f.to(device) for f in features]
    )
    theirs = with_gradients(
        lambda f: references.pyramid(getattr(tv, name), f, rois, levels, scales, 2, **settings), features
    )
    assert_close(ours, theirs)
    assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in ours)


@every_mode
def test_boxes_that_are_not_finite_give_zeros(device, name, settings):
    rois = as_rois(torch.cat([BROKEN_BOXES, torch.tensor([[0, 0, 1e30, 1e30]])]), images=1).to(device)
    for tensor in with_gradients(
        lambda f: getattr(ops, name)(f[0], rois, 2, **settings), [feature_map(1, 4, 4, 4).to(device)]
    ):
        assert not tensor.any()


@both
@pytest.mark.parametrize(
    ("shape", "count"), [((2, 4, 5, 5), 0), ((0, 4, 5, 5), 0), ((2, 0, 5, 5), 2), ((2, 4, 0, 5), 2)]
)
def test_empty_inputs(device, name, settings, shape, count):
    rois = as_rois(random_boxes(count)).to(device)
    result, gradient = with_gradients(
        lambda f: getattr(ops, name)(f[0], rois, 2, **settings), [torch.ones(shape, device=device)]
    )
    assert_close([result, gradient], [torch.zeros(count, shape[1], 2, 2), torch.zeros(shape)])


@both
@pytest.mark.parametrize(("image", "level"), [(2, 0), (-1, 0), (NAN, 0), (1e12, 0), (0, 1), (0, -2)])
def test_a_missing_image_or_level_is_never_read(device, runs_cuda_kernels, name, settings, image, level):
    feature, rois = feature_map(2, 4, 4, 4).to(device), torch.tensor([[image, 0.0, 0, 3, 3]], device=device)
    if level == 0:
        with pytest.raises(UserError, match="batch index must be at least 0 and below 2"):
            getattr(ops, name)(feature, rois, 2, **settings)
    levels = torch.tensor([level], device=device)
    pool = partial(getattr(ops, f"pyramid_{name}"), rois=rois, levels=levels, scales=[1.0], output_size=2, **settings)
    if runs_cuda_kernels:
        result, gradient = with_gradients(pool, [feature])
        assert result.isnan().all()
        assert not gradient.any()
    else:
        with pytest.raises(RuntimeError, match="RoI 0 has a batch index or level that does not exist"):
            pool([feature])


@both
def test_gradcheck(device, name, settings):
    features = [feature_map(1, 2, side, 3, seed=side).double().to(device).requires_grad_() for side in (4, 2)]
    boxes = torch.cat([random_boxes(2, extent=20, side=20), AWKWARD_BOXES[[0, 3, 6, 8]], BROKEN_BOXES[:1]])
    rois, levels = as_rois(boxes, images=1).double().to(device), torch.arange(7, device=device) % 2
    pool = getattr(ops, f"pyramid_{name}")
    assert torch.autograd.gradcheck(lambda *f: pool(f, rois, levels, [1 / 8, 1 / 16], 2, **settings), features)


@both
def test_a_second_derivative_is_refused(name, settings):
    feature = feature_map(1, 2, 4, 4).requires_grad_()
    pooled = getattr(ops, name)(feature, [torch.tensor([[0.0, 0, 3, 3]])], 2, **settings)
    (gradient,) = torch.autograd.grad(pooled.square().sum(), feature, create_graph=True)
    with pytest.raises(UserError, match="no second derivative"):
        gradient.sum().backward()


@both
def test_gradients_are_the_same_on_every_run_and_thread_count(device, name, settings):
    feature, rois = (
        feature_map(1, 40, 9, 4).to(device),
        as_rois(random_boxes(30, extent=6, side=6), images=1).to(device),
    )
    threads, runs = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            runs.append(with_gradients(lambda f: getattr(ops, name)(f[0], rois, 2, **settings), [feature]))
    finally:
        torch.set_num_threads(threads)
    assert_close(*runs, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": [torch.zeros(1, 2, 3, 3)] * 9, "scales": [1.0] * 9}, "1 to 8 maps"),
        ({"scales": [1.0, 0.5]}, "with a scale each"),
        ({"features": [torch.zeros(1, 2, 3, 3), torch.zeros(1, 3, 3, 3)], "scales": [1.0] * 2}, "equal B and C"),
        ({"features": [torch.zeros(1, 2, 3, 3, dtype=torch.uint8)]}, "must be floating point"),
        ({"features": [torch.zeros(1, 1, 1, 1).expand(1, 1, 2**16, 2**16)]}, "beyond the limit"),
        ({"rois": torch.zeros(1, 4)}, r"rois must have shape \[K, 5\]"),
        ({"levels": torch.zeros(2)}, r"levels must have shape \[1\]"),
        ({"output_size": 0}, "output_size must be"),
        ({"output_size": 2.5}, "output_size must be"),
        ({"sampling_ratio": 10**6}, "the limit is 1024"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {
        "features": [torch.zeros(1, 2, 3, 3)],
        "rois": torch.zeros(1, 5),
        "levels": None,
        "scales": [1.0],
        "output_size": 2,
    }
    with pytest.raises(UserError, match=message):
        ops.pyramid_roi_align(**(good | change))
