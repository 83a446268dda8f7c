"""Real processes on gloo."""

import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import loops

from detlight import losses
from detlight.errors import UserError
from detlight.models.detector import Detector
from detlight.runs.metrics_file import read_rows
from detlight.training import ranks
from detlight.training.module import DetectionModule
from tests.training.support import STATEFUL, assert_same_run, checkpoint, finish, fit, flags, places, results, start

KILLS = int(os.environ.get("DETLIGHT_TEST_KILLS", 2))
LONG = STATEFUL | {"trainer.max_epochs": 2 + 2 * KILLS, "data.num_workers": 1, "checkpoint_minutes": 0.002}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def at_step(step, rank, action):
    def after_pass(self, *_):
        if self.global_step == step and ranks.rank() == rank:
            action(self)

    DetectionModule.on_train_batch_end = after_pass


def signal_the_group(model):
    # From outside, as a scheduler does: the workers obey their own parent.
    subprocess.run(["sh", "-c", f"kill -TERM -{os.getpid()}"], start_new_session=True, check=True)


def spoil_the_weights(model):
    model.detector.head.classifier.bias.data.fill_(torch.inf)


def meet_a_damaged_image(model):
    raise UserError("a.jpg: damaged")  # as its loader would, with no word to the other ranks


def fill_the_disk(model):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def announce_each_step(steps):
    def after_pass(self, *_):
        steps.value = self.global_step

    DetectionModule.on_train_batch_end = after_pass


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert finish(start(flags(folder, LONG), ranks=2)) == [0, 0]
    return folder


def test_a_run_killed_at_random_moments_ends_as_if_unbroken(unbroken, tmp_path):
    chance = random.Random(0)
    step = multiprocessing.get_context("forkserver").RawValue("i", 0)
    for goal in sorted(chance.sample(range(1, 6 * KILLS), KILLS)):
        step.value = 0
        processes = start(flags(tmp_path, LONG), ranks=2, prepare=partial(announce_each_step, step))
        wait_for(lambda goal=goal: step.value >= goal)
        time.sleep(chance.uniform(0, 0.1))
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
        assert -signal.SIGKILL in finish(processes)
    assert not (tmp_path / "results.json").exists()
    assert finish(start(flags(tmp_path, LONG), ranks=2)) == [0, 0]
    assert_same_run(tmp_path, unbroken)


def test_a_signal_to_one_rank_and_its_workers_stops_all_for_a_requeue(unbroken, tmp_path):
    stopped = start(flags(tmp_path, LONG), 2, partial(at_step, 4, 1, signal_the_group), launcher="srun")
    assert finish(stopped) == [75, 75]
    assert checkpoint(tmp_path)["global_step"] == 4
    assert finish(start(flags(tmp_path, LONG), 2, launcher="srun")) == [0, 0]
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(("rank", "fault"), [(1, spoil_the_weights), (1, meet_a_damaged_image), (0, fill_the_disk)])
def test_a_fault_on_one_rank_stops_all_and_keeps_the_last_checkpoint(tmp_path, rank, fault):
    assert finish(start(flags(tmp_path), 2, partial(at_step, 4, rank, fault))) == [2, 2]
    assert checkpoint(tmp_path)["global_step"] == 3
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


BLOCKING_EXIT = """
import atexit, os, sys, time
from detlight import fit
from detlight.errors import UserError
from detlight.training.module import DetectionModule

def fail(self, *_):
    if os.environ["RANK"] == "1":
        atexit.register(time.sleep, 600)  # as Lightning's hook does under NCCL, while the other rank lives
        raise UserError("a.jpg: damaged")

DetectionModule.on_train_batch_end = fail
fit.run(lambda: fit.main(sys.argv[1:]))
"""


def test_a_failed_rank_leaves_without_waiting_for_exit_hooks(tmp_path):
    command = [sys.executable, "-c", BLOCKING_EXIT, *flags(tmp_path)]
    processes = [subprocess.Popen(command, env=os.environ | place) for place in places(2)]
    try:
        assert [process.wait(100) for process in processes] == [2, 2]
    finally:
        for process in processes:
            process.kill()


def let_time_run_faster_on_the_second_rank():
    if os.environ["RANK"] == "1":
        clock = time.monotonic
        loops.training_epoch_loop.time = SimpleNamespace(monotonic=lambda: clock() + 3600)


