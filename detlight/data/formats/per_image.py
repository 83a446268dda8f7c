"""Data with a file for each image, VOC's or labelme's, from a folder or a split file.

Images are known by the names of those files.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from detlight.data.decoding import SUFFIXES
from detlight.data.files import visible_files
from detlight.data.formats import labelme, voc
from detlight.data.formats.draft import Draft, left_out
from detlight.data.formats.locating import SAMPLE, Folder, stem_of
from detlight.data.formats.records import Record, draft_of
from detlight.errors import UserError

MAX_UNLABELLED = (10, 0.25)  # past both this count and this share, the files were probably lost
FOLDERS = ("Annotations", "annotations")

Lines = Sequence[tuple[int, str]]  # of a split file, with their numbers


class Format(NamedTuple):
    suffix: str
    file: str  # for messages
    read: Callable[[Path, Counter[str]], Record]
    origin: int


VOC = Format(".xml", "an XML file", voc.read_voc_record, voc.ORIGIN)
LABELME = Format(".json", "a JSON file", labelme.read_labelme_record, 0)


def read_folder(folder: Path, kind: Format, recursive: bool) -> Draft:
    files = visible_files(folder, (kind.suffix,), recursive)
    below = [] if recursive else [file for file in visible_files(folder, (kind.suffix,)) if file.parent != folder]
    repairs = Counter(left_out(f"{kind.suffix} files in subfolders", below, "; give each subfolder as data too"))
    by_id = {_image_id(file, folder): file for file in files}
    if kind is LABELME:  # a converter's output may lie among them, but a file that has an image is never passed over
        pictured = Folder(folder, SUFFIXES)
        others = [key for key, file in by_id.items() if not (pictured.find(f"{key}.jpg") or labelme.is_labelme(file))]
        repairs.update(left_out("JSON files that are not labelme's", [by_id.pop(key) for key in others]))
    return replace(_read(folder, folder, by_id, kind, repairs), label_file=kind.file)


def read_file(file: Path, kind: Format) -> Draft:
    return _read(file, file.parent, {file.stem: file}, kind, Counter())


def folder_beside(split_file: Path) -> Path:
    """Where the XML files are if a split file lies in `ImageSets/Main`, or anywhere near them."""
    return next(iter(_annotation_folders(split_file.absolute().parent)), split_file.absolute().parent)


def folders_elsewhere(split_file: Path, lines: Lines, images: Path | None) -> list[Path]:
    """Where the files may be if a split file lies outside the data set: near the images, or the paths that it lists."""
    listed = {os.path.dirname(line.strip('"').replace("\\", "/")) for _, line in lines}  # noqa: PTH120 (quicker)
    common = os.path.commonpath([os.path.normpath(split_file.absolute().parent / name) for name in listed or [""]])
    starts = [*([images] if images else []), Path(common)]
    return [folder for start in starts for folder in (*_annotation_folders(start), start)]


def holds_listed(folder: Path, kind: Format, lines: Lines) -> bool:
    annotated = Folder(folder, (kind.suffix,))
    return any(_file_of(line, annotated) for _, line in lines[:: max(1, len(lines) // SAMPLE)])


def read_split(path: Path, lines: Lines, folder: Path, kind: Format, images: Path | None) -> Draft:
    places = [*([images, images / "JPEGImages", images / "images"] if images else []), *_places(folder)]
    annotated, pictured = Folder(folder, (kind.suffix,)), [Folder(place, SUFFIXES) for place in places]
    files: dict[str, Path | None] = {}
    repairs: Counter[str] = Counter()
    lacking = f"no {kind.file.partition(' ')[2]} in {folder}"
    for number, line in lines:
        if line.startswith("#") and not annotated.find(line):
            continue
        if found := _file_of(line, annotated):
            image_id = _image_id(Path(found), folder)
        elif any(place.find(_name_in(line)) for place in pictured):
            image_id = stem_of(_name_in(line))
        else:
            raise UserError(
                f"{path}: line {number} lists {line[:80]!r}, which has {lacking}"
                + ("" if files or images else ". If the data set is elsewhere, name its folder with the images option")
            )
        repairs["repeated lines of the split file, skipped"] += image_id in files
        files[image_id] = Path(found) if found else None
    # Tools write no file for an image without objects.
    unlabelled = [image_id for image_id, file in files.items() if file is None]
    if len(unlabelled) > max(MAX_UNLABELLED[0], MAX_UNLABELLED[1] * len(files)):
        raise UserError(f"{path}: {len(unlabelled)} of {len(files)} images, such as {unlabelled[0]!r}, have {lacking}")
    repairs[f"images without {kind.file}, taken as empty"] = len(unlabelled)
    return _read(path, folder, files, kind, repairs)


def _annotation_folders(start: Path) -> list[Path]:
    return [parent / name for parent in (start, *start.parents[:2]) for name in FOLDERS if (parent / name).is_dir()]


def _name_in(line: str) -> str:
    """A class's own split file adds whether the class is in the image."""
    return re.sub(r"\s+(-1|0|1)$", "", line).strip('"')


def _file_of(line: str, annotated: Folder) -> str | None:
    name, suffix = _name_in(line), annotated.suffixes[0]
    found = map(annotated.find, (line + suffix, stem_of(name) + suffix, name))
    return next((file for file in found if file and file.lower().endswith(suffix)), None)


def _image_id(file: Path, folder: Path) -> str:
    return str(file)[len(str(folder / "_")) - 1 : -len(file.suffix)].replace(os.sep, "/")


def _places(folder: Path) -> list[Path]:
    folder = folder.absolute()
    beside = [folder.parent / name for name in ("JPEGImages", "images", "Images", "data")]
    inside = [folder / "JPEGImages", folder / "images"]
    return [folder, *inside, folder.parent / "images" / folder.name, *beside, folder.parent]


def _read(source: Path, folder: Path, files: Mapping[str, Path | None], kind: Format, repairs: Counter[str]) -> Draft:
    records = {}
    for image_id, file in sorted(files.items()):
        record = kind.read(file, repairs) if file else Record(f"{source}: {image_id!r}", ("",))
        records[image_id] = record._replace(names=_image_names(image_id, record.names[0]))
    return replace(draft_of(source, records, _places(folder), repairs), origin=kind.origin)


def _image_names(image_id: str, filename: str) -> tuple[str, ...]:
    """The file's own name comes first, since the name inside it stays behind when files are renamed."""
    extension = filename[len(stem_of(filename)) :]
    return (image_id if image_id.lower().endswith(SUFFIXES) else image_id + (extension or ".jpg"), filename)
