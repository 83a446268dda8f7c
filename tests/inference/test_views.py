"""Batches, the test size, precision and test-time augmentation."""

import json

import numpy as np
import pytest
import torch

import detlight
from detlight import evaluate, ops
from detlight.data.images import load_image
from detlight.data.selective_search import SelectiveSearch, selective_search
from detlight.data.settings import ImageSize
from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.models.checkpoints import describe
from tests.inference.support import noise, save
from tests.models.tiny import tiny_detector

UNSUPPRESSED = {"nms_iou": 1.0, "max_detections": 1000, "voting": False}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save(tmp_path_factory.mktemp("views") / "model.ckpt", head={"box_loss": "KLLoss"})


def rows_of(found):
    return torch.cat([found.labels[:, None], found.scores[:, None], found.boxes, found.sigmas], 1)


@pytest.mark.parametrize("switches", [{}, {"tta": True}, {"tile": 70}])
def test_a_list_goes_through_in_batches_and_gives_what_single_images_do(switches, checkpoint):
    images = [noise(*size) for size in [(50, 70), (70, 50), (52, 69), (20, 130), (50, 70)]]
    predictor, counts = detlight.load(checkpoint, "cpu", **switches), []
    singly = [predictor(image) for image in images]
    predictor.detector.backbone.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    torch.testing.assert_close(
        *([rows_of(each) for each in found] for found in (predictor(images), singly)), atol=1e-3, rtol=0
    )
    assert max(counts) > 1


def test_augmentation_pools_the_boxes_and_sigmas_of_every_view(checkpoint):
    image, expected = noise(50, 70), []
    for size in (64, 96):
        single = detlight.load(checkpoint, "cpu", size=size, **UNSUPPRESSED)
        for axes in ((), (0,), (1,), (0, 1)):
            rows = rows_of(single(np.flip(image, axes)))
            for axis in axes:
                low, high = 3 - axis, 5 - axis
                rows[:, [low, high]] = image.shape[axis] - rows[:, [high, low]]
                rows[:, [low + 4, high + 4]] = rows[:, [high + 4, low + 4]]
            expected.append(rows)
    options = {"tta": True, "tta_scales": [1.5, 1], "tta_flips": "both"}
    found = rows_of(detlight.load(checkpoint, "cpu", **options, **UNSUPPRESSED)(image))
    assert len(found) == len(torch.cat(expected))
    assert (found[:, None] - torch.cat(expected)).abs().amax(-1).amin(0).max() < 0.02

    boxes, variances, by_nms = (
        found[:, 2:6],
        found[:, 6:].square(),
        ops.batched_nms(found[:, 2:6], found[:, 1], found[:, 0], 0.5)[:100],
    )
    torch.testing.assert_close(detlight.load(checkpoint, "cpu", **options, voting=False)(image).boxes, boxes[by_nms])
    voted = detlight.load(checkpoint, "cpu", **options)(image)
    own, best = found[:, 0] == voted.labels[0], torch.tensor([0])
    torch.testing.assert_close(
        voted.boxes[:1], ops.variance_voting(boxes[own], variances[own], best), atol=1e-3, rtol=0
    )
    assert not torch.allclose(voted.boxes, boxes[by_nms], atol=1e-2)


def test_augmentation_mirrors_stored_proposals_and_needs_no_sigmas(tmp_path):
    image, search = noise(48, 64), SelectiveSearch(max_proposals=20)
    torch.save({"detlight": describe(tiny_detector(rpn=None), ImageSize(32, 48), search=search)}, tmp_path / "a.ckpt")
    boxes = detlight.load(tmp_path / "a.ckpt", tta=True, box_regression=False, nms_iou=1)(image).boxes
    assert (boxes[:, None] - torch.from_numpy(selective_search(image, search))).abs().amax(-1).amin(-1).max() < 1e-3


@pytest.mark.parametrize("flags", [["--size", "96"], ["--tile", "48", "--tta"], ["--precision", "bf16"]])
def test_evaluate_scores_what_the_predictor_finds(flags, tmp_path):
    val = read_data(scenes := "scenes:count=2,seed=0,size=64")
    checkpoint = save(tmp_path / "model.ckpt", classes=val.classes)
    evaluate.main(["--checkpoint", checkpoint, "--truth", scenes, "--json", "--out", str(tmp_path / "out"), *flags])
    scores = [row["score"] for row in json.loads((tmp_path / "out/detections.json").read_bytes())]
    switches = evaluate.given_switches(evaluate.parse(["--checkpoint", checkpoint, *flags]))
    chosen, usual = (
        [
            score
            for index in range(2)
            for score in detlight.load(checkpoint, **each)(load_image(val, index)).scores.tolist()
        ]
        for each in (switches, {})
    )
    assert scores == pytest.approx(chosen, abs=1e-5)
    assert scores != pytest.approx(usual, abs=1e-5)


def test_bf16_keeps_boxes_and_scores_in_float32(checkpoint):
    image = noise(64, 96)
    exact, rounded = (detlight.load(checkpoint, "cpu", precision=name)(image) for name in ("float32", "bf16"))
    assert rounded.boxes.dtype == rounded.scores.dtype == rounded.sigmas.dtype == torch.float32
    assert 0 < abs(rounded.scores[0] - exact.scores[0]) < 0.02


@pytest.mark.parametrize(
    ("switches", "message"),
    [
        ({"size": (96, 64)}, "short side comes first"),
        ({"tile": 0}, "tile: 0"),
        ({"tta_scales": [1]}, "no effect without tta"),
        ({"precision": "half"}, "not among float32, bf16"),
    ],
)
def test_a_wrong_switch_is_named(switches, message, checkpoint):
    with pytest.raises(UserError, match=message):
        detlight.load(checkpoint, **switches)


@pytest.mark.parametrize(
    ("largest", "side", "switches", "advice"),
    [
        ([100, 100], 190, {}, None),
        ([100, 100], 210, {}, "--tile 100"),
        ([100, 100], 210, {"size": 128}, None),
        ([100, 100], 210, {"tile": 150}, None),
        ([400, 400], 500, {}, None),
        (None, 250, {}, None),
        (None, 260, {}, "--tile 128"),
    ],
)
def test_an_image_far_larger_than_in_training_is_pointed_out_once(largest, side, switches, advice, checkpoint, caplog):
    predictor = detlight.load(checkpoint, **switches)
    predictor.largest_image = largest
    for _ in range(2):
        predictor(noise(side, side))
    assert [advice in message for message in caplog.messages] == [True] * bool(advice)
