"""One comparison of made-up runs is written, with its plots. The tests read it."""

import csv
import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from detlight import compare
from detlight.errors import UserError
from detlight.reports.tables import Table
from detlight.runs.wandb_run import WandbSettings
from detlight.studies.analysis.measuring import measure
from detlight.studies.report import files
from detlight.studies.report.latex import latex
from detlight.studies.report.pictures import most_different
from detlight.studies.report.wording import points
from detlight.studies.reporting import report
from detlight.studies.runs import Found, Sweep
from tests.runs.test_wandb import history, records, server  # noqa: F401
from tests.studies.support import VAL, detect, read_once, store_run, study_of

AWKWARD = "[a_b] \\input{x} -- $&#~^ 50% β 損失 Łódź ęþ« ошибка 🙂"
ERRORS = {"base": [2.0] * 2, "w/1": [2.4] * 2, "w/8": [1.4] * 2, AWKWARD: [2.2] * 2}


def rows(file):
    with file.open(encoding="utf-8") as opened:
        return {(row["variant"], row["metric"]): row for row in csv.DictReader(opened)}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    sweeps, metrics = {"w": Sweep("loss.weight", {"w/1": 1, "w/8": 8})}, ["aps", "voc07_map", "APl,AP50"]
    found = study_of(tmp_path_factory.mktemp("runs"), ERRORS, sweeps=sweeps, metrics=metrics)
    for run in found.variants["base"]:
        run.results["cost"] = {"parameters": 41_500_000, "flops": 1.34e11, "latency_ms": 20.0 + run.seed}
    return found


