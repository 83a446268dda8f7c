"""Labels follow pixels: each box is compared with the pixels of a drawn shape, after both went through augmentation."""

import numpy as np
import pytest
from PIL import Image

import detlight
from detlight.data.dataset import DetectionDataset
from detlight.data.images import load_image
from detlight.data.rotation import draw_angle, rotated_test_set
from detlight.data.settings import Augmentation, ImageSize, Rotation
from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.geometry import rotate_boxes, rotate_points
from tests.data.writers import coco, write_coco, write_json

SIZE = ImageSize(150, 330)
BOX = [170, 22, 290, 78]  # near a corner of the 300 x 120 image, so that a fixed canvas cuts it
OCTAGON = [200, 22, 270, 22, 290, 40, 290, 55, 250, 78, 190, 78, 170, 60, 170, 45]
ANY_ANGLE = (-180.0, 180.0)


def drawn(folder, shape="ellipse", portrait=False, copies=1):
    """One white shape on black, with exact coverage at its edge."""
    y, x = (np.mgrid[:480, :1200] + 0.5) / 4
    corners = np.reshape(OCTAGON, (-1, 2))
    edges = zip(corners, np.roll(corners, -1, axis=0), strict=True)
    inside = {
        "ellipse": np.hypot((x - 230) / 60, (y - 50) / 28) < 1,
        "largest": (abs(x - 230) < 60) & (abs(y - 50) < 28),
        "outline": np.all([(b[0] - a[0]) * (y - a[1]) > (b[1] - a[1]) * (x - a[0]) for a, b in edges], axis=0),
    }[shape]
    pixels, box = (inside.reshape(120, 4, 300, 4).mean(axis=(1, 3)) * 255).astype(np.uint8), BOX
    if portrait:
        pixels, box, corners = pixels.T, [BOX[1], BOX[0], BOX[3], BOX[2]], corners[:, ::-1]
    content = coco({f"{copy}.png": [("shape", box)] for copy in range(copies)}, size=pixels.shape[::-1])
    for image in content["images"]:
        Image.fromarray(pixels).save(folder / image["file_name"])
    content["annotations"][0]["segmentation"] = [corners.ravel().tolist()] if shape == "outline" else []
    return write_json(folder / "truth.json", content)


def lit_box(image, level=127):
    """Around the bright pixels of a [H, W] image."""
    rows, columns = np.nonzero(np.asarray(image) > level)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else None


def assert_tight(image, box, tolerance=1.0):
    """The label holds the bright pixels, and is held by the dim ones, which include a thin tip's."""
    inner, outer = np.array(lit_box(image[0])), np.array(lit_box(image[0], level=10))
    outward = np.array([-1, -1, 1, 1])
    assert ((inner - box.numpy()) * outward <= tolerance).all()
    assert ((box.numpy() - outer) * outward <= tolerance).all()


@pytest.mark.parametrize("portrait", [False, True])
def test_an_ellipses_label_is_within_a_pixel_through_the_data_module(tmp_path, portrait):
    data = {"train": str(drawn(tmp_path, portrait=portrait, copies=120)), "val": None, "batch_size": 4}
    data["size"] = {"short_side": 150, "long_side": 330, "train_short_sides": [55, 100, 150, 260]}
    data["augmentation"] = {"vertical_flip": 0.5, "rotation": {"range": list(ANY_ANGLE)}}
    module = detlight.DetectionData(**data)
    module.setup()
    angles = []
    for batch in module.train_dataloader():
        np.testing.assert_allclose(batch.boxes[:, 0], [lit_box(image[0]) for image in batch.images], atol=1)
        angles += batch.angles.tolist()
    assert len(angles) == 120
    assert np.histogram(angles, 6, ANY_ANGLE)[0].all()


CROPS = [{"RandomCrop": {"height": 100, "width": 230}}, {"PadIfNeeded": {"min_height": 140, "min_width": 280}}]
MOVES = ["VerticalFlip", "RandomRotate90", {"Affine": {"shear": [-10, 10], "scale": [0.8, 1.2], "p": 1}}]


@pytest.mark.parametrize("labels", ["ellipse", "largest", "outline"])
@pytest.mark.parametrize(("expand", "transforms"), [(True, []), (False, []), (True, CROPS), (False, MOVES)])
def test_labels_stay_tight_when_objects_leave_the_frame(tmp_path, labels, expand, transforms):
    rotation = Rotation(range=ANY_ANGLE, labels=labels, expand=expand)
    augmentation = Augmentation(vertical_flip=0.5, rotation=rotation, transforms=transforms)
    dataset, seen = DetectionDataset(read_data(drawn(tmp_path, labels)), SIZE, augmentation), 0
    for epoch in range(40):
        image, target = dataset[epoch, 0]
        assert max(image.shape) <= SIZE.long_side
        if lit_box(image[0]) is not None:
            # Where an edge meets the frame at a shallow angle, half a pixel across it is several along it.
            assert_tight(image, target["boxes"][0], tolerance=1 if expand and not transforms else 2)
            seen += 1
        elif lit_box(image[0], level=0) is None:
            assert len(target["boxes"]) == 0 or (target["boxes"][0, 2:] - target["boxes"][0, :2]).min() < 1
    assert seen >= 15


