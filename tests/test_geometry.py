import math

import numpy as np
import pytest
import torch
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder

from detlight.coders import CODERS, CenterCoder, CornerCoder
from detlight.geometry import paired_giou, paired_iou, rotate_boxes, rotate_points
from tests.models.tiny import random_boxes


@pytest.fixture
def pairs():
    torch.manual_seed(0)
    return random_boxes(200, 300, 500).double(), random_boxes(200, 300, 500).double()


def test_overlaps_equal_torchvision_s(pairs):
    torch.testing.assert_close(paired_iou(*pairs), ops.box_iou(*pairs).diagonal())
    torch.testing.assert_close(paired_giou(*pairs), ops.generalized_box_iou(*pairs).diagonal())


def test_a_quarter_turn_takes_right_to_up():
    assert rotate_points(np.array([[15.0, 20.0]]), 90, (10, 20)) == pytest.approx(np.array([[10, 15]]))


@pytest.mark.parametrize("degrees", [0, 17, -40, 90, 205.5])
def test_rotated_labels_bound_the_rotated_shapes(pairs, degrees):
    boxes, center = pairs[0], (250, 150)
    middle, half = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2, (boxes[:, None, 2:] - boxes[:, None, :2]) / 2
    turn = torch.linspace(0, 2 * math.pi, 3601, dtype=torch.float64)
    circle, square = torch.stack([turn.cos(), turn.sin()], -1), torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    for method, shape in (("ellipse", circle), ("largest", square)):
        points = rotate_points(middle + half * shape, degrees, center)
        expected = torch.cat([points.amin(1), points.amax(1)], -1)
        torch.testing.assert_close(rotate_boxes(boxes, degrees, center, method), expected, atol=1e-3, rtol=0)
        assert rotate_boxes(boxes.numpy(), degrees, center, method) == pytest.approx(expected.numpy(), abs=1e-3)


def test_coders_follow_their_definitions(pairs):
    torch.testing.assert_close(CenterCoder((10, 5)).encode(*pairs), BoxCoder((10, 10, 5, 5)).encode_single(*pairs))
    deltas = CornerCoder((10, 5)).encode(torch.tensor([1.0, 2, 24, 35]), torch.tensor([0.0, 0, 20, 40]))
    assert deltas.tolist() == [0.5, 0.5, 2, -1.25]


@pytest.mark.parametrize("name", CODERS)
def test_decoding_undoes_encoding(pairs, name):
    coder, (boxes, references) = CODERS[name]((10, 5)), pairs
    torch.testing.assert_close(coder.decode(coder.encode(boxes, references), references), boxes)


@pytest.mark.parametrize("name", CODERS)
def test_edge_sigmas_are_the_spread_of_decoded_edges(name):
    torch.manual_seed(0)
    coder, reference = CODERS[name]((10, 5)), torch.tensor([10.0, 20, 110, 60])
    deltas, sigmas = torch.tensor([0.5, -1, 1, 0.3]), torch.tensor([0.1, 0.2, 0.3, 0.05])
    spread = coder.decode(deltas + sigmas * torch.randn(40_000, 4), reference).std(0)
    predicted = coder.edge_sigmas(2 * sigmas.log(), coder.decode(deltas, reference), reference)
    torch.testing.assert_close(predicted, spread, rtol=0.02, atol=0)
