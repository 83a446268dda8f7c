import json
import math
import signal
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import yaml

import detlight
from detlight import fit as command
from detlight.data.results import read_detections
from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.inference.datasets import detect_data_set
from detlight.metrics.scoring import score
from detlight.models.detector import Detector
from detlight.runs.metrics_file import MetricsFile, read_rows
from detlight.training.module import DetectionModule
from detlight.training.optimization import Optimization
from tests.training.support import STATEFUL, TINY, assert_same_run, checkpoint, fit, flags, results


def after_each_pass(monkeypatch, action):
    monkeypatch.setattr(DetectionModule, "on_train_batch_end", lambda self, loss, batch, batch_idx: action(self, batch))


def stop_at(monkeypatch, step, number=signal.SIGTERM):
    def action(model, batch):
        if model.global_step == step and not model.trainer.callbacks[0].stop_request.signal:
            signal.raise_signal(number)

    after_each_pass(monkeypatch, action)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert fit(folder, STATEFUL | {"trainer.max_epochs": 3, "trainer.check_val_every_n_epoch": 2}) == 0
    return folder


SAME = STATEFUL | {"trainer.max_epochs": 3, "trainer.check_val_every_n_epoch": 2}


def test_the_results_describe_the_final_averaged_weights(unbroken):
    val = read_data(TINY["data.val"])
    predictor = detlight.load(unbroken / "checkpoints/last.ckpt", device="cpu")
    found, stored = detect_data_set(predictor, val), read_detections(unbroken / "detections.json", val)
    assert len(stored.scores) > 0
    assert sorted(stored.scores) == pytest.approx(sorted(found.scores), abs=1e-4)
    assert results(unbroken)["AP50"] == pytest.approx(score(val, stored).summary["AP50"])
    last = checkpoint(unbroken)
    name = "head.classifier.weight"
    assert torch.equal(last["detlight"]["weights"][name], last["state_dict"][f"average.{name}"])
    assert not torch.equal(last["detlight"]["weights"][name], last["state_dict"][f"detector.{name}"])


def test_the_folder_records_the_run(unbroken):
    rows = read_rows(unbroken / "metrics.csv")
    assert [row["step"] for row in rows] == [2, 4, 6, 8, 9]
    assert [row["step"] for row in rows if "val/AP" in row] == [6, 9]
    assert {"lr", "train/head_box", "train/proposal_recall", "images_per_second", "data_wait"} <= rows[0].keys()
    best = max(reversed([row for row in rows if "val/AP" in row]), key=lambda row: row["val/AP"])
    assert checkpoint(unbroken, "best")["global_step"] == best["step"]
    assert yaml.safe_load((unbroken / "config.yaml").read_text()) == checkpoint(unbroken)["config"]
    assert json.loads((unbroken / "run.json").read_text())["starts"][0]["versions"]["torch"] in torch.__version__
    assert results(unbroken)["train_seconds"] > 0
    assert len(list(unbroken.glob("pictures/*.jpg"))) == 5
    assert {"threshold.png", "worst_1.jpg"} <= {path.name for path in unbroken.glob("diagnostics/*")}
    threshold = detlight.load(unbroken / "checkpoints/last.ckpt", device="cpu").best_threshold
    assert threshold == results(unbroken)["best_threshold"]["score"]


def test_a_run_stopped_again_and_again_ends_as_if_unbroken(unbroken, tmp_path, monkeypatch):
    # Inside an epoch and a logging window, at an epoch's end without and with validation, and before the last step.
    for step, number, workers in [(1, signal.SIGINT, 0), (3, signal.SIGUSR1, 2), (6, signal.SIGTERM, 1), (8, 15, 0)]:
        stop_at(monkeypatch, step, number)
        assert fit(tmp_path, SAME | {"data.num_workers": workers}) == 75
        assert checkpoint(tmp_path)["global_step"] == step
        assert not (tmp_path / "results.json").exists()
    monkeypatch.undo()
    assert fit(tmp_path, SAME) == 0
    assert_same_run(tmp_path, unbroken)


def test_the_number_of_workers_changes_no_batch(tmp_path, monkeypatch):
    seen = {0: [], 3: []}
    for workers, batches in seen.items():
        after_each_pass(monkeypatch, lambda model, batch, batches=batches: batches.append(vars(batch.map(torch.clone))))
        fit(tmp_path / str(workers), STATEFUL | {"data.num_workers": workers, "data.val": "null"})
    torch.testing.assert_close(seen[0], seen[3], rtol=0, atol=0)
    epochs = [torch.cat([batch["indices"] for batch in part]).tolist() for part in (seen[0][:6], seen[0][6:])]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(12))
    assert epochs[0] != epochs[1]


