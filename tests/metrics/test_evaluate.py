import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from detlight.errors import UserError
from detlight.evaluate import main
from tests.metrics.cases import COCO_STATISTICS, SCENES, as_coco, detections, pycocotools_on, random_case, truth


@pytest.fixture
def evaluate(capsys):
    def run(*arguments):
        main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def no_plots(monkeypatch):
    for name in ("plots.save_plots", "diagnostics.save_threshold_plot", "diagnostics.save_worst_images"):
        monkeypatch.setattr(f"detlight.reports.{name}", lambda *_: None)  # slow, and beside the point


@pytest.fixture
def files(tmp_path):
    objects, rows = random_case(1)
    table = detections(*rows)
    dataset, results = as_coco(truth(*objects, classes="abcd"), table)
    (tmp_path / "truth.json").write_text(json.dumps(dataset))
    (tmp_path / "found.json").write_text(json.dumps([result | {"sigmas": [1, 2, 3, 4]} for result in results]))
    return "--truth", tmp_path / "truth.json", "--detections", tmp_path / "found.json"


def test_files_score_as_in_pycocotools_without_importing_torch(files):
    script = "import sys, detlight.evaluate as e; e.main(); assert not {'torch', 'lightning', 'wandb'} & {*sys.modules}"
    result = json.loads(subprocess.check_output([sys.executable, "-c", script, *files, "--json"]))
    oracle = pycocotools_on(*(json.loads(file.read_bytes()) for file in files[1::2]))
    assert [result[name] for name in COCO_STATISTICS] == pytest.approx(list(oracle.stats), abs=1e-9)


def test_the_report_holds_plots_and_detections_that_score_the_same(files, evaluate, tmp_path):
    result = evaluate(*files, "--protocol", "voc12", "--out", tmp_path / "report")
    assert json.loads((tmp_path / "report/scores.json").read_bytes()) == result
    for name in ("precision_recall", "confusion", "calibration", "threshold"):
        assert np.ptp(Image.open(tmp_path / f"report/{name}.png")) == 255
    assert evaluate(*files[:3], tmp_path / "report/detections.json", "--protocol", "voc12") == result
    assert evaluate(*files[:3], tmp_path / "report/devkit", "--protocol", "voc12")["mAP"] == result["mAP"] > 0


def test_a_report_never_replaces_a_runs_detections_or_its_own_input(files, evaluate, tmp_path):
    content = files[3].read_bytes()
    (tmp_path / "detections.json").write_bytes(content)
    with pytest.raises(UserError, match="would overwrite"):
        evaluate(*files, "--out", tmp_path)
    (tmp_path / "scores.json").touch()
    with pytest.raises(UserError, match="would overwrite"):
        evaluate(*files[:3], tmp_path / "detections.json", "--out", tmp_path)
    with pytest.raises(UserError, match="would overwrite"):
        evaluate(*files[:3], tmp_path, "--out", tmp_path)
    assert (tmp_path / "detections.json").read_bytes() == content


@pytest.mark.parametrize("name", ["scores.json", "calibration.png", "devkit/comp4_det_test_a.txt"])
def test_a_foreign_file_stops_the_report_before_any_work(name, evaluate, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=f"would overwrite .*{name}"):
        evaluate("--checkpoint", "never read", "--out", tmp_path)


def test_results_are_saved_before_pictures_and_the_retry_works(files, evaluate, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    for _ in range(2):
        with pytest.raises(OSError, match="No space"):
            evaluate(*files, "--out", tmp_path / "report")
    assert {path.name for path in tmp_path.glob("report/[!.]*")} == {"scores.json", "detections.json", "devkit"}


def test_names_are_printed_in_an_ascii_locale(files):
    files[1].write_text(files[1].read_text().replace('"name": "a"', '"name": "\\u732b"'))
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    assert (
        "猫" in subprocess.check_output([sys.executable, "-m", "detlight.evaluate", *files], env=ascii_locale).decode()
    )


def test_a_report_of_the_first_release_is_replaced_unless_it_was_edited(files, evaluate, tmp_path, no_plots):
    (tmp_path / "old/devkit").mkdir(parents=True)
    keys = "version", "protocol", "overlap", "images", "detections", "AP", "AP_by_threshold", "per_class", "calibration"
    (tmp_path / "old/scores.json").write_text(json.dumps(dict.fromkeys(keys, 1)))
    stale = [tmp_path / "old" / name for name in ("calibration.png", "devkit/comp4_det_test_gone.txt")]
    for name in ("detections.json", "precision_recall.png", "confusion.png", *stale):
        (tmp_path / "old" / name).touch()
    os.utime(stale[0], (0, stale[0].stat().st_mtime + 3600))
    with pytest.raises(UserError, match=r"would overwrite .*calibration\.png"):
        evaluate(*files, "--out", tmp_path / "old")
    stale[0].touch()
    assert evaluate(*files, "--out", tmp_path / "old") == json.loads((tmp_path / "old/scores.json").read_bytes())
    assert not any(path.exists() for path in stale)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nms", "linear"], "--nms needs --checkpoint"),
        (["--angle", "10"], "needs outlines"),
        (["--max_detections", "0"], "at least 1"),
    ],
)
def test_options_that_cannot_apply_are_refused(flags, message, files, evaluate):
    with pytest.raises(UserError, match=message):
        evaluate(*files, *flags)


def test_images_without_any_detection_are_mentioned(files, capsys):
    files[3].write_text(json.dumps([row for row in json.loads(files[3].read_text()) if row["image_id"] == 1]))
    main(list(map(str, files)))
    assert "7 of 8 images have no detection at all" in capsys.readouterr().err


def test_detections_past_the_cap_are_mentioned(files, capsys):
    main([*map(str, files), "--max_detections", "2"])
    output = capsys.readouterr()
    assert "past 2 for their image and class" in output.err
    assert "AR2" in output.out


@pytest.mark.parametrize("angle", [0, 30])
def test_a_checkpoint_scores_as_its_written_detections_do(angle, checkpoint, evaluate, tmp_path):
    flags = "--angle", angle, "--max_detections", 1000  # so many that even an untrained model finds something
    direct = evaluate("--checkpoint", checkpoint, "--out", tmp_path, *flags)
    from_file = evaluate("--truth", SCENES, "--detections", tmp_path, "--out", tmp_path / "again", *flags)
    assert len(list(tmp_path.glob("worst_*.jpg"))) == len(list(tmp_path.glob("again/worst_*.jpg"))) > 0
    assert direct["images"] == 3
    assert direct["AP50"] > 0
    assert direct["per_class"] == from_file["per_class"]
    assert direct["calibration"] == pytest.approx(from_file["calibration"])


@pytest.mark.parametrize(
    "flags", ["--nms gaussian", "--nms_iou 0.1", "--voting", "--svd 2 2", "--no-box_regression", "--max_detections 5"]
)
def test_each_switch_reaches_the_detector(flags, checkpoint, evaluate, tmp_path, no_plots):
    def written(*flags):
        evaluate("--checkpoint", checkpoint, "--out", tmp_path, *flags)
        return (tmp_path / "detections.json").read_bytes()

    assert written() == written() != written(*flags.split())
