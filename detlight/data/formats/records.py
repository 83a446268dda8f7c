"""Labelled shapes, as the formats with a record for each image hold them, and the fields that change their meaning."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detlight.annotations import Annotations, Outlines, id_array, offsets_of
from detlight.data.formats.draft import Draft
from detlight.data.formats.locating import as_utf8
from detlight.errors import UserError

FLAG_KEYS = dict.fromkeys(("difficult", "ignore", "ignored"), "difficult")
FLAG_KEYS |= dict.fromkeys(("iscrowd", "is_crowd", "crowd", "isgroupof"), "crowd")
ANGLE_KEYS = ("rotation", "angle", "theta")
FLAGS = dict.fromkeys(("", "0", "0.0", "false", "no", "none", "unspecified"), False)
FLAGS |= dict.fromkeys(("1", "1.0", "true", "yes"), True)
IGNORED_REGION, BACKGROUND = "__ignore__", ("_background_", "__background__")  # labelme's reserved names
CIRCLE = np.array([(math.cos(step * math.pi / 64), math.sin(step * math.pi / 64)) for step in range(128)])


class Shape(NamedTuple):
    name: str
    box: Sequence[float]
    polygons: Sequence[np.ndarray] = ()
    difficult: bool = False
    crowd: bool = False
    group: object = None  # shapes with one name and one group are parts of one object


class Record(NamedTuple):
    """One image."""

    where: str  # for messages
    names: tuple[str, ...]  # what its file may be called, the likeliest first
    size: tuple[int, int] = (0, 0)
    shapes: Sequence[Shape] = ()


def read_flags(fields: Mapping[str, Any], where: str) -> dict[str, bool]:
    """`difficult` and `crowd`, under the names that tools give them."""
    flags = {"difficult": False, "crowd": False}
    for key, value in fields.items():
        if flag := FLAG_KEYS.get(key.lower().strip("<>")):
            if (text := str(value).strip().lower()) not in FLAGS:
                raise UserError(f"{where}: {key} must be 0 or 1, not {text!r}")
            flags[flag] |= FLAGS[text]
    return flags


def read_number(value: Any, key: str, where: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{where}: {key} must be a number like 12.5, not {value!r}") from None


def refuse_angles(fields: Mapping[str, Any], where: str) -> None:
    """Tools differ in the unit of an angle and in the point that a box rotates about. Only CVAT's are known."""
    for key in ANGLE_KEYS:
        if (value := fields.get(key)) and not re.fullmatch(r"-?0*\.?0*", str(value)):
            raise UserError(
                f"{where} has the {key} {value!r}, whose unit and centre are unknown; give its corners as a polygon"
            )


def polygon_shape(name: str, points: np.ndarray, **more: Any) -> Shape:
    return Shape(name, [*points.min(axis=0), *points.max(axis=0)], [points] if len(points) > 2 else [], **more)


def rectangle_shape(name: str, box: Sequence[float], degrees: float = 0, **more: Any) -> Shape:
    """`degrees` rotate it about its centre, clockwise on screen, and its box is then the one around that."""
    if not degrees:
        return Shape(name, box, **more)
    return polygon_shape(name, _rotated(np.array(box)[[[0, 1], [2, 1], [2, 3], [0, 3]]], degrees), **more)


def ellipse_shape(name: str, center: Sequence[float], radii: Sequence[float], degrees: float = 0, **more: Any) -> Shape:
    return polygon_shape(name, _rotated(CIRCLE * radii + center, degrees), **more)


def draft_of(
    source: Path,
    records: Mapping[str, Record],
    places: Sequence[Path],
    repairs: Counter[str],
    classes: Mapping[str, int | str] | None = None,
) -> Draft:
    """`records` by image id. `classes` has each class's id; by default they are the names in use, sorted."""
    ids = sorted(records)
    if classes is None:
        names = {shape.name for record in records.values() for shape in record.shapes}
        classes = {name: name for name in sorted(names - {IGNORED_REGION, *BACKGROUND})}
    ordered = [records[image_id] for image_id in ids]
    objects = [_objects(record.shapes, classes, repairs) for record in ordered]
    shapes = [shape for shapes in objects for shape in shapes]
    indices = {name: index for index, name in enumerate(classes)}
    has_outlines = any(shape.polygons for shape in shapes)
    outlines = Outlines.from_lists(shape.polygons for shape in shapes if has_outlines)
    annotations = Annotations(
        classes=tuple(classes),
        category_ids=tuple(classes.values()),
        image_ids=id_array(list(map(as_utf8, ids))),
        files=np.array([record.names[0] for record in ordered], dtype=str),
        sizes=np.array([record.size for record in ordered], np.int32).reshape(-1, 2),
        offsets=offsets_of([len(shapes) for shapes in objects]),
        boxes=np.array([shape.box for shape in shapes], np.float64).reshape(-1, 4),
        class_indices=np.array([indices[shape.name] for shape in shapes], np.int32),
        areas=np.full(len(shapes), np.nan),
        crowd=np.array([shape.crowd for shape in shapes], bool),
        difficult=np.array([shape.difficult for shape in shapes], bool),
        read_outlines=partial(Outlines, **vars(outlines)) if has_outlines else None,
        repairs=dict(+repairs),
    )

    def name_object(row: int) -> str:
        index = annotations.image_indices[row]
        return f"{ordered[index].where}: object {row - annotations.offsets[index] + 1}"

    image_names = [record.names for record in ordered]
    return Draft(annotations, source, image_names, places, source.stem, lambda index: ordered[index].where, name_object)


def _objects(shapes: Sequence[Shape], classes: Mapping[str, int | str], repairs: Counter[str]) -> list[Shape]:
    objects: list[Shape] = []
    places: dict[tuple[str, object], int] = {}
    for shape in shapes:
        if shape.name not in classes:
            if shape.name == IGNORED_REGION:
                objects += [shape._replace(name=name, crowd=True) for name in classes]
            else:
                repairs["shapes labelled as background, left out"] += 1
        elif shape.group is None or (shape.name, shape.group) not in places:
            places[shape.name, shape.group] = len(objects)
            objects.append(shape)
        else:
            place = places[shape.name, shape.group]
            first = objects[place]
            corners = np.reshape([first.box, shape.box], (4, 2))
            polygons = [*first.polygons, *shape.polygons] if first.polygons and shape.polygons else []
            objects[place] = first._replace(box=[*corners.min(axis=0), *corners.max(axis=0)], polygons=polygons)
            repairs["shapes joined to another with the same label and group"] += 1
    return objects


def _rotated(points: np.ndarray, degrees: float) -> np.ndarray:
    cos, sin, center = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), points.mean(axis=0)
    return ((points - center) @ [[cos, sin], [-sin, cos]] + center).round(6)  # a right angle's cosine is not quite 0
