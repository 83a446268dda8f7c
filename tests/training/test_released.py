"""What release 0.1.0 stored, unpacked in another place: it opens, resumes and compares with the same numbers."""

import csv
import json
import re
import sys
import tarfile
from pathlib import Path

import pytest

from detlight import compare, evaluate, fit, study
from detlight.data.proposals import Proposals
from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.metrics.recall import proposal_recall
from detlight.studies.report import files
from detlight.training import fits
from detlight.training.auto import choices
from detlight.training.auto.machine import Machine
from tests.training.support import checkpoint, results

SCORES = ("AP", "AP50", "AP75", "detections")


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "released/version_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "released_loss", raising=False)
    monkeypatch.setattr(files, "PLOTS", {})


def stored(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def scores(found):
    return pytest.approx([found[name] for name in SCORES], abs=1e-4)


def means(folder):
    with Path(folder, "comparison.csv").open() as file:
        return {(row["variant"], row["metric"], row["angle"]): float(row["mean"]) for row in csv.DictReader(file)}


def test_a_checkpoint_and_proposals_score_the_same(capsys):
    evaluate.main(["--checkpoint", "weights.ckpt", "--truth", "photos/labels.json", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert [found[name] for name in SCORES] == scores(json.loads(Path("weights.json").read_text()))
    photos = read_data("photos/labels.json")
    recall = proposal_recall(photos, Proposals.load("proposals.npz", photos))
    assert {str(count): row for count, row in recall.items()} == json.loads(Path("proposals.json").read_text())[
        "recall"
    ]


@pytest.mark.parametrize(("config", "folder"), [("run.yaml", "finished"), ("staged.yaml", "staged")])
def test_a_finished_run_stays_finished_and_can_be_extended(config, folder):
    before, flags = stored(folder), ["--config", config, "--run_dir", folder]
    assert fit.main(flags) == 0
    assert fit.main(["--config", f"{folder}/config.yaml", "--print_config"]) == 0
    assert stored(folder) == before
    with pytest.raises(UserError, match=r"model\.head\.samples \(16 -> 8\)"):
        fit.main([*flags, "--model.head.samples", "8"])
    first = results(folder)
    assert fit.main([*flags, f"--{'stages.head.' * (folder == 'staged')}trainer.max_epochs", "31"]) == 0
    assert results(folder)["steps"] == first["steps"] + 3
    assert results(f"{folder}/finished-at-step-{first['steps']}") == first


def test_an_interrupted_run_ends_as_the_unbroken_one_did_and_keeps_its_defaults(monkeypatch):
    loss = Path("released_loss.py")
    loss.write_text((text := loss.read_text()).replace("POWER = 2", "POWER = 3"))
    with pytest.raises(UserError, match=r"the content of released_loss\.SquaredIoULoss"):
        fit.main(["--config", "run.yaml", "--run_dir", "interrupted"])
    loss.write_text(text)
    # The COCO recipe had 4 and no precision, and has `auto` for both now.
    for path in (Path("interrupted/config.yaml"), Path("interrupted/run.json")):
        path.write_text(re.sub(r"""(max_images_per_device"?): null""", r"\1: 4", path.read_text()))
    monkeypatch.setattr(choices, "this_machine", lambda _: Machine(has_gpu=True, has_bf16=True, cores=2))
    monkeypatch.setattr(fits, "images_per_pass", lambda *_: 1)
    automatic = ["--trainer.precision=auto", "--data.max_images_per_device=auto"]
    assert fit.main(["--config", "run.yaml", "--run_dir", "interrupted", *automatic]) == 0
    assert checkpoint("interrupted")["config"]["data"]["max_images_per_device"] == 4
    assert [results("interrupted")[name] for name in SCORES] == scores(results("finished"))
    assert checkpoint("interrupted")["config"]["model"]["rpn"]["box_loss"]["weight"] == 10
    compare.main(["finished", "interrupted", "--truth", "photos/labels.json", "--out", "out"])
    assert means("out")["finished", "AP", "0.0"] == pytest.approx(results("finished")["AP"])


def test_a_study_compares_the_same_and_takes_another_seed(capfd):
    before = means("study/comparison")
    compare.main(["study", "--out", "again"])
    assert {key: means("again")[key] for key in before} == pytest.approx(before)
    compare.main(["staged", "--out", "staged comparison"])
    assert means("staged comparison")["staged", "AP", "0.0"] == pytest.approx(results("staged")["AP"])
    assert study.main(["--config", "study.yaml", "--run_dir", "study", "--seeds", "[0, 1, 2]", "--jobs", "2"]) == 0
    said = capfd.readouterr().out
    assert "4 of 6 runs are done already" in said
    assert "detlight's own code differed" in said
    assert means("study/comparison").keys() >= before.keys()


def test_a_study_that_was_scored_in_half_precision_is_scored_again():
    for path in (*Path("study").glob("*/seed-0/config.yaml"), *Path("study").glob("*/seed-0/run.json")):
        path.write_text(re.sub(r"""(precision"?): null""", r'\1: "bf16-mixed"', path.read_text()))
    true = results("study/KL/seed-0")
    Path("study/KL/seed-0/results.json").write_text(json.dumps(true | {"AP75": 1.0}))
    flags = ["--config", "study.yaml", "--run_dir", "study", "--seeds", "[0]", "--trainer.precision", "bf16-mixed"]
    assert study.main(flags) == 0
    assert [results("study/KL/seed-0")[name] for name in SCORES] == scores(true)
