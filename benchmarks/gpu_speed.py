"""The speed targets on a GPU: a step beside torchvision's, and images per second of a real `fit` on COCO's shapes.

python -m benchmarks.gpu_speed steps
python -m benchmarks.gpu_speed fit [--data.batch_size 2] [--model.compile cuda_graphs] [any other flag of fit]

Neither needs a network: the weights are random, and the images and boxes are made up.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch._dynamo.utils import counters

from benchmarks.coco_like import write_coco_like
from benchmarks.model import Case
from benchmarks.timing import compare, print_table
from detlight import fit
from detlight.command import run
from detlight.runs.metrics_file import read_rows

MODEL = "resnet50", 800, 1067, 7
TARGETS = {2: 3, 8: 2}  # for a number of images, how many times as fast as torchvision a step is to be
ROUNDS, IMAGES, STEPS = 20, 3200, 400
SETTINGS = {
    "config": "configs/coco/faster_rcnn.yaml",
    "data.val": "null",
    "model.backbone": "{pretrained: false, frozen_norm: true, frozen_stride: 4}",  # as with ImageNet's weights
    "model.optimization.lr": 1e-5,
    "trainer.devices": 1,
    "wandb.mode": "disabled",
}


def time_steps(device: str) -> None:
    wait = torch.get_device_module(device).synchronize
    cases = {target: Case(*MODEL, device, images, bf16=device == "cuda") for images, target in TARGETS.items()}
    print_table(
        compare(f"Training step, {case} (target: {target}x)", *case.steps(), rounds=ROUNDS, wait=wait)
        for target, case in cases.items()
    )


def time_fit(device: str, flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = SETTINGS | {"data.train": write_coco_like(Path(folder), IMAGES), "run_dir": Path(folder, "run")}
        settings |= {"trainer": f"{{accelerator: {device}, max_steps: {STEPS}, log_every_n_steps: {STEPS // 10 or 1}}}"}
        start = time.perf_counter()
        if status := fit.main([*(f"--{key}={value}" for key, value in settings.items()), *flags]):
            raise SystemExit(status)
        seconds, rows = time.perf_counter() - start, read_rows(Path(folder, "run/metrics.csv"))
    late = rows[len(rows) // 2 :]  # by then, most shapes have been seen
    print("Images per second, for each tenth of the run:", *(f"{row['images_per_second']:.1f}" for row in rows))
    print(
        f"In its second half: {statistics.harmonic_mean([row['images_per_second'] for row in late]):.1f} images per"
        f" second, {statistics.mean(row['data_wait'] for row in late):.0%} of the time waiting for data."
        f" The whole command took {seconds:.0f} s, and {torch.cuda.max_memory_reserved() / 1e9:.1f} GB on the GPU."
    )
    graphs, skips = counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]
    print(f"Compilations: {graphs}. Graphs that torch refused to replay as CUDA graphs: {skips}.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("what", choices=("steps", "fit"))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    arguments, flags = parser.parse_known_args(argv)
    if arguments.what == "steps":
        time_steps(parser.parse_args(argv).device)
    else:
        time_fit(arguments.device, flags)


if __name__ == "__main__":
    run(main)
