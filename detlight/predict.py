"""Detect objects in images, and draw them.

  python -m detlight.predict --checkpoint runs/demo/checkpoints/best.ckpt photos/ more.jpg --out found

Writes detections.json, as COCO results that also name the file and the class, and a picture of each image.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detlight.command import command_parser, run
from detlight.errors import UserError
from detlight.inference.switches import add_switches, given_switches
from detlight.storage import free_path, write_text

if TYPE_CHECKING:
    from detlight.inference.predictor import Prediction


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = command_parser("predict", __doc__)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files, or folders of them")
    parser.add_argument("--checkpoint", required=True, metavar="FILE")
    parser.add_argument("--out", metavar="DIR", help="default: a new predictions* in this folder")
    parser.add_argument("--draw_score", type=float, default=0.5, metavar="X", help="least score drawn (0.5)")
    parser.add_argument("--pictures", action=argparse.BooleanOptionalAction, default=True)
    add_switches(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    from tqdm import tqdm

    from detlight.data.images import find_images, read_image
    from detlight.reports.drawing import draw_boxes, save_image

    files, out = find_images(arguments.images), _output_folder(arguments.out)
    from detlight.inference.predictor import load  # after the quick checks: torch takes seconds

    predictor = load(arguments.checkpoint, **given_switches(arguments))
    out.mkdir(parents=True, exist_ok=True)
    results: list[dict[str, Any]] = []
    unreadable = 0
    names = tqdm(_short_names(files), unit="image", leave=False, disable=None)
    for file, name in zip(files, names, strict=True):
        try:
            image = read_image(file)
        except (UserError, OSError) as error:  # one damaged file must not cost the results of the others
            tqdm.write(f"error: {error}", file=sys.stderr)
            unreadable += 1
            continue
        found = predictor(image)
        results += _results(found, name, file, predictor.category_ids)
        if arguments.pictures:
            shown = int((found.scores >= arguments.draw_score).sum())
            sigmas = None if found.sigmas is None else found.sigmas[:shown].numpy()
            drawn = draw_boxes(
                image, found.boxes[:shown].numpy(), found.names[:shown], found.scores[:shown].numpy(), sigmas
            )
            save_image(out / "pictures" / (name if name.endswith(".jpg") else f"{name}.drawn.jpg"), drawn)
    write_text(out / "detections.json", json.dumps(results))
    skipped = f"; {unreadable:,} could not be read" if unreadable else ""
    print(f"{len(results):,} detections in {len(files) - unreadable:,} images are in {out}{skipped}")
    if arguments.pictures and results and (best := max(row["score"] for row in results)) < arguments.draw_score:
        print(f"No box is drawn, since the best score is {best:.2f}: train longer, or lower --draw_score")
    return 2 if unreadable else 0


def _output_folder(given: str | None) -> Path:
    if given is None:
        return free_path("predictions")
    out = Path(given).expanduser()
    if taken := [path for path in (out / "detections.json", out / "pictures") if path.exists()]:
        raise UserError(f"--out would overwrite {taken[0]}; remove it, or choose another folder")
    return out


def _short_names(files: list[Path]) -> list[str]:
    """Paths below the folder that all the files share, so that equal names in two folders stay apart."""
    paths = [Path(os.path.normpath(file.absolute())) for file in files]
    root = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(root).as_posix() for path in paths]


def _results(found: "Prediction", name: str, file: Path, category_ids: Sequence[int | str]) -> Iterator[dict[str, Any]]:
    for row, (x1, y1, x2, y2) in enumerate(found.boxes.tolist()):
        yield {
            "image_id": name,
            "file": str(file),
            "category_id": category_ids[int(found.labels[row]) - 1],
            "category": found.names[row],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": float(found.scores[row]),
            **({} if found.sigmas is None else {"sigmas": found.sigmas[row].tolist()}),
        }


if __name__ == "__main__":
    run(main)
