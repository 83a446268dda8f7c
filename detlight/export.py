"""Write a detector as one file that runs without detlight.

  python -m detlight.export --checkpoint runs/demo/checkpoints/best.ckpt --out model.onnx
  python -m detlight.export --checkpoint best.ckpt --out model.pt2 --nms gaussian --voting

The file takes uint8 [B, H, W, 3] RGB `images` of any size. It gives `boxes`, `scores`, `labels` (0 is padding) and any
`sigmas`, in the input's pixels. It is run and compared with the checkpoint before it is written.
"""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from detlight.command import command_parser, run
from detlight.data import downloads
from detlight.data.images import find_images, load_image, read_image
from detlight.data.sources import read_data
from detlight.data.splits import listed
from detlight.errors import UserError
from detlight.inference.switches import add_switches, given_switches
from detlight.storage import Outputs, write_atomically

PACKAGES = {".onnx": ("onnx", "onnxscript", "onnxruntime"), ".pt2": ()}
NOT_EXPORTED = {
    "tile": "cut the image into tiles, and give the file a batch of them",
    "tta": "the file detects in one view of an image",
    "precision": "the file computes in float32, which its runtime may lower",
    "device": "the file's runtime chooses the device",
}
SAMPLE_IMAGES = 3
GENERATED = f"scenes:count={SAMPLE_IMAGES},seed=0,size=320"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = command_parser("export", __doc__)
    parser.add_argument("--checkpoint", required=True, metavar="FILE")
    parser.add_argument("--out", required=True, metavar="FILE", help="ends in .onnx or .pt2")
    parser.add_argument(
        "--images", nargs="+", default=[], metavar="IMAGE", help="to compare on (default: the run's validation images)"
    )
    add_switches(parser, hidden=[*NOT_EXPORTED, "tta_scales", "tta_flips"])
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    out, switches = Path(arguments.out).expanduser(), given_switches(arguments)
    _refuse_early(out, switches)
    files = find_images(arguments.images)[:SAMPLE_IMAGES]
    outputs = Outputs(out.parent, "export", [arguments.checkpoint, *files]).check([out])
    from detlight.inference.export.files import encode, open_file  # after the quick checks: torch takes seconds
    from detlight.inference.export.verification import compare, make_cases
    from detlight.inference.predictor import load

    switches["device"] = "cpu"
    predictor = load(arguments.checkpoint, fast=False, **switches)
    if predictor.detector.rpn is None:
        raise UserError("a model without an RPN (R-CNN, Fast R-CNN) cannot be exported: it needs selective search")
    images = [read_image(file, pixel_range=predictor.pixel_range) for file in files] or _samples(arguments.checkpoint)
    cases = make_cases(predictor, images)
    if not any(case.expected.valid.any() for case in cases):
        raise UserError("the checkpoint detects nothing to compare the file on; give --images that show its objects")

    print("Tracing the model, which takes a minute or two", file=sys.stderr)
    content = encode(predictor, out.suffix.lower())
    agreement = compare(open_file(content, out.suffix.lower()), cases)
    with outputs.writing(), write_atomically(out) as file:
        file.write(content)
    print(
        f"Wrote {out} ({len(content) / 1e6:.1f} MB). In {len(cases)} batches of 1 to 3 images of several sizes, "
        f"it gives {agreement.matched:,} of the checkpoint's {agreement.detections:,} detections, "
        f"within {agreement.largest_shift:.1g} pixels."
    )


def _refuse_early(out: Path, switches: dict[str, object]) -> None:
    if out.suffix.lower() not in PACKAGES:
        raise UserError(f"--out must end in .onnx or .pt2, not {out.name!r}")
    for name, reason in NOT_EXPORTED.items():
        if switches.get(name) not in (None, False, "float32", "cpu"):
            raise UserError(f"--{name} cannot be exported: {reason}")
    if missing := [name for name in PACKAGES[out.suffix.lower()] if not find_spec(name)]:
        raise UserError(f"ONNX export needs {', '.join(missing)}: run pip install '.[export]' in detlight's folder")


def _samples(checkpoint: str) -> list[np.ndarray]:
    """The validation images with the most objects if they are on this computer, or else generated ones."""
    from detlight.inference.datasets import validation_data
    from detlight.models.checkpoints import read_checkpoint

    sources, folder = validation_data(read_checkpoint(checkpoint))
    try:
        if not sources:
            raise UserError("the checkpoint names none")
        if any(
            name in source and not downloads.is_cached(name) for source in listed(sources) for name in downloads.NAMES
        ):
            raise UserError("they would have to be downloaded")
        data = read_data(sources, folder)
    except UserError as error:
        print(f"Comparing on generated images instead of validation images: {error}", file=sys.stderr)
        data = read_data(GENERATED)
    return [load_image(data, index) for index in np.argsort(-np.diff(data.offsets))[:SAMPLE_IMAGES].tolist()]


if __name__ == "__main__":
    logging.getLogger("torch").setLevel(logging.ERROR)  # its notes are for those who write exporters
    warnings.filterwarnings("ignore", module="torch|onnx|copyreg")
    run(main)
