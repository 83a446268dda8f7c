import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from detlight.data.batches import evaluation_batches, training_batches
from detlight.data.dataset import DetectionDataset, collate
from detlight.data.settings import Augmentation, ImageSize, Rotation
from detlight.data.sources import read_data
from detlight.errors import UserError
from tests.data.writers import OBJECTS, coco, voc, write_coco, write_voc
from tests.training.support import fit, results

SIZE = ImageSize(64, 64, (48, 56, 64))
EVERYTHING = Augmentation(rotation=Rotation(), transforms=["ColorJitter", "GaussNoise", {"RandomScale": {"p": 1}}])


@pytest.fixture(scope="module")
def scenes():
    return read_data("scenes:count=6,size=64")


def test_a_test_time_sample_is_only_resized(tmp_path):
    files = {"a": voc().replace("<name>dog", "<difficult>1</difficult><name>dog"), "b": voc([])}
    dataset = DetectionDataset(read_data(write_voc(tmp_path, files)), ImageSize(96, 200, (30,)))
    batch = collate([dataset[0, 0], dataset[5, 1]])
    assert (batch.images.shape, batch.images.dtype) == ((2, 3, 96, 128), torch.uint8)
    assert batch.boxes[0, :2].tolist() == [[2 * side for side in box] for _, box in OBJECTS]
    assert batch.labels[:, :3].tolist() == [[1, 2, 0], [0, 0, 0]]
    assert batch.ignored[0, :3].tolist() == [False, True, False]
    assert (batch.original_sizes.tolist(), batch.indices.tolist()) == ([[48, 64]] * 2, [0, 1])


def test_a_sample_depends_on_seed_epoch_and_index_alone(scenes):
    def epoch(number, seed=0, workers=0):
        dataset = pickle.loads(pickle.dumps(DetectionDataset(scenes, SIZE, EVERYTHING, seed)))
        keys = [[(number, index)] for index in range(len(scenes))]
        return [vars(batch) for batch in DataLoader(dataset, 1, None, None, keys, workers, collate)]

    torch.testing.assert_close(epoch(1), epoch(1, workers=2), rtol=0, atol=0)
    for key in ("angles", "seeds"):
        assert len({batch[key].item() for batch in epoch(0) + epoch(1) + epoch(0, seed=1)}) == 18


def test_rotation_leaves_the_other_choices_as_they_were(scenes):
    plain, turning = (
        DetectionDataset(scenes, SIZE, Augmentation(rotation=rotation)) for rotation in (None, Rotation(sigma=1e-9))
    )
    for epoch in range(12):
        torch.testing.assert_close(plain[epoch, 0][1]["boxes"], turning[epoch, 0][1]["boxes"])
    assert {plain[epoch, 0][0].shape[1] for epoch in range(30)} == {48, 56, 64}


@pytest.mark.parametrize(
    "augmentation", [Augmentation(0.5, 0.5), Augmentation(0, 0, None, ["HorizontalFlip", "VerticalFlip"])]
)
def test_flips_are_independent(tmp_path, augmentation):
    dataset = DetectionDataset(read_data(write_coco(tmp_path)), ImageSize(48, 64), augmentation)
    counts = Counter(tuple(dataset[epoch, 0][1]["boxes"][0].round().tolist()) for epoch in range(120))
    assert set(counts) == {(10, 5, 30, 25), (34, 5, 54, 25), (10, 23, 30, 43), (34, 23, 54, 43)}
    assert min(counts.values()) > 15


@pytest.mark.parametrize("rotation", [None, Rotation()])
@pytest.mark.parametrize(("corner", "labels"), [((32, 30), [2]), ((0, 30), [])])
def test_a_crop_keeps_labels_with_their_boxes(tmp_path, rotation, corner, labels):
    crop = {"Crop": {"x_min": corner[0], "y_min": corner[1], "x_max": corner[0] + 30, "y_max": 48}}
    annotations = read_data(write_coco(tmp_path, coco({"a.jpg": OBJECTS, "empty.jpg": []})))
    dataset = DetectionDataset(annotations, SIZE, Augmentation(rotation=rotation, transforms=[crop]))
    assert dataset[0, 0][1]["labels"].tolist() == labels
    assert dataset[0, 1][1]["boxes"].shape == (0, 4)


