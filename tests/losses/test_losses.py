import math
from dataclasses import replace

import pytest
import torch
from torchvision import ops

from detlight import losses
from detlight.coders import CenterCoder
from detlight.config.build import build
from detlight.errors import UserError
from detlight.losses import (
    BoxLoss,
    BoxMatch,
    CIoULoss,
    ClassMatch,
    CrossEntropyLoss,
    FocalLoss,
    KLLoss,
    RotationUncertaintyLoss,
    SmoothL1Loss,
    SumLoss,
)
from detlight.structures import Batch
from tests.models.tiny import random_boxes, random_lists, tiny_detector

BOX_LOSSES = [name for name in losses.__all__ if issubclass(getattr(losses, name), BoxLoss)]
PLAIN = [name for name in BOX_LOSSES if name not in ("BoxLoss", "SumLoss", "RotationUncertaintyLoss")]
CHOICES = {name: name for name in PLAIN} | {
    "corner": {"class_path": "SmoothL1Loss", "coder": "corner"},
    "centre KL": {"class_path": "KLLoss", "coder": "center"},
    "sum": {"class_path": "SumLoss", "losses": ["KLLoss", "GIoULoss"]},
    "gated": "RotationUncertaintyLoss",
    "gated KL": {"class_path": "RotationUncertaintyLoss", "loss": "KLLoss"},
}
EVERY_LOSS = {name: build(BoxLoss, choice, "model.head.box_loss") for name, choice in CHOICES.items()}
every_loss = pytest.mark.parametrize("loss", EVERY_LOSS.values(), ids=EVERY_LOSS)


def random_match(count=6, angle=0.0):
    torch.manual_seed(0)
    deltas, targets, log_variances = torch.randn(3, count, 4, dtype=torch.float64)
    boxes = random_boxes(2 * count, 60, 80).double()
    return BoxMatch(deltas, targets, boxes[:count], boxes[count:], log_variances, torch.full((count,), angle))


# Errors of 0.05, -0.5, 2 and 0. The boxes share 1, cover 9 and are enclosed by 3 x 4; their centres are (1, 1.5) apart.
WORKED = BoxMatch(
    deltas=torch.tensor([[0.05, -0.5, 3.0, 1.0]]),
    target_deltas=torch.tensor([[0.0, 0.0, 1.0, 1.0]]),
    boxes=torch.tensor([[0.0, 0, 2, 2]]),
    target_boxes=torch.tensor([[1.0, 1, 3, 4]]),
    log_variances=torch.tensor([[0.0, math.log(4), math.log(2), -1.0]]),
    angles=torch.zeros(1),
)
IOU, DISTANCE, ASPECT = 1 / 9, (1 + 1.5**2) / 25, 4 / math.pi**2 * (math.atan(1) - math.atan(2 / 3)) ** 2
KL = 0.05**2 / 2 + 0.125 / 4 + 1.5 / 2 + (math.log(8) - 1) / 2
FORMULAS = {
    "L1Loss": 2.55,
    "L2Loss": (0.05**2 + 0.25 + 4) / 2,
    "SmoothL1Loss": 9 * 0.05**2 / 2 + (0.5 - 1 / 18) + (2 - 1 / 18),
    "KLLoss": KL,
    "IoULoss": 10 * (1 - IOU),
    "LogIoULoss": -10 * math.log(IOU),
    "GIoULoss": 10 * (1 - IOU + 3 / 12),
    "DIoULoss": 10 * (1 - IOU + DISTANCE),
    "CIoULoss": 10 * (1 - IOU + DISTANCE + ASPECT**2 / (1 - IOU + ASPECT)),
    "sum": KL + 10 * (1 - IOU + 3 / 12),
    "gated KL": KL,
}


@pytest.mark.parametrize("name", [*PLAIN, "sum", "gated KL"])
def test_equals_its_formula(name):
    assert EVERY_LOSS[name](WORKED).tolist() == pytest.approx([FORMULAS[name]], rel=1e-6)


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("GIoULoss", ops.generalized_box_iou_loss),
        ("DIoULoss", ops.distance_box_iou_loss),
        ("CIoULoss", ops.complete_box_iou_loss),
    ],
)
def test_overlap_losses_have_torchvision_s_values_and_gradients(name, peer):
    match = random_match(200)
    match.boxes.requires_grad_()
    values = EVERY_LOSS[name](match), 10 * peer(match.boxes, match.target_boxes)
    torch.testing.assert_close(*[(value, torch.autograd.grad(value.sum(), match.boxes)) for value in values])


