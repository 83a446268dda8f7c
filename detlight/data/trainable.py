"""Whatever decides that data cannot be trained on. `check` and training both ask here, so they cannot disagree."""

from dataclasses import replace

import numpy as np

from detlight.annotations import Annotations
from detlight.data.images import load_image, measure_pixel_range
from detlight.data.rotation import outlines_of
from detlight.data.settings import Augmentation
from detlight.data.sources import align_classes, inspect_data, log_repairs, refuse
from detlight.data.splits import Data, listed
from detlight.errors import UserError


def read_training_data(
    train: Data,
    val: Data | None = None,
    images: str | None = None,
    val_images: str | None = None,
    augmentation: Augmentation | None = None,
) -> tuple[Annotations, Annotations | None]:
    """The training set, and the validation set with the classes and the 16-bit range of the training set."""
    train_set, val_set, problems = inspect_training_data(train, val, images, val_images, augmentation)
    refuse(problems)
    log_repairs(train, train_set)
    if val and val_set is not None and val_set.repairs != train_set.repairs:  # two parts of one whole have its repairs
        log_repairs(val, val_set)
    return train_set, val_set


def inspect_training_data(
    train: Data,
    val: Data | None = None,
    images: str | None = None,
    val_images: str | None = None,
    augmentation: Augmentation | None = None,
) -> tuple[Annotations, Annotations | None, list[str]]:
    """As `read_training_data`, but problems are listed instead of raised wherever reading can go on."""
    wholes: dict = {}
    train_set, problems = inspect_data(train, images, split="train", wholes=wholes)
    if not problems:  # or there may be no images to try
        try:
            train_set = replace(train_set, pixel_range=measure_pixel_range(train_set))
            _try_augmentation(train_set, augmentation or Augmentation())
        except UserError as error:
            problems.append(str(error))
        problems += _lacks_objects(train_set, f"data.train has no objects to learn from: {', '.join(listed(train))}")
    if not val:
        return train_set, None, problems

    val_set, found = inspect_data(val, val_images or images, split="val", wholes=wholes)
    problems += found or _lacks_objects(val_set, f"data.val has no objects to score: {', '.join(listed(val))}")
    try:
        val_set = align_classes(val_set, train_set.classes)
    except UserError as error:
        problems.append(str(error))
    return train_set, replace(val_set, pixel_range=train_set.pixel_range), problems


def _lacks_objects(annotations: Annotations, problem: str) -> list[str]:
    if not annotations.ignored.all():
        return []
    count = len(annotations.boxes)
    return [f"{problem}; all {count:,} are marked as a crowd, as difficult or to be ignored" if count else problem]


def _try_augmentation(train: Annotations, augmentation: Augmentation) -> None:
    """A transform fails on an image for its size or its lack of objects, so the extremes stand for all."""
    if augmentation.rotation and augmentation.rotation.labels == "outline":
        outlines_of(train, "rotation with `labels: outline`")
    if not augmentation.transforms:
        return
    from detlight.data.augment.sample import Sample
    from detlight.data.augment.transforms import Transforms  # albumentations takes seconds to import

    transforms = Transforms(augmentation.transforms)
    heights, widths = train.sizes.T
    measures = (heights, widths, -heights, -widths, np.diff(train.offsets))
    for index in dict.fromkeys(int(values.argmin()) for values in measures):
        rows = train.rows(index)
        sample = Sample(load_image(train, index), train.boxes[rows], rows, np.zeros((0, 4)))
        transforms.try_on(sample.clipped(0), str(train.files[index]))