def test_ranks_agree_on_when_a_duration_between_validations_is_over(tmp_path):
    settings = {"trainer.val_check_interval": "00:00:30:00", "trainer.max_steps": 2}
    assert finish(start(flags(tmp_path, settings), 2, let_time_run_faster_on_the_second_rank)) == [0, 0]
    assert [row["step"] for row in read_rows(tmp_path / "metrics.csv") if "val/AP" in row] == [1, 2]


def kill_the_workers(model):
    for child in multiprocessing.active_children():
        child.kill()


def test_a_killed_loader_worker_is_one_line(tmp_path):
    settings = {"data.num_workers": 1, "trainer.max_epochs": 20}
    assert finish(start(flags(tmp_path, settings), 1, partial(at_step, 1, 0, kill_the_workers))) == [2]


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    endless = {"trainer.max_epochs": 10_000}
    (process,) = start(flags(tmp_path, endless))
    try:
        wait_for((tmp_path / "checkpoints/last.ckpt").exists)
        with pytest.raises(UserError, match="in use by another live run"):
            fit(tmp_path, endless)
    finally:
        process.terminate()
        assert finish([process]) == [75]


def leave_the_weights_alone():
    DetectionModule.on_before_optimizer_step = lambda self, optimizer: optimizer.zero_grad()


def detect_nothing_in_the_last_image():
    leave_the_weights_alone()
    predict = Detector.predict

    def blind(self, batch, **inputs):
        detections = predict(self, batch, **inputs)
        detections.labels[batch.indices == 4] = 0
        return detections

    Detector.predict = blind


def test_validation_is_the_same_on_any_number_of_ranks(unbroken, tmp_path):
    # Five images in batches of four: the second rank gets one image and no detections, the third no images.
    settings = {"model.weights": unbroken / "checkpoints/last.ckpt", "model.frozen": ["backbone"]}
    settings |= {"trainer.max_steps": 1, "model.postprocess.score_threshold": 0}
    outcomes = []
    for count in (1, 2, 3):
        folder = tmp_path / str(count)
        assert finish(start(flags(folder, settings), count, detect_nothing_in_the_last_image)) == [0] * count
        outcome = results(folder) | {"train_seconds": 0, "validation_seconds": 0}
        outcomes.append((outcome, (folder / "detections.json").read_text()))
    assert outcomes[0][0]["AP50"] > 0
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_two_ranks_take_the_step_of_one_process_with_the_whole_batch(tmp_path):
    settings = {
        "model.backbone.frozen_norm": "true",  # live batch norm sees only its own rank's images
        "model.optimization": "{optimizer: sgd, lr: 1.0}",
        "model.head.samples": 128,  # more than there are, so that the ranks' counts differ
        "data.batch_size": 3,
        "trainer.max_steps": 1,
    }
    for count in (1, 2):
        assert finish(start(flags(tmp_path / str(count), settings), count)) == [0] * count
    gradients = [checkpoint(tmp_path / name)["optimizer_states"][0]["state"] for name in "12"]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)
    losses_ = [read_rows(tmp_path / name / "metrics.csv")[0]["train/loss"] for name in "12"]
    assert losses_[0] == pytest.approx(losses_[1], rel=1e-5)


def remove_the_objects():
    def emptied(self, batch, batch_idx):
        if self.global_step == 1 or (self.global_step == 0 and ranks.rank() == 1):
            batch.labels.zero_()

    DetectionModule.on_train_batch_start = emptied


def test_every_loss_trains_on_two_ranks_through_batches_without_objects(tmp_path):
    kinds = [getattr(losses, name) for name in losses.__all__ if name != "BoxLoss"]
    choices = {kind.__name__: kind.__name__ for kind in kinds if issubclass(kind, losses.BoxLoss)}
    choices["SumLoss"] = {"class_path": "SumLoss", "losses": ["KLLoss", "GIoULoss"]}
    stages = [
        {"name": name, "model": {"rpn": {"box_loss": loss}, "head": {"box_loss": loss}}}
        for name, loss in choices.items()
    ]
    settings = {"stages": stages, "data.val": "null", "trainer.max_steps": 3, "trainer.log_every_n_steps": 1}
    assert finish(start(flags(tmp_path, settings), 2, remove_the_objects)) == [0, 0]
    for name in choices:
        box_losses = [row["train/rpn_box"] for row in read_rows(tmp_path / name / "metrics.csv")]
        assert [value != 0 for value in box_losses] == [True, False, True], name
