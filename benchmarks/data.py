"""Opening a file of COCO train's size beside pycocotools, both without images, and the loader's speed on one core."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from detlight.command import tune_process

IMAGES, OBJECTS = 118_000, 860_000
PHOTOS = 40
OPENERS = {
    "detlight": ("from detlight.data.sources import read_data", "read_data(path, need_images=False)"),
    "pycocotools": ("from pycocotools.coco import COCO", "COCO(path)"),
}
MEASURE = """
import gc, os, sys, time, psutil
{}
path, before, start = sys.argv[1], psutil.Process().memory_info().rss, time.perf_counter()
opened = {}
seconds = time.perf_counter() - start
gc.collect()
print(seconds, (psutil.Process().memory_info().rss - before) / 1e6, flush=True)
os._exit(0)
"""


def write_annotations(path: Path, images: int, objects: int) -> Path:
    """Fields as in COCO's own file, and polygons of its mean length."""
    random, shapes = np.random.default_rng(0), []
    for _ in range(500):
        turn = np.linspace(0, 2 * np.pi, random.integers(8, 50), endpoint=False)
        ring = np.stack([np.cos(turn), np.sin(turn)], axis=1) * random.uniform(5, 110, 2)
        points = (ring + random.uniform(110, [530, 370])).round(2)
        box = [*points.min(axis=0), *np.ptp(points, axis=0).round(2)]
        shape = {"segmentation": [points.ravel().tolist()], "area": box[2] * box[3] * np.pi / 4, "iscrowd": 0}
        shapes.append(json.dumps(shape | {"bbox": box}, separators=(",", ":"))[1:-1])
    credits = {"license": 1, "coco_url": "x" * 56, "flickr_url": "x" * 68, "date_captured": "2013-11-14 11:18:45"}
    head = {
        "images": [
            {"id": i, "file_name": f"{i:012}.jpg", "height": 480, "width": 640} | credits for i in range(images)
        ],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(80)],
    }
    with path.open("w") as file:
        file.write(json.dumps(head)[:-1] + ', "annotations": [')
        for i, image in enumerate(random.integers(images, size=objects).tolist()):
            file.write(f'{"," * bool(i)}{{{shapes[i % 500]},"image_id":{image},"category_id":{i % 80},"id":{i + 1}}}')
        file.write("]}")
    return path


def open_with(name: str, path: Path) -> tuple[float, float]:
    """Seconds, and the megabytes still held afterwards, in a fresh process."""
    output = subprocess.check_output([sys.executable, "-c", MEASURE.format(*OPENERS[name]), path], text=True)
    seconds, megabytes = map(float, output.splitlines()[-1].split())
    return seconds, megabytes


def compare_opening(folder: Path) -> None:
    print("| Work | detlight | pycocotools | Ratio | Spread |\n|---|--:|--:|--:|--:|")
    for share, rounds in ((10, 2), (1, 1)):
        path = write_annotations(folder / "train.json", IMAGES // share, OBJECTS // share)
        ours, peer = np.array([[open_with(name, path) for name in OPENERS] for _ in range(rounds)]).swapaxes(0, 1)
        work = f"Open {IMAGES // share:,} images, {OBJECTS // share:,} polygons ({path.stat().st_size / 1e6:.0f} MB)"
        for column, (name, unit) in enumerate(((work, "{:.2f} s"), ("Memory held afterwards", "{:,.0f} MB"))):
            ratios = peer[:, column] / ours[:, column]
            spread = f"{ratios.min():.3g} to {ratios.max():.3g}" if rounds > 1 else "one run"
            figures = " | ".join(unit.format(np.median(side[:, column])) for side in (ours, peer))
            print(f"| {name} | {figures} | {np.median(ratios):.3g}x | {spread} |", flush=True)


def time_loader(folder: Path) -> None:
    from detlight.data.dataset import DetectionDataset, collate
    from detlight.data.settings import Augmentation, ColorJitter, ImageSize, Mosaic, Rotation, ScaleJitter
    from detlight.data.sources import read_data

    random = np.random.default_rng(0)
    for index in range(PHOTOS):  # noise at several scales, which compresses to the 160 kB of a COCO photo
        layers = [cv2.resize(random.normal(0, 9, (480 // step, 640 // step, 3)), (640, 480)) for step in (1, 3, 9, 40)]
        cv2.imwrite(str(folder / f"{index:012}.jpg"), (128 + sum(layers)).clip(0, 255).astype(np.uint8))
    annotations = read_data(write_annotations(folder / "photos.json", PHOTOS, PHOTOS * OBJECTS // IMAGES))
    kilobytes = statistics.mean(photo.stat().st_size for photo in folder.glob("*.jpg")) / 1e3
    print(f"\n| Loading 640 x 480 JPEGs of {kilobytes:.0f} kB into batches at 800 px | Images per second | Spread |")
    print("|---|--:|--:|")
    augmentations = {
        "Flips": Augmentation(),
        "Flips and rotation, ellipse labels": Augmentation(rotation=Rotation()),
        "Flips and rotation on a fixed canvas, outline labels": Augmentation(
            rotation=Rotation(labels="outline", expand=False)
        ),
        "Flips and colour jitter": Augmentation(color_jitter=ColorJitter()),
        "Flips and scale jitter": Augmentation(scale_jitter=ScaleJitter()),
        "Flips, and every sample a mosaic": Augmentation(mosaic=Mosaic(1)),
    }
    for name, augmentation in augmentations.items():
        dataset, rates = DetectionDataset(annotations, ImageSize(), augmentation), []
        for epoch in range(5):
            start = time.perf_counter()
            for index in range(0, PHOTOS, 2):
                collate([dataset[epoch, index], dataset[epoch, index + 1]])
            rates.append(PHOTOS / (time.perf_counter() - start))
        print(f"| {name} | {statistics.median(rates):.0f} | {min(rates):.0f} to {max(rates):.0f} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        compare_opening(Path(folder))
        import torch

        torch.set_num_threads(1)
        tune_process()
        time_loader(Path(folder))


if __name__ == "__main__":
    main()
