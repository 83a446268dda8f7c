"""The mistakes that people make in a loss of their own, and editing one between runs."""

import sys

import pytest

from detlight import fit
from detlight.errors import UserError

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
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def train(text):
        (tmp_path / "edited_loss.py").write_text(text)
        sys.modules.pop("edited_loss", None)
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
