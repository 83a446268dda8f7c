import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from detlight import propose
from detlight.data import proposals as stored
from detlight.data.proposals import Proposals, cached_selective_search
from detlight.data.selective_search import SelectiveSearch, group_segments, selective_search
from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.metrics.recall import best_overlaps
from tests.metrics.cases import truth

pytest.importorskip("skimage")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DETLIGHT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def searches(monkeypatch):
    """Grows by one with each image that is searched."""
    calls = []
    monkeypatch.setattr(stored, "selective_search", lambda *arguments: calls.append(1) or selective_search(*arguments))
    return calls


def paint(path, left):
    pixels = np.zeros((60, 80, 3), np.uint8)
    pixels[10:40, left : left + 20] = 200, 30, 30
    Image.fromarray(pixels).save(path)
    return str(path)


def photos(*files):
    return replace(truth(*[[]] * len(files)), files=np.array(files), sizes=np.array([[60, 80]] * len(files)))


def grouped_by_the_formulas(labels, colors, textures, strategy):
    """Every similarity from the pixels afresh, for every pair, in every round."""

    def box(mask):
        rows, columns = np.nonzero(mask)
        return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]

    def likeness(bins, a, b):
        shares = [
            [np.bincount(channel, minlength=32) / (3 * mask.sum()) for channel in bins[mask].T] for mask in (a, b)
        ]
        return np.minimum(*shares).sum()

    def similarity(a, b):
        if not any((p[1:] & q[:-1]).any() or (p[:, 1:] & q[:, :-1]).any() for p, q in ((a, b), (b, a))):
            return -np.inf
        (x1, y1, x2, y2), size = box(a | b), (a | b).sum()
        terms = {
            "color": likeness(colors.astype(int) * 25 // 256, a, b),
            "texture": likeness(textures, a, b),
            "size": 1 - size / labels.size,
            "fill": 1 - ((x2 - x1) * (y2 - y1) - size) / labels.size,
        }
        return sum(terms[name] for name in strategy.split("+"))

    regions = [labels == label for label in range(labels.max() + 1)]
    boxes = [box(region) for region in regions]
    while len(regions) > 1:
        a, b = max(itertools.combinations(regions, 2), key=lambda pair: similarity(*pair))
        regions = [region for region in regions if region is not a and region is not b] + [a | b]
        boxes.append(box(a | b))
    return boxes


@pytest.mark.parametrize("seed", range(4))
def test_grouping_follows_the_papers_formulas(seed):
    rng = np.random.default_rng(seed)
    centres = np.column_stack(np.divmod(rng.choice(24 * 31, 12, replace=False), 31))
    labels = np.linalg.norm(np.indices((24, 31)).transpose(1, 2, 0)[:, :, None] - centres, axis=-1).argmin(axis=-1)
    colors = (rng.integers(80, size=(12, 3))[labels] + rng.integers(176, size=(24, 31, 3))).astype(np.uint8)
    textures = (rng.integers(12, size=(12, 3))[labels] + rng.integers(21, size=(24, 31, 3))).astype(np.uint8)
    strategies = ("color+texture+size+fill", "texture+size", "color+fill")
    expected = [grouped_by_the_formulas(labels, colors, textures, strategy) for strategy in strategies]
    np.testing.assert_array_equal(group_segments(labels, colors, textures, strategies), expected)


def test_a_shape_is_found_in_the_pixels_of_a_large_image():
    image = np.zeros((300, 1000, 3), np.uint8)
    image[40:160, 600:900] = 200, 30, 30
    assert np.abs(selective_search(image) - [600, 40, 900, 160]).max(axis=1).min() < 6


@pytest.mark.parametrize("shape", [(1, 1), (1, 700), (5, 3), (97, 301)])
def test_proposals_are_distinct_inside_the_image_and_repeatable(shape):
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    boxes = selective_search(image)
    assert 1 <= len(boxes) == len(np.unique(boxes, axis=0)) <= 2000
    assert ((boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= shape[::-1])).all()
    np.testing.assert_array_equal(selective_search(image, SelectiveSearch(max_proposals=5)), boxes[:5])


@pytest.mark.parametrize(
    "wrong", [{"scales": ()}, {"long_side": 0}, {"color_spaces": ("hvs",)}, {"strategies": ("a+fill",)}]
)
def test_wrong_settings_are_refused(wrong):
    with pytest.raises(UserError, match="selective search"):
        SelectiveSearch(**wrong)


def test_recall_on_blood_cells(real_data):
    annotations = read_data(real_data / "bccd/ImageSets/Main/test.txt")
    [best] = best_overlaps(annotations, cached_selective_search(annotations, SelectiveSearch()), [2000])
    assert np.mean(best >= 0.5) >= 0.8


def test_the_cache_follows_content_and_settings_but_not_names(tmp_path, searches):
    def search(file, **settings):
        return cached_selective_search(photos(file), SelectiveSearch(**settings))[0]

    first = search(paint(tmp_path / "a.bmp", 10))
    np.testing.assert_array_equal(search(paint(tmp_path / "copy.bmp", 10), scales=[25]), first)
    assert len(searches) == 1
    assert len(search(str(tmp_path / "a.bmp"), max_proposals=1)) == 1
    assert not np.array_equal(search(paint(tmp_path / "a.bmp", 50)), first)  # the same name and length
    turned = replace(photos(str(tmp_path / "a.bmp")), angles=np.array([180.0]))
    cached_selective_search(turned, SelectiveSearch())
    assert len(searches) == 4


def test_simultaneous_callers_search_once(tmp_path, searches):
    annotations = photos(paint(tmp_path / "a.png", 10), paint(tmp_path / "b.png", 50))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(cached_selective_search, [annotations] * 4, [SelectiveSearch()] * 4))
    assert len(searches) == 2
    assert all(np.array_equal(each.boxes, found[0].boxes) for each in found)


