"""Every command timed whole, start-up included, on a small and a large input.

python -m benchmarks.commands
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from detlight.data.images import load_image
from detlight.data.sources import read_data
from detlight.reports.drawing import save_image

SIZES = {"small": 4, "large": 400}  # images of 512 x 512 pixels
ONE_EPOCH = "--trainer.max_epochs 1 --data.train {size}/truth.json --data.val {size}/truth.json"
COMMANDS = {
    "fit --help": "fit --help",
    "doctor": "doctor",
    "check": "check {size}/truth.json --out {size}/check",
    "fit, one epoch": "fit --config configs/instant.yaml --run_dir {size}/run " + ONE_EPOCH,
    "evaluate a checkpoint": "evaluate --checkpoint {size}/run/checkpoints/last.ckpt",
    "evaluate a file": "evaluate --truth {size}/truth.json --detections {size}/run/detections.json",
    "predict, with pictures": "predict --checkpoint {size}/run/checkpoints/last.ckpt {size}/images --out {size}/found",
    "propose": "propose {size}/truth.json --out {size}/proposals.npz",
    "study, 2 x 2 runs": "study --config configs/studies/instant.yaml --run_dir {size}/study " + ONE_EPOCH,
    "compare": "compare {size}/study --out {size}/comparison",
}


def write_scenes(folder: Path, count: int) -> None:
    """As JPEG files with a COCO file, which is how users bring their data."""
    scenes = read_data(f"scenes:count={count},seed=3,size=512")
    for index in range(count):
        save_image(folder / f"images/{index}.jpg", load_image(scenes, index))
    rows = zip(scenes.image_indices.tolist(), scenes.class_indices.tolist(), scenes.boxes.tolist(), strict=True)
    truth = {
        "images": [{"id": i, "file_name": f"images/{i}.jpg", "width": 512, "height": 512} for i in range(count)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(scenes.classes)],
        "annotations": [
            {"id": number, "image_id": image, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for number, (image, label, (x1, y1, x2, y2)) in enumerate(rows)
        ],
    }
    (folder / "truth.json").write_text(json.dumps(truth))


def seconds(command: str, folder: str) -> float:
    name, *flags = command.split()
    environment = os.environ | {"WANDB_MODE": "offline", "DETLIGHT_CACHE": f"{folder}/cache"}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", f"detlight.{name}", *flags], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for size, count in SIZES.items():
            write_scenes(Path(folder, size), count)
        print("| Command | " + " | ".join(f"{count} images" for count in SIZES.values()) + " |\n|---|--:|--:|")
        for name, command in COMMANDS.items():
            sizes = SIZES if "{size}" in command else [""]
            times = [f"{seconds(command.format(size=size), folder):.2f} s" for size in sizes]
            print(f"| `{name}` | " + " | ".join([*times, ""][:2]) + " |", flush=True)


if __name__ == "__main__":
    main()
