import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.metrics.scoring import score
from detlight.studies.analysis.measuring import measure
from detlight.studies.analysis.verdicts import judge
from detlight.studies.report.wording import as_json
from detlight.studies.runs import Found, Sweep
from tests.studies.support import VAL, detect, read_once, store_run, study_of


def verdicts(found):
    comparison = measure(found, pictures=False) if isinstance(found, Found) else found
    return {(each["variant"], each["against"]): each for each in as_json(comparison, judge(comparison))["verdicts"]}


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
    fragile, unstable = verdicts(found).values()
    assert "Left out of fragile, which may flatter it: seed 2 (diverged at step 12)" in fragile["text"]
    assert "Collapsed in unstable, and counted: seed 1 (AP " in unstable["text"]
    assert (fragile["left_out"], list(unstable["collapsed"]["unstable"])) == (found.failed, [1])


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
        assert "up to 400 detections per image and class" in comparison.description
    explicit = store_run(tmp_path / "explicit", 0, table, val, cap=50)
    assert "up to 50 detections" in measure(Found(variants={"a": [explicit]}), pictures=False).description


def test_each_outcome_follows_from_the_interval_and_the_margin(tmp_path):
    errors = {"base": [1.0] * 4, "exact": [0.5] * 4, "rough": [2.0] * 4, "alike": [1.0] * 4, "lost": [30.0] * 4}
    found = study_of(tmp_path, errors, scope="with this trunk's features")
    found.variants["copy"] = found.variants["base"]
    comparison = measure(found, pictures=False)
    said = {name: each for (name, _), each in verdicts(comparison).items()}
    assert [each["outcome"] for each in said.values()] == ["better", "worse", "undecided", "worse", "equal"]
    assert said["exact"]["text"].startswith("exact is better than base, with this trunk's features: +")
    assert "lost has hardly learned" in said["lost"]["text"]
    assert said["copy"]["interval"] == [0, 0]
    assert "Does the change take effect?" in said["copy"]["text"]
    (low, high), (joint_low, joint_high) = said["alike"]["interval"], said["alike"]["joint_interval"]
    assert joint_low < low < 0 < high < joint_high

    margin = max(-joint_low, joint_high)
    assert verdicts(replace(comparison, margin=margin))["alike", "base"]["outcome"] == "equal"
    assert "Allowing for all 5 verdicts" in verdicts(replace(comparison, margin=0.99 * margin))["alike", "base"]["text"]
    found.margin = -1
    with pytest.raises(UserError, match="margin must be"):
        measure(found)


def test_models_that_find_nothing_are_not_called_equal(tmp_path):
    (verdict,) = verdicts(study_of(tmp_path, {"a": [300.0] * 3, "b": [300.0] * 3})).values()
    assert (verdict["outcome"], verdict["hardly_learned"], verdict["needed"]) == ("undecided", ["b", "a"], None)


def test_an_undecided_verdict_says_how_many_more_seeds_it_needs_and_their_time(tmp_path):
    """Training is noisy: each variant's seeds take turns between two errors."""

    def verdict(seeds):
        errors = {"base": ([1.0, 1.3] * seeds)[:seeds], "mine": ([1.1, 0.8] * seeds)[:seeds]}
        return verdicts(study_of(tmp_path / str(seeds), errors))["mine", "base"]

    few = verdict(4)
    more = few["needed"]["seeds"]
    assert few["outcome"] == "undecided"
    assert few["needed"] == {"seeds": more, "images": 0, "seconds": more * 2 * 60}
    assert f"{more} more seeds would decide it (about {2 * more} minutes for the whole study)" in few["text"]
    assert verdict(1)["needed"]["seeds"] == 2


def test_a_swept_variant_is_judged_at_its_best_value_that_has_several_seeds(tmp_path):
    errors = {"base/1": [1.2] * 3, "base/2": [1.0] * 3, "w/1": [1.5] * 3, "w/2": [0.6] * 3, "w/4": [0.1]}
    sweeps = {
        "base": Sweep("lr", {"base/1": 1, "base/2": 2}),
        "w": Sweep("loss.weight", {f"w/{x}": x for x in (1, 2, 4, 8)}),
    }
    failed = {"w/4": {1: "diverged", 2: "diverged"}, "w/8": {0: "diverged"}, "broken": {0: "failed"}}
    found = study_of(tmp_path, errors, sweeps=sweeps, failed=failed)
    comparison = measure(found, pictures=False)
    (verdict,) = verdicts(comparison).values()
    means = {name: np.mean([run.results["AP"] for run in runs]) for name, runs in found.variants.items()}
    assert verdict["difference"] == pytest.approx(means["w/2"] - means["base/2"])
    assert verdict["best_values"] == {"w": {"loss.weight": 2}, "base": {"lr": 2}}
    assert verdict["text"].startswith("w (weight=2) is better than base (lr=2)")
    assert list(verdict["left_out"]) == ["w/4", "w/8"]
    assert comparison.unfinished == {"broken": {0: "failed"}}
    assert comparison.notes == ["base is best at an end of its sweep, 2; try values beyond that."]


def test_a_test_time_variant_of_a_sweep_is_set_against_its_own_weights(tmp_path):
    errors = {"base": [1.0] * 2, "KL/1": [0.8] * 2, "KL/2": [1.0] * 2, "vote/1": [0.9] * 2, "vote/2": [0.5] * 2}
    sweeps = {name: Sweep("weight", {f"{name}/{x}": x for x in (1, 2)}) for name in ("KL", "vote")}
    found = study_of(tmp_path, errors, sweeps=sweeps)
    for x in (1, 2):
        pairs = zip(found.variants[f"vote/{x}"], found.variants[f"KL/{x}"], strict=True)
        found.variants[f"vote/{x}"] = [replace(run, trained=source.folder) for run, source in pairs]
    verdict = verdicts(found)["vote", "KL"]
    means = {name: np.mean([run.results["AP"] for run in runs]) for name, runs in found.variants.items()}
    assert verdict["difference"] == pytest.approx(means["vote/2"] - means["KL/2"])
    assert verdict["best_values"] == {"vote": {"weight": 2}, "KL": {"weight": 2}}


def test_a_seeds_folds_are_scored_as_one_set_of_detections(tmp_path):
    folds = [VAL, VAL.replace("seed=0", "seed=5").replace("40", "30")]
    whole, variants, expected = read_data(folds), {"a": [], "b": []}, []
    for seed, (name, error) in product((0, 1), {"a": 1.0, "b": 0.7}.items()):
        table = detect(whole, error, seed)
        expected.append(score(whole, table).summary["AP"])
        for fold, (val, first) in enumerate(zip(folds, (0, 40), strict=True)):
            part = table.take((table.image_indices >= 40) == fold)
            part = replace(part, image_indices=part.image_indices - first)
            variants[name].insert(0, replace(store_run(tmp_path / f"{name}{seed}{fold}", seed, part, val), fold=fold))
    comparison = measure(Found(variants=variants))
    assert (comparison.images, comparison.results[0].cost("train_seconds")) == (70, 120)
    assert np.ravel([each.values("AP") for each in comparison.results], "F") == pytest.approx(expected)

    del variants["b"][0]
    (verdict,) = verdicts(Found(variants=variants)).values()
    assert verdict["left_out"] == {"b": {1: "only 1 of its 2 folds have finished"}}
    overlapping = [replace(variants["a"][-1], fold=fold) for fold in (0, 1)]
    with pytest.raises(UserError, match="must cover each of 40 once"):
        measure(Found(variants={"a": overlapping}))
