"""Every shipped config, shrunk and without downloads, goes through `fit` and then predicts."""

import json
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import detlight
from detlight import fit
from detlight.config.files import merge, read_layers, tidy

CONFIGS = sorted(str(path) for path in Path("configs").rglob("*.yaml") if "studies" not in path.parts)
VGG_KEPT = "configs/voc/faster_rcnn.yaml"  # the others share its backbone, which is slow to build


def shrunk(file):
    """Flags that keep the kind of model, its losses and its stages."""
    config = reduce(merge, map(tidy, read_layers([file])))
    flags = {
        "data.train": "scenes:count=2,seed=0,size=64",
        "data.val": "scenes:count=1,seed=1,size=64",
        "data.size": {"short_side": 64, "long_side": 64, "train_short_sides": []},
        "data.batch_size": 2,
        "trainer.max_steps": 1,
        "trainer.accelerator": "cpu",
        "wandb.mode": "disabled",
        "model.backbone.pretrained": False,
        "model.head": {"hidden": [16, 16], "size": 2, "samples": 8},
    }
    if file != VGG_KEPT:
        flags["model.backbone.name"] = "test_resnet"
    if config["model"].get("rpn", {}) is not None:
        flags["model.rpn"] = {"train_proposals": 8, "test_proposals": 8}
    if config["data"].get("proposals"):
        flags["data.proposals"] = {"max_proposals": 200 if "stages" in config else 8}
    for stage in config.get("stages", []):
        flags[f"stages.{stage['name']}.trainer.max_steps"] = 1
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in flags.items()]


@pytest.mark.parametrize("file", CONFIGS)
def test_trains_and_predicts(file, tmp_path, monkeypatch):
    monkeypatch.setenv("DETLIGHT_CACHE", str(tmp_path / "cache"))
    assert fit.main(["--config", file, "--run_dir", str(tmp_path / "run"), *shrunk(file)]) == 0
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["steps"] >= 1
    assert np.isfinite(results["validation"]["loss"])
    image = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
    assert detlight.load(tmp_path / "run/checkpoints/last.ckpt", score_threshold=0)(image).boxes.isfinite().all()
