"""Joining data sets, and finding an image that is listed twice."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np

from detlight.annotations import OBJECT_COLUMNS, Annotations, Outlines, id_array, offsets_of

SAME_EDGE = 1.01  # pixels; formats differ in where they start counting
REPEATED_IMAGES = "repeated images, counted once"


def with_classes(annotations: Annotations, classes: Sequence[str]) -> Annotations:
    """Numbered as in `classes`, which must have all that are in use."""
    own = dict(zip(annotations.classes, annotations.category_ids, strict=True))
    places = np.array([classes.index(name) if name in classes else -1 for name in annotations.classes], np.int32)
    return replace(
        annotations,
        classes=tuple(classes),
        category_ids=_ids_for(classes, own, [*own.values(), *annotations.category_aliases]),
        category_aliases={key: name for key, name in annotations.category_aliases.items() if name in classes},
        class_indices=places[annotations.class_indices],
    )


def union(parts: list[Annotations], located: bool) -> tuple[Annotations, list[str]]:
    """Classes are matched by name. An image that several parts list, as train and trainval do, counts once."""
    own: dict[str, int | str] = {}
    for part in parts:
        for name, category_id in zip(part.classes, part.category_ids, strict=True):
            if name not in own and category_id not in own.values():
                own[name] = category_id
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    if all(part.classes == part.category_ids for part in parts):
        classes.sort()  # as one VOC folder would give them
    parts = [with_classes(part, classes) for part in parts]

    def join(name: str) -> np.ndarray:
        return np.concatenate([getattr(part, name) for part in parts])

    numbers = np.repeat(np.arange(1, len(parts) + 1), list(map(len, parts)))
    ids = [image_id for part in parts for image_id in part.image_ids.tolist()]
    columns: dict[str, Any] = {name: join(name) for name in ("files", "sizes", *OBJECT_COLUMNS)}
    joined = Annotations(
        classes=tuple(classes),
        category_ids=_ids_for(classes, own, list(own.values())),
        image_ids=id_array([f"{number}/{image_id}" for number, image_id in zip(numbers, ids, strict=True)]),
        offsets=offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
        read_outlines=partial(_join_outlines, [(part.read_outlines, len(part.boxes)) for part in parts]),
        ignore_exif=np.concatenate([np.zeros(len(p), bool) if p.ignore_exif is None else p.ignore_exif for p in parts]),
        repairs=dict(sum((Counter(part.repairs) for part in parts), Counter())),
        **columns,
    )
    # Without the images, a name alone does not tell whether two entries are one file.
    keys = real_paths(joined) if located else list(zip(joined.files.tolist(), ids, strict=True))
    firsts, conflicts = first_listings(joined, keys, numbers)
    keep = firsts == np.arange(len(joined))
    joined = without_repeats(joined, keep)
    kept_ids = [image_id for image_id, kept in zip(ids, keep, strict=True) if kept]
    if len(set(map(str, kept_ids))) == len(kept_ids):
        joined = replace(joined, image_ids=id_array(kept_ids))
    return joined, conflicts if located else []


def first_listings(
    annotations: Annotations, keys: Sequence[Hashable], parts: np.ndarray | None = None
) -> tuple[np.ndarray, list[str]]:
    """[I] the first image with the same key and boxes, and a line for each with the same key and other boxes.

    With `parts`, the number of each image's part, an image is compared only with those of earlier parts.
    """
    firsts, conflicts = np.arange(len(annotations)), []
    seen: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        first = seen.setdefault(key, index)
        if not key or first == index or (parts is not None and parts[first] == parts[index]):
            continue
        own, other = _objects(annotations, index), _objects(annotations, first)
        if own.shape == other.shape and (abs(own - other) <= [0, *[SAME_EDGE] * 4]).all():
            firsts[index] = first
        else:
            one, two = annotations.image_ids[[first, index]].tolist()
            conflicts.append(
                f"{annotations.files[index]}: the images {one!r} and {two!r} are this one file, with different boxes; "
                "were annotations merged whose images had the same names? Otherwise give one entry all the boxes"
            )
    return firsts, conflicts


def without_repeats(annotations: Annotations, keep: np.ndarray) -> Annotations:
    repairs = Counter(annotations.repairs) + Counter({REPEATED_IMAGES: int((~keep).sum())})
    return replace(annotations.keep_images(keep), repairs=dict(repairs))


def real_paths(annotations: Annotations) -> list[str]:
    """One spelling for each file, whichever links to folders lead there; empty for a missing one."""
    real = cache(os.path.realpath)
    split = (file.rpartition(os.sep) for file in annotations.files.tolist())
    return [name and f"{real(folder)}{os.sep}{name}" for folder, _, name in split]


def _objects(annotations: Annotations, index: int) -> np.ndarray:
    rows = annotations.rows(index)
    objects = np.column_stack([annotations.class_indices[rows], annotations.boxes[rows]])
    return objects[np.lexsort(objects.round(1).T)]


def _ids_for(classes: Iterable[str], own: dict[str, int | str], taken: Sequence[int | str]) -> tuple[int | str, ...]:
    """A class without an id gets the next free number, or its name where ids are not numbers."""
    numbers = [value for value in taken if isinstance(value, int)]
    free = count(max(numbers, default=0) + 1)
    return tuple(own[name] if name in own else next(free) if numbers or name in taken else name for name in classes)


def _join_outlines(parts: list[tuple]) -> Outlines:
    everything = [(read() if read else [[]] * length, length) for read, length in parts]
    return Outlines.from_lists(outlines[row] for outlines, length in everything for row in range(length))
