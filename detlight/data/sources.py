"""The one way from what a user names as data to `Annotations`, shared by every command."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from detlight.annotations import OBJECT_COLUMNS, Annotations, Outlines, id_array, offsets_of
from detlight.data import downloads, scenes
from detlight.data.files import visible_files
from detlight.data.formats.coco import read_coco
from detlight.data.formats.draft import Draft
from detlight.data.formats.flaws import check_draft
from detlight.data.formats.voc import read_voc_folder, read_voc_split
from detlight.errors import UserError, did_you_mean

Source = str | os.PathLike[str]
FORMS = "a COCO .json file or its folder (such as train/), a VOC split .txt file or a folder of VOC .xml files"

log = logging.getLogger(__name__)


def read_data(data: Source | Sequence[Source], images: str | None = None, *, need_images: bool = True) -> Annotations:
    """Read one source or the union of several. Harmless flaws are counted in one line; harmful ones are an error.

    Args:
        data: A COCO file, a VOC split file or folder, `scenes:count=400,seed=0,size=192`, or a name like `bccd:train`.
        images: The folder of the images, if they are not where the layout keeps them.
        need_images: False reads only what scoring needs, so the images may be absent.
    """
    annotations, problems = inspect_data(data, images, need_images=need_images)
    if problems:
        more = f" ({len(problems) - 1} more; python -m detlight.check lists them)" if len(problems) > 1 else ""
        raise UserError(problems[0] + more)
    if annotations.repairs:
        log.warning("%s: %s", ", ".join(_listed(data)), describe_repairs(annotations))
    return annotations


def inspect_data(
    data: Source | Sequence[Source], images: str | None = None, *, need_images: bool = True
) -> tuple[Annotations, list[str]]:
    """As `read_data`, but harmful flaws are listed instead of raised wherever reading can go on."""
    if not _listed(data) or not all(_listed(data)):
        raise UserError(f"no data was named; give {FORMS}")
    parts, problems = [], []
    for source in dict.fromkeys(_listed(data)):
        if scenes.is_generated(source):
            parts.append(scenes.read_scenes(source))
            continue
        is_named = downloads.is_named(source)
        path, folder = downloads.fetch(source, need_images) if is_named else (Path(source).expanduser(), images)
        with np.errstate(all="ignore"):  # non-finite boxes get a message of their own
            annotations, found = check_draft(_draft(path), folder, need_images)
        parts.append(annotations)
        problems += found
    return _union(parts, need_images) if len(parts) > 1 else parts[0], problems


def describe_repairs(annotations: Annotations) -> str:
    return "; ".join(f"{flaw}: {times:,}" for flaw, times in annotations.repairs.items())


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
    own = dict(zip(annotations.classes, annotations.category_ids, strict=True))
    places = np.array([classes.index(name) if name in classes else -1 for name in annotations.classes], np.int32)
    return replace(
        annotations,
        classes=tuple(classes),
        category_ids=_ids_for(classes, own, [*own.values(), *annotations.category_aliases]),
        category_aliases={key: name for key, name in annotations.category_aliases.items() if name in classes},
        class_indices=places[annotations.class_indices],
    )


def _listed(data: Source | Sequence[Source]) -> list[str]:
    return [str(source) for source in (data if isinstance(data, list | tuple) else [data])]


def _draft(path: Path) -> Draft:
    if not path.exists():
        nearby = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise UserError(f"{path}: no such file or folder.{did_you_mean(path.name, [*nearby, *downloads.NAMES])}")
    if path.is_dir():
        for folder in (path, path / "Annotations", path / "annotations"):
            if visible_files(folder, (".xml",), recursive=folder.name.lower() == "annotations"):
                return read_voc_folder(folder)
        if len(files := visible_files(path, (".json",), recursive=False)) == 1:
            return read_coco(files[0])
    elif path.suffix.lower() == ".json":
        return read_coco(path)
    elif path.suffix.lower() == ".txt":
        return read_voc_split(path)
    raise UserError(f"{path}: expected {FORMS}")


def _ids_for(classes: Iterable[str], own: dict[str, int | str], taken: Sequence[int | str]) -> tuple[int | str, ...]:
    """A class without an id gets the next free number, or its name where ids are not numbers."""
    numbers = [value for value in taken if isinstance(value, int)]
    free = count(max(numbers, default=0) + 1)
    return tuple(own[name] if name in own else next(free) if numbers or name in taken else name for name in classes)


def _union(parts: list[Annotations], located: bool) -> Annotations:
    own: dict[str, int | str] = {}
    for part in parts:
        for name, category_id in zip(part.classes, part.category_ids, strict=True):
            if name not in own and category_id not in own.values():
                own[name] = category_id
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    if all(part.classes == part.category_ids for part in parts):
        classes.sort()  # as one VOC folder would give them
    parts = [align_classes(part, classes) for part in parts]

    # An image that several parts list with the same boxes, as train and trainval do, counts once.
    seen: set[tuple[object, ...]] = set()
    kept, ids = [], []
    for number, part in enumerate(parts):
        keys = [
            (file, None if located else image_id, part.boxes[part.rows(index)].tobytes())
            for index, (file, image_id) in enumerate(zip(part.files.tolist(), part.image_ids.tolist(), strict=True))
        ]
        kept.append(np.array([key not in seen for key in keys]))
        seen.update(keys)
        ids += [(number + 1, image_id) for image_id in part.image_ids[kept[-1]].tolist()]
        parts[number] = part.keep_objects(kept[-1][part.image_indices])
    distinct = len({str(image_id) for _, image_id in ids}) == len(ids)

    def join(columns: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([column[keep] for column, keep in zip(columns, kept, strict=True)])

    objects: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in OBJECT_COLUMNS}
    return Annotations(
        classes=tuple(classes),
        category_ids=_ids_for(classes, own, list(own.values())),
        image_ids=id_array([image_id if distinct else f"{number}/{image_id}" for number, image_id in ids]),
        files=join(part.files for part in parts),
        sizes=join(part.sizes for part in parts),
        offsets=offsets_of(join(np.diff(part.offsets) for part in parts)),
        read_outlines=partial(_join_outlines, [(part.read_outlines, len(part.boxes)) for part in parts]),
        ignore_exif=join(np.zeros(len(part), bool) if part.ignore_exif is None else part.ignore_exif for part in parts),
        repairs=dict(sum((Counter(part.repairs) for part in parts), Counter())),
        **objects,
    )


def _join_outlines(parts: list[tuple]) -> Outlines:
    everything = [(read() if read else [[]] * length, length) for read, length in parts]
    return Outlines.from_lists(outlines[row] for outlines, length in everything for row in range(length))
