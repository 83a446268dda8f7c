"""Files of detections: COCO results, and the VOC devkit's one text file a class."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec
import numpy as np

from detlight.annotations import Annotations, DetectionTable
from detlight.data.files import read_json, read_text, visible_files
from detlight.data.formats.draft import class_name
from detlight.errors import UserError, did_you_mean
from detlight.storage import write_atomically, write_text

DEVKIT_PREFIX = "comp4_det_test_"
DEVKIT_ORIGIN = np.array([1, 1, 0, 0])  # its boxes count pixels from 1 and include the last

Id = int | float | str
Place = Callable[[int], str]  # names a detection in a message: its file, and its entry or line


class _Result(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    score: float
    sigmas: tuple[float, float, float, float] | None = None
    category: str | None = None  # `predict` adds the name, since its ids are those of the training data


def read_detections(path: str | Path, annotations: Annotations) -> DetectionTable:
    """Read a COCO results file, or a folder of devkit files, as detections on `annotations`."""
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"there is no file or folder of detections at {path}")
    if (path / "detections.json").is_file():  # the folder of a run or of `predict`
        return _read_coco(path / "detections.json", annotations)
    if path.is_dir():
        return _read_devkit(path, annotations)
    if path.suffix.lower() == ".txt":
        raise UserError(f"{path}: for devkit files, give the folder that holds one for each class")
    return _read_coco(path, annotations)


def write_coco_results(path: str | Path, table: DetectionTable, annotations: Annotations) -> None:
    """Under the user's own ids, and unrounded, so that the file scores as the table does."""
    results = map(
        _Result,
        annotations.image_ids[table.image_indices].tolist(),
        [annotations.category_ids[index] for index in table.class_indices.tolist()],
        np.hstack([table.boxes[:, :2], table.boxes[:, 2:] - table.boxes[:, :2]]).tolist(),
        table.scores.tolist(),
        [None] * len(table.scores) if table.sigmas is None else table.sigmas.tolist(),
    )
    with write_atomically(path) as file:
        file.write(msgspec.json.encode(list(results)))


def write_voc_results(folder: str | Path, table: DetectionTable, annotations: Annotations) -> None:
    """One `comp4_det_test_CLASS.txt` a class, with lines of `image score xmin ymin xmax ymax`."""
    numbers = np.column_stack([table.scores, table.boxes + DEVKIT_ORIGIN])
    for index, name in enumerate(annotations.classes):
        rows = table.class_indices == index
        lines = zip(annotations.image_ids[table.image_indices[rows]].tolist(), numbers[rows].tolist(), strict=True)
        text = "".join(f"{image} {' '.join(map(repr, values))}\n" for image, values in lines)
        safe_name = re.sub(r"[^\w .-]", lambda found: quote(found[0], safe=""), name)
        write_text(Path(folder) / f"{DEVKIT_PREFIX}{safe_name}.txt", text)


def _read_coco(path: Path, annotations: Annotations) -> DetectionTable:
    results = read_json(path, list[_Result], "COCO results, a list of {image_id, category_id, bbox, score}")

    def place(row: int) -> str:
        return f"{path}, entry {row + 1}"

    def rows_of_four(field: str) -> np.ndarray:
        values = chain.from_iterable(getattr(result, field) for result in results)
        return np.fromiter(values, np.float64, 4 * len(results)).reshape(-1, 4)

    has_sigmas = np.array([result.sigmas is not None for result in results], bool)
    if has_sigmas.any():
        _refuse(~has_sigmas, place, "it has no sigmas, though others have")
    given = rows_of_four("bbox")
    categories = [result.category or result.category_id for result in results]
    table = DetectionTable(
        _find_images([result.image_id for result in results], annotations, place),
        _find_classes(categories, annotations, place),
        np.hstack([given[:, :2], given[:, :2] + given[:, 2:]]),
        np.array([result.score for result in results], np.float64),
        rows_of_four("sigmas") if has_sigmas.any() else None,
    )
    _check(table, annotations, path, place, "[x, y, width, height]")
    sizes = annotations.sizes[table.image_indices, ::-1]
    as_corners = (given[:, 2:] >= given[:, :2]).all()
    if as_corners and _leaves(table.boxes, sizes).sum() > 0.2 * len(given) >= _leaves(given, sizes).sum():
        raise UserError(f"{path}: the boxes look like corners [x1, y1, x2, y2]; COCO's are [x, y, width, height]")
    kept = table.class_indices >= 0
    return replace(table, **{name: column[kept] for name, column in vars(table).items() if column is not None})


def _read_devkit(folder: Path, annotations: Annotations) -> DetectionTable:
    files = _class_files(folder, annotations)
    images, numbers, classes, line_numbers = [], [], [], []
    for index, file in files.items():
        for line_number, line in enumerate(read_text(file).splitlines(), 1):
            if fields := line.strip().rsplit(maxsplit=5):  # an image's name may hold spaces
                try:
                    image, score, x1, y1, x2, y2 = fields
                    numbers.append((float(score), float(x1), float(y1), float(x2), float(y2)))
                except ValueError as error:
                    expected = "image score xmin ymin xmax ymax"
                    raise UserError(f"{file}, line {line_number}: expected '{expected}', got {line[:80]!r}") from error
                images.append(image)
                classes.append(index)
                line_numbers.append(line_number)

    def place(row: int) -> str:
        return f"{files[classes[row]]}, line {line_numbers[row]}"

    values = np.array(numbers, np.float64).reshape(-1, 5)
    image_indices = _find_images(images, annotations, place)
    table = DetectionTable(image_indices, np.array(classes, np.int32), values[:, 1:] - DEVKIT_ORIGIN, values[:, 0])
    _check(table, annotations, folder, place, "xmin ymin xmax ymax")
    return table


