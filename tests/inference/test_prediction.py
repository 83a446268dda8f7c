import json

import numpy as np
import pytest
import torch
from PIL import Image

import detlight
from detlight import predict
from detlight.data.selective_search import SelectiveSearch, selective_search
from detlight.data.settings import ImageSize
from detlight.errors import UserError
from detlight.losses import BoxLoss
from detlight.models.checkpoints import describe
from detlight.structures import Batch
from tests.models.tiny import tiny_detector

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8)


class LearnedWeight(BoxLoss):
    """A user's loss with a parameter of its own."""

    coder, needs_variance = "corner", True

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, match):
        return self.scale * match.deltas.sum(-1)


@pytest.fixture
def checkpoint(tmp_path):
    detlight.save(tiny_detector(head={"box_loss": LearnedWeight}), tmp_path / "model.ckpt", 64, 96)
    return tmp_path / "model.ckpt"


def test_a_loaded_detector_predicts_as_the_saved_one_without_its_loss_class(checkpoint):
    assert b"LearnedWeight" not in checkpoint.read_bytes()
    detector = tiny_detector(head={"box_loss": LearnedWeight}).eval()
    [expected] = detector.predict(Batch.from_lists([torch.tensor(PIXELS).permute(2, 0, 1)])).to_lists()
    found = detlight.load(checkpoint, "cpu")(PIXELS)
    assert found.names == ["abc"[label - 1] for label in expected["labels"]] != []
    torch.testing.assert_close({key: getattr(found, key) for key in expected}, expected, rtol=0, atol=0)


def test_every_kind_of_image_gives_the_same_boxes(checkpoint, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    tensor = torch.tensor(PIXELS).permute(2, 0, 1)
    predictor = detlight.load(checkpoint)
    found = predictor([PIXELS, tmp_path / "a.png", Image.fromarray(PIXELS).convert("RGBA"), tensor, tensor / 255])
    assert all(torch.equal(each.boxes, found[0].boxes) for each in found + predictor(tensor[None]))
    for wrong in (PIXELS.astype(float), PIXELS[..., 0], torch.tensor(PIXELS), None):
        with pytest.raises(UserError, match="an image must be"):
            predictor(wrong)


def test_boxes_and_sigmas_are_in_the_original_pixels(checkpoint):
    small, large = detlight.load(checkpoint)([PIXELS, PIXELS.repeat(3, axis=0).repeat(3, axis=1)])
    torch.testing.assert_close((large.boxes, large.sigmas), (3 * small.boxes, 3 * small.sigmas))


def test_a_detector_without_an_rpn_searches_new_images(tmp_path):
    search = SelectiveSearch(max_proposals=30)
    description = describe(tiny_detector(rpn=None), ImageSize(32, 48), search=search)
    torch.save({"detlight": description}, tmp_path / "fast.ckpt")
    boxes = detlight.load(tmp_path / "fast.ckpt", box_regression=False)(PIXELS).boxes
    proposals = torch.from_numpy(selective_search(PIXELS, search))
    assert (boxes[:, None] - proposals).abs().amax(-1).amin(-1).max() < 1e-3


def test_predict_writes_detections_and_pictures_and_survives_a_damaged_file(checkpoint, tmp_path, capsys):
    for name in ("photos/a/x.png", "photos/b/x.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(PIXELS).save(tmp_path / name)
    (tmp_path / "photos/broken.jpg").write_bytes(b"not a picture")
    arguments = ["--checkpoint", str(checkpoint), str(tmp_path / "photos"), "--out", str(tmp_path / "out"), "--voting"]
    assert predict.main(arguments) == 2
    assert "broken.jpg" in capsys.readouterr().err

    results = json.loads((tmp_path / "out/detections.json").read_text())
    expected = detlight.load(checkpoint, voting=True)(PIXELS)
    assert [row["image_id"] for row in results] == [name for name in ("a/x.png", "b/x.png") for _ in expected.names]
    x, y, width, height = results[0]["bbox"]
    assert [x, y, x + width, y + height] == pytest.approx(expected.boxes[0].tolist())
    assert (results[0]["category"], results[0]["sigmas"]) == (expected.names[0], expected.sigmas[0].tolist())
    assert len(list((tmp_path / "out/pictures").rglob("*.jpg"))) == 2
    with pytest.raises(UserError, match=r"would overwrite .*b/x\.png"):
        predict.main([*arguments[:2], str(tmp_path / "photos/a"), *arguments[3:]])


class Trap:
    def __reduce__(self):
        return exec, ("raise SystemExit('the checkpoint ran code')",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"detlight": Trap()}, "more than tensors"),
        ({"state_dict": {}}, "not a detlight checkpoint"),
        ({"detlight": {"version": 99}}, "version 99"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "other.ckpt")
    with pytest.raises(UserError, match=message):
        detlight.load(tmp_path / "other.ckpt")


def test_a_cut_file_and_a_mistyped_setting_are_named(checkpoint):
    with pytest.raises(UserError, match="Did you mean 'voting'"):
        detlight.load(checkpoint, votin=True)
    with pytest.raises(UserError, match=r"model\.postprocess\.nms"):
        detlight.load(checkpoint, nms="soft")
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged"):
        detlight.load(checkpoint)


def test_loading_in_inference_mode_gives_the_same_boxes(checkpoint):
    with torch.inference_mode():
        inside = detlight.load(checkpoint)(PIXELS)
        tiny_detector()
    assert torch.equal(inside.boxes, detlight.load(checkpoint)(PIXELS).boxes)
