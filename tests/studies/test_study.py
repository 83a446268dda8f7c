"""One small study is really run. The tests read it, or change a copy."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import lxml.html
import numpy as np
import pytest
import yaml

from detlight import compare, evaluate, study
from detlight.errors import UserError
from detlight.studies.analysis.measuring import measure
from detlight.studies.report import files
from detlight.studies.report.wandb_dashboard import build_dashboard
from detlight.studies.reporting import wandb_settings
from detlight.studies.runs import find_runs
from tests.runs.test_wandb import history, records, server  # noqa: F401
from tests.training.support import assert_same_run, fit, results

NAME = "=KL <b>$x^$</b> | 50%_[red]"
VAL = "scenes:count=8,seed=0,size=64"
COMMON = {
    "data": {"train": "scenes:count=8,seed=0,size=64", "val": VAL, "size": {"short_side": 64, "long_side": 64}},
    "trainer": {"max_epochs": 12, "check_val_every_n_epoch": 6, "accelerator": "cpu"},
    "model.postprocess.score_threshold": 0.01,
}
VARIANTS = {
    "base": {},
    NAME: {"model.head.box_loss": "KLLoss"},
    "voted": {"from": NAME, "test": {"voting": True, "nms": "gaussian"}},
}
LOSSES = """
import os, signal
from detlight.losses import SmoothL1Loss

class Broken(SmoothL1Loss):
    def forward(self, match):
        raise RuntimeError("my loss is broken")

class Preempted(SmoothL1Loss):
    def forward(self, match):
        if match.deltas.grad_fn and os.environ.pop("PREEMPT", None):  # in a real step
            os.killpg(0, signal.SIGTERM)
        return super().forward(match)
