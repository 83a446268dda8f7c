"""Seeded hold-out and k-fold splits, and the data sources that name them, like `holdout:part=val,seed=0:photos`.

Copies of one photo stay on one side, and each class is on both sides if its images allow that.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import NDArray

from detlight.annotations import Annotations
from detlight.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Data = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]  # one source, or a union of several
PartName = Literal["train", "val"]
OPTIONS = {"holdout": ("part", "share", "seed"), "fold": ("part", "fold", "of", "seed")}
MOST_FOLDS = 100


def holdout_source(data: Data, part: PartName, share: float = 0.2, seed: int = 0) -> str | list[str]:
    """Names the `share` of the images that is held out (val), or the rest (train)."""
    return _each(data, Division("holdout", part, share=share, seed=seed))


def fold_source(data: Data, part: PartName, fold: int, of: int = 5, seed: int = 0) -> str | list[str]:
    """Names one of the folds, which count from 1 (val), or all the others (train)."""
    return _each(data, Division("fold", part, fold=fold, of=of, seed=seed))


def listed(data: Data) -> list[str]:
    return [str(source) for source in (data if isinstance(data, list | tuple) else [data])]


def is_divided(data: Data | None) -> bool:
    """Whether all of `data` is one part of a hold-out split or of a fold."""
    divisions = {Division.parse(source)[0] for source in listed(data or [])}
    return len(divisions) == 1 and None not in divisions


@dataclass(frozen=True)
class Division:
    """What stands in front of a source. The sources of a list that have the same one are divided as one data set."""

    kind: str
    part: str = ""
    share: float = 0.2
    fold: int = 0
    of: int = 5
    seed: int = 0

    def __post_init__(self) -> None:
        if self.part not in ("train", "val"):
            raise UserError(f"{self.kind}: needs part=train or part=val")
        if not 0 < self.share < 1:
            raise UserError(f"holdout: share must be between 0 and 1, such as 0.2, not {self.share:g}")
        if self.kind == "fold" and not (1 <= self.fold <= self.of and 2 <= self.of <= MOST_FOLDS):
            raise UserError(f"fold: needs of=N from 2 to {MOST_FOLDS} and fold=K from 1 to N, as in fold=1,of=5")

    @classmethod
    def parse(cls, source: str) -> tuple[Self | None, str]:
        """The division, if there is one, and the source that follows it."""
        kind, colon, rest = source.partition(":")
        if not colon or kind not in OPTIONS:
            return None, source
        options, _, inner = rest.partition(":")
        if not inner:
            raise UserError(f"{source}: write {kind}:OPTIONS:DATA, and put it in quotes inside a YAML list")
        values = {}
        for key, _, value in (option.partition("=") for option in options.replace(" ", "").split(",") if option):
            if key not in OPTIONS[kind]:
                hint = did_you_mean(key, OPTIONS[kind])
                raise UserError(f"{source}: {kind} takes {', '.join(OPTIONS[kind])}, not {key!r}.{hint}")
            try:
                values[key] = type(getattr(cls, key))(value)
            except ValueError:
                raise UserError(f"{source}: {key} cannot be {value!r}") from None
        return cls(kind, **values), inner

    def source(self, inner: str) -> str:
        return f"{self.kind}:{','.join(f'{key}={getattr(self, key)}' for key in OPTIONS[self.kind])}:{inner}"

    def select(self, annotations: Annotations) -> Annotations:
        if self.kind == "holdout":
            is_val = hold_out(annotations, self.share, self.seed)
        else:
            is_val = assign_folds(annotations, self.of, self.seed) == self.fold - 1
        return annotations.keep_images(is_val == (self.part == "val"))


def hold_out(annotations: Annotations, share: float = 0.2, seed: int = 0) -> NDArray[np.bool_]:
    """[I] the images to validate on. A class that only one photo shows stays in training."""
    return _deal(annotations, [1 - share, share], seed, first_needs_all=True) == 1


def assign_folds(annotations: Annotations, count: int = 5, seed: int = 0) -> NDArray[np.int64]:
    """[I] each image's fold, from 0. Each class is in as many folds as it can be."""
    return _deal(annotations, [1 / count] * count, seed)


def _deal(annotations: Annotations, shares: list[float], seed: int, first_needs_all: bool = False) -> NDArray[np.int64]:
    """[I] each image's part. Whole groups of copies are dealt out, class by class, to the part that is most behind."""
    from scipy.sparse import csr_array  # scipy takes a while to import

    from detlight.data.copies import group_copies

    copies = group_copies(annotations)
    sizes = np.bincount(copies)
    if len(sizes) < len(shares):
        raise UserError(f"cannot split the data into {len(shares)} parts: without copies, it has {len(sizes)} images")
    # A hash and not a generator, whose numbers may change with NumPy's version.
    hashes = [hashlib.blake2b(f"{seed}/{group}".encode(), digest_size=8).digest() for group in range(len(sizes))]
    places = np.argsort(np.argsort(np.frombuffer(b"".join(hashes), "<u8")))
    groups, sizes = places[copies], np.bincount(places[copies])
    real = ~annotations.ignored
    pairs = groups[annotations.image_indices[real]], annotations.class_indices[real]
    shows = csr_array((np.ones(real.sum(), bool), pairs), (len(sizes), len(annotations.classes)))

    parts = _cover_classes(shows, sizes, np.array(shares), first_needs_all)
    rarity = np.argsort(np.argsort(np.bincount(pairs[1], minlength=shows.shape[1]), kind="stable"))
    rarest = np.full(len(sizes), shows.shape[1])
    np.minimum.at(rarest, pairs[0], rarity[pairs[1]])
    order = np.lexsort((parts < 0, rarest))
    is_placed = np.zeros(len(shares), bool)
    is_placed[parts[parts >= 0]] = True
    # Beside a large group, a small part could otherwise stay empty.
    empty = np.flatnonzero(~is_placed)
    parts[order[parts[order] < 0][: len(empty)]] = empty
    filled = [0] * len(shares)
    for group, part, size in zip(order.tolist(), parts[order].tolist(), sizes[order].tolist(), strict=True):
        if part < 0:
            part = parts[group] = min(range(len(shares)), key=lambda part: (filled[part] + size / 2) / shares[part])
        filled[part] += size
    return parts[groups]


def _cover_classes(
    shows: "csr_array", sizes: np.ndarray, shares: np.ndarray, first_needs_all: bool
) -> NDArray[np.int64]:
    """Each group's part, or -1: only as many are placed as it takes for every part to have every class.

    `shows` is [groups, classes]. The class with the least choice left always goes next.
    """
    parts, filled = np.full(len(sizes), -1), np.zeros(len(shares))
    by_class = shows.T.tocsr()
    free, present = np.diff(by_class.indptr), np.zeros((len(shares), shows.shape[1]), bool)
    while (waiting := (free > 0) & ~present.all(axis=0)).any():
        index = np.lexsort((present[0], free, free - (~present).sum(axis=0), ~waiting))[0]
        groups = by_class.indices[by_class.indptr[index] : by_class.indptr[index + 1]]
        group = groups[parts[groups] < 0].min()
        lateness = np.where(present[:, index], np.inf, filled / shares)
        part = 0 if first_needs_all and not present[0, index] else lateness.argmin()
        classes = shows.indices[shows.indptr[group] : shows.indptr[group + 1]]
        parts[group], present[part, classes] = part, True
        filled[part] += sizes[group]
        free[classes] -= 1
    return parts


def _each(data: Data, division: Division) -> str | list[str]:
    sources = [division.source(source) for source in listed(data)]
    return sources if isinstance(data, list | tuple) else sources[0]
