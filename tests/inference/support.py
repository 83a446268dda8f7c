"""Images and checkpoints for tests of prediction."""

import numpy as np
import torch

import detlight
from tests.models.tiny import tiny_detector

SMALL = {"backbone": {"strides": (8,)}, "rpn": {"anchor_sizes": ((16,), (32,))}, "classes": ["a", "猫"]}


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, (*shape, 3), dtype=np.uint8)


def save(path, **parts):
    """With output layers far from their initial zeros, so that scores, boxes and sigmas all differ."""
    detector = tiny_detector(fast=False, **SMALL | parts)
    for name, weight in detector.named_parameters():
        if not name.startswith("backbone") and weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.5 * weight[0].numel() ** -0.5)
    detlight.save(detector, path, 64, 96)
    return str(path)
