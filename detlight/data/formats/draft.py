"""What a format's reader hands over: a data set as it was written, not yet compared with its images."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from detlight.annotations import Annotations


@dataclass(frozen=True)
class Draft:
    annotations: Annotations  # sizes are the annotated ones, 0 where there are none
    source: Path
    image_names: Sequence[Sequence[str]]  # what each image's file may be called, the likeliest first
    image_places: Sequence[Path]  # where this layout keeps its images, the likeliest first
    split: str  # the subfolder that this part of the data set would have
    name_image: Callable[[int], str]  # the file and the entry, for messages
    name_object: Callable[[int], str]


def class_name(text: str) -> str:
    """Stray spaces, or an accent typed in another way, do not make another class."""
    return unicodedata.normalize("NFC", " ".join(text.split()))