def test_a_finished_run_is_left_alone_and_another_experiment_is_refused(unbroken):
    before = contents(unbroken)
    assert fit(unbroken, SAME | {"data.num_workers": 1}) == 0
    with pytest.raises(UserError, match=r"model\.optimization\.lr \(0\.003 -> 0\.1\), seed_everything \(0 -> 1\)"):
        fit(unbroken, SAME | {"model.optimization.lr": 0.1, "seed_everything": 1})
    with pytest.raises(UserError, match="9 steps already"):
        fit(unbroken, SAME | {"trainer.max_epochs": 2})
    assert contents(unbroken) == before


def test_more_epochs_keep_the_earlier_outcome(tmp_path):
    fit(tmp_path, {"trainer.max_epochs": 1})
    first, weights = results(tmp_path), (tmp_path / "checkpoints/last.ckpt").read_bytes()
    (tmp_path / "results.json").unlink()  # as if killed just before writing it
    fit(tmp_path, {"trainer.max_epochs": 1})
    assert results(tmp_path) == first
    fit(tmp_path, {"trainer.max_epochs": 2})
    assert results(tmp_path / "finished-at-step-3") == first
    assert (tmp_path / "finished-at-step-3/checkpoints/last.ckpt").read_bytes() == weights
    assert [row["step"] for row in read_rows(tmp_path / "metrics.csv")] == [2, 3, 4, 6]


def test_the_users_own_files_are_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("# mine")
    with pytest.raises(UserError, match="would overwrite"):
        fit(tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "# mine"


def test_each_start_without_a_run_dir_gets_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        command.main(flags("null", {"trainer.fast_dev_run": "true"}))
    assert [results(folder)["steps"] for folder in Path("runs").glob("instant-*")] == [1, 1]


def test_a_non_finite_loss_is_named_and_never_saved(tmp_path, monkeypatch):
    measure, seen = Detector.measure, []

    def failing(self, batch, *arguments, **inputs):
        report = measure(self, batch, *arguments, **inputs)
        if self.training:
            seen.append(batch.indices.tolist())
            report.terms["head_box"] = report.terms["head_box"] * (math.nan if len(seen) == 5 else 1)
        return report

    monkeypatch.setattr(Detector, "measure", failing)
    with pytest.raises(UserError, match="head_box is nan at step 5") as caught:
        fit(tmp_path)
    files = read_data(TINY["data.train"]).files
    assert all(Path(str(files[index])).name in str(caught.value) for index in seen[4])
    assert checkpoint(tmp_path)["global_step"] == 3


def test_a_non_finite_gradient_is_never_saved(tmp_path, monkeypatch):
    def spoil(self, optimizer):
        self.detector.head.classifier.bias.grad.fill_(math.nan)

    monkeypatch.setattr(DetectionModule, "on_before_optimizer_step", spoil)
    with pytest.raises(UserError, match="step 1 made the weights non-finite"):
        fit(tmp_path, {"trainer.max_steps": 1})
    assert not list(tmp_path.rglob("*.ckpt"))


def test_lightnings_limits_count_optimiser_steps(tmp_path):
    limits = {"limit_train_batches": 2, "val_check_interval": 3, "limit_val_batches": 1, "max_epochs": 4}
    mixed = {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "num_sanity_val_steps": 1}
    fit(tmp_path, STATEFUL | {f"trainer.{key}": value for key, value in (limits | mixed).items()})
    assert [row["step"] for row in read_rows(tmp_path / "metrics.csv") if "val/AP" in row] == [3, 6, 8]
    assert len({each["image_id"] for each in json.loads((tmp_path / "detections.json").read_text())}) == 4


def test_rows_after_the_checkpoint_and_a_torn_line_are_dropped(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_bytes(b"step,loss\r\n10,0.5\r\n20,0.4\r\n3")
    MetricsFile(path, resumed_at=15).append({"step": 20, "loss": 0.3, "AP": 0.1})
    assert read_rows(path) == [{"step": 10, "loss": 0.5}, {"step": 20, "loss": 0.3, "AP": 0.1}]


def test_the_schedules_equal_torchs():
    schedulers = torch.optim.lr_scheduler
    for name, make in {
        "step": lambda optimizer: schedulers.MultiStepLR(optimizer, [60, 80]),
        "cosine": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 90),
    }.items():
        ours = Optimization(schedule=name, warmup_steps=0)
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=ours.lr)
        scheduler = make(optimizer)
        for step in range(90):
            assert ours.rates(optimizer, 90)(step) == pytest.approx(scheduler.get_last_lr()[0])
            optimizer.step()
            scheduler.step()
    warming = [Optimization(lr=1, warmup_steps=4).rates(optimizer, 90)(step) for step in range(-1, 5)]
    assert [after - before for before, after in pairwise(warming)] == [0.25, 0.25, 0.25, 0.25, 0]


@pytest.mark.parametrize(("devices", "most", "parts"), [(1, 2, 8), (4, 2, 2), (16, 2, 1), (3, 4, 2), (1, 5, 4)])
def test_a_batch_of_sixteen_fits_any_hardware(devices, most, parts):
    assert detlight.DetectionData("scenes", batch_size=16, max_images_per_device=most).passes_needed(devices) == parts