@every_loss
def test_passes_gradcheck(loss, monkeypatch):
    monkeypatch.setattr(CIoULoss, "aspect_factor", lambda *_: 0.3)  # by definition a constant to the gradient
    match = random_match(angle=3.0)

    def function(deltas, boxes, log_variances):
        return loss(BoxMatch(deltas, match.target_deltas, boxes, match.target_boxes, log_variances, match.angles))

    assert torch.autograd.gradcheck(
        function, [t.requires_grad_() for t in (match.deltas, match.boxes, match.log_variances)]
    )


@every_loss
def test_is_finite_on_empty_disjoint_and_inverted_boxes(loss):
    boxes = torch.tensor([[5.0, 5, 5, 5], [5, 5, 5, 5], [0, 0, 1, 1], [9, 9, 2, 2], [0, 0, 4, 0]], requires_grad=True)
    targets = torch.tensor([[5.0, 5, 5, 5], [0, 0, 9, 9], [50, 50, 60, 70], [1, 1, 8, 8], [3, 3, 3, 3]])
    coder, references = CenterCoder((10, 5)), torch.tensor([1.0, 1, 8, 8])
    deltas, target_deltas = coder.encode(boxes, references), coder.encode(targets, references)
    values = loss(BoxMatch(deltas, target_deltas, boxes, targets, torch.full((5, 4), -12.0), torch.zeros(5)))
    assert values.isfinite().all()
    assert torch.autograd.grad(values.sum(), boxes)[0].isfinite().all()


