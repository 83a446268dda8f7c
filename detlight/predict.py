"""Detect objects in images, and draw them.

  python -m detlight.predict --checkpoint runs/demo/checkpoints/best.ckpt photos/ more.jpg --out found
  python -m detlight.predict --checkpoint best.ckpt photos/ --format coco --out to_label

Writes detections.json, as COCO results that also name the file and the class, and a picture of each image.
With --format it writes a model-labelled data set instead, for a labelling tool to import.
"""

import argparse
import json
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from detlight.command import command_parser, run
from detlight.data.files import visible_files
from detlight.data.formats.writers import LAYOUTS, Label
from detlight.data.images import find_images, read_image
from detlight.errors import UserError
from detlight.inference.pictures import Pictures, picture_name
from detlight.inference.prelabels import Prelabels
from detlight.inference.switches import add_switches, given_switches
from detlight.metrics.thresholds import DEFAULT_THRESHOLD
from detlight.storage import Outputs, free_path, write_text

if TYPE_CHECKING:
    from detlight.inference.predictor import Prediction, Predictor

DETECTIONS, UNFINISHED, PICTURES = "detections.json", "unfinished.json", "pictures"

Results = dict[Path, list[dict[str, Any]]]  # each image's entries in the file


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = command_parser("predict", __doc__)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files, or folders of them")
    parser.add_argument("--checkpoint", required=True, metavar="FILE")
    parser.add_argument("--out", metavar="DIR", help="default: a new predictions* in this folder")
    parser.add_argument("--format", choices=LAYOUTS, help="write a data set with the detections as its labels")
    parser.add_argument(
        "--draw_score",
        "--label_score",
        type=float,
        metavar="X",
        help="least score that is drawn, or becomes a label (default: the threshold with the best F1)",
    )
    parser.add_argument("--pictures", action=argparse.BooleanOptionalAction, help="default: unless there is --format")
    add_switches(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    out = free_path("predictions") if arguments.out is None else Path(arguments.out).expanduser()
    files = _find_inputs(arguments.images, out if arguments.format else out / PICTURES)
    names = dict(zip(files, _short_names(files), strict=True))
    draws = not arguments.format if arguments.pictures is None else arguments.pictures
    picture_paths = {file: out / PICTURES / picture_name(name) for file, name in names.items() if draws}
    labels = Prelabels(out, arguments.format, names) if arguments.format else None
    paths = [*(labels.paths() if labels else [out / DETECTIONS]), out / UNFINISHED, *picture_paths.values()]
    outputs = Outputs(out, "predict-labels" if labels else "predict", [arguments.checkpoint, *files]).check(paths)
    _refuse_other_files(out, paths) if labels else _refuse_other_images(out / DETECTIONS, files)
    from detlight.inference.predictor import load  # after the quick checks: torch takes seconds

    predictor = load(arguments.checkpoint, **given_switches(arguments))
    least = next(
        each for each in (arguments.draw_score, predictor.best_threshold, DEFAULT_THRESHOLD) if each is not None
    )
    out.mkdir(parents=True, exist_ok=True)
    results: Results = {}
    is_saved = False
    try:
        with Pictures(out, least) as pictures:
            for file, image, found in _detect(predictor, files):
                results[file] = list(_results(found, names[file], file, predictor.category_ids))
                if draws:
                    pictures.draw(picture_paths[file], image, found)
                if labels:
                    rows = map(Label, (found.labels - 1).tolist(), found.boxes.tolist(), found.scores.tolist())
                    labels.add(file, image.shape, (label for label in rows if label.score >= least))
            if not results:
                return 2
            with outputs.writing(clear=True):  # an earlier result stays until the new one is whole
                if labels:
                    count = labels.write(predictor.classes, least, predictor.pixel_range)
                    saved = f"A model-labelled data set with {count:,} boxes in {len(results):,} images is in {out}"
                else:
                    write_text(out / DETECTIONS, json.dumps(_rows(results)))
                    saved = f"{len(_rows(results)):,} detections in {len(results):,} images are in {out}"
                is_saved, failures = True, len(files) - len(results)
                print(saved + (f"; {failures:,} could not be read" if failures else ""), flush=True)
                failures += pictures.publish()
    finally:
        if results and not is_saved:
            _save_unfinished(outputs, results, len(files))
    if draws or labels:
        _explain_threshold(results, least, "labelled" if labels else "drawn")
    _note_cap(results, predictor, least)
    return 2 if failures else 0


def _find_inputs(paths: Sequence[str], written: Path) -> list[Path]:
    """The images, without those that an earlier attempt wrote if `written` lies in one of the folders."""
    files, written = find_images(paths), written.resolve()
    if any(Path(path).expanduser().resolve().is_relative_to(written) for path in paths):
        return files
    return [file for file in files if not file.resolve().is_relative_to(written)] or files


def _refuse_other_images(earlier: Path, files: Iterable[Path]) -> None:
    """Running again replaces a result, but must not drop the detections of images that it does not visit."""
    if earlier.exists():
        covered = {file.resolve() for file in files}
        for file in {row["file"] for row in json.loads(earlier.read_bytes())}:
            if Path(file).resolve() not in covered:
                raise UserError(f"--out would overwrite {earlier}, which also covers {file}; choose another --out")


def _refuse_other_files(out: Path, paths: Iterable[Path]) -> None:
    """A labelling tool imports the whole folder, so nothing else may lie in it."""
    if out.is_dir() and (others := set(visible_files(out, ("",))).difference(paths)):
        raise UserError(f"a data set needs a folder of its own, and {out} holds {min(others)}; choose another --out")


def _detect(predictor: "Predictor", files: Sequence[Path]) -> Iterator[tuple[Path, np.ndarray, "Prediction"]]:
    """Each readable image with its detections. One damaged file must not cost the results of the others."""
    from detlight.inference.predictor import in_groups

    read: list[Path] = []

    def images() -> Iterator[np.ndarray]:
        for file in files:
            try:
                image = read_image(file, pixel_range=predictor.pixel_range)
            except (UserError, OSError) as error:
                tqdm.write(f"error: {error}", file=sys.stderr)
            else:
                read.append(file)
                yield image

    groups, done = in_groups(images()), 0
    with ThreadPoolExecutor(1) as thread, tqdm(None, "Detecting", len(files), False, unit="image", disable=None) as bar:
        coming: Any = thread.submit(next, groups, [])
        while group := coming.result():
            coming = thread.submit(next, groups, [])  # decoded while the model works
            for image, found in zip(group, predictor.stream(group), strict=True):
                yield read[done], image, found
                done += 1
                bar.update()


def _rows(results: Results) -> list[dict[str, Any]]:
    return [row for rows in results.values() for row in rows]


def _save_unfinished(outputs: Outputs, results: Results, total: int) -> None:
    """It has another name and is not a list, so that no tool scores it as a whole result."""
    content = {"finished": False, "files_done": list(map(str, results)), "detections": _rows(results)}
    with outputs.writing():
        write_text(outputs.folder / UNFINISHED, json.dumps(content))
    print(f"Stopped after {len(results):,} of {total:,} images: see {outputs.folder / UNFINISHED}", file=sys.stderr)


def _explain_threshold(results: Results, least: float, use: str) -> None:
    if (best := max((row["score"] for row in _rows(results)), default=least)) < least:
        flag = "--draw_score" if use == "drawn" else "--label_score"
        print(f"No box is {use}, since the best score is {best:.2f}: train longer, or lower {flag}")
    else:
        print(f"The detections that score {least:.3g} or more are {use}")


def _note_cap(results: Results, predictor: "Predictor", least: float) -> None:
    cap = predictor.detector.postprocess.max_detections
    if full := sum(len(rows) == cap and rows[-1]["score"] >= least for rows in results.values()):
        print(
            f"{full:,} images may have more than {cap} objects: raise --max_detections, or try --tile", file=sys.stderr
        )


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
