import json

import numpy as np
import pytest
from PIL import Image

from detlight import check
from detlight.errors import UserError
from detlight.metrics.suspects import KINDS, fit_sigmas, rank_suspects
from detlight.reports.suspect_labels import list_suspects
from tests.metrics.cases import SCENES, detections, truth

A, B = np.array([50, 100, 150, 200]), np.array([250, 100, 350, 200])


def agreeing(count, noise=2.0, seed=0):
    """Images with a cat and a dog, and a detector that finds both."""
    rng = np.random.default_rng(seed)
    objects = [[(0, A), (1, B)] for _ in range(count)]
    rows = [(image, label, box + rng.normal(0, noise, 4), 0.9) for image in range(count) for label, box in objects[0]]
    return objects, rows


def listed(objects, rows, **options):
    found = rank_suspects(truth(*objects), detections(*rows, **options))
    return [(KINDS[kind], label, row) for kind, label, row in zip(found.kinds, found.objects, found.rows, strict=True)]


def test_each_kind_of_wrong_label_is_found_and_described():
    objects, rows = agreeing(30)
    objects[0][0] = 1, A
    objects[1][1] = 1, B - [0, 0, 0, 40]
    del objects[2][0]
    assert set(listed(objects, rows)[:3]) == {("class", 0, 0), ("edge", 3, 3), ("missing", -1, 4)}
    entries = {each.entry["kind"]: each.entry for each in list_suspects(truth(*objects), detections(*rows))[:3]}
    assert (entries["class"]["label"], entries["class"]["reason"]) == ({"class": "dog", "box": [*A]}, "looks like cat")
    assert entries["edge"]["reason"].startswith(f"bottom edge is {rows[3][2][3] - 160:.0f} px off")
    assert (entries["missing"]["image_id"], entries["missing"]["label"]) == (3, None)


def test_right_labels_crowds_and_difficult_objects_raise_no_suspicion():
    objects, rows = agreeing(5, noise=0)
    objects += [[(0, [0, 0, 400, 400], "crowd")], [(1, A, "difficult")], [(0, A), (1, A + 5)], [(0, A)]]
    rows += [(5, 0, A, 0.9), (6, 0, A, 0.9), (7, 1, A + 5, 0.9)]  # the last is a dog that hides a cat
    assert listed(objects, rows) == []


def test_an_object_that_is_detected_twice_is_listed_once():
    assert listed([[]], [(0, 0, A, 0.6), (0, 1, A + 2, 0.9), (0, 0, B, 0.7)]) == [
        ("missing", -1, 1),
        ("missing", -1, 2),
    ]
    assert listed([[(0, A)]], []) == listed([[]], []) == []


@pytest.mark.parametrize("sure", [0, 1])
def test_of_two_equally_distant_edges_the_one_that_the_model_is_sure_of_comes_first(sure):
    sigmas = np.random.default_rng(1).uniform(1, 8, (200, 4))
    sigmas[[0, 2]] = 2
    sigmas[2 - 2 * sure, 0] = 8
    objects, exact = agreeing(100, noise=0)
    noise = np.random.default_rng(2).normal(0, sigmas)
    noise[[0, 2]] = 30, 0, 0, 0
    rows = [(image, label, box + error, value) for (image, label, box, value), error in zip(exact, noise, strict=True)]
    assert listed(objects, rows, sigmas=sigmas)[0] == ("edge", 2 * sure, 2 * sure)


@pytest.mark.parametrize("claimed", [None, 0.1, 3.0, 50.0])
def test_sigmas_are_fitted_to_the_real_errors(claimed):
    objects, rows = agreeing(500, noise=3.0)
    table = detections(*rows, sigmas=claimed and np.full((len(rows), 4), claimed))
    assert np.median(fit_sigmas(truth(*objects), table)) == pytest.approx(3, rel=0.07)


def test_check_lists_and_draws_the_suspects_of_both_sets(checkpoint, tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setattr("detlight.reports.suspect_labels.SHOWN", 1)
    val = SCENES.replace("seed=1", "seed=2")
    arguments = [SCENES, "--val", val, "--checkpoint", str(checkpoint), "--out", str(tmp_path)]
    assert check.main([*arguments, "--json"]) == 0
    suspects = json.loads(capsys.readouterr().out)["suspects"]
    assert caplog.text.count("cannot judge single labels") == 2  # it is untrained
    assert suspects == sorted(suspects, key=lambda entry: -entry["log_odds"])
    assert len({entry["file"] for entry in suspects}) == 6
    assert np.ptp(Image.open(suspects[0]["picture"])) == 255
    assert check.main(arguments) == 0
    assert suspects[0]["reason"] in capsys.readouterr().out
    (tmp_path / "suspects/edge_1.jpg").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        check.main(arguments)
