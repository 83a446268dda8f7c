import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from detlight.data import copies
from detlight.data.sources import read_data, validation_source
from detlight.data.splits import assign_folds, fold_source, hold_out, holdout_source
from detlight.errors import UserError
from tests.data.writers import OBJECTS, coco, objects_of, write_coco, write_image, write_json
from tests.metrics.cases import truth


def with_classes(images):
    """Each image is a list of class numbers."""
    count = max(max(labels, default=0) for labels in images) + 1
    annotations = truth(
        *[[(label, [0, 0, 9, 9]) for label in labels] for labels in images],
        classes=map(str, range(count)),
        category_ids=range(count),
    )
    return replace(annotations, files=np.array([f"scenes:{index}" for index in range(len(images))]))


def counts(annotations, keep):
    return np.bincount(annotations.class_indices[keep[annotations.image_indices]], minlength=len(annotations.classes))


@pytest.mark.parametrize("seed", range(10))
def test_every_class_is_on_both_sides_and_in_every_fold_that_it_can_be(seed):
    random = np.random.default_rng(seed)
    annotations = with_classes([list({*random.geometric(0.3, random.integers(3)) - 1}) for _ in range(200)])
    total, is_val = counts(annotations, np.ones(200, bool)), hold_out(annotations, 0.2, seed)
    assert ((counts(annotations, ~is_val) > 0) == (total > 0)).all()
    assert ((counts(annotations, is_val) > 0) == (total > 1)).all()
    assert abs(is_val.sum() - 40) <= 1
    assert abs(counts(annotations, is_val)[0] / total[0] - 0.2) < 0.1
    folds = assign_folds(annotations, 5, seed)
    assert np.ptp(np.bincount(folds)) <= 2
    assert (sum(counts(annotations, folds == fold) > 0 for fold in range(5)) == np.minimum(total, 5)).all()


@pytest.mark.parametrize("seed", range(5))
def test_a_chain_of_rare_classes_is_split_the_one_way_that_works(seed):
    labels = np.random.default_rng(seed).permutation(14).tolist()
    annotations = with_classes([labels[index : index + 2] for index in range(13)])
    assert (np.diff(hold_out(annotations, 0.2, seed).astype(int)) != 0).all()


def test_a_split_follows_its_seed_alone():
    annotations = with_classes([[0]] * 20)
    assert np.flatnonzero(hold_out(annotations)).tolist() == [12, 14, 17, 18], "stored runs rely on this"
    assert len({hold_out(annotations, seed=seed).tobytes() for seed in range(5)}) == 5


@pytest.mark.parametrize("most_decoded", [100, 5])
def test_copies_stay_together(tmp_path, monkeypatch, most_decoded):
    monkeypatch.setattr(copies, "MOST_DECODED", most_decoded)
    originals = [write_image(tmp_path / f"{index}.jpg", seed=index, quality=95) for index in range(6)]
    shutil.copy(originals[0], tmp_path / "copy.jpg")
    Image.open(originals[1]).save(tmp_path / "converted.png")
    Image.open(originals[2]).save(tmp_path / "compressed.jpg", quality=85)
    names = [file.name for file in originals] + ["copy.jpg", "converted.png", "compressed.jpg"]
    names += [write_image(tmp_path / f"x_jpg.rf.{code}.jpg", seed=len(code) + 9).name for code in ("0f", "9a1")]
    annotations = read_data(write_json(tmp_path / "a.json", coco(dict.fromkeys(names, OBJECTS) | {"copy.jpg": []})))
    groups = [0, 1, 2, 3, 4, 5, 0, 1, 2, 6, 6]
    assert copies.group_copies(annotations).tolist() == groups
    for seed in range(5):
        for sides in (hold_out(annotations, 0.4, seed), assign_folds(annotations, 3, seed)):
            assert len(set(zip(groups, sides.tolist(), strict=True))) == 7


def test_the_frames_of_a_fixed_camera_are_no_copies(tmp_path):
    for index in range(12):
        frame = np.zeros((480, 640), np.uint8)
        frame[100:102, 40 * index : 40 * index + 3] = 255
        Image.fromarray(frame).save(tmp_path / f"{index}.png")
    content = coco({f"{index}.png": OBJECTS for index in range(12)}, size=(640, 480))
    assert hold_out(read_data(write_json(tmp_path / "a.json", content)), 0.25).sum() == 3


def test_parts_are_sources_that_divide_a_union_as_one(tmp_path):
    data = [write_coco(tmp_path, coco({f"{index}.jpg": OBJECTS for index in range(4)})), "scenes:count=16,size=32"]
    whole = read_data(data)
    train = holdout_source(data, "train", 0.25, seed=3)
    assert train[1] == "holdout:part=train,share=0.25,seed=3:scenes:count=16,size=32"
    assert validation_source(train) == holdout_source(data, "val", 0.25, seed=3)
    is_val, val = hold_out(whole, 0.25, 3), read_data(validation_source(train), need_images=False)
    assert (val.files.tolist(), read_data(train).files.tolist()) == (
        whole.files[is_val].tolist(),
        whole.files[~is_val].tolist(),
    )
    assert objects_of(val) == [objects for objects, kept in zip(objects_of(whole), is_val, strict=True) if kept]
    assert (val.classes, len(val.read_outlines())) == (whole.classes, len(val.boxes))
    folds = [read_data(fold_source(train, "val", fold, of=3)).files.tolist() for fold in (1, 2, 3)]
    assert sorted(file for fold in folds for file in fold) == sorted(whole.files[~is_val])
    assert sorted(read_data(fold_source(train, "train", 1, of=3)).files) == sorted(folds[1] + folds[2])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("holdout:part=val", "write holdout:OPTIONS:DATA"),
        ("holdout:share=0.2:scenes", "needs part=train or part=val"),
        ("holdout:part=val,share=20:scenes", "between 0 and 1"),
        ("holdout:part=val,sead=1:scenes", "Did you mean 'seed'"),
        ("holdout:part=val,seed=x:scenes", "seed cannot be 'x'"),
        ("fold:part=val,fold=0,of=5:scenes", "fold=K from 1 to N"),
        ("fold:part=val,fold=1,of=5:scenes:count=3", "cannot split the data into 5 parts"),
    ],
)
def test_a_wrong_split_gets_one_line(source, message):
    with pytest.raises(UserError, match=message):
        read_data(source)
