"""Boxes drawn on pictures."""

import colorsys
import io
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from detlight.data.images import resize_image
from detlight.errors import UserError
from detlight.reports.fonts import font_for
from detlight.storage import write_atomically

BAND_OPACITY = 90  # of 255
LONGEST_SIDES = {"JPEG": 65_500, "GIF": 65_535, "WEBP": 16_383}
MARKED_SIDE, CAPTION_SIZE = 900, 16  # pixels
Color = tuple[int, int, int]
GREEN, YELLOW, RED, GREY = (0, 200, 130), (255, 225, 0), (235, 30, 30), (170, 170, 170)

_load_font = cache(ImageFont.truetype)


class Mark(NamedTuple):
    box: ArrayLike
    label: str
    color: Color
    sigmas: ArrayLike = (0, 0, 0, 0)


def color_of(name: str) -> Color:
    """A bright colour that a class keeps in every picture and every run."""
    share, hue = divmod(zlib.crc32(name.encode(errors="replace")), 360)
    red, green, blue = colorsys.hsv_to_rgb(hue / 360, (0.55, 0.85)[share % 2], 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(
    image: NDArray[np.uint8],
    boxes: ArrayLike,
    names: Sequence[str],
    scores: ArrayLike | None = None,
    sigmas: ArrayLike | None = None,
    colors: Sequence[Color] | None = None,
) -> NDArray[np.uint8]:
    """A copy of an [H, W, 3] RGB image with labelled xyxy boxes; the first box ends up on top.

    With [N, 4] sigmas, each edge lies in a translucent band that reaches two sigmas to either side.
    """
    picture = Image.fromarray(image)
    canvas = ImageDraw.Draw(picture, "RGBA")
    corners = np.asarray(boxes, np.float64).reshape(-1, 4)
    labels = list(names)
    if scores is not None:
        labels = [f"{name} {value:.2f}" for name, value in zip(names, np.asarray(scores), strict=True)]
    colors = colors or [color_of(name) for name in names]
    side = min(max(picture.size), 3 * min(picture.size))  # so that the labels fit on a long strip
    line, text_size = max(1, round(side / 400)), max(9, round(side / 55))

    if sigmas is not None:
        for box, reach, color in zip(corners, 2 * np.asarray(sigmas).reshape(-1, 4), colors, strict=True):
            for edge in np.flatnonzero(reach):
                band = box.copy()
                band[[edge % 2, edge % 2 + 2]] = box[edge] - reach[edge], box[edge] + reach[edge]
                canvas.rectangle(_pixels(band, picture), fill=(*color, BAND_OPACITY))
    layers = list(zip(corners, labels, colors, strict=True))[::-1]
    for box, _, color in layers:
        canvas.rectangle(_pixels(box, picture), outline=color, width=line)
    for box, label, color in layers:
        if label:
            _draw_label(canvas, label, _pixels(box, picture), color, text_size, picture.width)
    return np.array(picture)


def draw_marks(
    image: NDArray[np.uint8], marks: Sequence[Mark], caption: Sequence[tuple[str, Color]]
) -> NDArray[np.uint8]:
    """The image at a size that is easy to read, with coloured boxes, below a line of coloured texts."""
    resized = resize_image(image, MARKED_SIDE, MARKED_SIDE)
    scale = np.tile(np.divide(resized.shape[1::-1], image.shape[1::-1]), 2)
    boxes, labels, colors, sigmas = zip(*marks, strict=True)
    resized = draw_boxes(resized, np.array(boxes) * scale, labels, None, np.array(sigmas) * scale, colors)
    picture = Image.new("RGB", (MARKED_SIDE, len(resized) + 2 * CAPTION_SIZE))
    picture.paste(Image.fromarray(resized), (0, 2 * CAPTION_SIZE))
    canvas, left = ImageDraw.Draw(picture), CAPTION_SIZE / 2
    for words, color in caption:
        file, text = font_for(words)
        font = _load_font(file, CAPTION_SIZE)
        canvas.text((left, CAPTION_SIZE), text, fill=color, font=font, anchor="lm")
        left += font.getlength(text) + CAPTION_SIZE
    return np.array(picture)


def _pixels(box: np.ndarray, picture: Image.Image) -> list[int]:
    """The first and last pixel that a box covers in each direction."""
    x1, y1, x2, y2 = np.clip(box, 0, picture.size * 2).round().astype(int).tolist()
    return [x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)]


def _draw_label(canvas: ImageDraw.ImageDraw, label: str, box: list[int], color: Color, size: int, limit: int) -> None:
    """Above the box's corner, or inside it at the top of the picture."""
    file, text = font_for(label)
    font = _load_font(file, size)
    width, height = round(font.getlength(text)) + 4, round(1.25 * size)
    left = max(0, min(box[0], limit - width))
    top = box[1] - height if box[1] >= height else box[1]
    canvas.rectangle((left, top, left + width - 1, top + height - 1), fill=(*color, 215))
    ink = "black" if np.dot(color, (0.3, 0.6, 0.1)) > 130 else "white"
    canvas.text((left + 2, top + height / 2), text, fill=ink, font=font, anchor="lm")


def save_image(path: str | Path, image: NDArray[np.uint8]) -> None:
    """Write an RGB image as `encode_image` gives it. It fails only with a UserError or an OSError."""
    content = encode_image(path, image)
    with write_atomically(path) as file:
        file.write(content)


def encode_image(path: str | Path, image: NDArray[np.uint8]) -> bytes:
    """An RGB image in the format that the file's suffix names, shrunk if that format cannot hold it."""
    kind, file = Image.registered_extensions().get(Path(path).suffix.lower()), io.BytesIO()
    if kind not in Image.SAVE:
        raise UserError(f"{path}: cannot write a picture with this suffix; use .png or .jpg")
    try:
        picture = Image.fromarray(image)
        if side := LONGEST_SIDES.get(kind):
            picture.thumbnail((side, side))
        picture.save(file, kind, quality=92)
    except Exception as error:  # encoders raise almost any type
        raise UserError(f"{path}: cannot write the picture: {error}") from error
    return file.getvalue()
