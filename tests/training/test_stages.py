import csv
import os
import signal
from functools import partial

import pytest
import torch

import detlight
from detlight.errors import UserError
from detlight.training.module import DetectionModule
from tests.training.support import checkpoint, finish, fit, flags, results, start

ALTERNATING = {
    "stages": [
        {"name": "rpn1", "model": {"head": None}},
        {"name": "fast_rcnn1", "model": {"rpn": None}, "data": {"proposals": "rpn1"}},
        {"name": "rpn2", "model": {"head": None, "weights": ["rpn1", "fast_rcnn1"], "frozen": ["backbone"]}},
        {"name": "fast_rcnn2", "model": {"weights": ["fast_rcnn1", "rpn2"], "frozen": ["backbone", "rpn"]}},
    ],
    "trainer.max_epochs": 1,
    "model.optimization.ema_decay": 0.9,
}
RCNN = {
    "stages": [
        {"name": "finetune"},
        {"name": "svm", "solver": "svm", "model": {"weights": "finetune", "head": {"classifier": "svm"}}},
        {"name": "ridge", "solver": "ridge", "model": {"weights": "svm", "head": {"classifier": "svm"}}},
    ],
    "trainer.max_steps": 2,
    "model.rpn": "null",
    "model.backbone": "{strides: [8], fpn_channels: null}",
    "model.head": "{features: warp, size: 2, samples: 8, regressor: ridge}",
    "data.proposals": "{max_proposals: 16}",
}


def part(folder, name):
    weights = checkpoint(folder)["detlight"]["weights"]
    return {key: value for key, value in weights.items() if key.startswith(f"{name}.")}


def same(one, other):
    return one.keys() == other.keys() and len(one) > 0 and all(torch.equal(one[key], other[key]) for key in one)


def assert_alternated(folder):
    assert not same(part(folder / "rpn1", "backbone"), part(folder / "fast_rcnn1", "backbone"))
    for later in (folder / "rpn2", folder / "fast_rcnn2", folder):
        assert same(part(later, "backbone"), part(folder / "fast_rcnn1", "backbone"))
    assert same(part(folder, "rpn"), part(folder / "rpn2", "rpn"))
    assert not same(part(folder, "rpn"), part(folder / "rpn1", "rpn"))
    assert not same(part(folder, "head"), part(folder / "fast_rcnn1", "head"))


@pytest.fixture(scope="module")
def alternated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alternating")
    assert fit(folder, ALTERNATING) == 0
    return folder


def test_steps_three_and_four_leave_the_backbone_alone(alternated):
    assert_alternated(alternated)


def test_the_top_folder_ends_as_an_ordinary_run(alternated):
    detector = detlight.load(alternated / "checkpoints/last.ckpt", device="cpu").detector
    assert [name for name, _ in detector.named_children()] == ["backbone", "rpn", "head", "postprocess"]
    total, last = results(alternated), results(alternated / "fast_rcnn2")
    assert (total["AP50"], total["steps"]) == (last["AP50"], 12)
    assert total["train_seconds"] > last["train_seconds"]
    assert 0 < total["stages"]["rpn1"]["validation"]["proposal_recall"] <= 1
    with (alternated / "metrics.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["2", "3", "5", "6", "8", "9", "11", "12"]
    assert (alternated / "detections.json").exists()


def test_a_stage_that_others_build_on_cannot_change(alternated):
    with pytest.raises(UserError, match=r"stages\.rpn1\.trainer\.max_epochs can no longer change"):
        fit(alternated, ALTERNATING | {"stages.rpn1.trainer.max_epochs": 2})
    with pytest.raises(UserError, match=r"rpn2 holds another experiment.*model\.optimization\.lr"):
        fit(alternated, ALTERNATING | {"stages.rpn2.model.optimization.lr": 0.1})
    assert (alternated / "results.json").exists()


def test_stages_resume_within_and_between_them(alternated, tmp_path, monkeypatch):
    passes = iter(range(1, 100))

    def stop_sometimes(*_):
        if next(passes) in (3, 5, 10):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(DetectionModule, "on_train_batch_end", stop_sometimes)
    assert [fit(tmp_path, ALTERNATING) for _ in range(4)] == [75, 75, 75, 0]
    assert all(same(part(tmp_path, name), part(alternated, name)) for name in ("backbone", "rpn", "head"))


def test_stages_train_on_two_ranks(tmp_path):
    assert finish(start(flags(tmp_path, ALTERNATING), ranks=2)) == [0, 0]
    assert_alternated(tmp_path)


def use_cache(folder):
    os.environ["DETLIGHT_CACHE"] = str(folder)


def test_linear_stages_follow_fine_tuning_on_two_ranks(tmp_path):
    prepare = partial(use_cache, tmp_path / "cache")
    assert finish(start(flags(tmp_path, RCNN), 2, prepare)) == [0, 0]
    assert same(part(tmp_path, "backbone"), part(tmp_path / "finetune", "backbone"))
    for layer, stage, before in [("head.classifier", "svm", "finetune"), ("head.regressor", "ridge", "svm")]:
        assert same(part(tmp_path, layer), part(tmp_path / stage, layer))
        assert not same(part(tmp_path, layer), part(tmp_path / before, layer))
    assert checkpoint(tmp_path)["detlight"]["search"]["max_proposals"] == 16
    assert len(list(tmp_path.glob("cache/proposals/*.npz"))) == 2
    assert "AP50" in results(tmp_path)
