"""A run folder never passes one experiment off as another, and loses nothing."""

import json
import os
import shutil

import pytest
import torch
import yaml
from PIL import Image, ImageOps

from detlight import evaluate
from detlight.errors import UserError
from detlight.runs.metrics_file import read_rows
from detlight.training.module import DetectionModule
from tests.training.support import assert_same_run, checkpoint, correct_a_box, fit, results, write_photos

SHORT = {"trainer.max_epochs": 1}
STAGED = SHORT | {"stages": [{"name": "first"}, {"name": "second", "model": {"weights": "first"}}]}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "run.json"}


def fail(*_):
    raise UserError("a.jpg: damaged")


@pytest.fixture(scope="module")
def staged_original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    assert fit(folder, STAGED) == 0
    return folder


@pytest.fixture
def staged(staged_original, tmp_path):
    return shutil.copytree(staged_original, tmp_path / "moved")


def test_data_is_known_by_its_content_and_not_by_its_place(tmp_path):
    assert fit(tmp_path / "run", SHORT | {"data.train": write_photos(tmp_path / "photos")}) == 0
    copy = shutil.copytree(tmp_path / "photos", tmp_path / "copy", copy_function=shutil.copyfile)
    longer = {"data.train": copy / "labels.json", "trainer.max_epochs": 2}
    assert fit(tmp_path / "run", longer) == 0
    original = (copy / "3.jpg").read_bytes()
    ImageOps.mirror(Image.open(copy / "3.jpg")).save(copy / "3.jpg")
    with pytest.raises(UserError, match=r"Changed: the images of data\.train$"):
        fit(tmp_path / "run", longer)
    (copy / "3.jpg").write_bytes(original)
    correct_a_box(copy / "labels.json")
    with pytest.raises(UserError, match=r"Changed: the content of data\.train$"):
        fit(tmp_path / "run", longer)


def test_replaced_images_are_noticed(tmp_path):
    settings = SHORT | {"data.train": write_photos(tmp_path / "photos")}
    assert fit(tmp_path / "run", settings) == 0
    for image in (tmp_path / "photos").glob("*.jpg"):
        ImageOps.invert(Image.open(image)).save(image)
    with pytest.raises(UserError, match=r"the images of data\.train"):
        fit(tmp_path / "run", settings)


def test_retrained_starting_weights_are_noticed(staged, tmp_path):
    settings = SHORT | {"model.weights": shutil.copy(staged / "first/checkpoints/last.ckpt", tmp_path / "w.ckpt")}
    assert fit(tmp_path / "run", settings) == 0
    shutil.copy(staged / "second/checkpoints/last.ckpt", tmp_path / "w.ckpt")
    with pytest.raises(UserError, match=r"the content of model\.weights"):
        fit(tmp_path / "run", settings)


def test_a_run_keeps_a_default_that_has_changed_and_knows_no_key_that_came_later(tmp_path):
    assert fit(tmp_path, SHORT) == 0
    record = json.loads((tmp_path / "run.json").read_text())
    settings = record["identity"]["settings"]
    settings["model.optimization.gamma"] = 0.5  # as if that had been the default
    del settings["model.head.dropout"]  # and as if this had not existed
    (tmp_path / "run.json").write_text(json.dumps(record))
    for key, value in {"model.head.dropout": 0.5, "model.optimization.gamma": 0.1}.items():
        with pytest.raises(UserError, match=key):
            fit(tmp_path, SHORT | {key: value})
    assert fit(tmp_path) == 0
    assert checkpoint(tmp_path)["config"]["model"]["optimization"]["gamma"] == 0.5


def test_a_moved_staged_run_is_the_same_run(staged):
    before = files_in(staged)
    assert fit(staged, STAGED) == 0
    assert files_in(staged) == before
    assert fit(staged, STAGED | {"stages.second.trainer.max_epochs": 2}) == 0
    assert (results(staged)["steps"], results(staged / "finished-at-step-6")["steps"]) == (9, 6)


def test_a_stage_that_was_built_on_cannot_be_removed_and_changed(tmp_path):
    assert fit(tmp_path, STAGED) == 0
    shutil.rmtree(tmp_path / "first")
    assert fit(tmp_path, STAGED) == 0
    with pytest.raises(UserError, match=r"model\.optimization\.lr"):
        fit(tmp_path, STAGED | {"stages.first.model.optimization.lr": 0.1})
    with pytest.raises(UserError, match="built on the stage first, which is gone"):
        fit(tmp_path, STAGED | {"stages.second.trainer.max_epochs": 2})


def test_a_last_stage_that_is_removed_and_changed_is_trained(staged):
    shutil.rmtree(staged / "second")
    assert fit(staged, STAGED | {"stages.second.model.optimization.lr": 0.1}) == 0
    assert checkpoint(staged)["config"]["model"]["optimization"]["lr"] == 0.1


