"""The one way from what a user names as data to `Annotations`, shared by every command."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

from detlight.annotations import Annotations
from detlight.data import downloads, scenes
from detlight.data.formats.flaws import check_draft
from detlight.data.formats.layouts import FORMS, Part, read_part, split_named, splits_of
from detlight.data.formats.union import first_listings, real_paths, union, with_classes, without_repeats
from detlight.data.splits import Data, Division, listed
from detlight.errors import UserError, did_you_mean

Split = Literal["train", "val"]
REPEATED_BOXES = "repeated boxes, dropped for training and scored as written"

log = logging.getLogger(__name__)


def read_data(data: Data, images: str | None = None, *, need_images: bool = True, split: Split = "val") -> Annotations:
    """Read one source or the union of several. Harmless flaws are counted in one line; harmful ones are an error.

    Args:
        data: A file or a folder, `scenes:count=400,seed=0,size=192`, a name like `bccd:train`, or a part of any of
            those, like `holdout:part=val:photos`.
        images: The folder of the images, if they are not where the layout keeps them.
        need_images: False reads only what scoring needs, so the images may be absent.
        split: Which one is meant where a source has several, as a data.yaml does. `data.yaml:test` names its own.
    """
    annotations, problems = inspect_data(data, images, need_images=need_images, split=split)
    refuse(problems)
    log_repairs(data, annotations)
    return annotations


def inspect_data(
    data: Data, images: str | None = None, *, need_images: bool = True, split: Split = "val", wholes: dict | None = None
) -> tuple[Annotations, list[str]]:
    """As `read_data`, but harmful flaws are listed instead of raised wherever reading can go on.

    Calls that share a dictionary as `wholes` read a data set only once for all its hold-out parts and folds.
    """
    wholes = {} if wholes is None else wholes
    if not listed(data) or not all(listed(data)):
        raise UserError(f"no data was named; give {FORMS}")
    groups: dict[Division | str, list[str]] = {}
    for source in dict.fromkeys(listed(data)):
        division, inner = Division.parse(source)
        groups.setdefault(division or source, []).append(inner)
    read = []
    for key, sources in groups.items():
        if isinstance(key, Division):  # it depends on the pixels, so even scoring needs the images
            if (name := (images, *sources)) not in wholes:
                wholes[name] = inspect_data(sources, images, split="train", wholes=wholes)
            whole, problems = wholes[name]
            read.append((whole if problems else key.select(whole), problems))
        else:
            read += _read_source(key, images, need_images, split)
    annotations, conflicts = union([part for part, _ in read], need_images) if len(read) > 1 else (read[0][0], [])
    annotations = _counted(annotations, REPEATED_BOXES, annotations.repeats())
    return annotations, [problem for _, problems in read for problem in problems] + conflicts


def align_classes(annotations: Annotations, classes: Sequence[str]) -> Annotations:
    """Number the classes as in `classes`, such as those of the training set, matching them by name."""
    used = np.bincount(annotations.class_indices, minlength=len(annotations.classes))
    for index, name in enumerate(annotations.classes):
        if used[index] and name not in classes:
            file = annotations.files[annotations.image_indices[(annotations.class_indices == index).argmax()]]
            raise UserError(
                f"{file}: the class {name!r} ({used[index]} boxes in this data) is not among those of training."
                + (did_you_mean(name, classes) or " Is it misspelt, or missing from the training set?")
            )
    return with_classes(annotations, classes)


def validation_source(train: Data) -> str | list[str] | None:
    """The validation data that training data names itself, as a data.yaml or a hold-out split does, or None.

    A `val` that is missing on the disk, or that is the training images again, counts as none.
    """
    found = []
    for source in listed(train):
        division, inner = Division.parse(source)
        if division is not None:
            found.append(replace(division, part="val").source(inner) if division.part == "train" else None)
        elif source and _is_path(source):
            path, name = _path_and_split(source)
            splits = splits_of(path) if path.exists() and name in (None, "train") else {}
            real = {key: {part._replace(path=part.path.resolve()) for part in parts} for key, parts in splits.items()}
            own, val = real.get("train"), real.get("val")
            if missing := sorted(part.path for part in val or () if not part.path.exists()):
                _say_once(f"{path}: its val split is not used, since there is no {missing[0]}")
            is_usable = own and val and own.isdisjoint(val) and not missing
            found.append(f"{path}:val" if is_usable else None)
        else:
            found.append(None)
    return _like(train, [source for source in found if source]) if found and all(found) else None


@cache
def _say_once(text: str) -> None:
    log.warning(text)


def absolute_source(data: Data) -> str | list[str]:
    """The same data, named so that it is found from any working folder."""

    def absolute(source: str) -> str:
        division, inner = Division.parse(source)
        if division is not None:
            return division.source(absolute(inner))
        return os.path.abspath(os.path.expanduser(source)) if _is_path(source) else source  # noqa: PTH100, PTH111

    return _like(data, [absolute(source) for source in listed(data)])


def refuse(problems: list[str]) -> None:
    if problems:
        more = f" ({len(problems) - 1} more; python -m detlight.check lists them)" if len(problems) > 1 else ""
        raise UserError(problems[0] + more)


def log_repairs(data: Data, annotations: Annotations) -> None:
    if annotations.repairs:
        counts = "; ".join(f"{flaw}: {times:,}" for flaw, times in annotations.repairs.items())
        log.warning("%s: %s", ", ".join(listed(data)), counts)


def _read_source(source: str, images: str | None, need_images: bool, split: Split) -> list[tuple[Annotations, list]]:
    if scenes.is_generated(source):
        return [(scenes.read_scenes(source), [])]
    if downloads.is_named(source):
        path, images = downloads.fetch(source, need_images)
        parts = [Part(path)]
    else:
        parts = _parts(source, split)
    folder = None if images is None else Path(images).expanduser().absolute()
    if folder and need_images and not folder.is_dir():
        raise UserError(f"{images}: no such folder of images")
    read = []
    for part in parts:
        with np.errstate(all="ignore"):  # non-finite boxes get a message of their own
            annotations, problems = check_draft(read_part(part, folder), folder, need_images)
        if need_images:
            firsts, conflicts = first_listings(annotations, real_paths(annotations))
            keep, problems = firsts == np.arange(len(annotations)), problems + conflicts
            if split == "train":
                annotations = without_repeats(annotations, keep)
            else:  # detections refer to each of their ids
                annotations = _counted(annotations, "repeated images, scored as written", ~keep)
        read.append((annotations, problems))
    return read


def _counted(annotations: Annotations, flaw: str, flags: np.ndarray) -> Annotations:
    return replace(annotations, repairs=dict(+Counter({**annotations.repairs, flaw: int(flags.sum())})))


def _parts(source: str, split: Split) -> list[Part]:
    path, name = _path_and_split(source)
    if not path.exists():
        nearby = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise UserError(f"{path}: no such file or folder.{did_you_mean(path.name, [*nearby, *downloads.NAMES])}")
    splits = splits_of(path)
    if (name or split) in splits:
        return splits[name or split]
    if not splits and name is None:
        return [Part(path)]
    if len(splits) == 1 and name is None:  # tools call the one split of any export "train"
        log.warning("%s has no %s split, so its only one is read: %s", path, split, *splits)
        return next(iter(splits.values()))
    choices = f"write {' or '.join(f'{path}:{key}' for key in splits)}" if splits else f"write {path} alone"
    raise UserError(f"{path} has no {name or split} split; {choices}")


def _path_and_split(source: str) -> tuple[Path, str | None]:
    whole, (start, _, name) = Path(source).expanduser(), source.rpartition(":")
    if start and not whole.exists() and Path(start).expanduser().exists():
        return Path(start).expanduser(), split_named(name) or name
    return whole, None


def _is_path(source: str) -> bool:
    return not (scenes.is_generated(source) or downloads.is_named(source))


def _like(data: Data, sources: list[str]) -> str | list[str]:
    return sources if isinstance(data, list | tuple) else sources[0]
