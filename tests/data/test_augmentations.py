"""Labels are compared with the pixels: each object is a rectangle in a colour of its own."""

import colorsys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from detlight.data.augment.color import jitter_colors
from detlight.data.dataset import DetectionDataset, collate
from detlight.data.settings import Augmentation, ColorJitter, ImageSize, Mosaic, Rotation, ScaleJitter
from detlight.data.sources import read_data
from detlight.errors import UserError
from tests.data.writers import coco, write_json

SIZE = ImageSize(96, 160)
SIZES = [(120, 160), (126, 160), (160, 120), (90, 160), (200, 270), (100, 100)]
COLORS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (255, 0, 255), (0, 255, 255)])
JITTER, MOSAIC = Augmentation(scale_jitter=ScaleJitter()), Augmentation(mosaic=Mosaic(1))
EVERYTHING = Augmentation(0.5, 0.5, None, ["Transpose"], True, ScaleJitter(), Mosaic())


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """Image i has one object, of class i. The last is a crowd."""
    folder, images = tmp_path_factory.mktemp("painted"), {}
    for index, (height, width) in enumerate(SIZES):
        x1, y1, x2, y2 = box = [width // 8, height // 4, width * 3 // 4, height * 7 // 8]
        pixels = np.full((height, width, 3), 40, np.uint8)
        pixels[y1:y2, x1:x2] = COLORS[index]
        Image.fromarray(pixels).save(folder / f"{index}.png")
        images[f"{index}.png"] = [(str(index), box)]
    content = coco(images, size=(0, 0))
    content["annotations"][-1]["iscrowd"] = 1
    return read_data(write_json(folder / "a.json", content))


def samples(annotations, augmentation, epochs=12, **options):
    dataset = DetectionDataset(annotations, SIZE, augmentation, **options)
    return [dataset[epoch, index] for epoch in range(epochs) for index in range(len(dataset))]


@pytest.mark.parametrize(
    "augmentation",
    [
        JITTER,
        MOSAIC,
        Augmentation(right_angles=True),
        EVERYTHING,
        replace(EVERYTHING, rotation=Rotation(range=(90, 90))),
    ],
)
def test_boxes_and_proposals_follow_the_pixels(painted, augmentation):
    for image, target in samples(painted, augmentation, proposals=painted.boxes[:, None]):
        pixels = image.permute(1, 2, 0).numpy().astype(int)
        for label, color in enumerate(COLORS, start=1):
            shown = (abs(pixels - color) < 60).all(axis=2)
            around, within = np.zeros_like(shown), np.zeros_like(shown)
            for x1, y1, x2, y2 in target["boxes"][target["labels"] == label].round().int().tolist():
                around[max(0, y1 - 1) : y2 + 1, max(0, x1 - 1) : x2 + 1] = True
                within[y1 + 2 : max(0, y2 - 2), x1 + 2 : max(0, x2 - 2)] = True
            assert not (shown & ~around).any()
            assert not (within & ~shown).any()
        torch.testing.assert_close(target["proposals"], target["boxes"])
        assert target["iscrowd"][target["labels"] == 6].all()


def test_jitter_spans_its_range_on_one_canvas_for_each_aspect_ratio(painted):
    drawn = samples(painted, JITTER)
    shapes = {(target["index"].item(), *image.shape[1:]) for image, target in drawn}
    assert shapes == {(0, 96, 128), (1, 96, 128), (2, 128, 96), (3, 96, 160), (4, 96, 128), (5, 96, 96)}
    wide = Augmentation(scale_jitter=ScaleJitter((0.5, 2), canvas=(256, 320)))
    dataset = DetectionDataset(painted, SIZE, wide)
    boxes = torch.cat([dataset[epoch, 0][1]["boxes"] for epoch in range(100)])
    factors = (boxes[:, 2] - boxes[:, 0]) / (100 * 96 / 120)
    assert collate([dataset[0, index] for index in range(6)]).images.shape == (6, 3, 256, 320)
    assert 0.49 < factors.min() < 0.55 < 0.85 < factors.median() < 1.15 < 1.8 < factors.max() < 2.01


def test_a_mosaic_has_four_images_and_ignores_slivers(painted):
    first = painted.first_images(1)
    whole = 100 * 75 * (1.2 * 96 / 120) ** 2
    targets = [target for _, target in samples(first, Augmentation(mosaic=Mosaic(1, (1.2, 1.2))), epochs=30)]
    boxes, ignored = (torch.cat([target[key] for target in targets]) for key in ("boxes", "iscrowd"))
    shares = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1) / whole
    assert len(boxes) == 4 * 30
    assert shares[ignored].max() < 0.31
    assert shares[~ignored].min() > 0.29
    assert (
        30 < sum(len(target["boxes"]) == 4 for _, target in samples(first, Augmentation(mosaic=Mosaic(0.25)), 200)) < 70
    )