@pytest.mark.parametrize("loss", CHOICES.values(), ids=CHOICES)
def test_gives_every_parameter_a_finite_gradient_in_rpn_and_head(loss):
    detector = tiny_detector(rpn={"box_loss": loss}, head={"box_loss": loss})
    images, usual = random_lists()
    nothing = [{"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}] * 2
    zero_size = [{"boxes": torch.tensor([[9.0, 9, 9, 30], [20, 20, 20, 20]]), "labels": torch.ones(2)}] * 2
    rotated = [target | {"angle": 20.0} for target in usual]
    for targets, half_precision in ((rotated, False), (nothing, False), (zero_size, False), (usual, True)):
        with torch.autocast("cpu", torch.bfloat16, enabled=half_precision):
            terms = detector.loss(Batch.from_lists(images, targets))
        assert all(term.isfinite() and term.dtype == torch.float32 for term in terms.values())
        assert all(g.isfinite().all() for g in torch.autograd.grad(sum(terms.values()), list(detector.parameters())))
        if targets is nothing:
            assert terms["rpn_box"] == terms["head_box"] == 0 < terms["head_class"]


def test_kl_with_zero_log_variance_is_smooth_l1():
    match = random_match()
    match.log_variances.zero_()
    assert torch.equal(KLLoss()(match), SmoothL1Loss(beta=1.0)(match))


def test_an_extreme_variance_is_bounded_and_keeps_a_gradient():
    regressor = tiny_detector(head={"box_loss": KLLoss}).head.regressor
    regressor.log_variances.bias.data.fill_(-300)
    log_variances = regressor(torch.zeros(1, 32)).log_variances
    assert log_variances.min() >= -12
    assert (torch.autograd.grad(log_variances.sum(), regressor.log_variances.bias)[0] > 0).all()


@every_loss
@pytest.mark.parametrize("angle", [0.0, 90.0, -180.0])
def test_rotation_uncertainty_at_right_angles_is_the_wrapped_loss(loss, angle):
    match = random_match(angle=angle)
    match.boxes[0] = match.target_boxes[0] = torch.tensor([0, 0, 1e6, 1e6])  # an IoU of exactly 1
    assert torch.equal(RotationUncertaintyLoss(loss)(match), loss(match))


@pytest.mark.parametrize(
    ("delta", "expected"),
    [
        (10, [1, 0.979, 0.871, 0.675, 0.5, 0.5, 0.5, 0.5, 0.5]),
        (15, [1, 0.990, 0.940, 0.848, 0.766, 0.5, 0.5, 0.5, 0.5]),
        (30, [1, 0.997, 0.980, 0.949, 0.922, 0.833, 0.725, 0.5, 0.5]),
        (45, [1, 0.998, 0.985, 0.962, 0.942, 0.875, 0.793, 0.625, 0.5]),
    ],
)
def test_certainty_follows_the_paper_s_curve(delta, expected):
    angles = torch.tensor([0.0, 2, 5, 8, 10, 15, 20, 30, 45])
    for sign in (1, -1):
        assert RotationUncertaintyLoss(delta=delta).certainty(sign * angles).tolist() == pytest.approx(
            expected, abs=6e-4
        )


def test_rotation_uncertainty_stops_regressing_boxes_that_are_close_enough():
    boxes = torch.tensor([[0.0, 0, 10, 6], [0, 0, 10, 7]])  # IoU 0.6 and 0.7, either side of C(8 degrees)
    ones, target = torch.ones(2, 4), torch.tensor([0.0, 0, 10, 10])
    match = BoxMatch(ones, 0 * ones, boxes, target, 0 * ones, torch.full((2,), 8.0))
    assert RotationUncertaintyLoss(losses.L1Loss())(match).tolist() == [4, 0]
    match = replace(match, valid=torch.ones(2, dtype=torch.bool))
    assert RotationUncertaintyLoss(losses.L1Loss(), renormalize=True)(match).tolist() == [8, 0]


def test_the_choice_of_loss_changes_no_initial_weight():
    plain = tiny_detector().state_dict()
    uncertain = tiny_detector(rpn={"box_loss": KLLoss}, head={"box_loss": KLLoss}).state_dict()
    assert len(uncertain) == len(plain) + 4
    assert all(torch.equal(uncertain[name], value) for name, value in plain.items())


class Reduced(BoxLoss):
    def forward(self, match):
        return match.deltas.sum()


def test_mistakes_in_a_loss_are_named():
    with pytest.raises(UserError, match="Reduced must return one value per row"):
        tiny_detector(head={"box_loss": Reduced}).loss(Batch.from_lists(*random_lists()))
    with pytest.raises(UserError, match="same `coder`"):
        SumLoss([KLLoss(), SmoothL1Loss()])


def nested(name):
    return {"class_path": "RotationUncertaintyLoss", "loss": {"class_path": "SumLoss", "losses": [name]}}


@pytest.mark.parametrize("name", [name for name in PLAIN if "IoU" in name])
def test_an_overlap_loss_has_the_weight_for_its_place_and_the_config_shows_it(name):
    detector = tiny_detector(rpn={"box_loss": name}, head={"box_loss": name})
    assert detector.config["rpn"]["box_loss"]["weight"] == detector.rpn.regressor.loss.weight == 1
    assert detector.config["head"]["box_loss"]["weight"] == detector.head.regressor.loss.weight == 10
    assert build(BoxLoss, nested(name), "model.rpn.box_loss").loss.losses[0].weight == 1
    assert build(BoxLoss, {"class_path": name, "weight": 10}, "model.rpn.box_loss").weight == 10


@pytest.mark.parametrize("loss", ["KLLoss", nested("KLLoss")])
def test_kl_in_the_rpn_has_the_head_s_scale_of_deltas_and_the_config_shows_it(loss):
    unscaled = {"class_path": "KLLoss", "min_coder_weight": 0}
    line, spelled, before = (
        tiny_detector(rpn=rpn, head={"box_loss": "KLLoss"})
        for rpn in ({"box_loss": loss}, {"box_loss": unscaled, "coder_weights": (10, 5)}, {"box_loss": unscaled})
    )
    batch = Batch.from_lists(*random_lists())
    assert line.loss(batch) == spelled.loss(batch) != before.loss(batch)
    assert "'min_coder_weight': 10.0" in repr(line.config["rpn"])
    assert (line.head.regressor.coder.position_weight, line.head.regressor.coder.size_weight) == (10, 5)


@pytest.mark.parametrize(("gamma", "alpha"), [(2.0, None), (0.5, 0.25)])
def test_focal_loss_of_one_class_is_torchvision_s(gamma, alpha):
    torch.manual_seed(0)
    logits, labels = (3 * torch.randn(50, 2, dtype=torch.float64)).requires_grad_(), torch.randint(2, (50,))
    ours = FocalLoss(gamma=gamma, alpha=alpha)(ClassMatch(logits, torch.ones(50), labels=labels))
    peer = ops.sigmoid_focal_loss(logits[:, 1] - logits[:, 0], labels.double(), alpha or -1, gamma)
    torch.testing.assert_close(*[(value, torch.autograd.grad(value.sum(), logits)) for value in (ours, peer)])


def test_class_losses_equal_their_formulas_and_stay_finite_when_certain():
    logits = torch.tensor([[0.0, math.log(2), math.log(5)], [0, 0, 200], [200, 0, 0]], requires_grad=True)
    match, entropy = ClassMatch(logits, torch.ones(3), labels=torch.tensor([1, 2, 2])), -math.log(2 / 8)
    assert CrossEntropyLoss(3)(match).tolist() == pytest.approx([3 * entropy, 0, 600])
    assert FocalLoss(3)(match).tolist() == pytest.approx([3 * 0.75**2 * entropy, 0, 600])
    assert torch.autograd.grad(FocalLoss(gamma=0.5)(match).sum(), logits)[0].isfinite().all()


class OwnDefault(losses.GIoULoss):
    def __init__(self, weight: float = 5.0):
        super().__init__(weight)


def test_a_subclass_s_own_default_weight_holds_in_the_rpn_too():
    assert build(BoxLoss, OwnDefault, "model.rpn.box_loss").weight == 5
