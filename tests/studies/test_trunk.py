"""Studies that start from a trunk, the features that their runs share, sweeps and cross-validation."""

import csv
import json
import shutil

import pytest
import torch
import yaml

from detlight import evaluate, study
from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.models import Backbone
from detlight.studies.report import files
from tests.training.support import assert_same_run, checkpoint, fit, results, write_photos

SCENES = "scenes:count=12,seed=0,size=64"
COMMON = {"data.train": SCENES, "data.val": SCENES, "data.size": {"short_side": 64, "long_side": 64}}
COMMON |= {"trainer.accelerator": "cpu", "trainer.max_epochs": 4, "trainer.check_val_every_n_epoch": 4}
HEAD_ONLY = {"model.frozen": ["backbone", "rpn"]}
VARIANTS = {
    "smooth-L1": {},
    "KL": {"model.head.box_loss": {"class_path": "KLLoss", "weight": {"sweep": [0.5, 1]}}},
    "voted": {"from": "KL", "test": {"voting": True}},
    "augmented": {"from": "smooth-L1", "test": {"tta": True, "size": 80}},
}


def arguments(folder, **keys):
    content = {"base": "configs/instant.yaml", "trunk": {"trainer.max_epochs": 10}, "common": COMMON | HEAD_ONLY}
    content |= {"seeds": [0], "variants": VARIANTS} | keys
    (folder / "study.yaml").write_text(yaml.dump(content, sort_keys=False))
    return ["--config", str(folder / "study.yaml"), "--run_dir", str(folder / "study")]


@pytest.fixture(scope="module", autouse=True)
def quiet(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETLIGHT_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
        patch.setenv("WANDB_MODE", "disabled")
        patch.setattr(files, "PLOTS", {})
        yield cache / "features"


@pytest.fixture(scope="module")
def done(tmp_path_factory, quiet):
    folder = tmp_path_factory.mktemp("trunk")
    assert study.main(arguments(folder)) == 0
    assert len(list(quiet.glob("*.float32"))) == 2  # of the training and of the validation images, for all runs
    return folder / "study"


def from_trunk(done, **settings):
    start = {"model.weights": done / "trunk/checkpoints/last.ckpt", "model.fresh_regressors": "true"}
    return COMMON | start | {"model.cache_features": "true"} | settings


def test_variants_keep_the_trunks_features_and_start_with_fresh_regressors(done, tmp_path):
    trunk = checkpoint(done / "trunk")
    assert (trunk["global_step"], trunk["config"]["data"]["train"]) == (30, SCENES)
    assert fit(tmp_path, from_trunk(done, **HEAD_ONLY, **{"model.optimization.lr": 1e-12})) == 0
    theirs, ours = trunk["detlight"]["weights"], checkpoint(tmp_path)["detlight"]["weights"]
    changed = {name.rpartition(".")[0] for name in ours if not torch.allclose(ours[name], theirs[name], atol=1e-8)}
    assert changed == {"head.regressor.deltas"}
    assert (
        "with this trunk's features, not in training from the start" in (done / "comparison/comparison.md").read_text()
    )


def test_a_variant_with_other_views_of_the_images_does_without_the_stored_features(done, capsys):
    flags = ["--tta", "--size", "80", "--json"]
    evaluate.main(["--checkpoint", str(done / "smooth-L1/seed-0/checkpoints/last.ckpt"), *flags])
    expected = json.loads(capsys.readouterr().out)["AP"]
    assert results(done / "smooth-L1/seed-0")["AP"] != results(done / "augmented/seed-0")["AP"] == expected
    assert checkpoint(done / "smooth-L1/seed-0")["detlight"]["largest_image"] == list(
        max(read_data(SCENES).sizes.tolist(), key=lambda size: size[0] * size[1])
    )


def test_a_test_time_variant_from_stored_features_scores_as_evaluate_does(done, capsys):
    evaluate.main(["--checkpoint", str(done / "KL-weight-1/seed-0/checkpoints/last.ckpt"), "--voting", "--json"])
    stored = results(done / "voted-weight-1/seed-0")
    assert 0 < stored["AP"] == pytest.approx(json.loads(capsys.readouterr().out)["AP"], abs=1e-4)
    cost = json.loads((done / "smooth-L1/seed-0/cost.json").read_text())
    weights = checkpoint(done / "smooth-L1/seed-0")["state_dict"]
    assert cost["parameters"] == sum(
        value.numel() for name, value in weights.items() if name.endswith(("weight", "bias"))
    )
    assert min(cost["flops"], cost["latency_ms"]) > 0


@pytest.mark.parametrize(
    "frozen",
    [
        HEAD_ONLY,
        {"model.frozen": ["backbone"]},
        {"model.backbone.frozen_stride": 16, "model.backbone.frozen_norm": "true"},
    ],
    ids=["rpn", "backbone", "body"],
)
def test_cached_and_uncached_runs_agree(done, tmp_path, monkeypatch, frozen):
    settings = from_trunk(done, **frozen) | {"data.augmentation.vertical_flip": 0.5, "trainer.max_epochs": 2}
    settings["model.optimization"] = {"optimizer": "sgd", "lr": 0.01}
    assert fit(tmp_path / "plain", settings | {"model.cache_features": "false"}) == 0
    assert fit(tmp_path / "cached", settings) == 0
    weights = [checkpoint(tmp_path / name)["state_dict"] for name in ("plain", "cached")]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-5)
    assert results(tmp_path / "cached")["AP50"] == pytest.approx(results(tmp_path / "plain")["AP50"], abs=1e-3)
    # From now on no image goes through the backbone, also in a run that is stopped and resumed.
    monkeypatch.delattr(Backbone, "normalize")
    assert fit(tmp_path / "again", settings | {"trainer.max_time": "00:00:00:00"}) == 75
    assert fit(tmp_path / "again", settings | {"data.num_workers": 1}) == 0
    assert_same_run(tmp_path / "again", tmp_path / "cached")