def test_right_angles_are_the_four_rotations(painted):
    dataset = DetectionDataset(painted, ImageSize(120, 160), Augmentation(0, right_angles=True))
    upright = np.asarray(Image.open(painted.files[0]))
    drawn = {dataset[epoch, 0][0].permute(1, 2, 0).numpy().tobytes() for epoch in range(30)}
    assert drawn == {np.rot90(upright, quarters).tobytes() for quarters in range(4)}


def test_the_last_epochs_are_as_without_the_strong_augmentations(painted):
    strong = Augmentation(scale_jitter=ScaleJitter(), mosaic=Mosaic(), color_jitter=ColorJitter(), plain_share=0.25)
    dataset, plain = DetectionDataset(painted, SIZE, strong, epochs=8), DetectionDataset(painted, SIZE, Augmentation())
    assert [torch.equal(dataset[epoch, 0][0], plain[epoch, 0][0]) for epoch in range(8)] == [False] * 6 + [True] * 2
    torch.testing.assert_close(dataset[3, 1], DetectionDataset(painted, SIZE, strong, epochs=8)[3, 1], rtol=0, atol=0)
    colored = DetectionDataset(painted, SIZE, replace(strong, color_jitter=None), epochs=8)
    torch.testing.assert_close(dataset[3, 1][1], colored[3, 1][1], rtol=0, atol=0)
    with pytest.raises(UserError, match="plain_share needs the number of epochs"):
        DetectionDataset(painted, SIZE, strong)


@pytest.mark.parametrize("seed", range(3))
def test_colour_jitter_equals_torchvisions_steps(seed):
    from torchvision.transforms.v2 import functional

    image = np.random.default_rng(seed).integers(70, 150, (20, 30, 3), np.uint8)
    brightness, contrast, saturation = 1 + np.random.default_rng(seed).uniform(-1, 1, 3) * 0.3
    expected = functional.adjust_saturation(torch.tensor(image).permute(2, 0, 1) / 255, saturation)
    expected = functional.adjust_brightness(functional.adjust_contrast(expected, contrast), brightness)
    found = jitter_colors(image, ColorJitter(0.3, 0.3, 0.3, 0), np.random.default_rng(seed))
    np.testing.assert_allclose(found, expected.permute(1, 2, 0) * 255, atol=0.6)

    degrees = np.random.default_rng(seed).uniform(-1, 1, 4)[3] * 40
    [[pixel]] = jitter_colors(
        np.array([[[100, 180, 100]]], np.uint8), ColorJitter(0, 0, 0, 40), np.random.default_rng(seed)
    )
    assert colorsys.rgb_to_hsv(*pixel / 255)[0] * 360 == pytest.approx(120 + degrees, abs=2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ScaleJitter((2, 1)),
        lambda: ScaleJitter(canvas=(0, 64)),
        lambda: Mosaic(50),
        lambda: ColorJitter(brightness=2),
        lambda: Augmentation(plain_share=10),
    ],
)
def test_wrong_settings_name_their_key(build):
    with pytest.raises(UserError, match=r"^data\.augmentation\.(scale_jitter|mosaic|color_jitter|plain_share)"):
        build()
