import weakref

import numpy as np
import pytest
import torch
from scipy import ndimage

import detlight
from detlight.data.sources import read_data
from detlight.inference.caps import caps_for
from detlight.inference.tiles import detect_in_tiles
from tests.inference.support import noise, save

TILE = 100


def detect_rectangles(crops):
    """A perfect detector that, like a real one, is just as sure of a piece as of a whole object."""
    for crop in crops:
        places = [place for place in ndimage.find_objects(crop[..., 0]) if place]
        boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in places]).reshape(-1, 4).float()
        yield {"boxes": boxes, "scores": torch.rand(len(boxes)) / 2 + 0.5, "labels": torch.ones(len(boxes)).long()}


@pytest.mark.parametrize("seed", range(25))
def test_objects_of_any_size_come_out_whole_and_once(seed):
    random, expected = np.random.default_rng(seed), []
    torch.manual_seed(seed)
    image = np.zeros((random.integers(30, 500), random.integers(101, 500), 1), np.uint8)
    for most in np.geomspace(400, 6, 120).astype(int):
        height, width = random.integers(2, np.minimum(most, image.shape[:2]) + 1)
        top, left = random.integers(0, np.subtract(image.shape[:2], (height, width)) + 1)
        if not (place := image[top : top + height, left : left + width]).any():
            expected.append([left, top, left + width, top + height])
            place[:] = len(expected)
    found = detect_in_tiles(detect_rectangles, image, TILE)
    assert sorted(found["boxes"].tolist()) == sorted(expected)
    assert found["scores"].tolist() == sorted(found["scores"].tolist(), reverse=True)


def test_the_cap_is_per_tile_and_only_a_few_tiles_are_in_memory(tmp_path):
    predictor = detlight.load(save(tmp_path / "model.ckpt"), tile=40, max_detections=3)
    batches, alive = [], []

    def note(_, inputs):
        batches.append(weakref.ref(inputs[0]))
        alive.append(sum(len(each()) for each in batches if each() is not None))

    predictor.detector.backbone.register_forward_pre_hook(note)
    found = predictor(noise(150, 260))
    assert len(found.scores) > 30 and sum(alive) > 50 and max(alive) <= 16
    assert found.boxes.min() >= 0 and (found.boxes[:, 2:] <= torch.tensor([260, 150])).all()


def test_an_image_that_fits_one_tile_is_detected_as_without_tiles(tmp_path):
    checkpoint, image = save(tmp_path / "model.ckpt"), noise(40, 60)
    assert torch.equal(detlight.load(checkpoint, tile=60)(image).boxes, detlight.load(checkpoint)(image).boxes)


def test_caps_follow_the_most_crowded_tile(monkeypatch):
    monkeypatch.setattr("detlight.metrics.protocols.MOST_OBJECTS_IN_COCO", 2)
    monkeypatch.setattr("detlight.metrics.protocols.COCO_CAP", 1)
    scenes, key = read_data("scenes:count=9,seed=0,size=64"), "postprocess.max_detections"
    assert caps_for(scenes, tile=1)[key] == 1 < caps_for(scenes, tile=64)[key] == caps_for(scenes)[key]