def test_the_angle_is_anticlockwise_and_reaches_the_target(tmp_path):
    annotations = read_data(drawn(tmp_path))
    augmentation = Augmentation(horizontal_flip=0, rotation=Rotation(range=(90, 90)))
    image, target = DetectionDataset(annotations, ImageSize(120, 300), augmentation)[0, 0]
    np.testing.assert_array_equal(image.permute(1, 2, 0), np.rot90(load_image(annotations, 0)))
    np.testing.assert_allclose(target["boxes"], [[22, 10, 78, 130]], atol=1e-4)
    assert target["angle"] == 90


@pytest.mark.parametrize("transforms", [[], MOVES])
def test_proposals_follow_the_geometry(tmp_path, transforms):
    annotations = read_data(drawn(tmp_path))
    augmentation = Augmentation(vertical_flip=0.5, rotation=None if transforms else Rotation(), transforms=transforms)
    dataset = DetectionDataset(annotations, SIZE, augmentation, proposals=[annotations.boxes.astype(np.float32)])
    for epoch in range(8):
        _, target = dataset[epoch, 0]
        np.testing.assert_allclose(target["proposals"], target["boxes"], atol=1e-3)


def test_angles_are_normal_by_default():
    random = np.random.default_rng(0)
    angles = np.array([draw_angle(Rotation(), random) for _ in range(4000)])
    assert (angles.mean(), angles.std(), (abs(angles) > 10).mean()) == pytest.approx((0, 15, 0.505), abs=0.5, rel=0.04)
    assert np.mean([draw_angle(Rotation(probability=0.3), random) != 0 for _ in range(2000)]) == pytest.approx(0.3, 0.1)


@pytest.mark.parametrize("degrees", [0, 20, -37.5, 90, 200])
def test_a_rotated_test_sets_truth_bounds_its_pixels(tmp_path, degrees):
    rotated = rotated_test_set(read_data(drawn(tmp_path, "outline")), degrees)
    image, target = DetectionDataset(rotated, ImageSize(*sorted(rotated.sizes[0].tolist())))[0, 0]
    np.testing.assert_allclose(rotated.boxes[0], lit_box(image[0]), atol=1)
    np.testing.assert_allclose(target["boxes"], rotated.boxes, atol=1e-3)


def test_outlines_must_exist_and_match_the_boxes(tmp_path):
    content = coco()
    with pytest.raises(UserError, match="a rotated test set needs outlines"):
        rotated_test_set(read_data(write_coco(tmp_path, content)), 10)
    with pytest.raises(UserError, match="`labels: outline` needs outlines"):
        DetectionDataset(read_data(tmp_path), SIZE, Augmentation(rotation=Rotation(labels="outline")))
    content["annotations"][0]["segmentation"] = [[10, 5, 30, 5, 20, 25]]
    with pytest.raises(UserError, match="1 of 2 objects have only a box"):
        rotated_test_set(read_data(write_coco(tmp_path, content)), 10)
    content["annotations"][1]["segmentation"] = [[0.5, 0.4, 0.9, 0.4, 0.9, 0.9]]
    with pytest.raises(UserError, match="1 of 2 do not; are they normalised"):
        rotated_test_set(read_data(write_coco(tmp_path, content)), 10)


def iou(a, b):
    shared = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).clip(0).prod(axis=1)
    return shared / ((a[:, 2:] - a[:, :2]).prod(axis=1) + (b[:, 2:] - b[:, :2]).prod(axis=1) - shared)


@pytest.mark.parametrize(
    ("degrees", "largest", "ellipse"),
    [(10, 0.7589, 0.8291), (20, 0.6714, 0.7559), (30, 0.6338, 0.7243), (40, 0.6200, 0.7141)],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_label_quality_on_cocos_polygons(real_data, degrees, largest, ellipse):
    annotations = read_data(real_data / "coco100/truth.json", need_images=False)
    annotations = annotations.keep_objects(~annotations.crowd)
    assert len(annotations.boxes) == 830
    centers = np.tile(annotations.sizes[annotations.image_indices, ::-1] / 2, 2)
    overlaps = {"largest": [], "ellipse": []}
    for angle in (degrees, -degrees):
        rotated = rotated_test_set(annotations, angle)
        truth = rotated.boxes - np.tile(rotated.sizes[rotated.image_indices, ::-1] / 2, 2)
        for method, found in overlaps.items():
            found.append(iou(rotate_boxes(annotations.boxes - centers, angle, (0, 0), method), truth))
    assert [np.mean(found) for found in overlaps.values()] == pytest.approx([largest, ellipse], abs=5e-5)


@pytest.mark.parametrize(("method", "published"), [("ellipse", 72.9), ("largest", 60.8)])
def test_the_papers_expected_iou(method, published):
    """Kalra et al. (2021): quadrilaterals with one uniform corner on each side of a square, at every fifth degree."""
    random, overlaps = np.random.default_rng(0), []
    for degrees in range(0, 360, 5):
        corners = np.tile([[0.0, -1], [1, 0], [0, 1], [-1, 0]], (1000, 1, 1))
        corners[corners == 0] = random.uniform(-1, 1, 4000)
        turned = rotate_points(corners, degrees, (0, 0))
        label = rotate_boxes(np.array([[-1.0, -1, 1, 1]]), degrees, (0, 0), method)
        overlaps.append(iou(label, np.hstack([turned.min(axis=1), turned.max(axis=1)])))
    assert 100 * np.mean(overlaps) == pytest.approx(published, abs=1)
