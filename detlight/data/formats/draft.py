"""What a format's reader hands over: a data set as it was written, not yet compared with its images."""

import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from detlight.annotations import Annotations
from detlight.data.decoding import MAX_PIXELS, Header
from detlight.data.images import read_header
from detlight.errors import UserError


class Found(NamedTuple):
    """A data set's image files."""

    paths: list[str]  # empty where an image is missing
    headers: np.ndarray  # [I, 3] height, width and orientation, zero where there is no readable image
    problems: list[str]

    @classmethod
    def read(cls, paths: list[str], problems: list[str]) -> Self:
        headers = np.zeros((len(paths), len(Header._fields)), np.int32)
        unreadable = []

        def read(indices: range) -> None:
            for index in indices:
                try:
                    headers[index] = read_header(paths[index]) if paths[index] else 0
                except UserError as error:
                    unreadable.append(str(error))

        with ThreadPoolExecutor(8) as pool:  # a cluster's file system is slow to answer, but answers many at once
            list(pool.map(read, [range(start, min(start + 256, len(paths))) for start in range(0, len(paths), 256)]))
        return cls(paths, headers, problems + sorted(unreadable))

    @property
    def upright_sizes(self) -> np.ndarray:
        return np.where(self.headers[:, 2:] >= 5, self.headers[:, 1::-1], self.headers[:, :2])


@dataclass(frozen=True)
class Draft:
    annotations: Annotations  # sizes are the annotated ones, 0 where there are none; areas are NaN where there are none
    source: Path
    image_names: Sequence[Sequence[str]]  # what each image's file may be called, the likeliest first
    image_places: Sequence[Path]  # where this layout keeps its images, the likeliest first
    split: str  # the subfolder that this part of the data set would have
    name_image: Callable[[int], str]  # the file and the entry, for messages
    name_object: Callable[[int], str]
    found: Found | None = None  # where the reader needed the images itself
    has_box_sizes: bool = False  # a box was written as x, y, width and height
    origin: int = 0  # the number of the first pixel, which the reader has subtracted from x1 and y1
    label_file: str | None = None  # for a folder with a file per image, its kind; an image without one is counted


def class_name(text: str) -> str:
    """Stray spaces, or an accent typed in another way, do not make another class."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def side(value: float | str | None) -> int:
    """An annotated width or height, or 0 for a placeholder."""
    try:
        number = float(value or 0)
    except ValueError:
        return 0
    return round(number) if 0 < number <= MAX_PIXELS else 0


def left_out(what: str, files: Sequence[Path], advice: str = "") -> dict[str, int]:
    """An entry for `Annotations.repairs`, so that no file is passed over without a word."""
    return {f"{what}, left out (such as {files[0].name}{advice})": len(files)} if files else {}
