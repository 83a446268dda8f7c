"""Prediction beside ONNX Runtime and OpenVINO, with the same weights, image and number of threads.

python -m benchmarks.runtimes [--backbone resnet18] [--precision bf16]

Each runtime gets two ONNX files, detlight's export and torchvision's, and the ratio is to the fastest of the four.
OpenVINO is no dependency: `pip install --no-deps openvino` installs it without its telemetry package.
"""

import argparse
import io
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch
from torchvision.models.detection import FasterRCNN

import detlight
from benchmarks.model import SHAPES, Case, Work, with_library_product
from benchmarks.timing import Comparison, format_seconds, take_turns
from detlight.inference.export.files import encode
from detlight.ops import matmul

Run = Callable[[], list[np.ndarray]]


def torchvision_file(peer: FasterRCNN, image: np.ndarray) -> bytes:
    """It takes floats and one image of this size, and comes from torch's older exporter."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(peer, ([torch.tensor(image)],), file := io.BytesIO(), dynamo=False)
    return file.getvalue()


def in_onnx_runtime(file: bytes, image: np.ndarray) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the next in turn
    session = onnxruntime.InferenceSession(file, options)
    return partial(session.run, None, {session.get_inputs()[0].name: image})


def in_openvino(file: bytes, image: np.ndarray, precision: str) -> Run:
    import openvino

    core = openvino.Core()
    model = core.read_model(file)
    model.reshape(list(image.shape))  # it is faster with a fixed shape
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    compiled = core.compile_model(model, "CPU", settings)
    return lambda: list(compiled(image).values())


def contenders(case: Case, precision: str, checkpoint: Path) -> tuple[dict[str, Work], dict[str, Work]]:
    """Ours and the peers. In float32, all must give the same scores."""
    peer, (image,) = case.peer().eval(), case.inputs()[0]
    detlight.save(detlight.from_torchvision(peer, fast=False), checkpoint, case.height, case.width)
    pixels, floats = image.permute(1, 2, 0).contiguous().numpy(), image.numpy() / np.float32(255)
    ours: dict[str, Work] = {"detlight": partial(detlight.load(checkpoint, "cpu", precision=precision), pixels)}
    if matmul.OWN_KERNEL:
        ours["detlight without our matrix product"] = with_library_product(ours["detlight"])
    files = [
        ("detlight", encode(detlight.load(checkpoint, "cpu", fast=False), ".onnx"), pixels[None], 1),
        ("torchvision", torchvision_file(peer, floats), floats, 2),
    ]
    scores, peers = ours["detlight"]().scores, {}
    for maker, file, values, scores_output in files:
        runs = {"ONNX Runtime": in_onnx_runtime(file, values), "OpenVINO": in_openvino(file, values, precision)}
        for runtime, run in runs.items():
            if precision == "float32":
                np.testing.assert_allclose(run()[scores_output].ravel()[: len(scores)], scores, atol=1e-3)
            peers[f"{runtime}, {maker}'s file"] = run
    return ours, peers


def print_rows(case: Case, ours: dict[str, Work], peers: dict[str, Work]) -> None:
    times = dict(zip(ours | peers, take_turns(list((ours | peers).values()), rounds=7), strict=True))
    fastest = min((times[name] for name in peers), key=statistics.median)
    for name, seconds in times.items():
        ratios = Comparison(name, seconds, fastest).ratios
        cells = format_seconds(statistics.median(seconds)), f"{statistics.median(ratios):.2f}x"
        print(f"| {case} | {name}", *cells, f"{min(ratios):.2f} to {max(ratios):.2f} |", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--precision", choices=("float32", "bf16"), default="float32", help="ONNX Runtime ignores it")
    arguments = parser.parse_args()
    print("| Work | Runtime | Latency | Speed over the fastest peer | Spread |\n|---|---|--:|--:|--:|")
    for shape in SHAPES:
        case = Case(arguments.backbone, *shape, "cpu", images=1, pretrained=True)
        with TemporaryDirectory() as folder:
            print_rows(case, *contenders(case, arguments.precision, Path(folder, "model.ckpt")))


if __name__ == "__main__":
    main()
