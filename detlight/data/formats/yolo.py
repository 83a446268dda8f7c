"""YOLO's text files, from a folder of images or a list of them. An image without a file of labels is background.

A line is a class number, then a box's centre and size or a polygon's points, as shares of the upright image's sides.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from detlight.data.decoding import SUFFIXES
from detlight.data.files import read_text, visible_files
from detlight.data.formats.draft import Draft, Found, left_out
from detlight.data.formats.locating import fold, locate, missing_images, stem_of
from detlight.data.formats.records import Record, Shape, draft_of, polygon_shape
from detlight.data.formats.yolo_config import YoloConfig, find_below, labels_of, names_near
from detlight.data.images import images_in
from detlight.errors import UserError

LARGEST_SHARE = 2  # a box may leave its image, but past this the number is in another unit
PRECISION = 1e-6  # tools write six decimals
EXPECTED = "'class x y width height', or a class and a polygon's points"


def read_yolo_folder(folder: Path, config: YoloConfig | None, images: Path | None) -> Draft | None:
    """`folder` has the images, the labels, or a folder of each. None if no image has labels."""
    home = folder.absolute()
    pictures = _images_of(home)
    labels = next(filter(Path.is_dir, [home / "labels", Path(labels_of(str(pictures))), home]))
    if images:
        pictures = next(filter(Path.is_dir, [images / home.name, images / home.parent.name / home.name, images]))
    files, others = images_in(pictures) if pictures.is_dir() else ([], [])
    paths = list(map(str, files))
    label_files = _label_files(paths, [path.removeprefix(f"{pictures}/") for path in paths], labels)
    if not any(label_files):
        return None
    used = set(label_files)
    unused = [file for file in visible_files(labels, (".txt",)) if str(file) not in used and _has_boxes(file)]
    repairs = Counter(left_out("label files without an image", unused))
    repairs.update(left_out("files in a format that is not read", others))
    return _read(folder, Found.read(paths, []), label_files, config, repairs)


def read_yolo_list(path: Path, lines: Sequence[str], config: YoloConfig | None, images: Path | None) -> Draft | None:
    """None if no listed image has labels."""
    home = path.absolute().parent
    listed = [line.strip('"').replace("\\", "/") for line in lines if not line.startswith("#")]
    names = list(dict.fromkeys(listed))
    paths = [os.path.normpath(os.path.join(home, name)) for name in names]  # noqa: PTH118 (quicker)
    paths = [file if os.path.isfile(file) and not images else "" for file in paths]  # noqa: PTH113
    problems = []
    if not all(paths):
        roots = [images] if images else [home, *([config.folder] if config else []), *home.parents[:2]]
        places = [root / below for root in roots for below in ("", f"images/{path.stem}", path.stem, "images")]
        located, searched = locate([(name,) for name in names], places, SUFFIXES)
        paths = [file or other or "" for file, other in zip(paths, located, strict=True)]
        problems = missing_images(paths, lambda index: f"{path}: {names[index]!r}", searched, images)
    label_files = _label_files(paths, names, home)
    if not any(label_files):
        return None
    repairs = Counter({"repeated lines of the split file, skipped": len(listed) - len(names)})
    return _read(path, Found.read(paths, problems), label_files, config, repairs, names)


def _images_of(folder: Path) -> Path:
    """The folder of images that belongs to a folder of labels, or that is inside a data set's."""
    for name in ("images", "Images", "JPEGImages"):
        swapped = Path(re.sub(r"(?i)^(.*/)labels(/|$)", rf"\g<1>{name}\2", str(folder)))
        if (folder / name).is_dir() and not visible_files(folder, SUFFIXES, recursive=False):
            return folder / name
        if swapped != folder and swapped.is_dir() and not visible_files(folder, SUFFIXES):
            return swapped
    return folder


def _label_files(paths: list[str], names: list[str], home: Path) -> list[str | None]:
    """Each image's file of labels. `names` are the images as listed, which tell where below `home` to look last."""
    groups = defaultdict(list)
    for index, (path, name) in enumerate(zip(paths, names, strict=True)):
        groups[path.rpartition("/")[0], name.rpartition("/")[0]].append(index)
    found: list[str | None] = [None] * len(paths)
    for (folder, listed), indices in groups.items():
        beside = [labels_of(folder), folder, f"{folder}/labels"] if folder else []
        below = [find_below(home, labels_of(listed)), find_below(home, listed)] if listed else [home]
        stems = [stem_of((paths[index] or names[index]).rpartition("/")[2]) for index in indices]
        # All from the one folder that has the most, so that a background image never takes a namesake's labels.
        choices = [_by_stem(Path(place), stems) for place in dict.fromkeys([*beside, *below]) if place]
        best = max(choices, key=lambda files: sum(map(bool, files)), default=[])
        for index, file in zip(indices, best, strict=False):
            found[index] = file
    return found


def _by_stem(folder: Path, stems: list[str]) -> list[str | None]:
    names = [name for name in os.listdir(folder) if name.lower().endswith(".txt")] if folder.is_dir() else []  # noqa: PTH208
    exact = {name[: -len(".txt")]: f"{folder}/{name}" for name in sorted(names)}
    loose = {fold(stem_of(stem)): exact[stem] for stem in exact.keys() - set(stems)}
    return [exact.get(stem) or loose.get(fold(stem)) for stem in stems]


