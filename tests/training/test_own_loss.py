"""The mistakes that people make in a loss of their own, and editing one between runs."""

import sys

import pytest
import torch

from detlight import fit
from detlight.errors import UserError
from detlight.losses import L1Loss
from detlight.runs.metrics_file import read_rows
from tests.training import support

FILE = """
from detlight.losses import BoxLoss
SCALE = 1
def distance(match):
    return SCALE * (match.deltas - match.target_deltas).abs().sum(-1)
class Mine(BoxLoss):
    def forward(self, match):
        return self.weight * distance(match)
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited_loss", raising=False)

    def train(text):
        (tmp_path / "edited_loss.py").write_text(text)
        flags = "--config configs/instant.yaml --trainer.max_steps 1 --data.val null --wandb.mode disabled"
        loss = "{class_path: SumLoss, losses: [{class_path: edited_loss.Mine, weight: 3}]}"
        return fit.main([*flags.split(), "--run_dir", str(tmp_path / "run"), "--model.head.box_loss", loss])

    return train


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("distance(match)", "ignores its weight of 3"),
        ("self.weight * distance(match).detach()", "has no gradient"),
        ("self.weight * distance(match) + match.log_variances.sum(-1)", "needs_variance = True"),
    ],
)
def test_a_silent_mistake_is_refused_and_can_be_mended(train, returned, message):
    with pytest.raises(UserError, match=message):
        train(FILE.replace("self.weight * distance(match)", returned))
    assert train(FILE) == 0


def test_a_run_of_older_code_is_not_passed_off_as_the_new(train):
    assert train(FILE) == 0
    assert train(f"# A remark.\nimport math\n{FILE}\nclass Other(Mine):\n    pass\n") == 0
    for old, new in (("self.weight *", "2 * self.weight *"), (".abs()", ".square()"), ("SCALE = 1", "SCALE = 2")):
        with pytest.raises(UserError, match=r"the content of edited_loss\.Mine"):
            train(FILE.replace(old, new))


def test_an_edit_is_noticed_after_the_checkpoints_were_deleted(train, tmp_path):
    assert train(FILE) == 0
    (tmp_path / "run/checkpoints/last.ckpt").unlink()
    with pytest.raises(UserError, match=r"the content of edited_loss\.Mine"):
        train(FILE.replace("SCALE = 1", "SCALE = 2"))


ELABORATE = """
import edited_helper
from torch import abs as measure
from detlight.losses import BoxLoss
OPTIONS = {"power": 1}
OPTIONS["power"] = 2
CALLS = []
class Mine(BoxLoss):
    scale = 1
    def forward(self, match):
        from edited_helper import shift
        CALLS.append(1)
        distances = measure(match.deltas - match.target_deltas) ** OPTIONS["power"]
        return self.weight * self.scale * edited_helper.total(distances) + shift()
Mine.scale = 2
"""
HELPER = "FACTOR = 1\ndef total(values):\n    return FACTOR * values.sum(-1)\ndef shift():\n    return 0\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("FACTOR = 1", "FACTOR = 2"),
        ("return 0", "return 1"),
        ("abs as", "square as"),
        ('"] = 2', '"] = 33'),
        ("Mine.scale = 2", "Mine.scale = 500"),
    ],
)
def test_an_edit_is_noticed_wherever_the_class_reaches(train, tmp_path, monkeypatch, old, new):
    monkeypatch.delitem(sys.modules, "edited_helper", raising=False)
    helper = tmp_path / "edited_helper.py"
    helper.write_text(HELPER)
    assert train(ELABORATE) == 0
    helper.write_text(f"# A remark.\n{HELPER}def unused():\n    return 5\n")
    assert train(ELABORATE.replace("match):\n", 'match):  # why\n        """Words."""\n\n')) == 0
    helper.write_text(HELPER.replace(old, new))
    with pytest.raises(UserError, match=r"the content of edited_loss\.Mine"):
        train(ELABORATE.replace(old, new))


def test_what_a_class_changes_in_training_is_no_edit_and_what_its_user_changes_is(train, tmp_path):
    (tmp_path / "edited_helper.py").write_text(HELPER)
    sys.modules.pop("edited_helper", None)
    assert [train(ELABORATE), train(ELABORATE)] == [0, 0]
    sys.modules["edited_loss"].Mine.scale = 500
    with pytest.raises(UserError, match=r"the content of edited_loss\.Mine"):
        train(ELABORATE)


def test_the_second_fit_of_one_process_trains_the_edited_code(train, tmp_path):
    box_losses = []
    for scale in (1, 2):
        assert train(FILE.replace("SCALE = 1", f"SCALE = {scale}")) == 0
        folder = (tmp_path / "run").rename(tmp_path / str(scale))
        box_losses.append(read_rows(folder / "metrics.csv")[0]["train/head_box"])
    assert box_losses[1] == pytest.approx(2 * box_losses[0])


class RunningMean(L1Loss):
    def forward(self, match):
        losses = super().forward(match)
        self.mean = 0.5 * getattr(self, "mean", 1.0) + 0.5 * losses.mean().detach()
        return losses / self.mean


def test_a_state_in_a_plain_attribute_survives_a_resume_and_is_not_moved_by_validation(tmp_path):
    settings = {"model.head.box_loss": f"{__name__}.RunningMean", "trainer.max_steps": 4}
    assert support.fit(tmp_path / "whole", settings | {"data.val": "null"}) == 0
    assert [support.fit(tmp_path / "cut", settings | {"trainer.max_time": "00:00:00:00"}) for _ in range(4)][-1] == 0
    weights = (support.checkpoint(tmp_path / name)["state_dict"] for name in ("whole", "cut"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