"""


def arguments(folder, variants=VARIANTS, **keys):
    content = {"base": "configs/instant.yaml", "common": COMMON, "seeds": [0, 1], "test_angles": [0, 20]}
    (folder / "study.yaml").write_text(yaml.dump(content | keys | {"variants": variants}, sort_keys=False))
    (folder / "losses_of_mine.py").write_text(LOSSES)
    return ["--config", str(folder / "study.yaml"), "--run_dir", str(folder / "trial")]


def figures(folder):
    with (folder / "comparison.csv").open(encoding="utf-8") as file:
        return {(row["variant"], row["metric"], float(row["angle"])): row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"):
            patch.setenv(name, str(folder / name))
        assert study.main([*arguments(folder), "--jobs", "2", "--wandb.mode", "offline"]) == 0
        sys.modules["wandb"].teardown()
    return folder / "trial"


@pytest.fixture
def copy(done, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr(files, "PLOTS", {})  # most of the time of a small comparison
    return Path(shutil.copytree(done, tmp_path / "trial", ignore=shutil.ignore_patterns("wandb")))


def test_figures_are_those_of_the_runs_and_of_evaluate(done, capsys):
    found = figures(done / "comparison")
    base, voted = ([results(done / name / f"seed-{seed}") for seed in (0, 1)] for name in ("base", "voted"))
    assert base[0]["AP"] > 0
    for metric in ("AP", "AP50", "AP75", "AP90"):
        one, other = (np.array([run[metric] for run in runs]) for runs in (base, voted))
        row = [float(found["voted", metric, 0][key]) for key in ("mean", "std", "difference")]
        assert row == pytest.approx([other.mean(), other.std(ddof=1), (other - one).mean()])

    def evaluated(*flags):
        capsys.readouterr()
        scores = []
        for file in done.glob("KL*/seed-*/checkpoints/last.ckpt"):
            evaluate.main(["--checkpoint", str(file), "--voting", "--nms", "gaussian", "--json", *flags])
            scores.append(json.loads(capsys.readouterr().out)["AP"])
        return pytest.approx(np.mean(scores))

    assert float(found["voted", "AP", 20]["mean"]) == evaluated("--angle", "20")
    assert float(found["voted", "GIoU AP", 0]["mean"]) == evaluated("--overlap", "giou")


def test_the_report_is_one_file_in_which_names_stay_text(done):
    page = lxml.html.parse(done / "comparison/report.html")
    assert [source[:11] for source in page.xpath("//@src | //@href")] == ["data:image/"] * 10
    assert not page.xpath("//b | //script")
    rows = [[cell.text for cell in row] for row in page.xpath("//tr")]
    assert ["voted", "model.postprocess.voting", "false", "true"] in rows
    assert ["voted", NAME] in [row[:2] for row in rows]  # against the same weights
    assert f"{NAME} against base is undecided" in page.getroot().text_content()
    assert (f"'{NAME}", "AP", 0) in figures(done / "comparison")


def test_wandb_has_the_groups_the_yardsticks_and_the_comparison(done):
    (run,) = (record["run"] for record in records(done / "base/seed-1") if record["type"] == "run")
    assert (run["run_group"], run["job_type"], run["display_name"]) == ("trial", "base", "base, seed 1")
    (logged,) = history(done / "comparison")

    def table(name):
        (file,) = done.glob(f"comparison/wandb/offline-*/files/{logged[f'comparison/{name}.path']}")
        content = json.loads(file.read_text())
        return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]

    assert table("runs")[1]["AP"] == pytest.approx(results(done / "base/seed-1")["AP"])
    assert [row["variant"] for row in table("differences")] == [NAME, "voted"]
    at_50 = np.mean([results(done / f"base/seed-{seed}")["AP50"] for seed in (0, 1)])
    assert table("ap_by_threshold_table")[0] == {"variant": "base", "threshold": 0.5, "AP": pytest.approx(at_50)}
    assert not list(done.glob("**/media/images"))

    # The dashboard can only be built here. Each of its panels must ask for something that was logged.
    view = build_dashboard(wandb_settings(find_runs([done])), "team")
    assert '"trial"' in view._to_model().model_dump_json()
    keys = {key.split(".")[0] for item in (logged, *history(done / "base/seed-1")) for key in item}
    for panel in (panel for section in view.sections[:-1] for panel in section.panels):
        asked = getattr(panel, "y", None) or [
            getattr(panel, "table_name", None) or panel.query["summaryTable"]["tableKey"]
        ]
        assert set(asked) <= keys


def test_only_what_is_new_runs_and_a_failure_stops_nothing_else(copy, capfd):
    before = {file: file.stat().st_mtime_ns for file in copy.glob("*/seed-*/**/results.json")}
    added = {
        "broken": {"model.head.box_loss": "losses_of_mine.Broken"},
        "soft": {"from": "base", "test": {"nms": "linear"}},
    }
    variants = {"broken": added["broken"]} | VARIANTS | added
    assert study.main(arguments(copy.parent, {"base": {}} | variants, seeds=[0])) == 1
    said = capfd.readouterr()
    assert "error: broken, seed 0 failed: RuntimeError: my loss is broken" in said.err
    assert "A run of broken is left out" in said.out
    assert "With one seed, training noise cannot be judged" in said.out
    assert {file: file.stat().st_mtime_ns for file in before} == before
    assert ("soft", "AP", 20) in figures(copy / "comparison")


def test_a_changed_variant_is_refused_and_a_longer_one_is_tested_again(copy):
    with pytest.raises(UserError, match=r"variant 'base'.*data.batch_size \(4 -> 2\)"):
        study.main([*arguments(copy.parent), "--data.batch_size", "2"])
    assert study.main([*arguments(copy.parent), "--trainer.max_epochs", "13", "--task", "1"]) == 0
    assert [results(folder)["steps"] for folder in sorted(copy.glob("KL*/seed-*"))] == [26, 24]
    assert results(copy / "voted/seed-0/angle-20")["tested"] == results(copy / "voted/seed-0")["tested"]
    with pytest.raises(UserError, match=r"differ in trainer\.max_epochs"):
        compare.main([str(copy)])
    (copy / "voted/seed-1/results.json").write_text(
        (copy / "voted/seed-0/results.json").read_text().replace("seed-0", "seed-1")
    )
    with pytest.raises(UserError, match="tested weights that are no longer"):
        compare.main([str(copy / "voted")])


def test_a_preempted_study_resumes_exactly(done, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    flags = arguments(tmp_path, {"mine": {"model.head.box_loss": "losses_of_mine.Preempted"}})
    command = [sys.executable, "-m", "detlight.study", *flags]
    assert subprocess.run(command, env=os.environ | {"PREEMPT": "1"}, start_new_session=True).returncode == 75
    assert "Stopped and saved at step 1 " in (tmp_path / "trial/mine/seed-0/log.txt").read_text()
    assert not (tmp_path / "trial/mine/seed-1").exists()
    assert study.main([*flags, "--task", "0"]) == 0
    assert_same_run(tmp_path / "trial/mine/seed-0", done / "base/seed-0")


def test_plain_folders_are_grouped_by_their_configs(copy):
    (kl,) = copy.glob("KL*")
    folders = [copy.parent / name for name in ("old-0", "new_s0", "new_s1", "old-1")]
    for source, target in zip(
        [copy / "base/seed-0", kl / "seed-0", kl / "seed-1", copy / "base/seed-1"], folders, strict=True
    ):
        source.rename(target)
    expected = figures(copy / "comparison")[f"'{NAME}", "AP", 0]
    compare.main([*map(str, folders), "--out", str(copy / "out"), "--wandb", "disabled"])
    assert figures(copy / "out")["new", "AP", 0] == expected | {"variant": "new"}

    uneven = measure(find_runs(folders[:3], names=["A", "B"], baseline="B"))
    assert [(result.name, result.seeds) for result in uneven.results] == [("B", [0, 1]), ("A", [0])]
    assert "not paired" in uneven.notes[0]
    (copy / "mine").mkdir()
    (copy / "mine/report.html").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        compare.main([*map(str, folders), "--out", str(copy / "mine")])


def test_runs_scored_on_different_data_are_refused(copy):
    assert fit(copy / "other", {"data.val": VAL.replace("seed=0", "seed=2"), "trainer.max_epochs": 1}) == 0
    with pytest.raises(UserError, match=r"different data.*seed=0.*seed=2"):
        compare.main([str(copy / "base"), str(copy / "other")])
    with pytest.raises(UserError, match="scored on different data"):
        compare.main([str(copy), "--truth", VAL.replace("seed=0", "seed=2")])


def test_a_staged_run_on_a_limited_validation_set_is_compared_on_its_own_images(tmp_path):
    limited = {"data.val": "scenes:count=12,seed=0,size=64", "trainer.limit_val_batches": 1, "trainer.max_epochs": 16}
    stages = [{"name": "first", "trainer": {"max_epochs": 1}}, {"name": "second"}]
    assert fit(tmp_path / "run", limited | {"trainer.check_val_every_n_epoch": 16, "stages": stages}) == 0
    comparison = measure(find_runs([tmp_path / "run", tmp_path / "run/first"]))
    assert comparison.results[1].changes["names of stages"] == (["first", "second"], None)
    assert comparison.images == 4
    assert comparison.results[0].values("AP") == pytest.approx([results(tmp_path / "run")["AP"]])
    assert results(tmp_path / "run")["AP"] > 0


def test_compare_needs_no_lightning_and_the_dashboard_a_login(done, tmp_path, server):  # noqa: F811
    script = "import sys; sys.modules['lightning'] = None; from detlight import compare; compare.run(compare.main)"
    command = [
        sys.executable,
        "-c",
        script,
        done,
        "--out",
        tmp_path,
        "--no-pictures",
        "--dashboard",
        "--wandb=disabled",
    ]
    said = subprocess.run(command, capture_output=True, text=True)
    assert (said.returncode, said.stderr.splitlines()[-1]) == (
        2,
        "error: the dashboard was not saved: you are not logged in; run `wandb login`",
    )
    assert NAME in said.stdout
    assert "image/jpeg" not in (tmp_path / "report.html").read_text()
    assert server.requests == []
