"""Nothing but the change that is tested may decide a score or a verdict."""

import json
import shutil

import pytest
import torch
import yaml

import detlight
from detlight import evaluate
from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.studies.plan import read_study
from detlight.studies.survey import survey
from detlight.training.leaks import count_copies
from tests.training.support import checkpoint, fit, results, write_photos

TRAIN, VAL = "scenes:count=12,seed=0,size=64", "scenes:count=5,seed=1,size=64"


def study_file(folder, variant, common=None, **keys):
    common = {"data.train": TRAIN, "data.val": VAL} | (common or {})
    content = {"base": "configs/instant.yaml", "common": common, "seeds": [0], "run_dir": str(folder / "study")}
    (folder / "study.yaml").write_text(yaml.dump(content | {"variants": {"a": {}, "b": variant}} | keys))
    return folder / "study.yaml"


@pytest.mark.parametrize(
    ("variant", "part"),
    [({"model.head.hidden": [65]}, "head"), ({"model.rpn.aspect_ratios": [1.0]}, "rpn.objectness")],
)
def test_all_variants_take_the_same_layers_from_a_trunk(variant, part, tmp_path):
    with pytest.raises(UserError, match=rf"model.fresh: \[{part}"):
        survey(read_study(study_file(tmp_path, variant, trunk={})))
    assert survey(read_study(study_file(tmp_path, variant, {"model.fresh": [part]}, trunk={}))).tasks


@pytest.mark.parametrize(
    ("variant", "added"),
    [
        ({"model.head": "CascadeHead"}, None),  # its later stages start as copies of the first
        ({"model.head.box_loss": "KLLoss"}, None),
        ({"model.head.tower": "DoubleTower"}, "head.tower.blocks"),
    ],
)
def test_layers_that_a_variant_adds_to_a_trunk_are_named(variant, added, tmp_path):
    notes = survey(read_study(study_file(tmp_path, variant, trunk={}))).notes
    assert [note.partition(". ")[0] for note in notes] == [f"b has layers that the trunk lacks ({added})"] * bool(added)


def test_a_variant_that_trains_on_the_test_images_is_refused(tmp_path):
    with pytest.raises(UserError, match="'b' trains on 5 of the validation images and 'a' on 0"):
        survey(read_study(study_file(tmp_path, {"data.train": [TRAIN, VAL]})))
    assert survey(read_study(study_file(tmp_path, {}))).scope is None
    assert "training has seen 5" in survey(read_study(study_file(tmp_path, {}, {"data.train": VAL}))).scope


def test_copies_are_counted_by_their_bytes(tmp_path):
    train, val = write_photos(tmp_path / "train", TRAIN), write_photos(tmp_path / "val", VAL)
    assert count_copies(read_data(train), read_data(val)) == 0
    shutil.copy(tmp_path / "train/7.jpg", tmp_path / "val/2.jpg")
    assert count_copies(read_data(train), read_data(val)) == 1


def test_a_checkpoint_keeps_its_held_out_images_when_the_data_changes(tmp_path, capsys):
    labels = write_photos(tmp_path / "photos", "scenes:count=20,seed=0,size=64")
    data = {"data.train": labels, "data.val": "auto", "trainer.max_steps": 2}
    assert fit(tmp_path / "run", data) == 0
    weights, held_out = tmp_path / "run/checkpoints/last.ckpt", read_data(f"holdout:part=val:{labels}").files
    content = json.loads(labels.read_text())
    gone = next(image for image in content["images"] if str(labels.parent / image["file_name"]) not in held_out)
    content["images"].remove(gone)
    content["annotations"] = [each for each in content["annotations"] if each["image_id"] != gone["id"]]
    labels.write_text(json.dumps(content))
    now_seen = set(read_data(f"holdout:part=val:{labels}").files) - set(held_out)
    assert now_seen

    capsys.readouterr()
    evaluate.main(["--checkpoint", str(weights), "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["per_class"] == results(tmp_path / "run")["per_class"]
    assert scores["detections"] == results(tmp_path / "run")["detections"]

    keys = {"model.weights": weights, "model.fresh": ["head.tower"], "model.optimization.lr": 1e-12}
    assert fit(tmp_path / "next", data | keys) == 0
    assert f"training has seen {len(now_seen)} validation images" in capsys.readouterr().err
    old, new = (checkpoint(tmp_path / name)["detlight"]["weights"] for name in ("run", "next"))
    learned = [name for name in new if name.endswith(("weight", "bias"))]
    changed = {".".join(name.split(".")[:2]) for name in learned if not torch.allclose(old[name], new[name], atol=1e-8)}
    assert changed == {"head.tower"}


def test_loading_names_a_class_that_was_edited_after_training(tmp_path, monkeypatch, caplog):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_head.py").write_text("from detlight.models import BoxHead\nclass Mine(BoxHead): gate = 1")
    assert fit(tmp_path / "run", {"model.head": "edited_head.Mine", "trainer.max_steps": 1}) == 0
    checkpoint = tmp_path / "run/checkpoints/best.ckpt"
    detlight.load(checkpoint, trust_code=True)
    assert "has been edited" not in caplog.text
    monkeypatch.setattr("edited_head.Mine.gate", -5)
    detlight.load(checkpoint, trust_code=True)
    evaluate.main([f"--checkpoint={checkpoint}", "--trust_code"])
    assert caplog.text.count("edited_head.Mine has been edited") == 2
