"""COCO's JSON, as labelling tools write it. Images come out sorted by id, and objects in the file's order."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detlight.annotations import Annotations, id_array, offsets_of
from detlight.data.files import read_json
from detlight.data.formats.coco_outlines import EXPECTED, read_outlines
from detlight.data.formats.draft import Draft, class_name, side
from detlight.data.formats.records import (
    BACKGROUND,
    IGNORED_REGION,
    read_flags,
    read_number,
    rectangle_shape,
    refuse_angles,
)
from detlight.errors import UserError

Id = int | float | str
XYXY_ABS, XYWH_ABS = 0, 1  # Detectron2's values of `bbox_mode`


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: str | None = None
    width: float | str | None = None
    height: float | str | None = None
    neg_category_ids: Any = None
    not_exhaustive_category_ids: Any = None


class _Object(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float | None, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    bbox_mode: Any = None
    attributes: Any = None
    ignore: Any = None
    difficult: Any = None
    rotation: Any = None
    angle: Any = None


class _Category(msgspec.Struct):
    id: Id
    name: Id | None = None
    supercategory: Any = None


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Object] | None = None
    categories: list[_Category] | None = None


def read_coco(path: Path) -> Draft:
    content: _File = read_json(path, _File, EXPECTED)
    objects = content.annotations or []
    images = sorted(content.images, key=lambda image: (isinstance(image.id, str), image.id))
    image_ids = [plain_id(image.id) for image in images]
    for image_id, count in Counter(map(str, image_ids)).most_common(1):
        if count > 1:
            raise UserError(f"{path}: {count} images have the id {image_id!r}; were files merged without renumbering?")
    if any(image.neg_category_ids is not None or image.not_exhaustive_category_ids for image in images):
        raise UserError(
            f"{path}: this is LVIS, whose images are labelled for only some classes, and LVIS's rules for that are not "
            "implemented. To treat it as COCO, delete neg_category_ids and not_exhaustive_category_ids"
        )
    image_indices = _look_up([item.image_id for item in objects], image_ids, path, "image_id", "images")
    classes, category_ids, aliases, class_indices = _read_classes(content.categories or [], objects, path)
    repairs: Counter[str] = Counter()
    xywh = _read_boxes(objects, path, repairs)
    areas = _read_areas(objects, abs(xywh[:, 2] * xywh[:, 3]), repairs)
    boxes = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    crowd, difficult = _read_extras(objects, path, boxes)

    order = np.argsort(image_indices, kind="stable")
    files = np.array([image.file_name or image.coco_url or "" for image in images], dtype=str)
    annotations = Annotations(
        classes=classes,
        category_ids=category_ids,
        image_ids=id_array(image_ids),
        files=files,
        sizes=np.array([(side(image.height), side(image.width)) for image in images], np.int32).reshape(-1, 2),
        offsets=offsets_of(np.bincount(image_indices, minlength=len(images))),
        boxes=boxes[order],
        class_indices=class_indices[order],
        areas=areas[order],
        crowd=crowd[order],
        difficult=difficult[order],
        category_aliases=aliases,
        repairs=repairs,
    )
    if objects:
        annotations = replace(annotations, read_outlines=partial(read_outlines, path.absolute(), order))
    folder = path.absolute().parent
    split = re.sub(r"^(instances|person_keypoints|image_info|annotations?)_", "", path.stem)
    nearby = [folder / split, folder / "images" / split, folder, folder / "images", folder / "data"]
    above = [folder.parent / split, folder.parent / "images" / split, folder.parent / "images" / folder.name]
    return Draft(
        annotations,
        path,
        image_names=[(name,) for name in files.tolist()],
        image_places=[*nearby, *above, folder / "JPEGImages", folder.parent / "images", folder.parent],
        split=split,
        name_image=lambda index: f"{path}: image {image_ids[index]!r} ({str(files[index])!r})",
        name_object=lambda row: f"{path}: annotations[{order[row]}] of {str(files[image_indices[order[row]]])!r}",
        has_box_sizes=True,
    )


def plain_id(value: Id) -> int | str:
    """A spreadsheet or pandas turns the id 3 into 3.0."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else str(value)
    return value


def _look_up(wanted: list[Id], ids: list[int | str], path: Path, key: str, section: str) -> np.ndarray:
    """Where each wanted id is among `ids`; 7 and "7" are the same."""
    by_text = {str(value): index for index, value in enumerate(ids)}
    places = {value: by_text.get(str(plain_id(value)), -1) for value in set(wanted)}
    indices = np.fromiter(map(places.__getitem__, wanted), np.int64, len(wanted))
    for entry in np.flatnonzero(indices < 0)[:1]:
        raise UserError(
            f"{path}: annotations[{entry}] has the {key} {wanted[entry]!r}, which is not in {section!r}; "
            "was an entry deleted, or were the ids renumbered?"
        )
    return indices