def _class_files(folder: Path, annotations: Annotations) -> dict[int, Path]:
    """Each class's file, named CLASS.txt or ANYTHING_CLASS.txt."""
    files: dict[int, Path] = {}
    others = []
    for file in visible_files(folder, (".txt",), recursive=False):
        stem = class_name(unquote(file.stem))
        names = [name for name in annotations.classes if f"_{stem}".endswith(f"_{name}")]
        if not names:
            others.append(file.name)
        elif (first := files.setdefault(annotations.classes.index(max(names, key=len)), file)) != file:
            raise UserError(f"{folder}: both {first.name} and {file.name} are for the class {max(names, key=len)!r}")
    if not files:
        raise UserError(f"{folder} has no devkit file, named like {DEVKIT_PREFIX}CLASS.txt, for any class of the truth")
    missing = [annotations.classes[index] for index in np.unique(annotations.class_indices) if index not in files]
    if missing and others:
        hint = did_you_mean(f"{DEVKIT_PREFIX}{missing[0]}.txt", others)
        raise UserError(f"{folder}: no file is for the class {missing[0]!r}, and {others[0]} is for no class.{hint}")
    if missing:
        print(f"{folder} has no file, and so no detections, for {', '.join(map(repr, missing))}", file=sys.stderr)
    if others:
        print(f"{folder}: the truth has no class for {', '.join(map(repr, others))}", file=sys.stderr)
    return files


def _find_images(ids: Sequence[Id], annotations: Annotations, place: Place) -> np.ndarray:
    known = annotations.image_ids.tolist()
    indices = _look_up(ids, {value: index for index, value in enumerate(known)})
    rows = np.flatnonzero(indices < 0).tolist()
    by_file = _path_endings(annotations.files.tolist()) if rows else {}  # `predict` knows images by their files
    for row in rows:
        indices[row] = by_file.get(str(ids[row]).replace("\\", "/"), -1)
        if indices[row] < 0:
            raise UserError(f"{place(row)}: image {ids[row]!r} {_not_among(known)}; are these for another split?")
    return indices


def _path_endings(files: Sequence[str]) -> dict[str, int]:
    """The index of `a/b.jpg` under that path and under `b.jpg`, or -1 where several files end alike."""
    endings: dict[str, int] = {}
    for index, file in enumerate(files):
        parts = file.replace("\\", "/").split("/")
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            endings[ending] = -1 if ending in endings else index
    return endings


def _find_classes(ids: Sequence[Id], annotations: Annotations, place: Place) -> np.ndarray:
    """By id or by name; -1 for a class that the model knows and the truth lacks, which has no part in any AP."""
    known: dict[Id, int] = {name: index for index, name in enumerate(annotations.classes)}
    known |= {alias: known[name] for alias, name in annotations.category_aliases.items()}
    known |= {value: index for index, value in enumerate(annotations.category_ids)}
    indices = _look_up(ids, known).astype(np.int32)
    rows = np.flatnonzero(indices < 0).tolist()
    if unknown := {ids[row] for row in rows}:
        # Such classes go by name or take later ids. Shifted or misspelt ids would leave a class undetected.
        last = max((value for value in known if isinstance(value, int)), default=None)
        further = all(isinstance(value, str) or (last is not None and value > last) for value in unknown)
        if not (further and np.isin(annotations.class_indices, indices).all()):
            problem = f"category {ids[rows[0]]!r} {_not_among(annotations.category_ids)}"
            raise UserError(f"{place(rows[0])}: {problem}; give the truth's ids or class names, not a model's labels")
        print(f"{len(rows):,} detections are of categories that the truth lacks: {unknown}", file=sys.stderr)
    return indices


def _look_up(ids: Sequence[Id], known: dict[Id, int]) -> np.ndarray:
    """Each id's index, or -1. 42, 42.0, "42" and "000042" are one id, unless the truth has several of them."""
    if others := set(ids) - known.keys():
        loose: dict[str, int] = {}
        for value, index in known.items():
            loose[_plain(value)] = index if loose.get(_plain(value), index) == index else -1
        known = known | {value: loose.get(_plain(value), -1) for value in others}
    return np.fromiter(map(known.__getitem__, ids), np.int64, len(ids))


def _not_among(known: Sequence[Id]) -> str:
    return f"is not in the truth, which has {', '.join(map(repr, known[:5]))}{', ...' * (len(known) > 5)}"


def _plain(value: Id) -> str:
    return re.sub(r"^0*(\d+)(\.0*)?$", r"\1", class_name(str(value)))


def _check(table: DetectionTable, annotations: Annotations, path: Path, place: Place, layout: str) -> None:
    numbers = np.column_stack([table.boxes, table.scores, *([] if table.sigmas is None else [table.sigmas])])
    _refuse(~np.isfinite(numbers).all(axis=1), place, "a number is not finite; did training diverge?")
    _refuse((table.boxes[:, 2:] < table.boxes[:, :2]).any(axis=1), place, f"the box has a negative side as {layout}")
    if table.sigmas is not None:
        _refuse((table.sigmas < 0).any(axis=1), place, "a sigma is negative; is it a log-variance?")
    if len(table.boxes) and table.boxes.max() <= 2 < annotations.boxes.max(initial=0) and table.boxes.max() > 0:
        raise UserError(f"{path}: the boxes look normalised to 0..1; they must be {layout} in pixels")


def _leaves(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whether each box reaches well past the right or the bottom of its image, where the size is known."""
    return ((boxes[:, 2:] > 1.1 * sizes) & (sizes > 0)).any(axis=1)


def _refuse(wrong: np.ndarray | np.bool_, place: Place, cause: str) -> None:
    if wrong.any():
        raise UserError(f"{place(int(wrong.argmax()))}: {cause}")
