"""Real runs of `fit`. The CPU runs them too, which keeps them working where there is no GPU."""

import json
import os
import signal
from functools import partial

import pytest
import torch

from detlight import evaluate
from detlight.runs.metrics_file import read_rows
from detlight.training.module import DetectionModule
from tests.training.support import STATEFUL, TINY, checkpoint, finish, fit, flags, results, start

SGD = {"model.optimization": "{optimizer: sgd, lr: 0.03}", "trainer.devices": 1, "trainer.log_every_n_steps": 3}


def losses(folder):
    return [row["train/loss"] for row in read_rows(folder / "metrics.csv") if "train/loss" in row]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_sgd_learns_and_validates_as_evaluate_scores(device, precision, tmp_path, capsys):
    if precision == "16-mixed" and device.type == "cpu":
        pytest.skip("Lightning takes bf16 for it on a CPU")
    if precision == "bf16-mixed" and device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this GPU has no bf16")
    settings = SGD | {"trainer.accelerator": device.type, "trainer.precision": precision}
    settings |= {"trainer.max_epochs": 4 if device.type == "cpu" else 20, "trainer.check_val_every_n_epoch": 20}
    assert fit(tmp_path, settings | {"data.max_images_per_device": "auto"}) == 0
    assert losses(tmp_path)[-1] < 0.8 * losses(tmp_path)[0]
    capsys.readouterr()
    weights = tmp_path / "checkpoints/last.ckpt"
    evaluate.main([f"--checkpoint={weights}", f"--truth={TINY['data.val']}", f"--device={device}", "--json"])
    found, own = json.loads(capsys.readouterr().out), results(tmp_path)
    assert [found["AP50"], found["detections"]] == pytest.approx([own["AP50"], own["detections"]], abs=1e-4)


def die_at(step):
    def after_pass(self, *_):
        if self.global_step == step:
            os.killpg(0, signal.SIGKILL)  # the run's own group, with its workers

    DetectionModule.on_train_batch_end = after_pass


def test_a_run_with_loader_workers_is_killed_and_resumes(device, tmp_path):
    settings = SGD | STATEFUL | {"trainer.accelerator": device.type, "data.num_workers": 2}
    settings |= {"trainer.deterministic": "warn", "model.optimization.lr": 0.003}
    assert finish(start(flags(tmp_path / "killed", settings), prepare=partial(die_at, 5))) == [-signal.SIGKILL]
    assert checkpoint(tmp_path / "killed")["global_step"] == 3
    assert finish(start(flags(tmp_path / "killed", settings))) == [0]
    assert finish(start(flags(tmp_path / "whole", settings | {"data.num_workers": 0}))) == [0]
    assert losses(tmp_path / "killed") == pytest.approx(losses(tmp_path / "whole"), rel=1e-3)
    weights = [checkpoint(tmp_path / name)["state_dict"] for name in ("killed", "whole")]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
