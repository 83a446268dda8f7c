"""Files of detections: COCO results, and the VOC devkit's one text file a class."""

import json
import re
import sys
import zlib
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import msgspec
import numpy as np

from detlight.annotations import Annotations, DetectionTable
from detlight.data.files import read_json, read_text, visible_files
from detlight.data.formats.draft import class_name
from detlight.data.formats.references import Id, Place, class_indices, image_indices
from detlight.errors import UserError, did_you_mean
from detlight.storage import write_atomically, write_text

DEVKIT_PREFIX = "comp4_det_test_"
DEVKIT_ORIGIN = np.array([1, 1, 0, 0])  # its boxes count pixels from 1 and include the last
DEVKIT_PREFIXES = re.compile(r"^comp\d[-\w]*?_det_[a-z]+_")
LONGEST_CLASS = 200  # bytes in a file's name, which may have 255
EXPECTED = "COCO results, a list of {image_id, category_id, bbox, score}"


class _Written(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    score: float
    sigmas: tuple[float, float, float, float] | None = None


class _Result(msgspec.Struct, gc=False):
    bbox: tuple[float, float, float, float]
    score: float
    image_id: Id = ""
    category_id: Id = ""
    sigmas: tuple[float, float, float, float] | None = None
    category: str | None = None  # `predict` adds the class's name and the file, since it knows no ids of the test data
    file: Any = None
    category_name: Any = None  # other tools' words for them
    file_name: Any = None
    filename: Any = None


class _Named(msgspec.Struct, gc=False):
    id: Id
    name: Any = None
    file_name: Any = None


class _DataSet(msgspec.Struct):
    """Some tools write results as a whole data set, whose annotations have scores."""

    annotations: list[_Result]
    images: list[_Named] = []
    categories: list[_Named] = []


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
    rows = map(
        _Written,
        annotations.image_ids[table.image_indices].tolist(),
        [annotations.category_ids[index] for index in table.class_indices.tolist()],
        np.hstack([table.boxes[:, :2], table.boxes[:, 2:] - table.boxes[:, :2]]).tolist(),
        table.scores.tolist(),
        [None] * len(table.scores) if table.sigmas is None else table.sigmas.tolist(),
    )
    results = list(rows)
    try:
        content = msgspec.json.encode(results)
    except UnicodeEncodeError:  # an id is the name of a file that is not in UTF-8
        content = json.dumps(msgspec.to_builtins(results)).encode()
    with write_atomically(path) as file:
        file.write(content)


def write_voc_results(folder: str | Path, table: DetectionTable, annotations: Annotations) -> None:
    """One `comp4_det_test_CLASS.txt` a class, with lines of `image score xmin ymin xmax ymax`."""
    numbers = np.column_stack([table.scores, table.boxes + DEVKIT_ORIGIN])
    ids, alike = _devkit_ids(annotations), Counter(name.casefold() for name in annotations.classes)
    for index, name in enumerate(annotations.classes):
        rows = table.class_indices == index
        lines = zip(table.image_indices[rows].tolist(), numbers[rows].tolist(), strict=True)
        text = "".join(f"{ids[image]} {' '.join(map(repr, values))}\n" for image, values in lines)
        is_plain = alike[name.casefold()] == 1 and len(_escaped(name).encode()) <= LONGEST_CLASS
        write_text(Path(folder) / f"{DEVKIT_PREFIX}{_escaped(name) if is_plain else _marked(name)}.txt", text)


def _read_coco(path: Path, annotations: Annotations) -> DetectionTable:
    content = read_json(path, list[_Result] | _DataSet, EXPECTED)
    results = content if isinstance(content, list) else _with_names(content)

    def place(row: int) -> str:
        return f"{path}, entry {row + 1}"

    def rows_of_four(field: str) -> np.ndarray:
        values = chain.from_iterable(getattr(result, field) for result in results)
        return np.fromiter(values, np.float64, 4 * len(results)).reshape(-1, 4)

    has_sigmas = np.array([result.sigmas is not None for result in results], bool)
    if has_sigmas.any():
        _refuse(~has_sigmas, place, "it has no sigmas, though others have")
    given = rows_of_four("bbox")
    files = [_text(result.file or result.file_name or result.filename) for result in results]
    # Other tools' names may be placeholders, so they count only if the ground truth has some of them.
    are_names = any(_text(result.category_name) in annotations.classes for result in results if result.category_name)
    names = [result.category or (_text(result.category_name) if are_names else None) for result in results]
    table = DetectionTable(
        image_indices([result.image_id for result in results], files, annotations, place),
        class_indices([result.category_id for result in results], names, annotations, place),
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


def _with_names(content: _DataSet) -> list[_Result]:
    files = {image.id: image.file_name for image in content.images}
    names = {category.id: category.name for category in content.categories}
    for result in content.annotations:
        result.file_name = files.get(result.image_id, result.file_name)
        result.category_name = names.get(result.category_id, result.category_name)
    return content.annotations


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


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
    ids = dict(zip(_devkit_ids(annotations), annotations.image_ids.tolist(), strict=True))
    indices = image_indices([ids.get(image, image) for image in images], [None] * len(images), annotations, place)
    table = DetectionTable(indices, np.array(classes, np.int32), values[:, 1:] - DEVKIT_ORIGIN, values[:, 0])
    _check(table, annotations, folder, place, "xmin ymin xmax ymax")
    return table


def _class_files(folder: Path, annotations: Annotations) -> dict[int, Path]:
    """Each class's file, named CLASS.txt or ANYTHING_CLASS.txt."""
    found = visible_files(folder, (".txt",), recursive=False)
    known = {class_name(unquote(_marked(name))): index for index, name in enumerate(annotations.classes)}
    known |= {name: index for index, name in enumerate(annotations.classes)}
    stems = {file: class_name(unquote(file.stem)) for file in found}
    # The devkit's own prefix is known whole, which tells comp4_det_test_tube from the class `test_tube`.
    names = {file: DEVKIT_PREFIXES.sub("", stem) for file, stem in stems.items()}
    is_standard = any(names[file] in known for file in found if names[file] != stems[file])
    files: dict[int, Path] = {}
    others = []
    for file, name in names.items():
        if not (is_standard and name != stems[file]):
            name = max((name for name in known if f"_{stems[file]}".endswith(f"_{name}")), key=len, default="")
        if name not in known:
            others.append(file.name)
        elif (first := files.setdefault(known[name], file)) != file:
            raise UserError(f"{folder}: both {first.name} and {file.name} are for the class {name!r}")
    if not files:
        raise UserError(f"{folder} has no devkit file, named like {DEVKIT_PREFIX}CLASS.txt, for any class of the data")
    missing = [annotations.classes[index] for index in np.unique(annotations.class_indices) if index not in files]
    if missing and others:
        hint = did_you_mean(f"{DEVKIT_PREFIX}{missing[0]}.txt", others)
        raise UserError(f"{folder}: no file is for the class {missing[0]!r}, and {others[0]} is for no class.{hint}")
    if missing:
        print(f"{folder} has no file, and so no detections, for {', '.join(map(repr, missing))}", file=sys.stderr)
    if others:
        print(f"{folder}: the ground truth has no class for {', '.join(map(repr, others))}", file=sys.stderr)
    return files


def _escaped(name: str) -> str:
    return re.sub(r"[^\w .-]", lambda found: _quoted(found[0]), name)


def _marked(name: str) -> str:
    """Short enough for any file system, and distinct where one ignores case."""
    return f"{_escaped(name[:16])}~{zlib.crc32(_quoted(name).encode()):08x}"


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="surrogatepass")


def _devkit_ids(annotations: Annotations) -> list[str]:
    """The image ids as text. If any would not survive as the start of a line, all are escaped as in a URL."""
    ids = list(map(str, annotations.image_ids.tolist()))
    is_plain = all(text and text.isprintable() and text == text.strip() for text in ids)
    return ids if is_plain else [_quoted(text) or "%" for text in ids]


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
