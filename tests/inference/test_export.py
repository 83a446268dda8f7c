"""Exported files, and the ops that stand in for our kernels. Tracing is slow, so there is one file of each format."""

import json
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import detlight
from detlight import export, ops
from detlight.data.images import resize_image
from detlight.data.settings import ImageSize
from detlight.errors import UserError
from detlight.inference.export import files, torch_ops
from detlight.inference.export.graph import Standalone, Translation
from detlight.inference.export.resizing import resize_and_pad
from detlight.inference.export.verification import compare, make_cases
from detlight.models import Backbone
from tests.inference.support import noise, save
from tests.models.tiny import random_boxes

WITHOUT_DETLIGHT = """
import json, sys, torch
sys.modules.update(detlight=None, torchvision=None, timm=None)
inside = {"classes": ""}
model = torch.export.load("model.pt2", extra_files=inside).module()
torch.save([json.loads(inside["classes"]), list(map(model, torch.load("batches.pt")))], "found.pt")
"""


def assert_same(found, predictor, images):
    for index, expected in enumerate(predictor(list(images))):
        count = len(expected.scores)
        assert count > 0 and not found["labels"][index, count:].any()
        for name, rows in found.items():
            torch.testing.assert_close(
                torch.as_tensor(rows)[index, :count], getattr(expected, name), rtol=1e-3, atol=1e-3
            )


def test_an_onnx_file_gives_the_checkpoints_detections_at_any_size(tmp_path, capsys):
    checkpoint, out = save(tmp_path / "model.ckpt", head={"box_loss": "KLLoss"}), tmp_path / "model.onnx"
    export.main(["--checkpoint", checkpoint, "--out", str(out), "--voting", "--size", "48"])
    assert "of the checkpoint's" in capsys.readouterr().out
    onnx.checker.check_model(out)
    assert sys.prefix.encode() not in out.read_bytes()
    session = onnxruntime.InferenceSession(out)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "猫"]
    for images in (noise(1, 50, 70), noise(4, 77, 41), noise(2, 20, 130)):
        found = dict(zip(files.OUTPUTS, session.run(files.OUTPUTS, {"images": images}), strict=True))
        assert_same(found, detlight.load(checkpoint, "cpu", voting=True, size=48), images)


def test_a_pt2_file_runs_with_torch_alone(tmp_path):
    predictor = detlight.load(save(tmp_path / "model.ckpt"), "cpu", fast=False, nms="gaussian")
    (tmp_path / "model.pt2").write_bytes(files.encode(predictor, ".pt2"))
    batches = [torch.tensor(noise(1, 50, 70)), torch.tensor(noise(3, 20, 130))]
    torch.save(batches, tmp_path / "batches.pt")
    subprocess.run([sys.executable, "-I", "-c", WITHOUT_DETLIGHT], cwd=tmp_path, check=True)
    classes, outputs = torch.load(tmp_path / "found.pt")
    assert classes == ["a", "猫"]
    for images, found in zip(batches, outputs, strict=True):
        assert_same(found, predictor, images.numpy())


@pytest.mark.parametrize("seed", range(12))
def test_resizing_is_within_one_level_of_opencv(seed):
    random = np.random.default_rng(seed)
    image, short_side = noise(*random.integers(1, 300, 2)), int(random.integers(8, 120))
    pixels, size, original = resize_and_pad(torch.tensor(image)[None], ImageSize(short_side, 150))
    expected = resize_image(image, short_side, 150)
    assert (tuple(size), tuple(original)) == (expected.shape[:2], image.shape[:2])
    padded = np.pad(expected, [(0, -side % 32) for side in expected.shape[:2]] + [(0, 0)])
    assert np.abs(pixels[0].permute(1, 2, 0).int().numpy() - padded).max() <= 1


def with_and_without_kernels(work):
    results = []
    for context in (nullcontext(), Translation(torch_ops.OPS)):
        with context:
            results.append(work())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", [(2, True), (0, True), (0, False), None])