def test_other_pixels_get_other_features_and_the_cache_keeps_its_bound(done, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DETLIGHT_CACHE", str(tmp_path))
    settings = from_trunk(done, **HEAD_ONLY) | {"data.val": "null", "trainer.max_steps": 1}
    settings["data.train"] = write_photos(tmp_path / "photos")
    assert fit(tmp_path / "first", settings) == 0
    (first,) = tmp_path.glob("features/*.float32")
    monkeypatch.setenv("DETLIGHT_FEATURES_GB", str(1.5 * first.stat().st_size / 1e9))
    shutil.copy(tmp_path / "photos/0.jpg", tmp_path / "photos/1.jpg")
    assert fit(tmp_path / "second", settings) == 0
    assert [file == first for file in tmp_path.glob("features/*.float32")] == [False]
    monkeypatch.setenv("DETLIGHT_FEATURES_GB", "0")
    assert fit(tmp_path / "third", settings | {"data.augmentation": "null"}) == 0
    assert "computed in every epoch" in capsys.readouterr().err


def test_a_frozen_part_that_the_trunk_does_not_fill_is_refused(done, tmp_path):
    with pytest.raises(UserError, match="would stay untrained in a frozen backbone"):
        fit(tmp_path, from_trunk(done, **HEAD_ONLY, **{"model.backbone.fpn_channels": 16}))


def test_another_trunk_is_refused_before_it_trains(done, tmp_path):
    shutil.copytree(done, tmp_path / "study")
    with pytest.raises(UserError, match="started from a trunk that has changed"):
        study.main([*arguments(tmp_path), "--trunk.trainer.max_epochs", "11"])
    assert results(tmp_path / "study/trunk")["steps"] == 30


def test_list_tries_each_variant_and_estimates_the_time(tmp_path, capsys):
    assert study.main([*arguments(tmp_path), "--list"]) == 0
    assert [": about " in line for line in capsys.readouterr().out.splitlines()] == [True] * 5
    (tmp_path / "unbounded.py").write_text(
        "from detlight.losses import L1Loss\n"
        "class Loss(L1Loss):\n"
        "    def forward(self, match):\n"
        "        return super().forward(match) / (len(match.deltas) < 9)\n"
    )
    with pytest.raises(UserError, match=r"variant 'mine'.*head_box is (inf|nan) in the first step"):
        study.main([*arguments(tmp_path, variants={"mine": {"model.head.box_loss": "unbounded.Loss"}}), "--list"])
    assert not (tmp_path / "study").exists()


def test_in_cross_validation_each_image_is_tested_once_by_a_trunk_that_has_not_seen_it(tmp_path):
    labels = str(write_photos(tmp_path / "photos"))
    common = COMMON | HEAD_ONLY | {"data.train": labels, "model.postprocess.score_threshold": 0}
    assert (
        study.main(arguments(tmp_path, folds=2, common=common, variants={"only": {}}, trunk={"trainer.max_epochs": 2}))
        == 0
    )
    tested = []
    for fold in (1, 2):
        run, trunk = tmp_path / f"study/only/seed-0-fold-{fold}", tmp_path / f"study/trunk/fold-{fold}"
        assert checkpoint(run)["config"]["data"]["train"] == checkpoint(trunk)["config"]["data"]["train"] != labels
        tested += {each["image_id"] for each in json.loads((run / "detections.json").read_text())}
    assert sorted(tested) == list(range(12))
    with (tmp_path / "study/comparison/runs.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 1
