"""`predict` keeps its detections whatever happens to a picture, and can always be run again."""

import json

import numpy as np
import pytest
from PIL import Image

import detlight
from detlight import predict
from detlight.errors import UserError
from detlight.inference.predictor import Predictor
from detlight.reports import drawing
from tests.models.tiny import tiny_detector

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Predicts on a.png and b.png, into a folder among them."""
    monkeypatch.chdir(tmp_path)
    detlight.save(tiny_detector(), "model.ckpt", 64, 96)
    for name in ("a.png", "b.png"):
        Image.fromarray(PIXELS).save(name)
    return lambda *flags: predict.main(["--checkpoint", "model.ckpt", ".", "--out", "out", *flags])


def written(folder):
    return sorted(path.name for path in (folder / "out").rglob("[!.]*.*"))


def detected_images(folder):
    return {row["image_id"] for row in json.loads((folder / "out/detections.json").read_bytes())}


def fail_on_second_call(monkeypatch, owner, name, error):
    original, calls = getattr(owner, name), []

    def failing(*arguments, **options):
        calls.append(name)
        if len(calls) == 2:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


def interrupt_at_second_image(monkeypatch):
    monkeypatch.setattr("detlight.inference.predictor.GROUP_IMAGES", 1)
    fail_on_second_call(monkeypatch, Predictor, "stream", KeyboardInterrupt())


def test_a_picture_is_shrunk_or_gets_a_shorter_name_if_it_must(run, tmp_path):
    long_names = ["猫" * 82 + f"{number}.png" for number in range(2)]
    for name in long_names:
        Image.fromarray(PIXELS).save(name)
    Image.new("RGB", (66_000, 20)).save("a.png")
    assert run() == 0
    assert detected_images(tmp_path) >= {"b.png", *long_names}
    assert len(list(tmp_path.glob("out/pictures/*.jpg"))) == 4
    assert Image.open("out/pictures/a.png.drawn.jpg").size == (65_500, 20)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_while_drawing_costs_no_detection_and_the_retry_works(error, run, tmp_path, monkeypatch):
    fail_on_second_call(monkeypatch, Image.Image, "save", error)
    if isinstance(error, OSError):
        assert run() == 2
    else:
        with pytest.raises(KeyboardInterrupt):
            run()
    assert detected_images(tmp_path) == {"a.png", "b.png"}
    assert run() == 0
    assert written(tmp_path) == ["a.png.drawn.jpg", "b.png.drawn.jpg", "detections.json"]


def test_an_interrupted_run_keeps_its_detections_but_not_as_a_whole_result(run, tmp_path, monkeypatch):
    interrupt_at_second_image(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert written(tmp_path) == ["unfinished.json"]
    kept = json.loads((tmp_path / "out/unfinished.json").read_bytes())
    assert kept["files_done"] == ["a.png"]
    assert run("--no-pictures") == 0
    assert written(tmp_path) == ["detections.json"]
    assert kept["detections"] * 2 == [
        row | {"image_id": "a.png", "file": "a.png"}
        for row in json.loads((tmp_path / "out/detections.json").read_bytes())
    ]


def test_an_edited_picture_is_kept(run, tmp_path):
    run()
    Image.fromarray(PIXELS).save("out/pictures/a.png.drawn.jpg")
    with pytest.raises(UserError, match="changed after"):
        run()
    run("--no-pictures")
    assert written(tmp_path) == ["a.png.drawn.jpg", "detections.json"]


@pytest.mark.parametrize(("stored", "flags", "least"), [(None, [], 0.5), (0.0, [], 0), (0.9, ["--draw_score", "0"], 0)])
def test_pictures_use_the_flag_or_else_the_checkpoints_threshold(stored, flags, least, run, tmp_path, monkeypatch):
    monkeypatch.setattr(Predictor, "best_threshold", property(lambda _: stored, lambda *_: None), raising=False)
    drawn = []
    monkeypatch.setattr(drawing, "draw_boxes", lambda image, boxes, names, scores, _: drawn.extend(scores) or image)
    run(*flags)
    scores = [row["score"] for row in json.loads((tmp_path / "out/detections.json").read_bytes())]
    assert min(scores) < 0.5
    assert drawn == [score for score in scores if score >= least]


def test_an_interrupted_run_leaves_an_earlier_result_alone(run, tmp_path, monkeypatch):
    run("--no-pictures")
    interrupt_at_second_image(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert detected_images(tmp_path) == {"a.png", "b.png"}
