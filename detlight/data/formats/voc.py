"""Pascal VOC's XML, one file an image, from a folder or a split file.

Corners are 1-based and inclusive, as in the devkit. Images are known by their XML file's name, and classes by theirs.
"""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detlight.annotations import Annotations, id_array, offsets_of
from detlight.data import images
from detlight.data.files import read_text, read_xml, visible_files
from detlight.data.formats.coco import side
from detlight.data.formats.draft import Draft, class_name
from detlight.data.formats.locating import Folder, stem_of
from detlight.errors import UserError

CORNERS = ("xmin", "ymin", "xmax", "ymax")
FLAGS = {"": False, "0": False, "false": False, "no": False, "unspecified": False, "1": True, "true": True, "yes": True}
MAX_UNLABELLED = (10, 0.25)  # past both this count and this share, the XML files were probably lost


class _Record(NamedTuple):
    filename: str = ""
    size: tuple[int, int] = (0, 0)
    objects: tuple[tuple[str, list[float], bool], ...] = ()  # name, corners, difficult


def read_voc_folder(folder: Path) -> Draft:
    is_layout = folder.absolute().name.lower() == "annotations"  # CVAT keeps a task's subfolders in there
    files = visible_files(folder, (".xml",), recursive=is_layout)
    return _read(folder, folder, {_image_id(file, folder): file for file in files}, {})


def read_voc_split(path: Path) -> Draft:
    """`path` lists one image a line, and lies in `ImageSets/Main` or anywhere near `Annotations`."""
    nearby = (parent / name for parent in path.absolute().parents[:3] for name in ("Annotations", "annotations"))
    folder = next((folder for folder in nearby if folder.is_dir()), path.absolute().parent)
    annotated, pictured = Folder(folder, (".xml",)), [Folder(place, images.SUFFIXES) for place in _places(folder)]
    files: dict[str, Path | None] = {}
    repairs: Counter[str] = Counter()
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), start=1):
        if not line or (line.startswith("#") and not annotated.find(line)):
            continue
        # A class's own split file adds whether the class is in the image.
        name = re.sub(r"\s+(-1|0|1)$", "", line).strip('"')
        if found := annotated.find(f"{line}.xml") or annotated.find(f"{stem_of(name)}.xml") or annotated.find(name):
            image_id = _image_id(Path(found), folder)
        elif any(place.find(name) for place in pictured):
            image_id = stem_of(name)
        else:
            raise UserError(f"{path}: line {number} lists {line[:80]!r}, which has no XML file in {folder}")
        repairs["repeated lines of the split file, skipped"] += image_id in files
        files[image_id] = Path(found) if found else None
    # Tools write no XML for an image without objects.
    unlabelled = [image_id for image_id, file in files.items() if file is None]
    if len(unlabelled) > max(MAX_UNLABELLED[0], MAX_UNLABELLED[1] * len(files)):
        raise UserError(
            f"{path}: {len(unlabelled)} of {len(files)} images, such as {unlabelled[0]!r}, have no XML file in {folder}"
        )
    repairs["images without an XML file, taken as empty"] = len(unlabelled)
    return _read(path, folder, files, +repairs)


def _image_id(file: Path, folder: Path) -> str:
    return str(file)[len(str(folder / "_")) - 1 : -len(".xml")].replace(os.sep, "/")


def _places(folder: Path) -> list[Path]:
    folder = folder.absolute()
    beside = [folder.parent / name for name in ("JPEGImages", "images", "Images", "data")]
    inside = [folder / "JPEGImages", folder / "images"]
    return [folder, *inside, folder.parent / "images" / folder.name, *beside, folder.parent]


def _read(source: Path, folder: Path, files: dict[str, Any], repairs: dict[str, int]) -> Draft:
    ids = sorted(files)
    records = [_read_record(files[image_id]) if files[image_id] else _Record() for image_id in ids]
    objects = [item for record in records for item in record.objects]
    classes = {name: index for index, name in enumerate(sorted({name for name, _, _ in objects}))}
    boxes = np.array([corners for _, corners, _ in objects], np.float64).reshape(-1, 4) - [1, 1, 0, 0]
    names = [_image_names(image_id, record.filename) for image_id, record in zip(ids, records, strict=True)]
    annotations = Annotations(
        classes=tuple(classes),
        category_ids=tuple(classes),
        image_ids=id_array(ids),
        files=np.array([choices[0] for choices in names], dtype=str),
        sizes=np.array([record.size for record in records], np.int32).reshape(-1, 2),
        offsets=offsets_of([len(record.objects) for record in records]),
        boxes=boxes,
        class_indices=np.array([classes[name] for name, _, _ in objects], np.int32),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1),
        crowd=np.zeros(len(objects), bool),
        difficult=np.array([difficult for _, _, difficult in objects], bool),
        repairs=dict(repairs),
    )

    def name_image(index: int) -> str:
        return str(files[ids[index]] or f"{source}: {ids[index]!r}")

    def name_object(row: int) -> str:
        index = annotations.image_indices[row]
        return f"{name_image(index)}: object {row - annotations.offsets[index] + 1}"

    return Draft(annotations, source, names, _places(folder), source.stem, name_image, name_object)


def _image_names(image_id: str, filename: str) -> tuple[str, ...]:
    """The XML file's own name comes first, since `<filename>` stays behind when files are renamed."""
    extension = filename[len(stem_of(filename)) :]
    return (image_id if image_id.lower().endswith(images.SUFFIXES) else image_id + (extension or ".jpg"), filename)


def _read_record(file: Path) -> _Record:
    root = read_xml(file)
    if _tag(root) != "annotation":
        raise UserError(f"{file}: the root is <{_tag(root)}>, not <annotation>; export the data as Pascal VOC or COCO")
    fields = _children(root)
    size = _children(fields.get("size", ()))
    elements = [element for element in root if _tag(element) == "object"]
    if len(list(root.iter("{*}object"))) > len(elements):
        raise UserError(f"{file}: an <object> is not directly inside <annotation>")
    return _Record(
        _text(fields, "filename"),
        (side(_text(size, "height")), side(_text(size, "width"))),
        tuple(_read_object(element, f"{file}: object {number}") for number, element in enumerate(elements, start=1)),
    )


def _read_object(element: Any, where: str) -> tuple[str, list[float], bool]:
    fields = _children(element)  # direct children only: a <part> has a name and a box of its own
    if not (name := class_name(_text(fields, "name"))):
        raise UserError(f"{where} has no <name>")
    if "bndbox" not in fields:
        raise UserError(f"{where} has no <bndbox>")
    if len(element.findall("{*}bndbox")) > 1:
        raise UserError(f"{where} has several <bndbox>; give each box an <object> of its own")
    box = _children(fields["bndbox"])
    corners = []
    for corner in CORNERS:
        try:
            corners.append(float(_text(box, corner)))
        except ValueError:
            raise UserError(f"{where}: <{corner}> must be a number like 12.5, not {_text(box, corner)!r}") from None
    if (difficult := _text(fields, "difficult").lower()) not in FLAGS:
        raise UserError(f"{where}: <difficult> must be 0 or 1, not {difficult!r}")
    return name, corners, FLAGS[difficult]


def _tag(element: Any) -> str:
    return str(element.tag).rpartition("}")[2].lower()


def _children(element: Any) -> dict[str, Any]:
    return {_tag(child): child for child in element}


def _text(children: dict[str, Any], tag: str) -> str:
    return (children[tag].text or "").strip() if tag in children else ""
