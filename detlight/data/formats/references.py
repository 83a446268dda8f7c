"""Which image and which class of the ground truth a detection refers to: by id, by file name or by class name."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from detlight.annotations import Annotations
from detlight.data.formats.draft import class_name
from detlight.data.formats.locating import fold, parts_of, stem_of
from detlight.errors import UserError, did_you_mean

Id = int | float | str
Place = Callable[[int], str]  # names a detection in a message: its file, and its entry or line


def image_indices(ids: Sequence[Id], files: Sequence[str | None], annotations: Annotations, place: Place) -> np.ndarray:
    """A file name goes before an id, since many tools make up their ids. An id may also be a file's name."""
    known = annotations.image_ids.tolist()
    indices = _look_up(ids, {value: index for index, value in enumerate(known)})
    if (indices >= 0).all() and not any(files):
        return indices
    by_file = _ByFile(annotations.files.tolist())
    names = files if any(by_file(file) for file in set(files) if file) else [None] * len(ids)
    if not any(names):
        # A number is a file's name only if all ids are; otherwise ids that are off by one would pass for names.
        as_names = {ids[row] for row in np.flatnonzero(indices < 0).tolist()}
        if numbers := {value for value in as_names if _plain(value).isdigit()}:
            as_names = set(ids) if all(by_file(str(value)) for value in set(ids)) else as_names - numbers
        names = [str(value) if value in as_names else None for value in ids]
    claims: dict[int, str] = {}
    for row, name in enumerate(names):
        if name:
            choices = by_file(name)
            if len(choices) == 1 or indices[row] not in choices:
                indices[row] = choices[0] if len(choices) == 1 else -1
        if indices[row] < 0:
            wanted, among = (name, annotations.files.tolist()) if name and files[row] else (ids[row], known)
            raise UserError(f"{place(row)}: image {wanted!r} {_not_among(among)}; are these for another split?")
        if name and (first := claims.setdefault(indices[row], name)) != name and parts_of(first) != parts_of(name):
            file = str(annotations.files[indices[row]])
            raise UserError(f"{place(row)}: both {first!r} and {name!r} would be {file!r}; is one from another split?")
    return indices


def class_indices(ids: Sequence[Id], names: Sequence[str | None], annotations: Annotations, place: Place) -> np.ndarray:
    """-1 for a class that the model knows and the ground truth lacks, which has no part in any AP.

    A name goes before an id, since a model's ids are those of its training data.
    """
    by_name: dict[Id, int] = {name: index for index, name in enumerate(annotations.classes)}
    by_id: dict[Id, int] = {alias: by_name[name] for alias, name in annotations.category_aliases.items()}
    by_id |= {value: index for index, value in enumerate(annotations.category_ids)}
    named = {name: by_name.get(class_name(name), -1) for name in set(names) if name}
    unnamed = {value for value, name in zip(ids, names, strict=True) if not name}
    # With classes named like ids, such as "0" and "1" with the ids 1 and 2, a file means one or the other.
    if (_look_up(list(by_name), by_id) >= 0).any():
        is_by_id = (_look_up(list(unnamed), by_id) >= 0).all() or (_look_up(list(unnamed), by_name) < 0).any()
        known = by_id if is_by_id else by_name
    else:
        known = by_name | by_id
    indices = _look_up(ids, known).astype(np.int32)
    if named:
        indices[:] = [named[name] if name else index for name, index in zip(names, indices.tolist(), strict=True)]

    rows = np.flatnonzero(indices < 0).tolist()
    if unknown := {names[row] or ids[row]: row for row in reversed(rows)}:
        # Shifted ids and misspelt names leave a class undetected. A further class has a later id, or an unlike name.
        undetected = [annotations.classes[index] for index in np.setdiff1d(annotations.class_indices, indices)]
        last = max((value for value in by_id if isinstance(value, int)), default=np.inf)
        for value, row in unknown.items():
            if names[row] and (indices >= 0).any():
                is_mistake = bool(did_you_mean(str(value).lower(), map(str.lower, undetected)))
            else:
                is_mistake = bool(undetected) or not (isinstance(value, str) or value > last)
            if is_mistake:
                raise UserError(
                    f"{place(row)}: category {value!r} "
                    f"{_not_among(annotations.classes if names[row] else annotations.category_ids)}; "
                    "give its ids or class names, not a model's labels"
                )
        print(f"{len(rows):,} detections are of classes that the ground truth lacks: {set(unknown)}", file=sys.stderr)
    return indices


class _ByFile:
    """The images whose paths end most like a name. Case, accents and extension count only where they tell two apart."""

    def __init__(self, files: Sequence[str]) -> None:
        self.parts = [parts_of(file) for file in files]
        self.endings: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self.known: dict[str, list[int]] = {}
        for index, parts in enumerate(self.parts):
            for ending in _endings(parts):
                self.endings[ending].append(index)

    def __call__(self, name: str) -> list[int]:
        if name not in self.known:
            self.known[name] = self._search(parts_of(name))
        return self.known[name]

    def _search(self, parts: list[str]) -> list[int]:
        ending = next((ending for ending in _endings(parts) if ending in self.endings), ())

        def likeness(own: list[str]) -> tuple[int, bool, bool]:
            same = [first == second for first, second in zip(reversed(own), reversed(parts), strict=False)]
            return [*same, False].index(False), fold(own[-1]) == fold(parts[-1]), len(own) == len(ending)

        scores = {index: likeness(self.parts[index]) for index in self.endings.get(ending, [])}
        best = max(scores.values(), default=None)
        return [index for index, score in scores.items() if score == best]


def _endings(parts: list[str]) -> list[tuple[str, ...]]:
    """The longest first."""
    folded = (*map(fold, parts[:-1]), *(_plain(fold(stem_of(name))) for name in parts[-1:]))
    return [folded[start:] for start in range(len(folded))]


def _look_up(ids: Sequence[Id], known: dict[Id, int]) -> np.ndarray:
    """Each id's index, or -1. 42, 42.0, "42" and "000042" are one id, unless the ground truth has several of them."""
    if others := set(ids) - known.keys():
        loose: dict[str, int] = {}
        for value, index in known.items():
            loose[_plain(value)] = index if loose.get(_plain(value), index) == index else -1
        known = known | {value: loose.get(_plain(value), -1) for value in others}
    return np.fromiter(map(known.__getitem__, ids), np.int64, len(ids))


def _not_among(known: Sequence[Id]) -> str:
    return f"is not in the ground truth, which has {', '.join(map(repr, known[:5]))}{', ...' * (len(known) > 5)}"


def _plain(value: Id) -> str:
    return re.sub(r"^0*(\d+)(\.0*)?$", r"\1", class_name(str(value)))