@pytest.mark.parametrize("settings", [SHORT, STAGED], ids=["plain", "staged"])
def test_a_failed_extension_leaves_the_finished_run_as_it_was(tmp_path, monkeypatch, settings):
    assert fit(tmp_path, settings) == 0
    before = files_in(tmp_path)
    monkeypatch.setattr(DetectionModule, "on_validation_start", fail)
    with pytest.raises(UserError, match="damaged"):
        fit(tmp_path, settings | {f"{'stages.second.' * ('stages' in settings)}trainer.max_epochs": 5})
    assert files_in(tmp_path) == before


def test_max_time_saves_and_resumes(tmp_path):
    statuses = [fit(tmp_path / "timed", SHORT | {"trainer.max_time": "00:00:00:00"}) for _ in range(3)]
    assert statuses == [75, 75, 0]
    assert fit(tmp_path / "whole", SHORT) == 0
    assert_same_run(tmp_path / "timed", tmp_path / "whole")


def test_an_early_stop_says_so(tmp_path, capsys):
    callback = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "patience": 1, "min_delta": 99}}
    assert fit(tmp_path, {"trainer.max_epochs": 9, "trainer.callbacks": [callback]}) == 0
    assert "stopped the run early, at step 6 of 27" in capsys.readouterr().out
    assert (results(tmp_path)["steps"], results(tmp_path)["stopped_early"]) == (6, True)


def test_the_users_own_pictures_are_not_overwritten(tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/val_1.jpg").write_text("mine")
    with pytest.raises(UserError, match=r"val_1\.jpg"):
        fit(tmp_path, SHORT)
    assert (tmp_path / "pictures/val_1.jpg").read_text() == "mine"


def test_a_picture_that_cannot_be_written_costs_no_result(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(Image.Image, "save", full)
    assert fit(tmp_path, SHORT) == 0
    assert checkpoint(tmp_path)["results"] == results(tmp_path)


def test_a_cut_checkpoint_is_named(tmp_path):
    assert fit(tmp_path, SHORT) == 0
    last = tmp_path / "checkpoints/last.ckpt"
    for length in (10_000, 0):
        os.truncate(last, length)
        with pytest.raises(UserError, match=r"last\.ckpt is damaged"):
            fit(tmp_path)


def test_metrics_that_a_spreadsheet_saved_are_read_the_same(tmp_path):
    assert fit(tmp_path, SHORT) == 0
    path = tmp_path / "metrics.csv"
    rows, text = read_rows(path), path.read_text()
    path.write_text(text.replace("step", "Schritt"))
    with pytest.raises(UserError, match=r"metrics\.csv"):
        fit(tmp_path)
    path.write_text(text.replace(",", ";").replace(".", ","), encoding="utf-8-sig")
    assert fit(tmp_path) == 0
    assert read_rows(path)[: len(rows)] == rows


def test_the_caps_rise_with_the_data_unless_they_are_given(tmp_path, capsys):
    labels = write_photos(tmp_path / "photos", "scenes:count=4,seed=0,size=64")
    content = json.loads(labels.read_text())
    cells = [[4 * column, 4 * row, 3, 3] for row in range(14) for column in range(14)]
    content["annotations"] += [{"image_id": 0, "category_id": 0, "bbox": box} for box in cells]
    labels.write_text(json.dumps(content))
    crowded = SHORT | {"data.train": labels, "data.val": labels, "model.rpn.test_proposals": 100}
    for name, settings in {"auto": {}, "given": {"model.postprocess.max_detections": 120}}.items():
        assert fit(tmp_path / name, crowded | settings | {"model.postprocess.score_threshold": 0}) == 0
    cap = yaml.safe_load((tmp_path / "auto/config.yaml").read_text())["model"]["postprocess"]["max_detections"]
    assert results(tmp_path / "auto")["max_detections"] == cap > 200
    assert results(tmp_path / "auto")["detections"] > 4 * 120 == results(tmp_path / "given")["detections"]
    # A detector that has seen no crowd meets one in `evaluate`.
    assert fit(tmp_path / "sparse", SHORT | {"model.rpn.test_proposals": 100}) == 0
    flags = ["--checkpoint", tmp_path / "sparse/checkpoints/last.ckpt", "--truth", labels, "--score_threshold", 0]
    counts = []
    for given in ([], ["--max_detections", 100]):
        capsys.readouterr()
        evaluate.main([*map(str, flags + given), "--json"])
        counts.append(json.loads(capsys.readouterr().out)["detections"])
    assert counts[0] > counts[1] == 4 * 100


def test_a_run_is_scored_in_float32_whatever_it_trains_in(tmp_path):
    assert fit(tmp_path / "run", {"trainer.precision": "bf16-mixed", "data.val_batch_size": 1}) == 0
    evaluate.main(["--checkpoint", str(tmp_path / "run/checkpoints/last.ckpt"), "--out", str(tmp_path / "again")])
    found = [json.loads((tmp_path / name / "detections.json").read_text()) for name in ("run", "again")]
    scores = [torch.tensor(sorted(each["score"] for each in detections)) for detections in found]
    torch.testing.assert_close(*scores, rtol=0, atol=1e-5)
