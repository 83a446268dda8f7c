import json

import numpy as np
import pytest

from detlight.studies.analysis.comparison import verdicts
from detlight.studies.analysis.measuring import measure
from detlight.studies.runs import Found
from tests.studies.support import detect, read_once, store_run, study_of


def test_seeds_that_agree_do_not_make_the_images_surer(tmp_path):
    """Of many runs, each variant gets the two whose AP is closest."""
    found = study_of(tmp_path, {"base": [1.0] * 12, "mine": [0.97] * 12})
    for name, runs in found.variants.items():
        runs.sort(key=lambda run: run.results["AP"])
        closest = np.diff([run.results["AP"] for run in runs]).argmin()
        found.variants[name] = runs[closest : closest + 2]
        for seed, run in enumerate(found.variants[name]):
            run.config["seed_everything"] = seed
    comparison = measure(found, pictures=False)
    base, mine = (result.samples("AP").mean(axis=0) for result in comparison.results)
    difference = comparison.difference(comparison.results[1], "AP")
    assert difference.high - difference.mean >= 1.96 * (mine - base)[1:].std()


def test_a_verdict_names_the_seeds_that_diverged(tmp_path):
    errors = {"base": [1.0, 1.0, 1.0], "fragile": [0.3, 0.3], "unstable": [0.3, 9.0, 0.3]}
    found = study_of(tmp_path, errors, failed={"fragile": {2: "diverged at step 12"}})
    fragile, unstable = verdicts(measure(found, pictures=False))
    assert "Seed 2 of fragile is left out (diverged at step 12)" in fragile
    assert "Seed 1 of unstable collapsed" in unstable


def test_all_runs_are_scored_with_one_cap_whichever_they_were_stored_with(tmp_path):
    boxes = [[12 * (number % 14), 12 * (number // 14), 10, 10] for number in range(196)]
    objects = [{"id": number, "image_id": 1, "category_id": 1, "bbox": box} for number, box in enumerate(boxes, 1)]
    images, classes = [{"id": 1, "file_name": "a.png", "width": 200, "height": 200}], [{"id": 1, "name": "cell"}]
    (tmp_path / "val.json").write_text(json.dumps({"images": images, "annotations": objects, "categories": classes}))
    val = str(tmp_path / "val.json")
    table = detect(read_once(val), 0, 0)
    old = store_run(tmp_path / "old", 0, table, val, cap=100, max_detections=None)
    assert old.results["AP"] == pytest.approx(0.515, abs=0.001)
    for runs in ({"old": [old]}, {"old": [old], "new": [store_run(tmp_path / "new", 0, table, val)]}):
        comparison = measure(Found(variants=runs), pictures=False)
        assert [result.values("AP")[0] for result in comparison.results] == pytest.approx([1] * len(runs))
        assert "at most 400 detections per image and class" in comparison.scope
    explicit = store_run(tmp_path / "explicit", 0, table, val, cap=50)
    assert "at most 50 detections" in measure(Found(variants={"a": [explicit]}), pictures=False).scope
