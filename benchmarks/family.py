"""AP and seconds per image of trained runs, as they are, without box regression and with a compressed head.

python -m benchmarks.family runs/rcnn runs/fast_rcnn runs/alternating runs/faster_rcnn
"""

import argparse
import json
import time
from pathlib import Path

import detlight
from detlight.config.files import read_yaml
from detlight.data.sources import align_classes, read_data
from detlight.inference.datasets import detect_data_set
from detlight.metrics.scoring import score

TIMED_IMAGES = 8
SWITCHES = ({}, {"box_regression": False}, {"svd": (64, 64)})


def measure(run: Path, switches: dict[str, object]) -> tuple[float, float]:
    """AP on the run's validation data, and seconds from an image file to its boxes, with any selective search."""
    predictor = detlight.load(run / "checkpoints/last.ckpt", **switches)
    annotations = align_classes(read_data(read_yaml(run / "config.yaml")["data"]["val"]), predictor.classes)
    ap = score(annotations, detect_data_set(predictor, annotations)).summary["AP"]
    files = annotations.files[:TIMED_IMAGES].tolist()
    predictor(files[0])
    start = time.perf_counter()
    predictor(files)
    return ap, (time.perf_counter() - start) / len(files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    print("| Run | AP50 | Training | AP | Latency | AP without box regression | AP with SVD | Latency with SVD |")
    print("|---" + "|--:" * 7 + "|")
    for run in parser.parse_args().runs:
        results = json.loads((run / "results.json").read_text())
        (ap, seconds), (unregressed, _), (compressed, quicker) = (measure(run, switches) for switches in SWITCHES)
        print(
            f"| {run.name} | {results['AP50']:.3f} | {results['train_seconds']:.0f} s | {ap:.3f} | {seconds:.3f} s"
            f" | {unregressed:.3f} | {compressed:.3f} | {quicker:.3f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
