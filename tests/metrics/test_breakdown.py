"""The stored figures are tidecv 1.0.1's: `count_errors()`, and `get_main_errors()` divided by 100."""

import numpy as np
import pytest

from detlight.data.results import read_detections
from detlight.data.sources import read_data
from detlight.metrics.breakdown import break_down
from detlight.metrics.scoring import score
from tests.metrics.cases import detections, random_case, truth

A, B, C, D = ([left, 0, left + 40, 40] for left in (0, 100, 200, 300))


def uneven_case(seed):
    """With crowds and equal scores, but off the grid, since tidecv breaks ties of IoU its own way."""
    objects, rows = random_case(seed, most=150 if seed % 5 == 0 else 40)
    rng = np.random.default_rng(seed)
    objects = [[(label, box + rng.random(4), kind) for label, box, kind in image] for image in objects]
    return objects, [(image, label, box + rng.random(4), round(rng.random(), 2)) for image, label, box, _ in rows]


def test_the_coco_sample_equals_tidecv(real_data):
    annotations = read_data(str(real_data / "coco100/truth.json"), need_images=False)
    errors = score(annotations, read_detections(real_data / "coco100/detections.json", annotations)).to_json()["errors"]
    expected = {"Cls": (83, 0.222460397442), "Loc": (1, 0.002278910237), "Both": (0, 0), "Dupe": (1, 0.000189729712)}
    expected |= {"Bkg": (0, 0), "Miss": (97, 0.085235737877)}
    assert errors == {name: {"count": n, "dAP": pytest.approx(gain, abs=1e-11)} for name, (n, gain) in expected.items()}


@pytest.mark.parametrize(
    ("seed", "counts", "gains"),
    [
        (1, [7, 34, 28, 77, 9, 5], [0.0075572719, 0.0619008463, 0.054235978, 0.0552307786, 0.0112057148, 0.0350704762]),
        (
            3,
            [9, 16, 15, 37, 7, 16],
            [0.0183788741, 0.0437787055, 0.0413923525, 0.0509121016, 0.0012714873, 0.1317129971],
        ),
        (15, [54, 65, 51, 206, 6, 5], [0.0043301506, 0.0745616092, 0.0039045765, 0.0624006948, 0.0, 0.0297060573]),
    ],
)
def test_crowds_ties_and_the_cap_equal_tidecv(seed, counts, gains):
    objects, rows = uneven_case(seed)
    found = break_down(truth(*objects, classes="abcde"), detections(*rows))
    assert found.counts.tolist() == counts
    assert found.gains() == pytest.approx(gains, abs=1e-9)


def test_each_kind_of_error_and_none_on_a_difficult_object():
    annotations = truth([(0, A), (0, B), (0, C), (0, D)], [(1, A), (1, B, "difficult")])
    hits = (0, 0, A, 0.9), (1, 1, A, 0.9), (1, 1, B, 0.9)
    cls, loc, both = (0, 1, B, 0.8), (0, 0, [200, 0, 240, 10], 0.7), (0, 1, [300, 0, 340, 10], 0.6)
    found = break_down(annotations, detections(*hits, cls, loc, both, (0, 0, A, 0.5), (1, 0, D, 0.4)))
    assert found.counts.tolist() == [1] * 6
    # Of two classes, the first has a recall of 1/4 at full precision. Corrections make that 2/4, 2/4 and 1/3.
    assert found.gains() == pytest.approx(np.array([51 - 26, 51 - 26, 0, 0, 0, 34 - 26]) / 101 / 2)


@pytest.mark.parametrize("seed", range(8))
def test_image_counts_equal_a_data_set_with_those_repeats(seed):
    objects, rows = uneven_case(seed)
    rng = np.random.default_rng(seed)
    rows = [(*row[:3], rng.random()) for row in rows]
    drawn = rng.integers(len(objects), size=2 + seed)  # small samples lose whole classes
    repeated = [(place, *row[1:]) for place, image in enumerate(drawn) for row in rows if row[0] == image]
    expected = break_down(truth(*(objects[image] for image in drawn), classes="abcde"), detections(*repeated)).gains()
    whole = break_down(truth(*objects, classes="abcde"), detections(*rows))
    assert whole.gains(np.bincount(drawn, minlength=len(objects))) == pytest.approx(expected)


def test_nothing_to_find_or_nothing_found():
    assert break_down(truth([(0, A)]), detections()).counts.tolist() == [0, 0, 0, 0, 0, 1]
    assert break_down(truth([]), detections((0, 0, A, 1))).to_json()["Bkg"] == {"count": 1, "dAP": 0}
