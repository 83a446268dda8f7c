"""Detect objects in images, and draw them.

  python -m detlight.predict --checkpoint runs/demo/checkpoints/best.ckpt photos/ more.jpg --out found

Writes detections.json, as COCO results that also name the file and the class, and a picture of each image.
"""

import argparse
import json
import os
import signal
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from detlight.command import command_parser, run
from detlight.data.images import find_images, read_image
from detlight.data.pixels import PixelRange
from detlight.errors import UserError
from detlight.inference.switches import add_switches, given_switches
from detlight.metrics.thresholds import DEFAULT_THRESHOLD
from detlight.storage import Outputs, free_path, write_text

if TYPE_CHECKING:
    from detlight.inference.predictor import Prediction

DETECTIONS, UNFINISHED, PICTURES = "detections.json", "unfinished.json", "pictures"
LONGEST_NAME = 255  # bytes

Results = dict[Path, list[dict[str, Any]]]  # each image's entries in the file


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = command_parser("predict", __doc__)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files, or folders of them")
    parser.add_argument("--checkpoint", required=True, metavar="FILE")
    parser.add_argument("--out", metavar="DIR", help="default: a new predictions* in this folder")
    parser.add_argument(
        "--draw_score", type=float, metavar="X", help="least score drawn (default: the threshold with the best F1)"
    )
    parser.add_argument("--pictures", action=argparse.BooleanOptionalAction, default=True)
    add_switches(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    out = free_path("predictions") if arguments.out is None else Path(arguments.out).expanduser()
    files = _find_inputs(arguments.images, out)
    names = dict(zip(files, _short_names(files), strict=True))
    pictures = {file: out / PICTURES / _picture_name(name) for file, name in names.items() if arguments.pictures}
    outputs = Outputs(out, "predict", [arguments.checkpoint, *files])
    outputs.check([out / DETECTIONS, out / UNFINISHED, *pictures.values()])
    _refuse_other_images(out / DETECTIONS, files)
    from detlight.inference.predictor import load  # after the quick checks: torch takes seconds

    predictor = load(arguments.checkpoint, **given_switches(arguments))
    out.mkdir(parents=True, exist_ok=True)
    results: Results = {}

    def detect(file: Path, image: np.ndarray) -> None:
        results[file] = list(_results(predictor(image), names[file], file, predictor.category_ids))

    try:
        failures = _for_each_image(files, detect, "Detecting", predictor.pixel_range)
        rows = _save(outputs, results, finished=True)
    except BaseException:
        if results:
            _save(outputs, results, finished=False)
            print(f"Stopped after {len(results):,} of {len(files):,} images: see {out / UNFINISHED}", file=sys.stderr)
        raise
    skipped = f"; {failures:,} could not be read" if failures else ""
    print(f"{len(rows):,} detections in {len(results):,} images are in {out}{skipped}", flush=True)

    if arguments.pictures:
        choices = arguments.draw_score, predictor.best_threshold, DEFAULT_THRESHOLD
        least = next(value for value in choices if value is not None)
        with outputs.writing():
            failures += _for_each_image(
                results,
                lambda file, image: _draw(pictures[file], image, results[file], least),
                "Drawing",
                predictor.pixel_range,
            )
        if rows and (best := max(row["score"] for row in rows)) < least:
            print(f"No box is drawn, since the best score is {best:.2f}: train longer, or lower --draw_score")
        else:
            print(f"The pictures show the detections that score {least:.3g} or more")
    return 2 if failures else 0


def _find_inputs(paths: Sequence[str], out: Path) -> list[Path]:
    """The images, without an earlier attempt's pictures if `out` lies in one of the folders."""
    pictures = (out / PICTURES).resolve()
    files = find_images(paths)
    if any(Path(path).expanduser().resolve().is_relative_to(pictures) for path in paths):
        return files
    return [file for file in files if not file.resolve().is_relative_to(pictures)] or files


def _refuse_other_images(earlier: Path, files: Iterable[Path]) -> None:
    """Running again replaces a result, but must not drop the detections of images that it does not visit."""
    if earlier.exists():
        covered = {file.resolve() for file in files}
        for file in {row["file"] for row in json.loads(earlier.read_bytes())}:
            if Path(file).resolve() not in covered:
                raise UserError(f"--out would overwrite {earlier}, which also covers {file}; choose another --out")


def _for_each_image(
    files: Collection[Path], work: Callable[[Path, np.ndarray], None], task: str, pixel_range: PixelRange | None
) -> int:
    """Returns how many failed. One damaged file must not cost the results of the others."""
    failures = 0
    for file in tqdm(files, task, unit="image", leave=False, disable=None):
        try:
            work(file, read_image(file, pixel_range=pixel_range))
        except (UserError, OSError) as error:
            tqdm.write(f"error: {error}", file=sys.stderr)
            failures += 1
    return failures


def _save(outputs: Outputs, results: Results, finished: bool) -> list[dict[str, Any]]:
    """An unfinished result has another name and is not a list, so that no tool scores it as a whole one."""
    rows = [row for rows in results.values() for row in rows]
    content = rows if finished else {"finished": False, "files_done": list(map(str, results)), "detections": rows}
    with outputs.writing(clear=finished):  # an earlier result stays until the new one is whole
        write_text(outputs.folder / (DETECTIONS if finished else UNFINISHED), json.dumps(content))
    return rows


def _draw(path: Path, image: np.ndarray, rows: list[dict[str, Any]], least: float) -> None:
    from detlight.reports.drawing import draw_boxes, save_image

    shown = [row for row in rows if row["score"] >= least]
    boxes = [(x, y, x + width, y + height) for x, y, width, height in (row["bbox"] for row in shown)]
    names, scores = [row["category"] for row in shown], [row["score"] for row in shown]
    save_image(
        path, draw_boxes(image, boxes, names, scores, [row["sigmas"] for row in shown if "sigmas" in row] or None)
    )


def _picture_name(name: str) -> Path:
    path = Path(name if name.endswith(".jpg") else f"{name}.drawn.jpg")
    if len(encoded := os.fsencode(path.name)) <= LONGEST_NAME:
        return path
    return path.with_name(f"{path.name[:50]}.{zlib.crc32(encoded):08x}.jpg")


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
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's time limit keeps the detections too
    run(main)
