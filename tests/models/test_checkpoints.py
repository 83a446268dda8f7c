"""What a checkpoint holds, what reading one may do, and starting from one."""

import json
import pickle
import sys
import tarfile
from copy import deepcopy

import pytest
import torch

import detlight
from detlight import predict
from detlight.config.classes import Choice
from detlight.config.schema import Schema
from detlight.data.settings import ImageSize
from detlight.errors import UserError
from detlight.losses import BoxLoss, ClassLoss, CrossEntropyLoss, FocalLoss
from detlight.models import BoxHead, Detector, Head, IoUAssigner, RandomSampler
from detlight.models.checkpoints import describe, load_initial_weights, read_checkpoint, rebuild, upgrade_weights
from detlight.models.pooling import Pooler
from detlight.runs import version_1
from detlight.structures import Candidates
from tests.models.tiny import BACKBONE, RPN, random_batch, tiny_detector


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version_1")
    with tarfile.open("tests/released/version_1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("fast", [True, False])
def test_a_checkpoint_of_version_1_gives_the_detections_that_it_gave(released, fast):
    predictor = detlight.load(released / "finished/checkpoints/last.ckpt", "cpu", fast=fast)
    stored = json.loads((released / "finished/detections.json").read_text())
    for image in json.loads((released / "photos/labels.json").read_text())["images"]:
        found = predictor(released / "photos" / image["file_name"])
        rows = [row for row in stored if row["image_id"] == image["id"]]
        assert found.scores.tolist() == pytest.approx([row["score"] for row in rows], abs=1e-4)
        corners = torch.tensor([[x, y, x + w, y + h] for x, y, w, h in (row["bbox"] for row in rows)])
        torch.testing.assert_close(found.boxes, corners.view(-1, 4), atol=0.01, rtol=0)
    assert len(stored) > 50


def test_every_layer_of_version_1_starts_the_same_model(released, capsys):
    source = detlight.load(released / "weights.ckpt", "cpu", fast=False).detector
    detector = Detector(source.classes, **source.config)
    load_initial_weights(detector, released / "weights.ckpt")
    torch.testing.assert_close(detector.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert capsys.readouterr().err == ""


def test_version_1_s_weights_get_today_s_names_in_the_same_order(released):
    path = released / "finished/checkpoints/last.ckpt"
    names = list(detlight.load(path).detector.state_dict())
    upgraded = upgrade_weights(read_checkpoint(path)["state_dict"])
    assert list(upgraded) == [f"{owner}.{name}" for owner in ("detector", "average") for name in names]
    assert list(upgrade_weights(upgraded)) == list(upgraded)


@pytest.mark.parametrize("changes", [{}, {"rpn": None, "backbone": {"strides": (8,)}, "head": {"features": "warp"}}])
def test_a_copy_shares_nothing_with_its_original(changes):
    detector, batch = tiny_detector(**changes), random_batch(proposals=8)
    expected, copies = detector.loss(batch), [deepcopy(detector), pickle.loads(pickle.dumps(detector))]
    for value in detector.state_dict().values():
        value.zero_()
    for copy in copies:
        torch.testing.assert_close(copy.loss(batch), expected, rtol=0, atol=0)


def test_damage_anywhere_is_refused_in_one_line(released, tmp_path):
    whole, path = (released / "weights.ckpt").read_bytes(), tmp_path / "damaged.ckpt"
    for start in range(0, len(whole), 4096):
        for content in (whole[:start], (whole[:start] + bytes(4096) + whole[start + 4096 :])[: len(whole)]):
            path.write_bytes(content)
            with pytest.raises(UserError, match=r"^\S+damaged.ckpt is damaged, cut short or not a checkpoint .*\Z"):
                read_checkpoint(path)


class TemperedHead(BoxHead):
    def decode(self, embedding, rois):
        found = super().decode(embedding, rois)
        return found._replace(scores=found.scores / 2)


class SigmoidLoss(CrossEntropyLoss):
    def scores(self, logits):
        return logits.sigmoid()


class ForTraining:
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.register_buffer("count", torch.zeros(()))


class OwnAssigner(ForTraining, IoUAssigner): ...


class OwnSampler(ForTraining, RandomSampler): ...


class OwnClassLoss(ForTraining, FocalLoss): ...


def assert_predicts_as(rebuilt, detector):
    batch = random_batch()
    torch.testing.assert_close(vars(rebuilt.predict(batch)), vars(detector.eval().predict(batch)), rtol=0, atol=0)


@pytest.mark.parametrize("head", [{"class_path": TemperedHead}, {"class_loss": SigmoidLoss}])
def test_a_class_that_prediction_needs_is_named_and_needs_trust(head, tmp_path, released):
    detector = tiny_detector(head=head, fast=False)
    detlight.save(detector, tmp_path / "own.ckpt", 64, 64)
    assert_predicts_as(detlight.load(tmp_path / "own.ckpt", "cpu", trust_code=True, fast=False).detector, detector)
    arguments = [
        "--checkpoint",
        str(tmp_path / "own.ckpt"),
        str(released / "photos/0.jpg"),
        "--out",
        str(tmp_path / "out"),
    ]
    with pytest.raises(UserError, match=r"test_checkpoints\.(TemperedHead|SigmoidLoss).*--trust_code"):
        predict.main(arguments)
    assert predict.main([*arguments, "--trust_code"]) == 0


@pytest.mark.parametrize("kind", ["BoxHead", "CascadeHead"])
def test_classes_that_only_training_needs_are_not_named(kind):
    own = {"assigner": OwnAssigner, "sampler": OwnSampler}
    detector = tiny_detector(rpn=own, head=own | {"class_path": kind, "class_loss": OwnClassLoss}, fast=False)
    description = describe(detector, ImageSize())
    assert "Own" not in repr(description)
    assert_predicts_as(rebuild(description), detector)


class SigmoidByDefault(BoxHead):
    def __init__(self, class_loss: Choice[ClassLoss] = SigmoidLoss, **arguments):
        super().__init__(class_loss=class_loss, **arguments)


class BareHead(Head):
    def __init__(self, channels, strides, classes, box_loss: Choice[BoxLoss] = "L1Loss"):
        super().__init__()
        self.pooler, self.regressor = Pooler(strides, 1), torch.nn.Linear(channels, classes)

    def add_losses(self, report, features, proposals, batch): ...

    def candidates(self, features, proposals, batch):
        scores = self.regressor(self.pooler(features, proposals).view(*proposals.valid.shape, -1)).sigmoid()
        return Candidates(scores, proposals.boxes[:, :, None].expand(*scores.shape, 4))


@pytest.mark.parametrize("head", [{"class_path": SigmoidByDefault, "class_loss": "FocalLoss"}, BareHead])
def test_a_head_with_other_defaults_or_other_layers_comes_back_the_same(head):
    detector = Detector("abc", BACKBONE, RPN, head)
    assert_predicts_as(rebuild(describe(detector, ImageSize()), trust_code=True), detector)


@pytest.mark.parametrize("least", [0, 10])
def test_the_scale_of_kl_s_deltas_in_the_rpn_is_kept(least):
    detector = tiny_detector(rpn={"box_loss": {"class_path": "KLLoss", "min_coder_weight": least}}, fast=False)
    assert_predicts_as(rebuild(describe(detector, ImageSize())), detector)


def test_version_1_keeps_its_unscaled_kl_in_the_rpn(released):
    description = read_checkpoint(released / "weights.ckpt")["detlight"]
    description["rpn"] |= {"coder": "corner", "variance": True}
    deltas = {name: value for name, value in description["weights"].items() if name.startswith("rpn.regressor")}
    description["weights"] |= {name.replace("deltas", "log_variances"): value for name, value in deltas.items()}
    assert rebuild(description).rpn.regressor.coder.position_weight == 1

    record = json.loads((released / "interrupted/run.json").read_text())
    record["config"]["model"]["rpn"]["box_loss"] = {"class_path": "detlight.losses.KLLoss", "init_args": {"weight": 1}}
    identity = version_1.upgrade(record, released / "interrupted", [])["identity"]
    kept = {key: identity["settings"][key] for key in identity["defaults"]}
    assert Schema(earlier=kept).resolve(BoxLoss, ["KLLoss"], "model.rpn.box_loss")["min_coder_weight"] == 0


def test_a_part_that_was_swapped_in_is_not_saved_as_the_one_that_it_replaced(tmp_path):
    detector = tiny_detector()
    detector.head = tiny_detector(head={"class_path": TemperedHead}).head
    with pytest.raises(UserError, match=r"TemperedHead in detector\.head"):
        detlight.save(detector, tmp_path / "swapped.ckpt")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"neck": "planted.Neck"}, "needs the class planted.Neck"),
        ({"dict_kwargs": {"neck": "planted.Neck"}}, "dict_kwargs: no such key"),
        ({"options": {"checkpoint_path": "weights.pth"}}, "options.checkpoint_path cannot be set"),
        ({"options": {"pretrained_cfg_overlay": {"file": "weights.pth"}}}, "cannot be set"),
        ({"options": {"pretrained": True}}, "cannot be set"),
        ({"name": "local-dir:."}, "timm has no model"),
    ],
)
def test_an_untrusted_checkpoint_imports_and_reads_nothing(changes, message, tmp_path, monkeypatch):
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    description = describe(tiny_detector(), ImageSize())
    description["backbone"] |= changes
    with pytest.raises(UserError, match=message):
        rebuild(description)
    assert "planted" not in sys.modules


