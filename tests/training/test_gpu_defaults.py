"""Defaults that matter on a GPU: TF32, images per pass and running out of memory."""

import json
from functools import partial

import numpy as np
import pytest
import torch

import detlight
from detlight.config.build import build
from detlight.config.files import read_layers, read_yaml
from detlight.errors import UserError
from detlight.losses import SmoothL1Loss
from detlight.models import Backbone
from detlight.studies.plan import read_study
from detlight.studies.survey import survey
from detlight.studies.work import prepare_task
from detlight.training import capacity, experiment, fits
from detlight.training.trainer import Trainer
from tests.training.support import fit, flags

ONE_STEP = {"trainer.max_steps": 1}
IMAGE = np.zeros((40, 40, 3), np.uint8)


def tf32_switches():
    return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32


def before(monkeypatch, kind, method, action):
    original = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda self, *given: (action(self), original(self, *given))[1])


def test_tf32_trains_but_reaches_no_loss_and_no_score(tmp_path, monkeypatch):
    torch_default, seen, in_losses = tf32_switches(), set(), []
    before(monkeypatch, Backbone, "normalize", lambda _: seen.add((torch.is_grad_enabled(), *tf32_switches())))
    before(monkeypatch, SmoothL1Loss, "forward", lambda _: in_losses.append(tf32_switches()))
    monkeypatch.setattr("detlight.training.module.check_box_losses", lambda _: None)
    monkeypatch.setenv("DETLIGHT_CACHE", str(tmp_path / "cache"))
    assert fit(tmp_path / "plain", ONE_STEP) == 0
    assert fit(tmp_path / "stored", ONE_STEP | {"model.frozen": ["backbone"], "model.cache_features": True}) == 0
    detlight.load(tmp_path / "plain/checkpoints/last.ckpt")(IMAGE)
    assert {each for each in seen if each[0]} == {(True, True, True)}
    assert {each for each in seen if not each[0]} == {(False, False, False)}
    assert set(in_losses) == {(False, False)}
    assert tf32_switches() == torch_default == (True, False)


def test_a_run_keeps_its_images_per_pass_on_another_gpu(tmp_path, monkeypatch):
    settings = {"data.max_images_per_device": "auto", "trainer.max_steps": 2, "data.val": "null"}
    for most, status, limit in ((2, 75, {"trainer.max_time": "00:00:00:00"}), (4, 0, {})):
        monkeypatch.setattr(fits, "images_per_pass", lambda *_, most=most: most)
        assert fit(tmp_path, settings | limit) == status
        assert read_yaml(tmp_path / "config.yaml")["data"]["max_images_per_device"] == 2


def test_all_runs_of_a_study_take_the_images_per_pass_that_were_measured_first(tmp_path, monkeypatch):
    measured = iter([2, 1, 1, 1])
    monkeypatch.setattr(fits, "images_per_pass", lambda *_: next(measured))
    content = {"base": "configs/instant.yaml", "common": {"data.max_images_per_device": "auto"}, "seeds": [0, 1]}
    (tmp_path / "study.yaml").write_text(json.dumps(content | {"variants": {"a": {}, "b": {"model.head.size": 2}}}))
    tasks = survey(read_study(tmp_path / "study.yaml", ["--run_dir", str(tmp_path / "runs")])).tasks
    configs = [each.config for task in tasks for each in prepare_task(task, fits.Inputs()).values()]
    assert [config["data"]["max_images_per_device"] for config in configs] == [2] * 4


@pytest.mark.parametrize(("gigabytes", "images"), [(1, 1), (8, 5), (80, 16)])
def test_images_per_pass_follow_from_the_peak_of_the_largest_image(tmp_path, monkeypatch, gigabytes, images):
    sizes = {"data.size": "{short_side: 64, long_side: 200, train_short_sides: [64, 100]}", "data.batch_size": 16}
    (planned,) = experiment.plan(read_layers(["configs/instant.yaml"], flags(tmp_path, sizes)[1:]))[1].values()
    for name, value in {"reset_peak_memory_stats": None, "memory_allocated": 1e9, "max_memory_allocated": 2e9}.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    model, shapes = planned.build_blank_module(), []
    model.detector.backbone.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    trainer = build(Trainer, planned.config["trainer"], "trainer")
    assert capacity.images_that_fit(trainer, planned.build_data(), model, gigabytes * 10**9) == images
    assert shapes == [(1, 3, 128, 128)]


def test_running_out_of_memory_is_one_line_with_the_key_to_lower(tmp_path, monkeypatch):
    def take_too_much(_):
        if torch.is_grad_enabled() == in_training:
            torch.empty(2**58)

    in_training = None
    before(monkeypatch, Backbone, "normalize", take_too_much)
    assert fit(tmp_path / "fine", ONE_STEP | {"data.val": "null"}) == 0
    train, predict = partial(fit, tmp_path / "run"), detlight.load(tmp_path / "fine/checkpoints/last.ckpt")
    for in_training, work, advice in (  # noqa: B007
        (True, train, "training; set data.max_images_per_device below 4"),
        (True, lambda: train({"data.max_images_per_device": 1}), "training; lower data.size"),
        (False, lambda: train(ONE_STEP), "validation; lower data.val_batch_size"),
        (False, lambda: predict(IMAGE), "prediction; lower --size"),
    ):
        with pytest.raises(UserError, match=f"^memory ran out in {advice}") as caught:
            work()
        assert isinstance(caught.value, torch.OutOfMemoryError)
