"""The examples in docs/extending.md, read from that page."""

import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

import detlight
from detlight.data.results import read_detections
from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.inference.datasets import detect_data_set
from detlight.runs.metrics_file import read_rows
from detlight.training import ranks
from detlight.training.module import DetectionModule
from tests.models.tiny import random_batch
from tests.training.support import TINY, assert_same_run, checkpoint, finish, fit, flags, start

PAGE = Path("docs/extending.md").read_text()
PAIRS = re.findall(r"```python\n([^`]*)```\n\n```yaml\n([^`]*)```", PAGE)
EXAMPLES = {re.search(r"class (\w+)", code)[1]: yaml.safe_load(line) for code, line in PAIRS}
ONLY_FOR_TRAINING = ("DynamicSmoothL1Loss", "SmallObjectAssigner", "NearbyFirstSampler")
SMALL = {
    "model.backbone": {"strides": [2, 4], "fpn_channels": 8},
    "data.train": "scenes:count=8,seed=0,size=64",
    "model.postprocess.score_threshold": 0.01,
}


@pytest.fixture(scope="module", autouse=True)
def my_parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "my_parts.py").write_text("\n\n".join(code for code, _ in PAIRS))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield
    sys.modules.pop("my_parts", None)


def copy_the_run_midway(folder, patch=setattr):
    """The copy is what a run leaves that is killed in its second epoch."""

    def after_pass(self, *_):
        if self.global_step == 3 and ranks.rank() == 0 and not (folder / "resumed").exists():
            shutil.copytree(folder / "whole", folder / "resumed")

    patch(DetectionModule, "on_train_batch_end", after_pass)


def assert_predicts_what_it_validated(folder, **options):
    val = read_data(TINY["data.val"])
    found = detect_data_set(detlight.load(folder / "checkpoints/last.ckpt", "cpu", **options), val)
    stored = read_detections(folder / "detections.json", val)
    assert len(stored.scores) > 0
    assert found.scores == pytest.approx(stored.scores, abs=1e-5)
    assert found.boxes == pytest.approx(stored.boxes, abs=0.01)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    assert fit(folder, SMALL) == 0
    return folder


def test_every_seam_has_a_short_example():
    assert len(EXAMPLES) == 9
    assert max(len(code.splitlines()) for code, _ in PAIRS) < 25


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_trains_resumes_reloads_and_predicts_the_same(name, stock, tmp_path, monkeypatch):
    copy_the_run_midway(tmp_path, monkeypatch.setattr)
    assert fit(tmp_path / "whole", SMALL | EXAMPLES[name]) == 0
    assert (tmp_path / "whole/detections.json").read_bytes() != (stock / "detections.json").read_bytes()
    assert checkpoint(tmp_path / "resumed")["global_step"] == 2
    assert fit(tmp_path / "resumed", SMALL | EXAMPLES[name]) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")

    if name in ONLY_FOR_TRAINING:
        monkeypatch.setitem(sys.modules, "my_parts", None)  # importing it fails
    else:
        with pytest.raises(UserError, match=f"my_parts.{name}.*trust_code"):
            detlight.load(tmp_path / "whole/checkpoints/last.ckpt")
    assert_predicts_what_it_validated(tmp_path / "whole", trust_code=name not in ONLY_FOR_TRAINING)


def compile_as_one_graph_and_copy(folder):
    torch.compile = partial(torch.compile, fullgraph=True, backend="eager")  # generating code would take minutes
    copy_the_run_midway(folder)


def test_all_examples_together_on_two_ranks_and_compiled(tmp_path):
    lines = sorted(line for example in EXAMPLES.values() for line in example.items())
    settings = SMALL | dict(lines) | {"model.compile": True}
    for name in ("whole", "resumed"):
        processes = start(flags(tmp_path / name, settings), 2, partial(compile_as_one_graph_and_copy, tmp_path))
        assert finish(processes) == [0, 0]
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    assert_predicts_what_it_validated(tmp_path / "whole", trust_code=True)
    assert all(name in str(checkpoint(tmp_path / "whole")["config"]) for name in EXAMPLES)
    rows = read_rows(tmp_path / "whole/metrics.csv")
    first, last = (row["train/head_box_beta"] for row in rows if "train/loss" in row)
    assert first != last and 0.9 < first < 1


def test_the_python_example_runs():
    code = re.findall(r"```python\n([^`]*)```", PAGE)[-1]
    small = '"cat", "dog", "eel"], {"name": "test_resnet", "pretrained": False, "fpn_channels": 4}'
    names = {"batch": random_batch(sizes=((32, 32), (32, 32)))}
    exec(code.replace('"cat", "dog"]', small), names)
    assert "head_box_3" in names["report"].terms
    assert names["detections"].valid.any()
