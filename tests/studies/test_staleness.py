"""A study reuses and pools no run that something else made."""

import shutil
import sys

import pytest
import yaml

from detlight import compare, study
from detlight.errors import UserError
from detlight.studies.report import files
from detlight.studies.runs import find_runs
from tests.training.support import assert_same_run, correct_a_box, fit, results, write_photos

LOSS = """
from detlight.losses import L1Loss
class Mine(L1Loss):
    def forward(self, match):
        return 1 * super().forward(match)
"""


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PLOTS", {})
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "stale_loss", raising=False)


def run_study(folder, names, *flags, **common):
    small = {"data.train": "scenes:count=8,seed=0,size=64", "data.val": "scenes:count=4,seed=0,size=64"}
    common = small | {"trainer.max_epochs": 1, "trainer.accelerator": "cpu"} | common
    content = {"base": "configs/instant.yaml", "common": common, "seeds": [0], "variants": dict.fromkeys(names)}
    (folder / "study.yaml").write_text(yaml.dump(content, sort_keys=False))
    return study.main(["--config", str(folder / "study.yaml"), "--run_dir", str(folder / "study"), *flags])


def test_corrected_annotations_are_neither_done_already_nor_pooled(tmp_path):
    data = {"data.train": str(labels := write_photos(tmp_path / "photos"))}
    assert run_study(tmp_path, ["base"], **data) == 0
    correct_a_box(labels)
    for seeds in ("[0]", "[0, 1]"):
        with pytest.raises(UserError, match=r"the content of data\.train"):
            run_study(tmp_path, ["base"], "--seeds", seeds, **data)


def test_retrained_weights_make_no_equal_variant_better(tmp_path):
    for seed in (0, 1):
        assert fit(tmp_path / str(seed), {"seed_everything": seed, "trainer.max_steps": 1}) == 0
    weights = {"model.weights": str(shutil.copy(tmp_path / "0/checkpoints/last.ckpt", tmp_path / "w.ckpt"))}
    assert run_study(tmp_path, ["base"], **weights) == 0
    shutil.copy(tmp_path / "1/checkpoints/last.ckpt", tmp_path / "w.ckpt")
    with pytest.raises(UserError, match=r"the content of model\.weights"):
        run_study(tmp_path, ["base", "same"], **weights)


def test_in_a_lengthened_study_an_equal_variant_is_exactly_equal(tmp_path):
    assert run_study(tmp_path, ["base"], **{"trainer.max_epochs": 2}) == 0
    first = results(tmp_path / "study/base/seed-0")
    assert run_study(tmp_path, ["base", "same"], **{"trainer.max_epochs": 3}) == 0
    assert_same_run(tmp_path / "study/base/seed-0", tmp_path / "study/same/seed-0")
    assert results(tmp_path / "study/base/seed-0/finished-at-step-4") == first


def test_compare_pools_no_runs_of_edited_code_or_of_another_schedule(tmp_path):
    settings = {"model.head.box_loss": "stale_loss.Mine", "trainer.max_steps": 2}
    for seed, factor in enumerate((1, 1, 2)):
        (tmp_path / "stale_loss.py").write_text(LOSS.replace("1 *", f"{factor} *"))
        assert fit(tmp_path / f"run-{seed}", settings | {"seed_everything": seed}) == 0
    for steps in (1, 2):
        assert fit(tmp_path / "run-3", settings | {"seed_everything": 3, "trainer.max_steps": steps}) == 0
    found = find_runs([tmp_path / f"run-{seed}" for seed in range(4)], names=["first", "edited", "extended"])
    assert [[run.seed for run in runs] for runs in found.variants.values()] == [[0, 1], [2], [3]]
    assert found.notes[0] == "edited and first also differ in the content of stale_loss.Mine."


def test_compare_says_when_detlights_own_code_differed(tmp_path, monkeypatch, capsys):
    assert fit(tmp_path / "run-0", {"trainer.max_steps": 1}) == 0
    monkeypatch.setattr("detlight.runs.record.package_digest", lambda: "edited")
    assert fit(tmp_path / "run-1", {"trainer.max_steps": 1, "seed_everything": 1}) == 0
    compare.main([str(tmp_path / "run-0"), str(tmp_path / "run-1"), "--out", str(tmp_path / "out")])
    assert "detlight's own code differed" in capsys.readouterr().out


def test_a_study_does_not_overwrite_its_own_file(tmp_path):
    text = '{"base": "configs/instant.yaml", "seeds": [0], "variants": {"a": {"trainer.max_steps": 1}}}'
    (tmp_path / "study.json").write_text(text)
    with pytest.raises(UserError, match="would overwrite"):
        study.main(["--config", str(tmp_path / "study.json"), "--run_dir", str(tmp_path)])
    assert (tmp_path / "study.json").read_text() == text
