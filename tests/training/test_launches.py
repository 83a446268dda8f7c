"""What a pass asks of the host, on fake CUDA tensors, and the padding that keeps CUDA graphs few."""

import pytest
import torch
from torch.nn.functional import interpolate
from torch.testing import assert_close

from benchmarks.coco_like import coco_like
from benchmarks.fake_gpu import fake_gpu
from benchmarks.launches import blank_batch, coco_epoch, count_compilations, count_ops, count_pass
from detlight.data.dataset import DetectionDataset
from detlight.data.extents import extents_vary
from detlight.data.settings import Augmentation, ImageSize
from detlight.data.sources import read_data
from detlight.inference.features import StoredBatch
from detlight.models import necks
from detlight.models.anchors import Anchors
from detlight.structures import Extent
from tests.models.tiny import random_batch, tiny_detector


def test_a_pass_stays_in_bf16_and_never_waits(monkeypatch):
    detector, batch, upsampled = tiny_detector(), random_batch(), []

    def upsample(*arguments, **options):
        upsampled.append(interpolate(*arguments, **options))
        return upsampled[-1]

    monkeypatch.setattr(necks, "interpolate", upsample)
    with fake_gpu():
        detector, batch = detector.to("cuda"), batch.to("cuda")
        counts = count_pass(detector, lambda: detector.loss(batch), bf16=True)
    assert (counts["waits"], upsampled[0].dtype) == (0, torch.bfloat16)
    assert counts["ops"] > counts["launches"] > 100


@pytest.mark.parametrize("bf16", [False, True])
def test_a_pass_has_at_most_three_fifths_of_torchvision_s_ops(bf16):
    ours, peer = count_ops("resnet50", bf16)
    assert ours["ops"] <= 0.6 * peer["ops"]


def test_coco_s_shapes_compile_once_and_are_padded_to_few():
    extents, padding = coco_epoch(2, count=1600)
    padded = [padding.extent(each) for each in extents]
    assert all(new >= old for pair in zip(padded, extents, strict=True) for new, old in zip(*pair, strict=True))
    assert len(set(padded)) <= 64 < len(set(extents))
    rpn = {"anchor_sizes": ((32,), (64,))}
    detector = tiny_detector(backbone={"strides": (2,)}, rpn=rpn)
    with fake_gpu():
        batches = (blank_batch(each).to("cuda") for each in list(dict.fromkeys(extents))[:40])
        assert count_compilations(detector.to("cuda"), batches) == 1


def test_only_data_of_one_shape_is_compiled_for_it():
    scenes, size = read_data("scenes:count=4,seed=0,size=64"), ImageSize(64, 128)
    assert not extents_vary(DetectionDataset(scenes, size, Augmentation()))
    assert extents_vary(DetectionDataset(scenes, ImageSize(64, 128, (32, 64)), Augmentation()))
    assert extents_vary(DetectionDataset(coco_like(20), size))


def test_more_objects_and_proposals_of_padding_change_no_loss():
    detector, batch = tiny_detector(rpn=None, head={"samples": 200}), random_batch(proposals=30)
    padded = batch.padded(Extent(0, 0, 64, 96))
    assert padded.extent == (*batch.extent[:2], 64, 96)
    assert_close(detector.loss(padded), detector.loss(batch))


def test_stored_maps_are_padded_with_their_images():
    batch = random_batch()
    stored = StoredBatch(**vars(batch), maps=[batch.images[..., ::stride, ::stride] for stride in (8, 32)])
    padded = stored.padded(Extent(128, 192, 0, 0))
    assert padded.images.shape[2:] == (128, 192)
    assert_close(padded.maps, [padded.images[..., ::stride, ::stride] for stride in (8, 32)])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_anchors_do_not_depend_on_the_images_before(mode):
    used = Anchors([[32], [64]], [0.5, 1])
    for height, width in ((64, 96), (160, 32), (96, 96), (32, 64), (160, 96)):
        shapes = (height, width), [(-(-height // stride), -(-width // stride)) for stride in (32, 64)]
        with mode():
            used(*shapes)[0].zero_()
        assert_close(used(*shapes), Anchors([[32], [64]], [0.5, 1])(*shapes), rtol=0, atol=0)
