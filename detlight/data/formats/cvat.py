"""The one XML file of "CVAT for images 1.1". Images are known by their names."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detlight.data.files import read_start, read_xml, tag_of
from detlight.data.formats.draft import Draft, class_name, side
from detlight.data.formats.records import (
    Record,
    Shape,
    draft_of,
    ellipse_shape,
    polygon_shape,
    read_flags,
    read_number,
    rectangle_shape,
)
from detlight.errors import UserError

MAX_BYTES = 1 << 30
WITHOUT_AREA = ("points", "polyline", "skeleton", "tag")


def is_cvat(file: Path) -> bool:
    return bool(re.search(r"<(\w+:)?annotations[\s/>]", read_start(file)))


def subsets_of(path: Path) -> list[str]:
    """A project's export puts each image into one, such as Train or Validation."""
    return list(dict.fromkeys(image.get("subset", "") for image in _images(path)))


def read_cvat(path: Path, subset: str | None = None) -> Draft:
    images = [image for image in _images(path) if subset in (None, image.get("subset", ""))]
    subsets = {image.get("subset", "") for image in images}
    records: dict[str, Record] = {}
    repairs: Counter[str] = Counter()
    for image in images:
        name = "/".join(filter(None, [image.get("subset") if len(subsets) > 1 else "", image.get("name")]))
        where = f"{path}: line {image.sourceline}"
        if not image.get("name"):
            raise UserError(f"{where}: the <image> has no name")
        shapes = []
        for element in image:
            if tag_of(element) in WITHOUT_AREA:
                repairs[f"shapes of the type {tag_of(element)}, which have no area, left out"] += 1
            elif element.get("outside", "0") == "0":
                shapes.append(_read_shape(element, f"{path}: line {element.sourceline}"))
        record = Record(f"{where} ({name!r})", (name,), (side(image.get("height")), side(image.get("width"))), shapes)
        records[name if name not in records else f"{name}/{len(records)}"] = record  # the checks report a repeat
    folder, own = path.absolute().parent, subsets.pop() if len(subsets) == 1 else ""
    places = [folder / "images" / own, folder / "images", folder, folder / path.stem, folder / "data"]
    draft = draft_of(path, records, [*places, folder.parent / "images", folder.parent], repairs)
    return replace(draft, split=own or path.stem)


def _images(path: Path) -> list[Any]:
    root = read_xml(path, MAX_BYTES)
    if root.find("{*}track") is not None:
        raise UserError(f'{path}: this is "CVAT for video", which is not read; export it as "CVAT for images"')
    images = [element for element in root if tag_of(element) == "image"]
    if len(list(root.iter("{*}image"))) > len(images):
        raise UserError(f"{path}: an <image> is not directly inside <annotations>")
    return images


def _read_shape(element: Any, where: str) -> Shape:
    def numbers(*keys: str) -> list[float]:
        return [read_number(element.get(key), key, where) for key in keys]

    kind = tag_of(element)
    if not (name := class_name(element.get("label", ""))):
        raise UserError(f"{where}: the <{kind}> has no label")
    flags = read_flags({attribute.get("name", ""): attribute.text for attribute in element}, where)
    more: dict[str, Any] = {"group": element.get("group_id", "").lstrip("0") or None, **flags}
    degrees = read_number(element.get("rotation") or 0, "rotation", where)
    if kind == "box":
        return rectangle_shape(name, numbers("xtl", "ytl", "xbr", "ybr"), degrees, **more)
    if kind == "ellipse":
        return ellipse_shape(name, numbers("cx", "cy"), numbers("rx", "ry"), degrees, **more)
    if kind == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return Shape(name, (left, top, left + width, top + height), **more)
    if kind == "polygon":
        pairs = [point.partition(",")[::2] for point in element.get("points", "").strip("; ").split(";")]
        points = [[read_number(value, "a point's x or y", where) for value in pair] for pair in pairs]
        return polygon_shape(name, np.array(points), **more)
    raise UserError(f"{where}: a <{kind}> is not read; boxes, polygons, ellipses and masks are")
