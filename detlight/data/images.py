"""Any ordinary image as upright 8-bit RGB, alike for training, evaluation and prediction."""

import io
import logging
import os
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from detlight.annotations import Annotations
from detlight.data import scenes
from detlight.data.augment.warping import rotated_size, warp_image
from detlight.data.decoding import SUFFIXES, VIDEO_ADVICE, VIDEO_SUFFIXES, Header, header_of, opened, orient, samples_of
from detlight.data.files import read_bytes, visible_files
from detlight.data.pixels import PixelRange, common_range, own_range, to_rgb
from detlight.errors import UserError

MAX_IMAGE_BYTES = 2 << 30
SHARPEST_REDUCTION = 0.5  # below this scale, bilinear sampling skips pixels
RANGE_SAMPLE = 32  # images from which a data set's 16-bit range is taken
NOT_IMAGES = (".txt", ".json", ".xml", ".yaml", ".yml", ".csv", ".md", ".names", ".cache", ".db", ".ini")

log = logging.getLogger(__name__)


def read_header(path: str | Path) -> Header:
    try:
        with Path(path).open("rb") as file, opened(file, path) as image:
            return image.header
    except OSError as error:
        raise UserError(f"{path}: unreadable image: {error.strerror}") from None


def read_image(path: str | Path, ignore_exif: bool = False, pixel_range: PixelRange | None = None) -> np.ndarray:
    """uint8 [H, W, 3] RGB, rotated upright by its EXIF tag. A damaged file is an error, never a half-grey picture.

    `pixel_range` has the values of a 16-bit image that become black and white. By default they are the image's own.
    """
    _refuse_video(path)
    with opened(io.BytesIO(read_bytes(Path(path).expanduser(), MAX_IMAGE_BYTES)), path) as image:
        pixels = to_rgb(image.decode(), pixel_range)
    return np.ascontiguousarray(pixels if ignore_exif else orient(pixels, image.header.orientation))


def rgb_pixels(image: Image.Image, pixel_range: PixelRange | None = None) -> np.ndarray:
    """As `read_image`, for an image that is open already."""
    try:
        pixels = to_rgb(samples_of(image), pixel_range)
    except (OSError, ValueError) as error:
        raise UserError(f"damaged or unreadable image: {error}") from None
    return np.ascontiguousarray(orient(pixels, header_of(image).orientation))


def measure_pixel_range(annotations: Annotations) -> PixelRange | None:
    """The range for a data set's 16-bit images; None if it has none, or if each needs its own."""
    labelled = annotations.files[np.diff(annotations.offsets) > 0].tolist()
    files = [file for file in labelled if file and not scenes.is_generated(file)]
    ranges = []
    for name in files[:: len(files) // RANGE_SAMPLE + 1]:
        with Path(name).open("rb") as file, opened(file, name) as image:
            ranges += [own_range(image.decode())] if image.is_deep else []
    return common_range(ranges)


def load_image(annotations: Annotations, index: int) -> np.ndarray:
    """The pixels that an image's boxes refer to, from a file or from the scene generator."""
    file = str(annotations.files[index])
    if scenes.is_generated(file):
        image = scenes.render_named(file)
    else:
        ignore_exif = annotations.ignore_exif is not None and bool(annotations.ignore_exif[index])
        image = read_image(file, ignore_exif, annotations.pixel_range)
    if annotations.angles is not None:
        degrees = annotations.angles[index]
        image = warp_image(image, degrees, rotated_size(image.shape[:2], degrees))
    if image.shape[:2] != tuple(annotations.sizes[index]):
        raise UserError(f"{file}: the image's size is no longer the one that its boxes were read for")
    return image


def resized_size(height: int, width: int, short_side: int, long_side: int) -> tuple[int, int]:
    scale = min(short_side / min(height, width), long_side / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def resize_image(image: np.ndarray, short_side: int, long_side: int) -> np.ndarray:
    """Scale the shorter side to `short_side`, or less if the longer side would exceed `long_side`."""
    return resize_to(image, *resized_size(image.shape[0], image.shape[1], short_side, long_side))


def resize_to(image: np.ndarray, height: int, width: int) -> np.ndarray:
    if image.shape[:2] == (height, width):
        return image
    skips_pixels = height < SHARPEST_REDUCTION * image.shape[0]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if skips_pixels else cv2.INTER_LINEAR)


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The named files and the images below the named folders, each once. Other files there are named in the log."""
    found = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise UserError(f"{path}: no such file or folder")
        inside, others = images_in(path) if path.is_dir() else ([path], [])
        names = ", ".join(str(other.relative_to(path)) for other in others[:10]) + ", ..." * (len(others) > 10)
        if videos := [other for other in others if other.name.lower().endswith(VIDEO_SUFFIXES)]:
            names += f". {videos[0].name} is a video. {VIDEO_ADVICE}"
        if not inside:
            raise UserError(f"{path}: no images in this folder (looked for {', '.join(SUFFIXES)}). {names}".strip())
        if others:
            log.warning("%s: %d files are left out, since their formats are not read: %s", path, len(others), names)
        found += inside
    return list(dict.fromkeys(found))


def _refuse_video(path: str | Path) -> None:
    """By its name, before gigabytes are read."""
    if str(path).lower().endswith(VIDEO_SUFFIXES):
        raise UserError(f"{path}: this is a video. {VIDEO_ADVICE}")


def images_in(folder: Path, recursive: bool = True) -> tuple[list[Path], list[Path]]:
    """The images, and the files that may be images in a format which is not read, such as HEIC."""
    files = visible_files(folder, ("",), recursive)
    others = [file for file in files if not file.name.lower().endswith(SUFFIXES + NOT_IMAGES)]
    return [file for file in files if file.name.lower().endswith(SUFFIXES)], others
