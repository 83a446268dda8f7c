"""Any ordinary image as upright 8-bit RGB, alike for training, evaluation and prediction."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from detlight import command
from detlight.annotations import Annotations
from detlight.data import scenes
from detlight.data.augment.warping import rotated_size, warp_image
from detlight.data.files import read_bytes, visible_files
from detlight.errors import UserError

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".jfif")
MAX_PIXELS = 16_384**2
MAX_IMAGE_BYTES = 2 << 30
SHARPEST_REDUCTION = 0.5  # below this scale, bilinear sampling skips pixels
JPEG_DAMAGE = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")  # libjpeg's words


class Header(NamedTuple):
    height: int  # as stored
    width: int
    orientation: int  # EXIF's: 1 is upright, and from 5 to 8 the sides swap


def read_header(path: str | Path) -> Header:
    with _opened(path, path) as image:
        return _header(image)


def read_image(path: str | Path, ignore_exif: bool = False) -> np.ndarray:
    """uint8 [H, W, 3] RGB, turned upright by its EXIF tag. A damaged file is an error, never a half-grey picture."""
    data = read_bytes(Path(path).expanduser(), MAX_IMAGE_BYTES)
    with _opened(io.BytesIO(data), path) as image:
        orientation = _header(image).orientation
        pixels = _decode_jpeg(data, image) if image.format in ("JPEG", "MPO") else _decode(image)
        if image.format == "TIFF":  # Pillow has turned it already
            pixels = _orient(pixels, {6: 8, 8: 6}.get(orientation, orientation))
    return np.ascontiguousarray(pixels if ignore_exif else _orient(pixels, orientation))


def rgb_pixels(image: Image.Image) -> np.ndarray:
    """As `read_image`, for an image that is open already."""
    try:
        pixels = _decode(image)
    except (OSError, ValueError) as error:
        raise UserError(f"damaged or unreadable image: {error}") from None
    return np.ascontiguousarray(_orient(pixels, _header(image).orientation))


def load_image(annotations: Annotations, index: int) -> np.ndarray:
    """The pixels that an image's boxes refer to, from a file or from the scene generator."""
    file = str(annotations.files[index])
    if scenes.is_generated(file):
        image = scenes.render_named(file)
    else:
        image = read_image(file, annotations.ignore_exif is not None and bool(annotations.ignore_exif[index]))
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
    """The named files and the images below the named folders, each once."""
    found = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise UserError(f"{path}: no such file or folder")
        inside = visible_files(path, SUFFIXES) if path.is_dir() else [path]
        if not inside:
            raise UserError(f"{path}: no images in this folder (looked for {', '.join(SUFFIXES)})")
        found += inside
    return list(dict.fromkeys(found))


@contextmanager
def _opened(source: str | Path | io.BytesIO, name: str | Path) -> Iterator[Image.Image]:
    if command.is_tuned:
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below a 200-megapixel phone photo
    try:
        with Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        if (limit := 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)) < MAX_PIXELS:
            raise UserError(
                f"{name}: the image has more than Pillow's limit of {limit:,} pixels; "
                f"call detlight.command.tune_process() first to allow {MAX_PIXELS:,}"
            ) from None
        raise UserError(f"{name}: the image has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{name}: damaged, or not an image in one of {', '.join(FORMATS)}") from None
    except Exception as error:  # decoders raise almost any type on damaged bytes
        raise UserError(f"{name}: damaged or unreadable image: {error}") from None


def _header(image: Image.Image) -> Header:
    # The base class's method, since the PNG one decodes the whole picture in search of a trailing tag.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    orientation = int(orientation) if orientation in range(1, 9) else 1
    if image.format == "TIFF" and orientation >= 5:
        return Header(image.width, image.height, orientation)
    return Header(image.height, image.width, orientation)


def _decode_jpeg(data: bytes, image: Image.Image) -> np.ndarray:
    """Pillow and OpenCV silently fill in what is missing from the middle of a JPEG; simplejpeg tells."""
    try:
        pixels = simplejpeg.decode_jpeg(data, strict=True)
    except ValueError as error:
        if any(words in str(error).lower() for words in JPEG_DAMAGE):
            raise
        return _decode(image)  # the file is only unusual, such as by stray bytes between its markers
    return _decode(image) if image.mode == "CMYK" else pixels


def _decode(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these instead of scaling them
        deep = np.asarray(image)
        if image.mode == "F" or deep.min() < 0 or deep.max() > 65535:
            raise ValueError("its pixels are not 8-bit or 16-bit whole numbers")
        return np.repeat((deep >> 8).astype(np.uint8)[..., None], 3, axis=2)
    return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def _orient(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        pixels = pixels.transpose(1, 0, 2)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
