"""Tiled detection on a montage of 36 validation images beside detection in each, and its memory on larger montages.

python -m benchmarks.tiles best.ckpt --tile 480 [--montages 5]

Each image lies in a cell as large as the largest. Tiles are not aligned with the cells, so their edges cut objects.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import detlight
from benchmarks.model import peak_megabytes
from detlight.annotations import Annotations
from detlight.command import tune_process
from detlight.data.images import load_image
from detlight.data.sources import align_classes
from detlight.inference.datasets import detect_data_set, read_validation
from detlight.metrics.scoring import score

SIDE, GREY = 6, 114


def montages(val: Annotations, folder: Path) -> Annotations:
    """Of each 36 images in turn."""
    (height, width), count = val.sizes.max(0), len(val) // SIDE**2
    cells = np.arange(len(val)) % SIDE**2
    corners = np.column_stack([cells % SIDE * width, cells // SIDE * height])
    for number in range(count):
        picture = Image.new("RGB", (SIDE * width, SIDE * height), (GREY,) * 3)
        for index in range(number * SIDE**2, (number + 1) * SIDE**2):
            picture.paste(Image.fromarray(load_image(val, index)), corners[index].tolist())
        picture.save(folder / f"{number}.bmp")
    return replace(
        val,
        image_ids=np.arange(count),
        files=np.array([str(folder / f"{number}.bmp") for number in range(count)]),
        sizes=np.tile([SIDE * height, SIDE * width], (count, 1)),
        offsets=val.offsets[:: SIDE**2],
        boxes=val.boxes + np.tile(corners[val.image_indices], 2),
        ignore_exif=None,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--tile", type=int, required=True)
    parser.add_argument("--montages", type=int, default=1)
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    tune_process()
    whole, tiled = detlight.load(arguments.checkpoint), detlight.load(arguments.checkpoint, tile=arguments.tile)
    val = align_classes(read_validation(arguments.checkpoint), whole.classes)
    val = val.first_images(min(arguments.montages, len(val) // SIDE**2) * SIDE**2)
    with TemporaryDirectory() as folder:
        large = montages(val, Path(folder))
        print(f"| {len(large)} x 36 images | AP50 | AP | Processor time |\n|---|--:|--:|--:|")
        cases = {"Single images": (whole, val), "Montage, whole": (whole, large), "Montage, in tiles": (tiled, large)}
        for name, (predictor, data) in cases.items():
            start = time.process_time()
            summary = score(data, detect_data_set(predictor, data)).summary
            print(f"| {name} | {summary['AP50']:.3f} | {summary['AP']:.3f} | {time.process_time() - start:.0f} s |")
        pixels = load_image(large, 0)
    if arguments.memory:
        print("\n| Image | Peak memory beyond the image |\n|---|--:|")
        for image in (pixels[: len(pixels) // 2, : pixels.shape[1] // 2], pixels, np.tile(pixels, (2, 2, 1))):
            peak = peak_megabytes(partial(tiled, np.ascontiguousarray(image)), tiled.device.type)
            print(f"| {image.shape[1]} x {len(image)} | {peak:.0f} MB |")


if __name__ == "__main__":
    main()
