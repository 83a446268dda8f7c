"""Small detectors and batches for tests."""

import pytest
import timm
import torch

from detlight.models import Detector
from detlight.models.fast import accelerate
from detlight.structures import Batch

BACKBONE = {"name": "test_resnet", "pretrained": False, "strides": (8, 16), "fpn_channels": 16, "frozen_norm": True}
RPN = {"anchor_sizes": ((16,), (32,), (64,)), "samples": 32, "train_proposals": 48, "test_proposals": 24}
HEAD = {"size": 3, "hidden": (32,), "samples": 16, "canonical_side": 40}


def tiny_detector(backbone=(), rpn=(), head=(), classes="abc", fast=True, **postprocess):
    """Each part takes changes to its settings, or None to leave it out."""
    torch.manual_seed(0)
    rpn, head = None if rpn is None else RPN | dict(rpn), None if head is None else HEAD | dict(head)
    detector = Detector(list(classes), BACKBONE | dict(backbone), rpn, head, postprocess)
    return accelerate(detector) if fast else detector


def random_boxes(count, height, width):
    frame = torch.tensor([width, height])
    sizes = (0.15 + 0.35 * torch.rand(count, 2)) * frame
    corners = torch.rand(count, 2) * (frame - sizes)
    return torch.cat([corners, corners + sizes], dim=1)


def random_lists(sizes=((64, 90), (80, 70)), counts=(3, 2), proposals=0):
    torch.manual_seed(1)
    images = [torch.rand(3, *size) for size in sizes]
    targets = []
    for seed, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        target = {"boxes": random_boxes(count, *size), "labels": torch.randint(1, 4, (count,)), "seed": 7 * seed}
        targets.append(target | ({"proposals": random_boxes(proposals, *size)} if proposals else {}))
    return images, targets


def random_batch(**options):
    return Batch.from_lists(*random_lists(**options))


def imagenet_model(name, **options):
    """With timm's real weights, which are downloaded once."""
    try:
        return timm.create_model(name, pretrained=True, **options).eval()
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def gradients(detector, total):
    """Fails if a trainable parameter gets none, as DDP would."""
    return torch.autograd.grad(total, [parameter for parameter in detector.parameters() if parameter.requires_grad])
