import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from detlight import command
from detlight.data.images import find_images, read_header, read_image, resize_image, rgb_pixels
from detlight.errors import UserError
from tests.data.writers import exif, write_image

RAMP = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (48, 1))
GREY = np.dstack([RAMP] * 3)
COLOR = np.dstack([RAMP, 255 - RAMP, np.full_like(RAMP, 90)])
PALETTED = Image.fromarray(RAMP // 4)
PALETTED.putpalette(COLOR[0].tobytes())
KINDS = {
    "rgb.jpg": (Image.fromarray(COLOR), COLOR),
    "rgb.bmp": (Image.fromarray(COLOR), COLOR),
    "rgb.webp": (Image.fromarray(COLOR), COLOR),
    "grey.jpg": (Image.fromarray(RAMP), GREY),
    "grey with alpha.png": (Image.fromarray(RAMP).convert("LA"), GREY),
    "palette.png": (PALETTED, COLOR),
    "palette.gif": (PALETTED, COLOR),
    "alpha.png": (Image.fromarray(np.dstack([COLOR, RAMP])), COLOR),
    "cmyk.jpg": (Image.fromarray(COLOR).convert("CMYK"), COLOR),
    "cmyk.tif": (Image.fromarray(COLOR).convert("CMYK"), COLOR),
    "one bit.png": (Image.fromarray(RAMP > 99), (GREY > 99) * 255),
    **{f"16 bits.{suffix}": (Image.fromarray(RAMP * np.uint16(257)), GREY) for suffix in ("png", "tif", "pgm")},
}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_becomes_the_same_rgb(tmp_path, name):
    picture, expected = KINDS[name]
    picture.save(tmp_path / name, **{"quality": 98} if name.endswith(("jpg", "webp")) else {})
    pixels = read_image(tmp_path / name)
    assert pixels.dtype == np.uint8
    assert pixels.flags.writeable
    np.testing.assert_allclose(pixels, expected, atol=8 if name.endswith(("jpg", "webp")) else 0)
    np.testing.assert_array_equal(rgb_pixels(Image.open(tmp_path / name)), pixels)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_colour(tmp_path, suffix):
    cv2.imwrite(tmp_path / f"a.{suffix}", COLOR[..., ::-1] * np.uint16(257))
    np.testing.assert_array_equal(read_image(tmp_path / f"a.{suffix}"), COLOR)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, suffix, orientation):
    stored = Image.open(write_image(tmp_path / f"plain.{suffix}")).convert("RGB")
    path = write_image(tmp_path / f"a.{suffix}", exif=exif(orientation))
    stored.getexif()[0x0112] = orientation
    upright = np.asarray(ImageOps.exif_transpose(stored))
    assert read_header(path) == (48, 64, orientation)
    np.testing.assert_array_equal(read_image(path), upright)
    np.testing.assert_array_equal(rgb_pixels(Image.open(path)), upright)
    np.testing.assert_array_equal(read_image(path, ignore_exif=True), stored)


DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "cut short and closed": lambda data: data[: len(data) // 2] + data[-2:],
    "a piece missing": lambda data: data[: len(data) // 3] + data[-len(data) // 3 :],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_image_is_named(tmp_path, suffix, damage):
    path = write_image(tmp_path / f"a.{suffix}", 320, 240)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(UserError, match=rf"a\.{suffix}: damaged"):
        read_image(path)


def test_stray_bytes_in_a_whole_jpeg_are_harmless(tmp_path):
    path = write_image(tmp_path / "a.jpg")
    whole, data = read_image(path), path.read_bytes()
    path.write_bytes(data.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1) + b"trailer")
    np.testing.assert_array_equal(read_image(path), whole)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 100_000])
@pytest.mark.parametrize(
    ("tuned", "message"), [(True, "the limit of 268,435,456 pixels"), (False, "Pillow's limit of 178,9.*tune_process")]
)
def test_too_many_pixels_are_refused_from_the_header(tmp_path, monkeypatch, side, tuned, message):
    monkeypatch.setattr(command, "is_tuned", tuned)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 89_478_485)  # Pillow's default
    path = write_image(tmp_path / "a.png")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(UserError, match=f"more than {message}"):
        read_image(path)


def test_floating_point_pixels_have_no_known_range(tmp_path):
    Image.fromarray(RAMP.astype(np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match="not 8-bit or 16-bit"):
        read_image(tmp_path / "a.tif")


def test_resizing():
    assert resize_image(np.zeros((480, 640, 3), np.uint8), 800, 1333).shape == (800, 1067, 3)
    assert resize_image(np.zeros((900, 300, 3), np.uint8), 800, 1333).shape == (1333, 444, 3)
    stripes = np.tile(np.array([0, 255, 0, 0, 0], np.uint8)[:, None], (100, 20, 3))
    assert (resize_image(stripes.reshape(500, 20, 3), 4, 100) == 51).all(), "a strong reduction averages"


def test_find_images(tmp_path):
    wanted = [write_image(tmp_path / name) for name in ("a.JPG", "deep/b.png")]
    write_image(tmp_path / ".hidden/c.jpg")
    (tmp_path / "notes.txt").touch()
    assert find_images([tmp_path, str(wanted[0])]) == wanted
    with pytest.raises(UserError, match="nowhere: no such file"):
        find_images([tmp_path / "nowhere"])