def _has_boxes(file: Path) -> bool:
    with file.open("rb") as opened:
        return bool(re.match(rb"\W*\d+[\s,]+[\d.]", opened.read(64)))


def _read(
    source: Path,
    found: Found,
    label_files: list[str | None],
    config: YoloConfig | None,
    repairs: Counter[str],
    listed: list[str] | None = None,
) -> Draft:
    first = Path(next(filter(None, label_files))).parent
    names, has_keypoints = (config.names(), config.has_keypoints) if config else names_near(_near(first, source))
    paths = [path or (listed or found.paths)[index] for index, path in enumerate(found.paths)]
    ids, sizes = _image_ids(paths), found.upright_sizes.tolist()
    records, numbers = {}, set()
    for image_id, path, file, size in zip(ids, paths, label_files, sizes, strict=True):
        rows = _read_rows(file, names, has_keypoints) if file else []
        numbers |= {number for number, _ in rows}
        shapes = [_shape(names[number] if names else str(number), values, size) for number, values in rows if all(size)]
        records[image_id] = Record(file or path, (path,), tuple(size), shapes)
    repairs["images without a label file, taken as background"] = label_files.count(None)
    names = names or {number: str(number) for number in sorted(numbers)}
    classes: dict[str, int | str] = {}
    aliases: dict[int | str, str] = {key: name for key, name in names.items() if classes.setdefault(name, key) != key}
    draft = draft_of(source, records, [], repairs, classes)
    order = sorted(range(len(ids)), key=ids.__getitem__)
    found = Found([found.paths[index] for index in order], found.headers[order], found.problems)
    return replace(draft, annotations=replace(draft.annotations, category_aliases=aliases), found=found)


def _near(labels: Path, source: Path) -> list[Path]:
    """Where the class names may be: from the labels up to the data set's own folder."""
    upwards = [labels, *labels.parents]
    top = next((depth for depth, folder in enumerate(upwards[:4]) if folder.name.lower() == "labels"), -1)
    named = source.absolute() if source.is_dir() else source.absolute().parent
    return list(dict.fromkeys([*upwards[: top + 3], named]))


def _image_ids(paths: list[str]) -> list[str]:
    """Paths below the folder that all share; with the extension, or whole, only where two would be alike."""
    shared = len(os.path.commonprefix(paths).rpartition("/")[0])  # noqa: RUF071 (some may be missing, and relative)
    names = [path[shared:].lstrip("/") for path in paths]
    numbered = [f"{name}/{index}" for index, name in enumerate(names)]
    return next(ids for ids in (list(map(stem_of, names)), names, numbered) if len(set(ids)) == len(ids))


def _read_rows(file: str, names: Mapping[int, str] | None, has_keypoints: bool) -> list[tuple[int, list[float]]]:
    rows = []
    for line_number, line in enumerate(read_text(Path(file)).splitlines(), start=1):
        if not (text := line.partition("#")[0].strip()):
            continue
        where = f"{file}, line {line_number}"
        words = text.replace(";", " ").split()
        if "," in text:  # between the numbers, or for the decimal point
            words = [word.strip(",").replace(",", ".") for word in words] if len(words) > 1 else text.split(",")
        try:
            number, *values = map(float, words)
        except ValueError:
            raise UserError(f"{where}: expected {EXPECTED}, got {line[:80]!r}") from None
        is_tracked = len(values) == 5 and words[-1].isdecimal()  # CVAT adds the number of a track
        values = values[:4] if has_keypoints or is_tracked else values
        if len(values) < 4 or len(values) % 2:
            hint = "; is the last one a detector's confidence?" * (len(values) == 5)
            raise UserError(f"{where}: expected {EXPECTED}, got {len(values) + 1} numbers{hint}")
        if not all(abs(value) < LARGEST_SHARE for value in values):
            hint = ". For keypoints, data.yaml needs kpt_shape" * (len(values) > 4)
            raise UserError(f"{where}: coordinates must be shares of the image from 0 to 1, got {line[:80]!r}{hint}")
        if not (number in names if names else number >= 0 and number.is_integer()):
            known = f"one of the {len(names)} in the class names, from {min(names)}" if names else "a whole number"
            raise UserError(f"{where}: the class {words[0]} is not {known}")
        rows.append((int(number), values))
    return rows


def _shape(name: str, values: list[float], size: Sequence[int]) -> Shape:
    height, width = size
    if len(values) > 4:
        points = [_pixels(value, (width, height)[place % 2]) for place, value in enumerate(values)]
        return polygon_shape(name, np.reshape(points, (-1, 2)))
    x, y, across, down = values
    left, right = _pixels(x - across / 2, width), _pixels(x + across / 2, width)
    return Shape(name, (left, _pixels(y - down / 2, height), right, _pixels(y + down / 2, height)))


def _pixels(share: float, side: int) -> float:
    """A whole pixel comes back whole, so that the box scores as it does in a format with pixels."""
    whole = round(share * side)
    return whole if abs(share * side - whole) <= PRECISION * side else share * side
