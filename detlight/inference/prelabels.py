"""`predict --format`: a data set of the images with the model's labels, for people to correct. Needs no torch."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from detlight.data.decoding import SUFFIXES, opened
from detlight.data.files import read_bytes
from detlight.data.formats.locating import fold
from detlight.data.formats.writers import LAYOUTS, Label, LabelledImage
from detlight.data.images import read_image
from detlight.data.pixels import PixelRange
from detlight.storage import write_atomically, write_text

README = "README.md"
SIGNATURES = {".jpg": b"\xff\xd8", ".png": b"\x89PNG"}  # what both tools show in a browser
MISREAD = re.compile(rf'(?i)^[#.\s]|[/\\"]|\s$|(?=({"|".join(map(re.escape, SUFFIXES))})$).')  # in a stem
LONGEST_STEM = 240  # bytes
SMALLEST_SIDE = 1  # pixels; VOC cannot hold a thinner box


class Prelabels:
    """`names` are the images' paths below the folder that they share."""

    def __init__(self, folder: Path, layout: str, names: Mapping[Path, str]) -> None:
        self.folder, self.layout = folder, LAYOUTS[layout]
        self.names = dict(zip(names, _flat_names(names.values()), strict=True))
        self.images: dict[Path, LabelledImage] = {}

    def paths(self) -> list[Path]:
        """All that will be written."""
        texts = self.layout.texts([LabelledImage(name) for name in self.names.values()], [], "")
        return [self.folder / name for name in (README, *texts)] + [self._image_path(file) for file in self.names]

    def add(self, file: Path, size: Sequence[int], labels: Iterable[Label]) -> None:
        kept = [each for each in labels if min(each.box[2] - each.box[0], each.box[3] - each.box[1]) >= SMALLEST_SIDE]
        self.images[file] = LabelledImage(self.names[file], size[0], size[1], kept)

    def write(self, classes: Sequence[str], least_score: float, pixel_range: PixelRange | None) -> int:
        """Returns the number of labels. They come last, so that a folder that has them has all images."""
        for file in self.images:
            _copy_image(file, self._image_path(file), pixel_range)
        note = f"Model-labelled by detlight: its detections that score {least_score:.3g} or more. Nobody checked them."
        images = list(self.images.values())
        for name, text in {README: f"{note}\n", **self.layout.texts(images, classes, note)}.items():
            write_text(self.folder / name, text)
        return sum(len(image.labels) for image in images)

    def _image_path(self, file: Path) -> Path:
        return self.folder / self.layout.images / self.names[file]


def _flat_names(names: Iterable[str]) -> list[PurePosixPath]:
    """Label Studio reads no subfolders, and label files are named by the stem, so each stem must be its own."""
    flat, taken = [], set()
    for name in map(PurePosixPath, names):
        stem = "".join(each if each.isprintable() else "_" for each in str(name.with_suffix("")))
        stem = first = MISREAD.sub("_", stem.encode()[-LONGEST_STEM:].decode(errors="ignore"))
        number = 1
        while fold(stem) in taken:
            stem = f"{first}_{(number := number + 1)}"
        taken.add(fold(stem))
        flat.append(PurePosixPath(stem + (".jpg" if name.suffix.lower() in (".jpg", ".jpeg") else ".png")))
    return flat


def _copy_image(source: Path, target: Path, pixel_range: PixelRange | None) -> None:
    """Byte for byte if every tool shows it as the model saw it. Otherwise upright, and with 8 bits."""
    from detlight.reports.drawing import save_image

    content = read_bytes(source)
    with opened(io.BytesIO(content), source) as image:
        is_plain = content.startswith(SIGNATURES[target.suffix]) and image.header.orientation == 1 and not image.is_deep
    if is_plain:
        with write_atomically(target) as file:
            file.write(content)
    else:
        save_image(target, read_image(source, pixel_range=pixel_range))
