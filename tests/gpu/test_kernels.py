"""What emulation cannot show: real sizes with blocks running at once, streams, graphs and a second GPU."""

import pytest
import torch
from torch.testing import assert_close

from detlight import ops
from detlight.ops.selftest import check_ops
from tests.ops.references import random_boxes, random_scores
from tests.ops.test_regions import as_rois, feature_map, with_gradients
from tests.ops.test_registration import inputs

pytestmark = pytest.mark.gpu


def assert_twins_agree(op, *tensors, **tolerances):
    assert_close(op(*(tensor.to("cuda") for tensor in tensors)), op(*tensors), check_device=False, **tolerances)


@pytest.mark.parametrize(("segments", "count", "top_k"), [(1, 50000, 50000), (8, 10000, 2000), (640, 1000, 100)])
def test_nms_at_full_size(segments, count, top_k):
    boxes = torch.stack([random_boxes(count, seed, extent=1000) for seed in range(segments)])
    scores = random_scores(segments, count).bfloat16().float()  # with many ties
    assert_twins_agree(lambda *scored: ops.padded_nms(*scored, 0.7, top_k), boxes, scores)


def test_batched_nms_with_as_many_classes_as_lvis():
    boxes, scores = random_boxes(250000, extent=1000), random_scores(250000).bfloat16().float()
    classes = (1200 ** random_scores(250000, seed=1)).long()
    assert_twins_agree(lambda *scored: ops.batched_nms(*scored, 0.5), boxes, scores, classes)


def test_soft_nms_and_voting_at_full_size():
    def refine(boxes, scores, variances):
        keep, decayed = ops.padded_soft_nms(boxes, scores, 100)
        return keep, decayed, ops.padded_variance_voting(boxes, variances, scores > 0.05, keep)

    boxes = torch.stack([random_boxes(1000, seed) for seed in range(160)]).double()
    assert_twins_agree(refine, boxes, random_scores(160, 1000).double(), random_scores(160, 1000, 4).double() + 0.1)


def test_matching_at_full_size():
    boxes, targets = random_boxes(250000, extent=1000).round(), random_boxes(600, 1, extent=1000).view(2, 300, 4)
    kinds = random_scores(2, 300)
    assert_twins_agree(ops.match_boxes, boxes, targets, kinds > 0.1, kinds < 0.1, rtol=0, atol=0)


@pytest.mark.parametrize("pool", [ops.pyramid_roi_align, ops.pyramid_roi_pool])
def test_regions_at_full_size_with_the_same_gradients_every_time(pool):
    strides = (4, 8, 16, 32)

    def pooled(rois, levels, *maps):
        return with_gradients(lambda f: pool(f, rois, levels, [1 / stride for stride in strides], 7), maps)

    maps = [feature_map(2, 256, 800 // stride, 800 // stride) for stride in strides]
    arguments = as_rois(random_boxes(1024, extent=800, side=300)), torch.arange(1024) // 2 % 4, *maps
    assert_twins_agree(pooled, *arguments, rtol=1e-4, atol=1e-4)
    on_gpu = [tensor.to("cuda") for tensor in arguments]
    assert_close(pooled(*on_gpu), pooled(*on_gpu), rtol=0, atol=0)


@pytest.mark.parametrize("pool", [ops.roi_align, ops.roi_pool])
def test_offsets_beyond_32_bits(pool):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of free GPU memory")
    maps = torch.zeros(33, 512, 512, 256, dtype=torch.bfloat16, device="cuda").permute(0, 3, 1, 2)
    maps[-1].normal_()  # the last image starts at value 2**31

    def last_image(features):
        rois = torch.tensor([[len(features) - 1, 480.5, 470, 510, 505]], device="cuda")
        pooled = pool(features.requires_grad_(), rois, 7)
        return pooled, torch.autograd.grad(pooled.sum(), features)[0][-1]

    assert_close(last_image(maps.detach()), last_image(maps[-1:].clone()), rtol=0, atol=0)


def test_batched_ops_replay_from_a_graph():
    """Capture fails if an op waits for the host, and the replay is wrong if one leaves the current stream."""

    def batched(features, boxes, scores, rois, levels):
        keep = ops.padded_nms(boxes, scores, 0.5, 30)
        return (
            keep,
            ops.pyramid_roi_align(features, rois, levels, [0.25, 0.125], 2),
            ops.padded_variance_voting(boxes, boxes.abs(), scores > 0.2, keep),
            *ops.padded_soft_nms(boxes, scores, 30),
            *ops.match_boxes(boxes, boxes, scores > 0.3, scores < 0.3),
        )

    arguments, graph = inputs("cuda"), torch.cuda.CUDAGraph()
    features, _, scores, *_ = arguments
    with torch.no_grad():
        batched(*arguments)
        with torch.cuda.graph(graph):
            captured = batched(*arguments)
        for tensor in (*features, scores):
            tensor.copy_(1 - tensor)
        graph.replay()
        assert_close(captured, batched(*arguments), equal_nan=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    check_ops("cuda:1")
    assert torch.cuda.current_device() == 0
