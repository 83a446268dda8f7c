"""What a user's loss is given: padding, running statistics, and the run's progress."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from detlight.errors import UserError
from detlight.geometry import paired_iou
from detlight.losses import BoxLoss
from detlight.losses.checks import check_box_losses
from detlight.models.report import filled_rows
from tests.models.tiny import gradients, random_batch, tiny_detector


class InPlace(BoxLoss):
    """Divides by a running mean, as Wise-IoU does, and does not ask whether it is training."""

    def __init__(self, weight: float = 1.0):
        super().__init__(weight)
        self.register_buffer("mean", torch.ones(()))

    def update(self, value):
        self.mean.lerp_(value, 0.5)

    def forward(self, match):
        missing = 1 - paired_iou(match.boxes, match.target_boxes)
        self.update(missing.detach().mean())
        match.log("exact", (missing * match.valid).sum() / match.valid.sum())
        match.log("progress", match.progress)
        return self.weight * missing / self.mean


class Rebinding(InPlace):
    def update(self, value):
        self.mean = (self.mean + value) / 2


class InAttribute(Rebinding):
    def __init__(self):
        BoxLoss.__init__(self)
        self.mean = 1.0


class OnItsClass(BoxLoss):
    mean = 1.0

    def forward(self, match):
        OnItsClass.mean /= 2
        return match.deltas.sum(-1) / self.mean


def matches(detector, loss, batch):
    seen = []
    loss.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    detector.loss(batch)
    return seen


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=80).filter(any))
def test_real_rows_stay_and_are_repeated_evenly(valid):
    valid = torch.tensor(valid)
    rows = filled_rows(valid)
    assert torch.equal(rows[valid], valid.nonzero().flatten())
    assert valid[rows].all()
    repeats = rows.bincount(minlength=len(valid))[valid]
    # No stretch of rows, such as one image's, gets more than its share.
    assert (repeats.cumsum(0) - torch.arange(1, len(repeats) + 1) * len(valid) / len(repeats)).abs().max() <= 1


@pytest.mark.parametrize("part", ["rpn", "head"])
def test_a_plain_mean_is_that_of_the_positives(part):
    detector = tiny_detector(rpn={"samples": 256} if part == "rpn" else None, head={"samples": 128})
    batch = random_batch(proposals=300)
    [match] = matches(detector, getattr(detector, part).regressor.loss, batch)
    ious = paired_iou(match.references, match.target_boxes)
    assert 0 < match.valid.float().mean() < 0.25
    assert ious.mean().item() == pytest.approx(ious[match.valid].mean().item(), abs=0.005)
    assert match.target_deltas.abs().mean() / match.target_deltas[match.valid].abs().mean() == pytest.approx(
        1, abs=0.03
    )
    objects = (match.target_boxes[:, None] == batch.boxes[batch.objects]).all(-1).int().argmax(1)
    assert torch.equal(match.labels, batch.labels[batch.objects][objects])
    torch.testing.assert_close(
        getattr(detector, part).regressor.coder.encode(match.target_boxes, match.references), match.target_deltas
    )


def test_a_class_loss_s_padding_repeats_the_samples():
    detector = tiny_detector(rpn=None, head={"samples": 60})
    [match] = matches(detector, detector.head.class_loss, random_batch(counts=(4, 2), proposals=12))
    assert (match.valid.sum(), len(match.valid)) == (30, 120)
    for values in (match.logits, match.ious, match.labels.float()):
        torch.testing.assert_close(values.mean(0), values[match.valid].mean(0))
    assert torch.equal(match.labels > 0, match.ious >= 0.5)


@pytest.mark.parametrize(
    ("loss", "compiled"), [(InPlace, False), (Rebinding, False), (InPlace, True), (Rebinding, True)]
)
def test_only_training_on_positives_moves_a_running_mean(loss, compiled):
    backbone = {"strides": (2,), "fpn_channels": None}
    detector = tiny_detector(backbone, rpn=None, head={"box_loss": loss}, fast=False)
    torch.compiler.reset()
    measure = torch.compile(detector.measure, fullgraph=True, backend="aot_eager") if compiled else detector.measure
    batch, empty = (random_batch(counts=counts, proposals=300) for counts in ((3, 2), (0, 0)))
    mean = detector.head.regressor.loss.mean
    check_box_losses(detector)
    with torch.inference_mode():
        detector.eval().measure(batch)
    detector.train()
    report = measure(empty, torch.tensor(0.5))
    assert all(gradient.isfinite().all() for gradient in gradients(detector, sum(report.terms.values())))
    assert mean == 1 and report.terms["head_box"] == 0 and report.metrics["head_box_progress"].isnan()

    with torch.compiler.set_stance("fail_on_recompile"):
        report = measure(batch, torch.tensor(0.75))
    sum(report.terms.values()).backward()
    assert detector.head.regressor.loss.mean is mean
    assert mean.item() == pytest.approx((1 + report.metrics["head_box_exact"].item()) / 2, abs=0.005)
    assert report.metrics["head_box_progress"] == 0.75


def test_only_a_state_that_cannot_be_saved_is_refused():
    check_box_losses(tiny_detector(rpn={"box_loss": {"class_path": "SumLoss", "losses": [InAttribute]}}))
    with pytest.raises(UserError, match="OnItsClass keeps a state"):
        check_box_losses(tiny_detector(head={"box_loss": OnItsClass}))