def test_objects_in_a_mirrored_border_are_labelled(tmp_path):
    pad = {"PadIfNeeded": {"min_height": 48, "min_width": 192, "border_mode": 2}}
    augmentation = Augmentation(rotation=Rotation(), transforms=[pad])
    _, target = DetectionDataset(read_data(write_coco(tmp_path)), SIZE, augmentation)[0, 0]
    assert sorted(target["labels"].tolist()) == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("ColourJitter", "Did you mean 'ColorJitter'"),
        ({"OneOf": [{"Blur": {"blur_limt": 3}}]}, "Blur has no argument 'blur_limt'. Did you mean 'blur_limit'"),
        ({"Blur": {"p": 7}}, "Blur: .*less than or equal to 1"),
        ("RandomCrop", "RandomCrop: .*height"),
        ({"Blur": 0.5}, "takes arguments by name"),
        ({"Blur": None, "p": 0.5}, "write each as"),
        ("Normalize", "leave out Normalize"),
        ({"RandomCrop": {"height": 500, "width": 500}}, "failed on an image of 64 x 64"),
    ],
)
def test_a_wrong_transform_gets_one_line(scenes, entry, message):
    with pytest.raises(UserError, match=rf"^data\.augmentation\.transforms.*{message}[^\n]*$"):
        DetectionDataset(scenes, SIZE, Augmentation(transforms=[entry]))[0, 0]


@pytest.mark.parametrize(
    "build", [lambda: ImageSize(0), lambda: Augmentation(50), lambda: Rotation(range=(9, -9)), lambda: Rotation(-1)]
)
def test_wrong_settings_name_their_key(build):
    with pytest.raises(UserError, match=r"^data\.(size|augmentation)"):
        build()


@pytest.fixture
def mixed(scenes):
    return replace(scenes, sizes=np.array([(480, 640), (640, 480), (427, 640), (500, 500)] * 25 + [(100, 900)]))


@pytest.mark.parametrize("batch_size", [1, 4, 7, 300])
def test_an_epoch_has_every_image_and_few_mixed_batches(mixed, batch_size):
    first, again, second = (training_batches(mixed, batch_size, 0, epoch) for epoch in (0, 0, 1))
    assert first.shape == second.shape == (-(-101 // batch_size), batch_size)
    assert set(first.ravel()) == set(range(101))
    assert (first == again).all()
    assert (first != second).any()
    assert sum(len(np.unique(mixed.sizes[batch], axis=0)) > 1 for batch in first) <= 4


def test_an_evaluation_batch_has_one_padded_shape(mixed):
    batches = evaluation_batches(mixed, ImageSize(), 4)
    assert sorted(index for batch in batches for index in batch) == list(range(101))
    assert all(len(batch) <= 4 and len(np.unique(mixed.sizes[batch], axis=0)) == 1 for batch in batches)


def test_an_image_with_3000_boxes_trains(tmp_path):
    corners = np.random.default_rng(0).uniform(0, 40, (3000, 2))
    objects = [("dot", box) for box in np.hstack([corners, corners + 6]).tolist()]
    data = write_coco(tmp_path / "data", coco({"a.jpg": objects, "empty.jpg": []}))
    assert len(DetectionDataset(read_data(data), SIZE, EVERYTHING)[0, 0][1]["boxes"]) == 3000
    settings = {"data.train": data, "data.val": data, "data.batch_size": 2, "data.augmentation.rotation": "{}"}
    assert fit(tmp_path / "run", settings) == 0
    assert 0 <= results(tmp_path / "run")["AP"] <= 1
