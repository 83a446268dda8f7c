"""Exported files: their latency beside torchvision's exported Faster R-CNN, and their AP beside the checkpoint's.

python -m benchmarks.export [--backbone resnet18]
python -m benchmarks.export --checkpoint best.ckpt --python other-venv/bin/python [--voting ...]
"""

import argparse
import io
import subprocess
import sys
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch

import detlight
from benchmarks.model import Case
from benchmarks.timing import compare, print_table
from detlight import export
from detlight.data.images import load_image
from detlight.data.sources import align_classes
from detlight.inference.datasets import detect_data_set, join_tables, read_validation, to_table
from detlight.inference.export.files import encode, open_file
from detlight.inference.switches import add_switches, given_switches
from detlight.metrics.scoring import score
from detlight.structures import Detections

# For an interpreter that has only NumPy and ONNX Runtime. It reads batches of images, and writes their outputs.
RUNNER = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
session = onnxruntime.InferenceSession(sys.argv[1], options)
while line := sys.stdin.readline().strip():
    outputs = session.run(None, {"images": numpy.load(line)})
    numpy.savez(line, **{output.name: value for output, value in zip(session.get_outputs(), outputs)})
    print(flush=True)
"""


def latency(backbone: str, folder: Path) -> None:
    """The same weights and image. torchvision's file takes floats and one image, from torch's older exporter."""
    case = Case(backbone, 576, 768, 1, "cpu", images=1)
    peer, (image,) = case.peer().eval(), case.inputs()[0]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(peer, ([image / 255],), file := io.BytesIO(), dynamo=False, input_names=["image"],
                          dynamic_axes={"image": [1, 2]})  # fmt: skip
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    theirs = partial(
        onnxruntime.InferenceSession(file.getvalue(), options).run, None, {"image": image.numpy() / np.float32(255)}
    )

    detlight.save(detlight.from_torchvision(peer, fast=False), folder / "model.ckpt", case.height, case.width)
    predictor, images = (
        detlight.load(folder / "model.ckpt", "cpu", fast=False),
        image.permute(1, 2, 0)[None].contiguous(),
    )
    ours = {suffix: partial(open_file(encode(predictor, suffix), suffix), images) for suffix in (".onnx", ".pt2")}
    for run in ours.values():
        np.testing.assert_allclose(run()["scores"][0], theirs()[2], atol=1e-3)
    comparisons = (compare(f"{case}, {suffix}", run, theirs, rounds=7) for suffix, run in ours.items())
    print_table(comparisons, "torchvision in ONNX Runtime")


def accuracy(arguments: argparse.Namespace, flags: list[str], folder: Path) -> None:
    """On the run's validation data. A batch has images of one size, and is filled up with repeats."""
    model, predictor = folder / "model.onnx", detlight.load(arguments.checkpoint, **given_switches(arguments))
    export.main([*flags, "--checkpoint", arguments.checkpoint, "--out", str(model)])
    val = align_classes(read_validation(arguments.checkpoint), predictor.classes).first_images(arguments.limit)
    groups = defaultdict(list)
    for index, size in enumerate(val.sizes.tolist()):
        groups[tuple(size)].append(index)
    command = [arguments.python, "-I", "-c", RUNNER, str(model), str(torch.get_num_threads())]

    def detect(runner: subprocess.Popen, indices: list[int], count: int) -> Detections:
        np.save(folder / "batch.npy", np.stack([load_image(val, index) for index in np.resize(indices, count)]))
        print(folder / "batch.npy", file=runner.stdin, flush=True)
        assert runner.stdout.readline()
        outputs = np.load(folder / "batch.npy.npz")
        return Detections(**{name: torch.tensor(rows[: len(indices)]) for name, rows in outputs.items()})

    tables = {"The checkpoint": detect_data_set(predictor, val)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as runner:
        for count in (1, 3):
            plan = [group[start : start + count] for group in groups.values() for start in range(0, len(group), count)]
            each = [to_table(detect(runner, indices, count), torch.tensor(indices)) for indices in plan]
            tables[f"ONNX Runtime, batches of {count}"] = join_tables(each)
    print(f"| {len(val):,} images | AP | AP50 | Detections |\n|---|--:|--:|--:|")
    for name, table in tables.items():
        summary = score(val, table).summary
        print(f"| {name} | {summary['AP']:.5f} | {summary['AP50']:.5f} | {len(table.scores):,} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--checkpoint", help="compare AP instead of latency")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs the file")
    parser.add_argument("--limit", type=int, default=sys.maxsize, help="use only so many images")
    flags = parser.parse_known_args()[1]
    add_switches(parser)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        accuracy(arguments, flags, Path(folder)) if arguments.checkpoint else latency(arguments.backbone, Path(folder))


if __name__ == "__main__":
    main()
