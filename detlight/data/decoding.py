"""Opening an image file and decoding its samples as stored. What would be read only in part is refused."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from detlight import command
from detlight.errors import UserError

FORMATS = {  # Pillow's name and the suffixes, the most usual first
    "JPEG": ".jpg .jpeg",
    "PNG": ".png",
    "BMP": ".bmp",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "GIF": ".gif",
    "PPM": ".ppm .pgm .pbm .pnm",
    "AVIF": ".avif",
    "JPEG2000": ".jp2 .j2k .jpx",
    "QOI": ".qoi",
    "PCX": ".pcx",
    "SGI": ".sgi",
    "DDS": ".dds",
    "ICO": ".ico",
    "PSD": ".psd",
    "TGA": ".tga",  # last, since it has no signature
}
SUFFIXES = (*" ".join(FORMATS.values()).split(), ".jfif", ".jpe", ".mpo")
MAX_PIXELS = 16_384**2
JPEG_DAMAGE = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")  # libjpeg's words
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
VIDEO_SUFFIXES = tuple(".mp4 .m4v .mov .avi .mkv .webm .wmv .flv .mpg .mpeg .mts .m2ts .3gp .ogv".split())  # noqa: SIM905
VIDEO_SIGNATURES = re.compile(rb"(?s)....ftyp(iso|mp4|qt|M4V|3gp|avc1)|RIFF....AVI |\x1aE\xdf\xa3")
VIDEO_ADVICE = "detlight reads still images, so save its frames first, as with: ffmpeg -i VIDEO frame%06d.jpg"
PNG_DEPTH = 24  # the place in the file


class Header(NamedTuple):
    height: int  # as stored
    width: int
    orientation: int  # EXIF's: 1 is upright, and from 5 to 8 the sides swap


class Opened(NamedTuple):
    header: Header
    is_deep: bool  # it has 16 bits per sample
    decode: Callable[[], np.ndarray]  # [H, W, C] as stored, which `pixels.to_rgb` takes


@contextmanager
def opened(file: BinaryIO, name: object) -> Iterator[Opened]:
    """Whatever goes wrong inside is a `UserError` that names the file."""
    if command.is_tuned:
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below a 200-megapixel phone photo
    try:
        start = file.read(PNG_DEPTH + 1)
        if VIDEO_SIGNATURES.match(start):
            raise UserError(f"this is a video. {VIDEO_ADVICE}")
        image = (start.startswith(TIFF_SIGNATURES) and _open_bands(file)) or _open(file, start)
        if image.header.height * image.header.width > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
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
        raise UserError(f"{name}: damaged or unreadable image: {' '.join(str(error).split())}") from None


def header_of(image: Image.Image) -> Header:
    # The base class's method, since the PNG one decodes the whole picture in search of a trailing tag.
    orientation = _valid(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    if image.format == "TIFF" and orientation >= 5:
        return Header(image.width, image.height, orientation)
    return Header(image.height, image.width, orientation)


def samples_of(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these instead of scaling them
        return _whole_numbers(np.asarray(image))[..., None]
    return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def orient(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        pixels = pixels.transpose(1, 0, 2)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _open(file: BinaryIO, start: bytes) -> Opened:
    image = Image.open(file, formats=tuple(FORMATS))
    header = header_of(image)
    if image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
        raise UserError("the image is an animation with several frames; save the frame that you want as a file")
    if image.format in ("JPEG", "MPO"):
        return Opened(header, False, lambda: _decode_jpeg(_content(file), image))
    if image.format == "PNG" and start[PNG_DEPTH] == 16 and image.mode.startswith("RGB"):
        return Opened(header, True, lambda: _decode_deep_color(file))
    rotated = header.orientation if image.format == "TIFF" else 1
    return Opened(header, image.mode.startswith("I"), lambda: _unrotated(samples_of(image), rotated))


def _open_bands(file: BinaryIO) -> Opened | None:
    """A TIFF whose bands Pillow would refuse, or cut to the first band or to 8 bits; None for any other."""
    import tifffile

    file.seek(0)
    pages = tifffile.TiffFile(file).pages
    page: Any = pages.first
    others: Any = pages[1:]
    # Smaller pages are previews or the levels of a pyramid.
    if count := sum(other.imagewidth >= page.imagewidth and not other.subfiletype & 0b101 for other in others):
        raise UserError(f"the image has {count + 1} pages; save the page that you want as a file")
    bands, is_grey, is_rgb = page.samplesperpixel, page.photometric == 1, page.photometric == 2
    has_alpha = any(page.extrasamples[-1:])
    if (is_grey and bands - has_alpha not in (1, 3)) or (is_rgb and bands > 4):
        raise UserError(f"the image has {bands} bands; save one band, or three as red, green and blue")
    if not ((is_grey and bands > 2) or ((is_grey or is_rgb) and bands > 1 and page.bitspersample > 8)):
        return None
    header = Header(page.imagelength, page.imagewidth, _valid(page.tags.valueof("Orientation")))

    def decode() -> np.ndarray:
        if is_rgb and page.planarconfig == 1 and page.compression not in tifffile.TIFF.DECOMPRESSORS:
            samples = _unrotated(_decode_deep_color(file), header.orientation)
        else:
            samples = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
        samples = samples if has_alpha else samples[..., :3]
        return samples if samples.dtype == np.uint8 else _whole_numbers(samples)

    return Opened(header, page.bitspersample > 8, decode)


def _decode_jpeg(data: bytes, image: Image.Image) -> np.ndarray:
    """Pillow and OpenCV silently fill in what is missing from the middle of a JPEG; simplejpeg tells."""
    try:
        pixels = simplejpeg.decode_jpeg(data, strict=True)
    except ValueError as error:
        if any(words in str(error).lower() for words in JPEG_DAMAGE):
            raise
        return samples_of(image)  # the file is only unusual, such as by stray bytes between its markers
    return samples_of(image) if image.mode == "CMYK" else pixels


def _decode_deep_color(file: BinaryIO) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour."""
    samples = cv2.imdecode(np.frombuffer(_content(file), np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError("its 16-bit pixels cannot be decoded")
    return samples[..., [2, 1, 0, 3][: samples.shape[2]]]


def _whole_numbers(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f" or samples.min() < 0 or samples.max() > 65_535:
        raise UserError("its pixels are not 8-bit or 16-bit whole numbers; convert them to one of those")
    return samples.astype(np.uint16)


def _unrotated(samples: np.ndarray, orientation: int) -> np.ndarray:
    """Pillow and OpenCV both rotate a TIFF as they decode it."""
    return orient(samples, {6: 8, 8: 6}.get(orientation, orientation))


def _content(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()


def _valid(orientation: Any) -> int:
    return int(orientation) if orientation in range(1, 9) else 1
