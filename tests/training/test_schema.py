import subprocess
import sys

import pytest
import yaml

from detlight import fit as command
from detlight.config.build import build
from detlight.errors import UserError
from detlight.losses import BoxLoss, GIoULoss, KLLoss, RotationUncertaintyLoss
from tests.training.support import checkpoint, fit, resolved


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("trainer.max_epoch", 3, "trainer.max_epoch: no such key. Did you mean 'max_epochs'"),
        ("modle.head.samples", 3, "modle: no such key. Did you mean 'model'"),
        ("model.head.sample", 3, "model.head.sample: no such key. Did you mean 'samples'"),
        ("model.head.box_loss", "GIOULoss", "Did you mean 'GIoULoss'"),
        ("model.head.box_loss", "{class_path: GIoULoss, beta: 1}", "box_loss.beta: no such key"),
        ("model.head.box_loss", "nowhere.Loss", "cannot import nowhere.Loss"),
        ("model.head.box_loss", "torch.nn.L1Loss", "not a subclass"),
        ("model.head.box_loss", "{class_path: SumLoss, losses: []}", "at least one loss"),
        ("model.head.samples", 0, "model.head.samples: 0 does not fit"),
        ("model.optimization.optimizer", "adam", "Did you mean 'adamw'"),
        ("model.optimization.lr", "fast", "model.optimization.lr: 'fast'"),
        ("model.optimization.milestones", [8, 11], "fractions of the run"),
        ("model.weights", "README.mdd", "model.weights: README.mdd does not exist"),
        ("model.frozen", ["backbone", "rpn", "head"], "nothing to train"),
        ("model.rpn", "null", "data.proposals"),
        ("data.train", "configs/instant.yml", "data.train: .* does not exist. Did you mean 'configs/instant.yaml'"),
        ("data.batch_size", 0, "data.batch_size"),
        ("trainer.accumulate_grad_batches", 5, "cannot be split"),
        ("trainer.max_epochs", -1, "needs a length"),
        ("trainer.precision", "bf16-true", "round the boxes"),
        ("trainer.precision", "8", "precision"),
        ("trainer.accelerator", "abacus", "abacus"),
        ("trainer.default_root_dir", "x", "cannot be set"),
        ("stages", [{"name": "a"}, {"name": "b", "model": {"weights": "c"}}], "stage b: model.weights: c"),
        ("stages", [{"name": "a"}, {"name": "b", "data.batch_size": 0}], "data.batch_size"),
        ("trainer.callbacks", "{class_path: GradientAccumulationScheduler, scheduling: {1: 2}}", "cannot work"),
        ("trainer.callbacks", [{"class_path": "StochasticWeightAveraging", "swa_lrs": 0.1}], "use WeightAveraging"),
        ("trainer.callbacks", [{"class_path": "EarlyStoping"}], "Did you mean 'EarlyStopping'"),
        ("trainer.max_time", "soon", "DD:HH:MM:SS"),
        ("stages", [{"name": "../a"}], "cannot name"),
    ],
)
def test_a_mistake_is_one_line_before_anything_is_written(tmp_path, key, value, message):
    with pytest.raises(UserError, match=message) as caught:
        fit(tmp_path, {key: value})
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "config.yaml").exists()


def test_nested_losses_by_their_short_names():
    loss = "{class_path: RotationUncertaintyLoss, loss: {class_path: SumLoss, losses: [KLLoss, GIoULoss]}}"
    config = resolved(overrides=["--model.head.box_loss", loss])
    built = build(BoxLoss, config["model"]["head"]["box_loss"], "model.head.box_loss")
    assert isinstance(built, RotationUncertaintyLoss)
    assert [(type(each), each.weight) for each in built.loss.losses] == [(KLLoss, 1), (GIoULoss, 10)]


def test_a_loss_from_a_file_beside_the_config_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "loss_beside.py").write_text(
        "from detlight.losses import BoxLoss\n"
        "class Power(BoxLoss):\n"
        "    def __init__(self, power=2, **kwargs):\n"
        "        super().__init__(**kwargs)\n"
        "        self.power = power\n"
        "    def forward(self, match):\n"
        "        return self.weight * (match.deltas - match.target_deltas).pow(self.power).sum(-1)\n"
    )
    line = "model.head.box_loss: {class_path: loss_beside.Power, weight: 0.5}"
    (tmp_path / "mine.yaml").write_text(f"extends: configs/instant.yaml\n{line}")
    assert fit(tmp_path / "run", {"config": tmp_path / "mine.yaml", "trainer.max_steps": 1}) == 0
    stored = checkpoint(tmp_path / "run")["config"]["model"]["head"]["box_loss"]
    assert stored == {"class_path": "loss_beside.Power", "power": 2, "weight": 0.5}


def test_the_printed_config_is_complete_and_resolves_to_itself(capsys):
    assert command.main(["--config", "configs/instant.yaml", "--print_config"]) == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert printed["model"]["postprocess"]["nms_iou"] == 0.5
    assert "gradient_clip_val" in printed["trainer"]
    assert resolved([printed]) == printed


def test_help_imports_no_torch():
    command_line = [sys.executable, "-X", "importtime", "-m", "detlight.fit", "--help"]
    done = subprocess.run(command_line, capture_output=True, text=True, check=True)
    assert "--run_dir" in done.stdout
    assert "torch" not in done.stderr
