"""One image's JSON file, as labelme and the tools built on it write it."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detlight.data.files import read_json, read_start
from detlight.data.formats.draft import class_name, side
from detlight.data.formats.records import Record, Shape, ellipse_shape, polygon_shape, read_flags, refuse_angles
from detlight.errors import UserError

WITHOUT_AREA = ("point", "points", "line", "linestrip")
POLYGONS = ("polygon", "rotation", "oriented_rectangle")  # the last two list their corners


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    flags: dict[str, Any] | None = None
    attributes: dict[str, Any] | None = None
    difficult: Any = None
    rotation: Any = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_height: float | str | None = None
    image_width: float | str | None = None


def is_labelme(file: Path) -> bool:
    return bool(re.search(r'"(shapes|imagePath|imageData)"\s*:', read_start(file)))


def read_labelme_record(file: Path, repairs: Counter[str]) -> Record:
    content: _File = read_json(file, _File, "a labelme file")
    shapes = []
    for number, shape in enumerate(content.shapes, start=1):
        if shape.shape_type in WITHOUT_AREA:
            repairs[f"shapes of the type {shape.shape_type}, which have no area, left out"] += 1
        else:
            shapes.append(_read_shape(shape, f"{file}: shape {number}"))
    size = side(content.image_height), side(content.image_width)
    return Record(str(file), (content.image_path or "",), size, shapes)


def _read_shape(shape: _Shape, where: str) -> Shape:
    if not (name := class_name(str(shape.label))):
        raise UserError(f"{where} has no label")
    flags = read_flags({"difficult": shape.difficult} | (shape.attributes or {}) | (shape.flags or {}), where)
    more: dict[str, Any] = {"group": None if shape.group_id in (None, "") else str(shape.group_id), **flags}
    kind, points = shape.shape_type or "polygon", np.array(shape.points).reshape(-1, 2)
    refuse_angles({"rotation": shape.rotation}, where)
    if kind in POLYGONS and len(points):
        return polygon_shape(name, points, **more)
    if kind == "rectangle" and len(points) in (2, 4):
        return polygon_shape(name, points, **more)._replace(polygons=())
    if kind == "mask" and len(points) == 2:  # its first and its last pixel
        return Shape(name, [*points.min(axis=0), *points.max(axis=0) + 1], **more)
    if kind == "circle" and len(points) == 2:  # its centre, and a point on it
        return ellipse_shape(name, points[0], [math.dist(*points)] * 2, **more)
    raise UserError(f"{where}: a {kind!r} with {len(points)} points is no shape that labelme draws")