def test_pooling_in_torchs_ops_equals_the_kernels(method):
    torch.manual_seed(0)
    maps = [torch.randn(2, 3, 40 // stride, 56 // stride) for stride in (2, 4, 8)]
    boxes = torch.cat([random_boxes(30, 80, 110) - 20, torch.tensor([[5.0, 5, 5, 5], [1, 3, 9, 11]])])
    rois, levels = torch.cat([torch.randint(2, (32, 1)), boxes], 1), torch.randint(-1, 2, (32,))  # none on the last
    pool = ops.pyramid_roi_align if method else ops.pyramid_roi_pool
    with_and_without_kernels(lambda: pool(maps, rois, levels, [1 / 2, 1 / 4, 1 / 8], (3, 2), *method or ()))


@pytest.mark.parametrize("share", [0, 0.7])
def test_suppression_and_voting_in_torchs_ops_equal_the_kernels(share):
    torch.manual_seed(0)
    boxes, valid = random_boxes(120, 50, 50).view(3, 40, 4), torch.rand(3, 40) < torch.tensor([[share], [0], [share]])
    scores, groups = torch.rand(3, 40).round(decimals=1).where(valid, -torch.inf), torch.randint(2, (3, 40))
    variances, kept = torch.rand(3, 40, 4), ops.padded_nms(boxes, scores, 0.3, 9)
    with_and_without_kernels(lambda: ops.padded_nms(boxes, scores, 0.3, 12, groups=groups))
    with_and_without_kernels(lambda: ops.padded_variance_voting(boxes, variances, valid, kept, sigma_t=0.1))
    for method in ("hard", "linear", "gaussian"):
        with_and_without_kernels(lambda method=method: ops.padded_soft_nms(boxes, scores, 30, method=method))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda found: found | {"boxes": found["boxes"] + 1},
        lambda found: found | {"sigmas": found["sigmas"] * 2},
        lambda found: found | {"labels": found["labels"].clamp(max=1)},
        lambda found: {name: rows[[0] * len(rows)] for name, rows in found.items()},
    ],
)
def test_a_file_that_differs_from_the_checkpoint_is_not_written(spoil, tmp_path, monkeypatch):
    checkpoint = save(tmp_path / "model.ckpt", head={"class_path": "CascadeHead", "box_loss": "KLLoss"})
    predictor = detlight.load(checkpoint, "cpu", fast=False)
    model = Standalone(predictor.detector, predictor.size, torch_ops.OPS)
    agreement = compare(model, make_cases(predictor, [noise(64, 80), noise(66, 80)]))
    assert agreement.matched == agreement.detections > 0
    monkeypatch.setattr(files, "encode", lambda *_: b"")
    monkeypatch.setattr(files, "open_file", lambda *_: lambda images: spoil(model(images)))
    with pytest.raises(UserError, match="nothing was written"):
        export.main(["--checkpoint", checkpoint, "--out", str(tmp_path / "model.pt2")])
    assert not (tmp_path / "model.pt2").exists()


class Choosy(Backbone):
    def normalize(self, images, sizes):
        return super().normalize(images if images.max() > 0 else images + 1, sizes)


@pytest.mark.parametrize(
    ("parts", "flags", "message"),
    [
        ({}, ["--out", "model.pb"], "must end in .onnx or .pt2"),
        ({}, ["--out", "mine.onnx"], "would overwrite"),
        ({}, ["--tile", "64"], "--tile cannot be exported"),
        ({}, ["--tta"], "--tta cannot be exported"),
        ({}, ["--precision", "bf16"], "--precision cannot be exported"),
        ({}, ["--score_threshold", "1", "--images", "a.png"], "detects nothing"),
        ({"rpn": None}, [], "without an RPN"),
        ({"head": None}, [], "no box head"),
        ({"backbone": {"class_path": Choosy}}, ["--trust_code"], r"model.backbone \(Choosy\) cannot be exported"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(parts, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.onnx").write_text("mine")
    Image.fromarray(noise(40, 40)).save("a.png")
    with pytest.raises(UserError, match=message):
        export.main(["--checkpoint", save("model.ckpt", **parts), "--out", "model.onnx", *flags])
    assert [(path.name, path.read_text()) for path in tmp_path.glob("*.onnx")] == [("mine.onnx", "mine")]