def _read_classes(
    categories: list[_Category], objects: list[_Object], path: Path
) -> tuple[tuple[str, ...], tuple[int | str, ...], dict[int | str, str], np.ndarray]:
    """One class a name, in the order of the ids, and each object's class."""
    names: dict[int | str, str] = {}
    for category in sorted(categories, key=lambda category: (isinstance(category.id, str), category.id)):
        key = plain_id(category.id)
        name = class_name(str(key if category.name in (None, "") else category.name))
        if names.setdefault(key, name) != name:
            raise UserError(f"{path}: the category id {key!r} stands for both {names[key]!r} and {name!r}")
    ids = list(names)
    id_indices = _look_up([item.category_id for item in objects], ids, path, "category_id", "categories")
    uses = dict(zip(ids, np.bincount(id_indices, minlength=len(ids)).tolist(), strict=True))
    # Roboflow lists the parent of all classes as a category, and labelme the background.
    parents = {category.supercategory for category in categories if isinstance(category.supercategory, str)}
    roots = {str(category.name) for category in categories if category.supercategory == "none"}
    placeholders = (parents & roots) | {*BACKGROUND, IGNORED_REGION}
    chosen: dict[str, int | str] = {}
    for key, name in names.items():
        if uses[key] > uses.get(chosen.get(name, ""), 0) or not (name in chosen or name in placeholders):
            chosen[name] = key
    place = {name: index for index, name in enumerate(chosen)}
    aliases = {key: name for key, name in names.items() if chosen.get(name, key) != key}
    class_indices = np.array([place.get(name, -1) for name in names.values()], np.int32)[id_indices]
    return tuple(chosen), tuple(chosen.values()), aliases, class_indices


def _read_boxes(objects: list[_Object], path: Path, repairs: Counter[str]) -> np.ndarray:
    """[N, 4] x, y, width, height. An object without a usable box gets its outline's, or else has no area."""
    given = [item.bbox or (None,) * 4 for item in objects]
    for entry in np.flatnonzero(np.fromiter(map(len, given), np.int64, len(given)) != 4)[:1]:
        raise UserError(f"{path}: annotations[{entry}] needs a bbox of four numbers: x, y, width, height")
    boxes = np.array(given, np.float64).reshape(-1, 4)  # None becomes NaN
    if len(lacking := np.flatnonzero(~np.isfinite(boxes).all(axis=1) | ~boxes.any(axis=1))):
        starts, ends = np.hsplit(read_outlines(path, lacking).bounds(), 2)
        for entry, bounds in zip(lacking.tolist(), np.hstack([starts, ends - starts]), strict=True):
            if np.isfinite(bounds).all():
                repairs["unusable boxes, taken from the outline"] += bool(objects[entry].bbox)
                boxes[entry], objects[entry].bbox_mode = bounds, None
            elif objects[entry].area == 0 or not np.isfinite(boxes[entry]).any():  # the box of an empty shape
                boxes[entry] = 0
    for entry, item in enumerate(objects):
        if item.bbox_mode == XYXY_ABS:
            boxes[entry, 2:] -= boxes[entry, :2]
        elif item.bbox_mode not in (None, XYWH_ABS):
            raise UserError(f"{path}: annotations[{entry}] has the bbox_mode {item.bbox_mode!r}; only 0 and 1 are read")
    return boxes


def _read_areas(objects: list[_Object], box_areas: np.ndarray, repairs: Counter[str]) -> np.ndarray:
    """Tools that do not compute an area write 0, 1 or some other one number for every object."""
    areas = np.array([item.area for item in objects], np.float64)
    given = np.isfinite(areas) & (areas > 0)
    placeholder = given & (areas <= 1) & (box_areas > 32**2)
    same = areas == (np.median(areas[given]) if given.any() else 0)
    if given.any() and same.sum() > given.sum() / 2 and box_areas[same].max() > 4 * box_areas[same].min():
        placeholder |= same
    repairs["placeholder areas, replaced by the box's"] = int(placeholder.sum())
    return np.where(given & ~placeholder, areas, box_areas)


def _read_extras(objects: list[_Object], path: Path, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[N] crowd and difficult, from the fields that tools add to COCO's. Also rotates `boxes` where CVAT says so."""
    crowd, difficult = np.array([(item.iscrowd or 0) > 0 for item in objects], bool), np.zeros(len(objects), bool)
    angles = {}
    for entry, item in enumerate(objects):
        if item.attributes or item.ignore or item.difficult or item.rotation or item.angle:
            where = f"{path}: annotations[{entry}]"
            attributes = item.attributes if isinstance(item.attributes, dict) else {}
            refuse_angles({"rotation": item.rotation, "angle": item.angle}, where)
            flags = read_flags({"ignore": item.ignore, "difficult": item.difficult} | attributes, where)
            crowd[entry], difficult[entry] = crowd[entry] or flags["crowd"], flags["difficult"]
            if degrees := read_number(attributes.get("rotation") or 0, "the rotation", where):
                angles[entry] = degrees
    if angles:  # an outline is written as rotated, and its box with it
        for entry in np.array(list(angles))[~read_outlines(path, np.array(list(angles))).present]:
            boxes[entry] = rectangle_shape("", boxes[entry].tolist(), angles[entry]).box
    return crowd, difficult
