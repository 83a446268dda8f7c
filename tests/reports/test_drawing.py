import numpy as np
import pytest
from PIL import Image

from detlight.errors import UserError
from detlight.reports.drawing import color_of, draw_boxes, save_image
from detlight.reports.fonts import DEFAULT_FONT, font_for

BLACK = np.zeros((120, 200, 3), np.uint8)
BOX = [40, 50, 150, 100]


def drawn(*arguments, **options):
    return draw_boxes(BLACK, *arguments, **options)


def test_the_outline_lies_on_the_boxs_outermost_pixels():
    picture = drawn([BOX], [""])
    expected = BLACK.copy()
    expected[50:100, 40:150] = color_of("")
    expected[51:99, 41:149] = 0
    np.testing.assert_array_equal(picture, expected)
    assert not BLACK.any()


def test_each_edges_band_reaches_two_of_its_own_sigmas():
    marked = drawn([BOX], [""], sigmas=[[1, 2, 3, 4]]).any(axis=2)
    assert np.flatnonzero(marked[75]).tolist() == [*range(38, 42), *range(144, 156)]
    assert np.flatnonzero(marked[:, 90]).tolist() == [*range(46, 54), *range(92, 108)]


@pytest.mark.parametrize(
    "pair", [("Ä", "Ö"), ("ж", "щ"), ("λ", "ξ"), ("ش", "ع"), ("白", "赤"), ("ก", "ข"), ("\n", "\t")]
)
def test_names_in_any_script_can_be_told_apart(pair, monkeypatch):
    monkeypatch.setattr("detlight.reports.drawing.color_of", lambda name: (255, 255, 0))
    assert (drawn([BOX], [pair[0]]) != drawn([BOX], [pair[1]])).any()


def test_another_installed_font_fills_in_and_what_none_has_is_spelled_out():
    font, text = font_for("\N{MATHEMATICAL BOLD FRAKTUR CAPITAL A}")  # Matplotlib's STIX fonts have it
    assert font != DEFAULT_FONT
    assert len(text) == 1
    assert font_for("a\U0010fffe") == (DEFAULT_FONT, "a<U+10FFFE>")


def test_no_boxes_and_boxes_off_the_picture():
    np.testing.assert_array_equal(drawn([], [], [], np.zeros((0, 4))), BLACK)
    picture = drawn([[-50, -50, 1e9, 1e9], [199, 0, 199, 0]], ["a", "b"], [0.5, 0.4], np.full((2, 4), 1e9))
    assert picture.shape == BLACK.shape
    assert picture.any()


def test_a_saved_picture_keeps_its_colours(tmp_path):
    picture = drawn([BOX], ["cat"], [0.9])
    save_image(tmp_path / "new/猫.PNG", picture)
    np.testing.assert_array_equal(Image.open(tmp_path / "new/猫.PNG"), picture)
    with pytest.raises(UserError, match="suffix"):
        save_image(tmp_path / "picture.txt", picture)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("a.jpg", (0, 4, 3)),
        ("a.xbm", (4, 4, 3)),
        ("a.png", (4, 4, 7)),
        ("a.tga", (1, 66_000, 3)),
        ("a\0.png", (4, 4, 3)),
    ],
)
def test_a_picture_that_cannot_be_written_is_a_user_error(name, shape, tmp_path):
    with pytest.raises(UserError, match="cannot write"):
        save_image(tmp_path / name, np.zeros(shape, np.uint8))
    assert not list(tmp_path.iterdir())