@pytest.fixture(scope="module")
def written(found, tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    report(measure(found), folder, WandbSettings(mode="disabled"))
    return folder


def test_every_part_of_a_difference_is_that_of_the_runs_own_results(found, written):
    stored = rows(written / "breakdown.csv") | rows(written / "comparison.csv")
    label = read_once(VAL).classes[0]
    for metric, read in {
        "error Loc": lambda results: results["errors"]["Loc"]["dAP"],
        "APs": lambda results: results["APs"],
        f"class {label}": lambda results: results["per_class"][label]["AP"],
    }.items():
        own, base = (np.mean([read(run.results) for run in found.variants[name]]) for name in ("w/8", "base"))
        row = {key: float(stored["w", metric][key]) for key in ("mean", "difference", "low", "high")}
        assert (row["mean"], row["difference"]) == pytest.approx((own, own - base))
        assert row["low"] < row["difference"] < row["high"]
    assert stored["w", "APl"]["mean"] == ""  # these scenes have no large objects


def test_the_paired_iou_is_over_the_objects_that_both_find(tmp_path):
    """A variant that finds only its best boxes looks no more exact for it."""
    truth, variants, expected = read_once(VAL), {"base": [], "picky": [], "exact": []}, []
    for seed in (0, 1):
        base, exact = detect(truth, 0.5, seed), detect(truth, 0.2, seed + 2)
        ious = [box_iou(torch.tensor(each.boxes), torch.tensor(truth.boxes)).diag().numpy() for each in (base, exact)]
        kept = ious[0] > np.median(ious[0])
        expected.append((ious[1] - ious[0])[~kept & (ious[0] >= 0.5)].mean())
        for name, table in zip(variants, (base, base.take(kept), exact.take(~kept)), strict=True):
            variants[name].append(store_run(tmp_path / f"{name}{seed}", seed, table))
    comparison = measure(Found(variants=variants), pictures=False)
    found = [comparison.difference(each, "paired IoU").mean for each in comparison.results[1:]]
    assert found == pytest.approx([0, np.mean(expected)], abs=1e-9)


def test_the_images_that_differ_most_are_those_that_were_changed(tmp_path):
    truth = read_once(VAL)
    table = detect(truth, 0, 0)
    variants = {
        name: [store_run(tmp_path / name, 0, table.take(table.image_indices != missed))]
        for name, missed in (("base", 3), ("mine", 17))
    }
    variants["blind"] = [store_run(tmp_path / "blind", 0, table.take(table.image_indices < 0))]
    comparison = measure(Found(variants=variants), pictures=False)
    base, mine, blind = comparison.results
    assert most_different(mine, base, truth) == {3: len(truth.rows(3)), 17: -len(truth.rows(17))}
    assert comparison.difference(blind, "paired IoU") is None


def test_the_tables_have_the_chosen_metrics_the_cost_and_the_best_in_bold(found, written):
    text = (written / "comparison.md").read_text(encoding="utf-8")
    assert "| variant | seeds | AP | APs | VOC07 mAP | APl | AP50 |" in text
    assert "| base | 41.50 | 134.00 | 20.5 | 1.0 |\n| w (weight=8) | - | - | - | 1.0 |" in text
    best = 100 * np.mean([run.results["AP"] for run in found.variants["w/8"]])
    assert rf"w (weight=8) & 2 & \textbf{{{best:.1f} $\pm$" in (written / "comparison.tex").read_text(encoding="utf-8")
    assert (written / "runs.csv").read_text(encoding="utf-8").startswith("variant,seed,AP,AP50,AP75,AP90,GIoU AP,")
    with pytest.raises(UserError, match=r"'AP57' is not one of AP, AP50"):
        measure(replace(found, metrics=["AP57"]))


def test_each_plot_has_a_vector_twin_without_type_3_fonts(written):
    plots = {file.stem for file in written.glob("*.png")}
    assert plots == {"differences", "sweeps", "ap_by_threshold", "errors", "sizes", "classes"}
    for name in plots:
        content = (written / f"{name}.pdf").read_bytes()
        assert content.startswith(b"%PDF")
        assert b"/Type3" not in content
        assert b"/Subtype /Image" not in content


@pytest.mark.parametrize("engine", ["pdflatex", "xelatex"])
def test_the_latex_compiles_and_fits_the_page(written, tmp_path, engine):
    if not shutil.which(engine):
        pytest.skip(f"needs {engine}")
    shutil.copy(written / "comparison.tex", tmp_path)
    titled = Table(AWKWARD, ["key", "was", "is"], [["model.head.box_loss." * 4, AWKWARD, "x" * 90]], labels=3)
    (tmp_path / "titled.tex").write_text(latex(titled), encoding="utf-8")
    body = r"\input{comparison}\input{titled}"
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    said = subprocess.run(
        [engine, "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert said.returncode == 0, said.stdout
    assert "Overfull" not in said.stdout


def test_latex_escapes_names_and_sets_figures_as_maths():
    text = latex(Table("50%", ["variant", "30°"], [["[a_b] \\input{x} -- $& λ", "-0.1 ± 0.2"], ["b", "-0.3"]]), max)
    assert r"{[}a\_b{]} \textbackslash{}input\{x\} -{}- \$\& $\lambda$ & \textbf{$-$0.1 $\pm$ 0.2} " in text
    assert r"b & $-$0.3 " in text
    assert r"{50\%}" in text
    assert "textbf" not in latex(Table("T", ["variant", "GFLOPs"], [["a", "1.0"], ["b", "1.0"], ["c", None]]), min)


def test_a_bound_near_zero_keeps_its_sign():
    assert [points(each, 1) for each in (0.0123, 0.0004, -0.00003, -0.0)] == ["+1.2", "+0.04", "-0.003", "+0.0"]


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("log_images", [False, True])
def test_wandb_gets_the_tables_and_files_and_images_only_where_the_runs_sent_theirs(
    found, tmp_path, monkeypatch, log_images
):
    monkeypatch.setattr(files, "PLOTS", {name: files.PLOTS[name] for name in ("sweeps.png", "examples.jpg")})
    report(measure(found), tmp_path, WandbSettings(mode="offline", log_images=log_images))
    (logged,) = history(tmp_path)
    names = {key.split(".")[0].removeprefix("comparison/") for key in logged}
    assert {"verdicts", "sweeps", "cost", "errors", "sizes", "classes", "breakdown", "ap_by_value_table"} <= names
    (sent,) = tmp_path.glob("wandb/offline-*/files")
    saved = {
        file["path"] for record in records(tmp_path) if record["type"] == "files" for file in record["files"]["files"]
    }
    assert {"sweeps.pdf", "comparison.tex", "verdicts.json"} <= saved
    assert not (sent / "sweeps.pdf").is_symlink()
    assert ("examples" in names) == ("report.html" in saved) == bool(list(sent.rglob("*.jpg"))) == log_images


def test_the_command_takes_a_margin_and_metrics_and_ends_with_the_verdict(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(files, "PLOTS", {})
    study_of(tmp_path / "runs", {"a": [1.0] * 3, "b": [1.0] * 3})
    flags = ["--names", "a", "b", "--margin", "20", "--metrics", "AP75", "--wandb", "disabled"]
    compare.main([str(tmp_path / "runs"), "--out", str(tmp_path / "out"), *flags])
    lines = capsys.readouterr().out.splitlines()
    (verdict,) = json.loads((tmp_path / "out/verdicts.json").read_text())["verdicts"]
    assert lines[1].split() == ["variant", "seeds", "AP", "AP75"]
    assert lines[-1] == verdict["text"]
    assert lines[-1].startswith("b is equal to a within 20 points")