def test_a_checkpoint_s_pretrained_key_is_not_followed():
    detector = tiny_detector(fast=False)
    description = describe(detector, ImageSize())
    description["backbone"]["init_args"] = {"pretrained": "missing.pth"}
    assert_predicts_as(rebuild(description), detector)


def start_from_sevens(path, source=(), **changes):
    """The layers of a changed detector that do not get the weights of a plain one."""
    source = tiny_detector(**dict(source))
    for parameter in source.parameters():
        parameter.data.fill_(7)
    detlight.save(source, path)
    detector = tiny_detector(**changes)
    load_initial_weights(detector, path)
    loaded = {name: bool((value == 7).all()) for name, value in detector.named_parameters()}
    fresh = {name.rpartition(".")[0] for name, done in loaded.items() if not done}
    assert not any(done for name, done in loaded.items() if name.rpartition(".")[0] in fresh), "half a layer"
    return fresh


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({}, []),
        ({"head": {"box_loss": {"class_path": "KLLoss", "coder": "center"}}}, ["head.regressor.log_variances"]),
        ({"head": {"box_loss": "KLLoss"}}, ["head.regressor"]),
        ({"rpn": {"coder_weights": (10, 5)}}, ["rpn.regressor"]),
        ({"classes": "cba"}, ["head.classifier", "head.regressor"]),
        ({"head": {"class_loss": "FocalLoss"}}, []),
        ({"head": {"class_loss": SigmoidLoss}}, ["head.classifier"]),
        ({"rpn": {"anchor_sizes": ((16, 20, 26), (32, 40, 52))}}, ["rpn.objectness", "rpn.regressor"]),
        ({"rpn": {"aspect_ratios": (2, 1, 0.5)}}, ["rpn.objectness", "rpn.regressor"]),
        ({"rpn": {"anchor_sizes": ((16,), (32,))}}, []),
        ({"head": {"size": 2}}, ["head.tower"]),
        ({"head": {"hidden": (32, 32)}}, ["head.tower.hidden.1"]),
        ({"head": {"class_path": "IoUBranchHead"}}, ["head.iou_branch"]),
        ({"backbone": {"neck": "PathAggregationNeck"}}, ["backbone.neck.down", "backbone.neck.fuse"]),
        (
            {"head": {"class_path": "CascadeHead"}},
            ["head.regressor", *(f"head.later_stages.{i}.regressor" for i in (0, 1))],
        ),
    ],
)
def test_fine_tuning_takes_every_layer_that_fits_and_means_the_same(tmp_path, capsys, changes, named):
    fresh = start_from_sevens(tmp_path / "source.ckpt", **changes)
    layers = {name.rpartition(".")[0] for name, _ in tiny_detector(**changes).named_parameters()}
    assert fresh == {layer for layer in layers if layer.startswith(tuple(named))}
    assert capsys.readouterr().err.strip().rpartition(": ")[2] == ", ".join(named)


def test_a_class_agnostic_regressor_serves_other_classes_and_spare_layers_are_named(tmp_path, capsys):
    source = {"head": {"class_path": "CascadeHead"}}
    assert start_from_sevens(tmp_path / "a", source, head={"class_agnostic": True}, classes="xyz") == {
        "head.classifier"
    }
    assert "this model lacks: head.later_stages\n" in capsys.readouterr().err


def test_another_architecture_keeps_its_own_weights_and_a_file_of_no_use_is_refused(tmp_path):
    other = {"name": "test_convnext"}
    assert "rpn.convs.0" not in start_from_sevens(tmp_path / "a", backbone=other)
    with pytest.raises(UserError, match="no layer fits"):
        start_from_sevens(tmp_path / "b", backbone=other | {"fpn_channels": 8}, head=None)