def test_a_file_serves_its_images_in_any_order_and_no_others(tmp_path):
    a, b, c, d = (paint(tmp_path / f"{left}.png", left) for left in (10, 20, 30, 40))
    arrays = [np.full((count, 4), count) for count in (2, 0, 3)]
    Proposals.from_arrays(arrays).save(tmp_path / "p.npz", photos(a, b, c))
    loaded = Proposals.load(tmp_path / "p.npz", photos(c, b))
    assert [boxes.tolist() for boxes in loaded] == [arrays[2].tolist(), []]
    with pytest.raises(UserError, match=r"no proposals for 1 of 2 images, such as .*40.png"):
        Proposals.load(tmp_path / "p.npz", photos(a, d))


def test_damaged_and_newer_files_are_named(tmp_path):
    np.savez(tmp_path / "newer.npz", version=2)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "newer.npz").read_bytes()[:100])
    for name, message in ("newer.npz", "has format version 2"), ("cut.npz", "is damaged"):
        with pytest.raises(UserError, match=f"{name} {message}"):
            Proposals.load(tmp_path / name, photos())


def test_the_command_stores_proposals_and_keeps_earlier_ones(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scenes = "scenes:count=2,seed=0,size=96"
    for count, name in (300, "proposals.npz"), (7, "proposals1.npz"):
        propose.main([scenes, "--json", "--max_proposals", str(count), "--scales", "20", "60.5"])
        report = json.loads(capsys.readouterr().out)
        assert report["file"] == name
        assert report["proposals"] == len(Proposals.load(name, read_data(scenes)).boxes) <= 2 * count
    assert len(Proposals.load("proposals.npz", read_data(scenes))[0]) > 7


def test_the_command_takes_proposals_from_an_rpn(checkpoint, tmp_path, capsys):
    scenes = "scenes:count=2,seed=0,size=192"
    propose.main([scenes, "--checkpoint", str(checkpoint), "--max_proposals", "100", "--out", str(tmp_path / "p.npz")])
    assert "with 100 proposals each" in capsys.readouterr().out
    assert 96 < Proposals.load(tmp_path / "p.npz", read_data(scenes)).boxes.max() <= 192
