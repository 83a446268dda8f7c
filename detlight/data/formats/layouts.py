"""Which format a file or a folder is in, and which splits it names."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from detlight.data.decoding import SUFFIXES
from detlight.data.files import read_start, read_text, visible_files
from detlight.data.formats import cvat, per_image, yolo_config
from detlight.data.formats.coco import read_coco
from detlight.data.formats.draft import Draft
from detlight.data.formats.foreign import describe_foreign
from detlight.data.formats.labelme import is_labelme
from detlight.data.formats.per_image import LABELME, VOC
from detlight.data.formats.yolo import read_yolo_folder, read_yolo_list
from detlight.data.formats.yolo_config import YoloConfig
from detlight.errors import UserError

FORMS = (
    "a COCO .json file, a YOLO data.yaml, a CVAT .xml file, a .txt list of images, or a folder in one of the formats "
    "COCO, VOC, YOLO, labelme and CVAT"
)
SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLIT_PLACES = ("annotations/(instances_)?{}\\d*.json", "{}.json", "{}.txt", "images/{}\\d*", "{}\\d*")


class Part(NamedTuple):
    """A file or a folder that one reader reads."""

    path: Path
    config: Path | None = None  # the data.yaml that named it
    subset: str | None = None  # of a CVAT project


def splits_of(path: Path) -> dict[str, list[Part]]:
    """The parts of train, val and test, if `path` is a whole data set that has any of them."""
    if path.is_dir():
        if own := _own_annotations(path):
            return splits_of(own) if own.is_file() else {}
        config_file = yolo_config.config_in(path)
        return (splits_of(config_file) if config_file else {}) or _splits_in(path)
    if path.suffix.lower() in yolo_config.SUFFIXES:
        config = YoloConfig(path)
        keys = {split: key for key in config.content if (split := split_named(key))}
        return {split: [Part(entry, path) for entry in config.entries(key)] for split, key in keys.items()}
    if path.suffix.lower() == ".xml" and cvat.is_cvat(path):
        subsets = cvat.subsets_of(path)
        splits: dict[str, list[Part]] = {}
        for subset in subsets if any(map(split_named, subsets)) else []:
            splits.setdefault(split_named(subset) or subset or "default", []).append(Part(path, subset=subset))
        return splits
    return {}


def read_part(part: Part, images: Path | None) -> Draft:
    path = part.path
    if not yolo_config.exists(path):
        raise UserError(f"{part.config}: there is no {path}")
    try:
        draft = _read_folder(part, images) if path.is_dir() else _read_file(part, images)
    except UserError as error:
        # A reader's complaint about one line says less than the name of the format.
        named = re.match(r"(.+?\.(json|txt|xml))[:,] ", str(error), re.IGNORECASE)
        file = Path(named[1]) if named else path
        raise UserError((file.is_file() and describe_foreign(file)) or str(error)) from None
    if draft is None:
        raise UserError(describe_foreign(path) or f"{path}: {_what_is_missing(path)}expected {FORMS}")
    return draft


def _read_file(part: Part, images: Path | None) -> Draft | None:
    path, suffix = part.path, part.path.suffix.lower()
    if suffix == ".json":
        return per_image.read_file(path, LABELME) if is_labelme(path) and not _is_coco(path) else read_coco(path)
    if suffix == ".xml":
        return cvat.read_cvat(path, part.subset) if cvat.is_cvat(path) else per_image.read_file(path, VOC)
    if suffix in yolo_config.SUFFIXES:
        raise UserError(f"{path}: names no images under train, val or test")
    return _read_list(part, images) if suffix == ".txt" else None


def _read_list(part: Part, images: Path | None) -> Draft:
    path, usual = part.path, per_image.folder_beside(part.path)
    lines = [(number, line) for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1) if line]
    if part.config or not per_image.holds_listed(usual, VOC, lines):
        if draft := read_yolo_list(path, [line for _, line in lines], _config(part), images):
            return draft
        if part.config:
            raise UserError(f"{path}: none of the listed images was found with a file of labels")
        for folder in (usual, *per_image.folders_elsewhere(path, lines, images)):
            for kind in (VOC, LABELME):
                if per_image.holds_listed(folder, kind, lines):
                    return per_image.read_split(path, lines, folder, kind, images)
    return per_image.read_split(path, lines, usual, VOC, images)


def _read_folder(part: Part, images: Path | None) -> Draft | None:
    folder = part.path
    if part.config:
        return read_yolo_folder(folder, _config(part), images)
    if own := _own_annotations(folder):
        if own.is_file():
            return _read_file(Part(own), images)
        if visible_files(own, (".xml",), recursive=_is_voc_layout(own)):
            return per_image.read_folder(own, VOC, recursive=_is_voc_layout(own))
        return per_image.read_folder(own, LABELME, recursive=True)
    draft = read_yolo_folder(folder, None, images) or _read_subfolders(folder)
    folders = (
        {name for key in draft.annotations.image_ids.tolist() for name in str(key).split("/")[:-1]} if draft else ()
    )
    if len(splits := set(map(split_named, folders)) - {None}) > 1:
        raise UserError(f"{folder}: its subfolders hold {len(splits)} splits; give the folder of one, or the one above")
    return draft


def _read_subfolders(folder: Path) -> Draft | None:
    if len(files := visible_files(folder, (".xml",))) > sum(map(cvat.is_cvat, files[:20])):
        return per_image.read_folder(folder, VOC, recursive=True)
    if any(map(is_labelme, (files := visible_files(folder, (".json",)))[:20])):
        return per_image.read_folder(folder, LABELME, recursive=True)
    return read_coco(files[0]) if len(files) == 1 and _is_coco(files[0]) else None


def _own_annotations(folder: Path) -> Path | None:
    """The one COCO or CVAT file of a folder, or the place of its files for each image."""
    for place in (folder, *(folder / name for name in per_image.FOLDERS if (folder / name).is_dir())):
        if files := visible_files(place, (".xml",), recursive=_is_voc_layout(place)):
            return files[0] if len(files) == 1 and cvat.is_cvat(files[0]) else place
    files = visible_files(folder, (".json",), recursive=False)
    if any(is_labelme(file) and not _is_coco(file) for file in files[:20]):
        return folder
    is_yolo = (folder / "labels").is_dir() or yolo_config.config_in(folder)  # Label Studio adds a notes.json
    return files[0] if len(files) == 1 and (_is_coco(files[0]) or not is_yolo) else None


def _is_voc_layout(folder: Path) -> bool:
    return folder.absolute().name.lower() == "annotations"  # CVAT keeps a task's subfolders in there


def _is_coco(file: Path) -> bool:
    return bool(re.search(r'"(images|annotations)"\s*:\s*\[', read_start(file)))


def _splits_in(folder: Path) -> dict[str, list[Part]]:
    below = [inner for inner in folder.iterdir() if inner.is_dir() and inner.name.lower() in ("annotations", "images")]
    entries = [f"{inner.name}/{name}" for inner in below for name in os.listdir(inner)] + os.listdir(folder)  # noqa: PTH208
    splits = {}
    for split, names in SPLITS.items():
        for place in SPLIT_PLACES:
            pattern = re.compile(place.format(f"({'|'.join(names)})"), re.IGNORECASE)
            if found := [Part(folder / name) for name in sorted(filter(pattern.fullmatch, entries))]:
                splits[split] = found
                break
    return splits


def split_named(name: str) -> str | None:
    return next((split for split, names in SPLITS.items() if name.lower() in names), None)


def _config(part: Part) -> YoloConfig | None:
    return YoloConfig(part.config) if part.config else None


def _what_is_missing(path: Path) -> str:
    if not path.is_dir():
        return ""
    if files := visible_files(path, (".json", ".xml")):
        return f"it holds {len(files)} files such as {files[0].relative_to(path)}; give the one to read. Otherwise "
    if visible_files(path, SUFFIXES):
        return "found images, but no labels for them (masks and folders of classes are not read); "
    if visible_files(path, (".txt",)):
        return "found no images for these labels; name their folder with the images option. Otherwise "
    return ""
