import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from detlight import command
from detlight.data.images import find_images, load_image, read_header, read_image, resize_image, rgb_pixels
from detlight.data.trainable import read_training_data
from detlight.errors import UserError
from tests.data.writers import OBJECTS, coco, exif, write_image, write_json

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


def test_find_images_follows_links_and_names_what_it_leaves_out(tmp_path, caplog):
    photos = tmp_path / "photos"
    wanted = [write_image(photos / name) for name in ("a.avif", "b.jp2", "z/c.png")]
    write_image(tmp_path / "elsewhere/d.png")
    for link, target in {"linked": "../elsewhere", "again": "z", "z/up": "../..", "z/loop": ".."}.items():
        (photos / link).symlink_to(target)
    (photos / "e.HEIC").touch()
    found = find_images([photos])
    assert found == sorted([*wanted, photos / "linked/d.png"])
    assert {read_image(file).shape for file in found} == {(48, 64, 3)}
    assert "1 files are left out, since their formats are not read: e.HEIC" in caplog.text


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize(
    ("photometric", "step"), [("minisblack", np.uint8(1)), ("minisblack", np.uint16(257)), ("rgb", np.uint16(257))]
)
def test_three_bands_are_rgb(tmp_path, planar, photometric, step):
    bands = (COLOR if planar == "contig" else np.moveaxis(COLOR, 2, 0)) * step
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(bands, photometric=photometric, planarconfig=planar, extratags=[(274, "H", 1, 6, True)])
        file.write(COLOR[::2, ::2], subfiletype=1)  # a preview is no page
    assert read_header(tmp_path / "a.tif") == (48, 64, 6)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), np.rot90(COLOR, -1))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 8, 5), {"photometric": "minisblack", "planarconfig": "contig"}, "5 bands"),
        ((2, 8, 8), {"photometric": "minisblack", "planarconfig": "separate"}, "2 bands"),
        ((8, 8, 6), {"photometric": "rgb", "planarconfig": "contig"}, "6 bands"),
        ((3, 8, 8), {"photometric": "minisblack"}, "3 pages"),
    ],
)
def test_bands_or_pages_that_would_be_lost_are_refused(tmp_path, shape, options, message):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(shape, np.uint8), **options)
    with pytest.raises(UserError, match=rf"a\.tif: the image has {message}"):
        read_header(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_is_refused(tmp_path, suffix):
    Image.fromarray(GREY).save(tmp_path / f"a.{suffix}", save_all=True, append_images=[Image.fromarray(COLOR)])
    with pytest.raises(UserError, match="several frames"):
        read_image(tmp_path / f"a.{suffix}")


SPOT = np.pad(np.ones((9, 9), bool), [(10, 29), (20, 35)])


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_picture_that_only_alpha_shows_stays_visible(tmp_path, mode, ink):
    picture = Image.fromarray(np.dstack([np.full_like(GREY, ink), SPOT * np.uint8(255)]))
    if mode == "P":
        picture = Image.fromarray(SPOT.astype(np.uint8))
        picture.putpalette([ink] * 6)
        picture.info["transparency"] = 0
    picture.convert(mode).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png")[..., 0], np.where(SPOT, ink, 255 - ink))


@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "color.png", "color.tif"])
@pytest.mark.parametrize(("ground", "spot"), [(7950, 8150), (20, 240), (3, 9), (100, 4000), (65_000, 64_900)])
def test_a_narrow_16_bit_range_stays_visible(tmp_path, name, ground, spot):
    values = np.where(SPOT, spot, ground).astype(np.uint16)
    values[40, 5], values[:, -4:] = 60_000, 0  # a hot pixel, and a border without data
    cv2.imwrite(tmp_path / name, values if "grey" in name else np.dstack([values] * 3))
    pixels = read_image(tmp_path / name).astype(int)
    assert (abs(pixels[SPOT] - pixels[0, 0]) > 150).all()


def test_16_bit_images_share_the_range_of_the_training_data(tmp_path):
    def write(name, *levels):
        for index, (ground, spot) in enumerate(levels):
            cv2.imwrite(tmp_path / f"{name}{index}.png", np.where(SPOT, spot, ground).astype(np.uint16))
        return write_json(tmp_path / f"{name}.json", coco({f"{name}{i}.png": OBJECTS for i in range(len(levels))}))

    train, val = read_training_data(write("t", (8000, 8100), (8050, 8255)), write("v", (8010, 8020), (300, 400)))
    assert train.pixel_range == val.pixel_range == (8000, 8255)
    levels = [np.unique(load_image(data, index)).tolist() for data in (train, val) for index in (0, 1)]
    assert levels == [[0, 100], [50, 255], [10, 20], [0, 253]], "an image outside the range gets its own"
    assert read_training_data(write("wide", (0, 60_000), (900, 30_000)))[0].pixel_range == (0, 65_535)
    assert read_training_data(write("apart", (7950, 8150), (20, 240)))[0].pixel_range is None
