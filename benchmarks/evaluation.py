"""COCO AP of 100,000 detections: in memory beside hotcoco, and as a whole command beside a pycocotools script."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import hotcoco
import numpy as np

from benchmarks.timing import Comparison, compare, print_table
from detlight.data.results import read_detections
from detlight.data.sources import read_data
from detlight.metrics.scoring import score

STATISTICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
PYCOCOTOOLS_SCRIPT = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
"""


def write_case(folder: Path, images: int, classes: int, objects: int, detections: int) -> tuple[str, str]:
    """`objects` and `detections` for each image. Half the detections lie near an object, and score higher."""
    rng = np.random.default_rng(0)

    def random_boxes(count: int) -> np.ndarray:
        sides = np.exp(rng.uniform(np.log(10), np.log(300), (count, 2)))
        return np.hstack([rng.random((count, 2)) * (640 - sides), sides]).round(2)

    boxes, labels = random_boxes(images * objects), rng.integers(classes, size=images * objects)
    owners = np.arange(images * detections) // detections
    sources, near = owners * objects + rng.integers(objects, size=len(owners)), rng.random(len(owners)) < 0.5
    jittered = boxes[sources] + np.tile(boxes[sources, 2:], 2) * rng.normal(0, 0.08, (len(owners), 4))
    found = np.where(near[:, None], jittered.round(2), random_boxes(len(owners)))
    found_labels = np.where(near, labels[sources], rng.integers(classes, size=len(owners)))
    scores = (rng.random(len(owners)) * np.where(near, 1, 0.5)).round(5)
    truth = {
        "images": [{"id": id_, "file_name": f"{id_}.jpg", "width": 640, "height": 640} for id_ in range(images)],
        "categories": [{"id": id_, "name": f"class {id_}"} for id_ in range(classes)],
        "annotations": [
            {"id": row + 1, "image_id": row // objects, "category_id": label, "bbox": box}
            | {"area": box[2] * box[3], "iscrowd": int(row % 100 == 0)}
            for row, (label, box) in enumerate(zip(labels.tolist(), boxes.tolist(), strict=True))
        ],
    }
    rows = zip(owners.tolist(), found_labels.tolist(), found.tolist(), scores.tolist(), strict=True)
    results = [dict(zip(("image_id", "category_id", "bbox", "score"), row, strict=True)) for row in rows]
    for name, content in ("truth.json", truth), ("detections.json", results):
        (folder / name).write_text(json.dumps(content))
    return str(folder / "truth.json"), str(folder / "detections.json")


def in_memory(name: str, truth_file: str, results_file: str) -> Comparison:
    annotations = read_data(truth_file, need_images=False)
    table = read_detections(results_file, annotations)
    truth = hotcoco.COCO(truth_file)
    results = truth.loadRes(results_file)

    def peer() -> list[float]:
        evaluation = hotcoco.COCOeval(truth, results, "bbox")
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        return evaluation.stats

    summary = score(annotations, table).summary
    np.testing.assert_allclose([summary[key] for key in STATISTICS], peer(), atol=1e-9, rtol=0)
    return compare(name, lambda: score(annotations, table), peer, rounds=7)


def whole_command(name: str, truth_file: str, results_file: str, rounds: int) -> Comparison:
    def python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)

    return compare(
        name,
        lambda: python("-m", "detlight.evaluate", "--truth", truth_file, "--detections", results_file),
        lambda: python("-c", PYCOCOTOOLS_SCRIPT, truth_file, results_file),
        rounds=rounds,
    )


def main() -> None:
    cases = {
        "100,000 detections on 5,000 images, 80 classes": (5000, 80, 7, 20),
        "100,000 detections on 1,000 images, 80 classes": (1000, 80, 7, 100),
        "100,000 detections on 1,000 crowded images, 1 class": (1000, 1, 60, 100),
        "2,000 detections on 100 images, 80 classes": (100, 80, 7, 20),
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        print_table((in_memory(name, *write_case(folder, *case)) for name, case in cases.items()), peer="hotcoco")
        print()
        commands = zip(list(cases)[1::2], (1, 5), strict=True)
        rows = (whole_command(f"Command, {name}", *write_case(folder, *cases[name]), n) for name, n in commands)
        print_table(rows, peer="pycocotools")


if __name__ == "__main__":
    main()
