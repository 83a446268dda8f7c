"""The ops as torch sees them: schemas, fake kernels, autograd rules and compilation."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from detlight import ops
from tests.ops.references import AWKWARD_BOXES, BROKEN_BOXES, random_boxes, random_scores


def inputs(device, count=24):
    boxes = torch.cat([AWKWARD_BOXES, BROKEN_BOXES, random_boxes(10, extent=30)])[:count]
    rois = torch.nn.functional.pad(boxes, (1, 0), value=1)
    features = [random_scores(2, 3, side, side + 1).to(device).requires_grad_() for side in (6, 3)]
    tensors = boxes.expand(2, -1, 4), random_scores(2, count), rois, torch.arange(count) % 3 - 1
    return features, *(tensor.to(device) for tensor in tensors)


@pytest.mark.parametrize("count", [0, 24])
@pytest.mark.parametrize(
    "name", ["nms", "padded_nms", "soft_nms", "variance_voting", "match_boxes", "roi_align", "roi_pool"]
)
def test_opcheck(device, name, count):
    features, boxes, scores, rois, levels = inputs(device, count)
    arguments = {
        "nms": (boxes[0], scores[0], levels, 0.5),
        "padded_nms": (boxes, scores, levels, 30, 0.5, 0.1),
        "soft_nms": (boxes, scores, 30, 2, 0.5, 0.3, 0.001),
        "variance_voting": (boxes, boxes.abs(), scores > 0.2, levels.expand(2, -1), 0.01),
        "match_boxes": (boxes, boxes[:, ::2], scores[:, ::2] > 0.3, scores[:, ::2] < 0.3),
        "roi_align": (features, rois, levels, [0.25, 0.125], 2, 3, True, 2, True),
        "roi_pool": (features, rois, levels, [0.25, 0.125], 2, 3, False),
    }
    torch.library.opcheck(getattr(torch.ops.detlight, name).default, arguments[name])


def everything(features, boxes, scores, rois, levels):
    keep = ops.padded_nms(boxes, scores, 0.5, 30, groups=levels)
    pyramid = features, rois, levels, [0.25, 0.125], 2
    pooled = (
        ops.pyramid_roi_align(*pyramid, 2, True) + ops.pyramid_roi_pool(*pyramid) + ops.roi_align(features[0], rois, 2)
    )
    return (
        pooled.square().sum(),
        ops.padded_variance_voting(boxes, boxes.abs(), scores > 0.2, keep),
        *ops.padded_soft_nms(boxes, scores, 30),
        *ops.match_boxes(boxes[0], boxes, scores > 0.3, scores < 0.3),
    )


def with_gradients(function, features, *others):
    results = function(features, *others)
    return [*results, *torch.autograd.grad(results[0], features)]


def test_all_compile_into_one_graph_with_dynamic_shapes(device):
    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(with_gradients(compiled, *inputs(device)), with_gradients(everything, *inputs(device)), equal_nan=True)


def test_no_shape_depends_on_the_data(device):
    features, *others = inputs(device)
    real = with_gradients(everything, features, *others)
    with FakeTensorMode() as mode:
        fake = with_gradients(everything, [mode.from_tensor(f) for f in features], *map(mode.from_tensor, others))
    assert [(t.shape, t.dtype, t.stride()) for t in fake] == [(t.shape, t.dtype, t.stride()) for t in real]
