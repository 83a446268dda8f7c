"""Validation images that training has seen, which inflate every score."""

import filecmp
from collections import defaultdict
from pathlib import Path

from detlight.annotations import Annotations
from detlight.config.files import Config, listed
from detlight.data import scenes
from detlight.models.checkpoints import read_checkpoint
from detlight.runs.contents import image_sample


def count_copies(train: Annotations, val: Annotations) -> int:
    """The validation images that are also training images, byte for byte. Only files of the same length are read."""
    lengths = {file: _length(file) for file in val.files.tolist()}
    wanted, samples, found = set(lengths.values()), defaultdict(list), set()
    for file in train.files.tolist():
        if (length := _length(file)) in wanted:
            samples[image_sample(file)].append(file)
            found.add(length)
    suspects = [file for file, length in lengths.items() if length in found]
    return sum(
        any(other == file or filecmp.cmp(file, other, shallow=False) for other in samples[image_sample(file)])
        for file in suspects
    )


def count_seen_by_weights(config: Config, val: Annotations) -> int:
    """Changed data is split anew, so `model.weights` may have been trained on what is now held out."""
    files = [file for file in listed(config["model"]["weights"]) if Path(file).is_file()]
    splits = [read_checkpoint(file)["detlight"].get("split") for file in files]
    return len({file for split in splits if split for file in split["train"]}.intersection(val.files.tolist()))


def _length(file: str) -> int:
    return 0 if scenes.is_generated(file) else Path(file).stat().st_size
