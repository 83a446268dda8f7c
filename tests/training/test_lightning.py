"""The module and the data under a plain Trainer, Lightning's callbacks under `fit`, and `detlight.train`."""

import json
from copy import deepcopy

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from timm.layers import BatchNormAct2d

import detlight
from detlight.config.files import read_layers
from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.runs.metrics_file import read_rows
from detlight.training.optimization import Optimization
from tests.training.support import TINY, assert_same_run, checkpoint, fit, results

(INSTANT,) = read_layers(["configs/instant.yaml"])
SIZE = {"short_side": 64, "long_side": 64}
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
TIMED = {"trainer.max_time": "00:00:00:00"}  # a step for each start


def tiny_data():
    return detlight.DetectionData(TINY["data.train"], TINY["data.val"], batch_size=4, size=SIZE)


class Penalised(detlight.DetectionModule):
    def __init__(self, penalty: float = 0.0, **settings):
        super().__init__(**settings)
        self.penalty = penalty

    def training_step(self, batch, batch_idx):
        extra = self.penalty * self.detector.head.classifier.weight.square().sum()
        self.log("train/penalty", extra)
        return super().training_step(batch, batch_idx) + extra


class FirstHalf(detlight.DetectionData):
    def read(self):
        train, val = super().read()
        return train.first_images(len(train) // 2), val


class Counting(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        self.log("mine/step", float(trainer.global_step))

    def on_train_epoch_end(self, trainer, module):
        self.log("mine/epoch", float(trainer.current_epoch))


class Shrinking(pl.Callback):
    def on_train_end(self, trainer, module):
        module.detector.head.classifier.bias.data[0] += 100  # all is background


def test_a_plain_trainer_trains_the_same_weights_as_fit_and_they_load_again(tmp_path):
    assert fit(tmp_path / "fit") == 0
    pl.seed_everything(0)
    data = tiny_data()
    module = detlight.DetectionModule(**INSTANT["model"], classes=data.classes)
    trainer = pl.Trainer(max_epochs=2, logger=pl.loggers.CSVLogger(tmp_path), log_every_n_steps=1, **QUIET)
    trainer.fit(deepcopy(module), data)
    trained = trainer.lightning_module
    torch.testing.assert_close(trained.state_dict(), checkpoint(tmp_path / "fit")["state_dict"], rtol=0, atol=0)
    assert float(trainer.callback_metrics["val/AP50"]) == pytest.approx(results(tmp_path / "fit")["AP50"])
    assert "train/head_box" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()
    for path in (trainer.checkpoint_callback.best_model_path, tmp_path / "fit/checkpoints/best.ckpt"):
        loaded, predictor = detlight.DetectionModule.load_from_checkpoint(path), detlight.load(path, "cpu")
        torch.testing.assert_close(loaded.detector.state_dict(), predictor.detector.state_dict(), rtol=0, atol=0)


def test_a_subclass_takes_its_classes_from_the_data_and_comes_back_as_itself(tmp_path):
    trainer = pl.Trainer(max_steps=1, limit_val_batches=1, logger=False, default_root_dir=tmp_path, **QUIET)
    trainer.fit(Penalised(penalty=2.0, **INSTANT["model"]), tiny_data())
    loaded = Penalised.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert (loaded.penalty, loaded.detector.classes) == (2, read_data(TINY["data.train"]).classes)


def test_subclasses_and_callbacks_from_a_config_log_and_resume(tmp_path):
    overrides = {key: value for key, value in TINY.items() if key != "data.size"} | {"data.size": SIZE}
    overrides |= {"model": Penalised, "model.penalty": 2, "data": FirstHalf, "trainer.log_every_n_steps": 3}
    overrides["trainer.callbacks"] = [Counting, "LearningRateMonitor", "RichProgressBar"]
    overrides["trainer.logger"] = {"class_path": "TensorBoardLogger", "save_dir": tmp_path / "board"}
    run = detlight.train("configs/instant.yaml", overrides | {"run_dir": tmp_path / "run"})
    assert (run.results["steps"], run.config["model"]["head"]["samples"]) == (4, 32)
    rows = {row["step"]: row for row in run.metrics}
    assert (rows[3]["mine/step"], rows[2]["mine/epoch"], rows[4]["mine/epoch"]) == (3, 0, 1)
    assert rows[3]["lr-AdamW/new"] == rows[3]["lr"]
    assert rows[3]["train/penalty"] > 0
    events = b"".join(file.read_bytes() for file in tmp_path.glob("board/**/events.*"))
    assert all(name in events for name in (b"val/AP", b"train/loss", b"mine/step"))

    timed = overrides | TIMED | {"run_dir": tmp_path / "timed"}
    outcomes = [detlight.train({"extends": "configs/instant.yaml"}, timed).results for _ in range(4)]
    assert outcomes[:3] == [None] * 3
    torch.testing.assert_close(
        *(checkpoint(tmp_path / name)["state_dict"] for name in ("run", "timed")), rtol=0, atol=0
    )


def test_early_stopping_on_a_training_metric_scores_the_weights_that_it_stopped_at(tmp_path):
    callback = {"class_path": "EarlyStopping", "monitor": "train/loss", "patience": 1, "min_delta": 99}
    rarely = {"trainer.check_val_every_n_epoch": 9, "trainer.log_every_n_steps": 50, "trainer.max_epochs": 9}
    assert fit(tmp_path, rarely | {"trainer.callbacks": [callback | {"check_on_train_epoch_end": True}]}) == 0
    assert [(row["step"], "val/AP" in row) for row in read_rows(tmp_path / "metrics.csv")] == [(6, True)]
    assert results(tmp_path)["stopped_early"]


def test_averaged_weights_are_scored_saved_and_resumed(tmp_path):
    settings = {"trainer.callbacks": [{"class_path": "EMAWeightAveraging", "decay": 0.5}], "trainer.max_steps": 4}
    assert [fit(tmp_path / "timed", settings | TIMED) for _ in range(3)] == [75] * 3
    saved, name = checkpoint(tmp_path / "timed"), "head.classifier.weight"
    assert torch.equal(saved["detlight"]["weights"][name], saved["state_dict"][f"detector.{name}"])
    assert not torch.equal(saved["detlight"]["weights"][name], saved["current_model_state"][f"detector.{name}"])
    assert [fit(tmp_path / name, settings) for name in ("timed", "whole")] == [0, 0]
    assert_same_run(tmp_path / "timed", tmp_path / "whole")


def test_weights_that_a_callback_changes_at_the_end_are_scored_again(tmp_path):
    assert fit(tmp_path, {"trainer.max_steps": 1, "trainer.callbacks": [f"{__name__}.Shrinking"]}) == 0
    assert json.loads((tmp_path / "detections.json").read_text()) == []


def test_any_torch_optimiser_and_schedule_resume_exactly(tmp_path):
    optimization = {
        "optimizer": {"class_path": "torch.optim.RAdam", "betas": [0.8, 0.9]},
        "schedule": {"class_path": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.5},
        "warmup_steps": 0,
        "decay_norms_and_biases": False,
    }
    settings = {"model.optimization": optimization, "trainer.max_steps": 3, "trainer.log_every_n_steps": 1}
    assert [fit(tmp_path / "timed", settings | TIMED) for _ in range(3)] == [75, 75, 0]
    assert fit(tmp_path / "whole", settings) == 0
    assert_same_run(tmp_path / "timed", tmp_path / "whole")
    assert [row["lr"] for row in read_rows(tmp_path / "whole/metrics.csv")] == pytest.approx([3e-3, 1.5e-3, 0.75e-3])
    optimizer = checkpoint(tmp_path / "whole")["optimizer_states"][0]
    for group in optimizer["param_groups"]:
        dimensions = {optimizer["state"][index]["exp_avg"].ndim > 1 for index in group["params"]}
        assert (group["betas"], dimensions) == ((0.8, 0.9), {group["weight_decay"] > 0})


def test_a_schedule_that_would_lose_its_momentum_is_refused():
    optimization = Optimization(schedule={"class_path": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.1})
    with pytest.raises(UserError, match="cycle_momentum"):
        optimization.rates(optimization.build_optimizer([torch.nn.Parameter(torch.ones(1))], []), 10)


def test_momentum_is_zero_after_a_first_step_that_the_loss_scaler_skips():
    class Overflow(pl.Callback):
        def on_after_backward(self, trainer, module):
            module.detector.head.classifier.bias.grad.fill_(torch.inf)

    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    options = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0} | QUIET
    trainer = pl.Trainer(max_steps=1, plugins=scaled, callbacks=Overflow(), **options)
    trainer.fit(detlight.DetectionModule(**INSTANT["model"] | {"optimization": {}}), tiny_data())
    assert not any(state["momentum_buffer"].any() for state in trainer.optimizers[0].state.values())


def test_synchronised_norms_keep_their_activations():
    backbone = {"name": "test_efficientnet", "pretrained": False, "strides": [8], "fpn_channels": 8}
    data = tiny_data()
    module = detlight.DetectionModule(**INSTANT["model"] | {"backbone": backbone}, classes=data.classes).eval()
    assert any(isinstance(layer, BatchNormAct2d) for layer in module.modules())
    module.trainer = trainer = pl.Trainer(devices=2, sync_batchnorm=True, logger=False, **QUIET)
    trainer.datamodule, images = data, torch.rand(1, 3, 32, 32)
    before = module.detector.backbone(images)
    module.setup("fit")
    synchronised = trainer.strategy._layer_sync.apply(module)
    assert any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in synchronised.modules())
    torch.testing.assert_close(synchronised.eval().detector.backbone(images), before)


def test_a_tiny_detector_learns_what_it_has_not_seen(tmp_path):
    data = {"data.train": "scenes:count=320,seed=0,size=96", "data.val": "scenes:count=40,seed=1,size=96"}
    quiet = {"run_dir": tmp_path, "wandb.mode": "disabled", "trainer.check_val_every_n_epoch": 4}
    assert detlight.train("configs/instant.yaml", data | quiet).results["AP50"] > 0.5
