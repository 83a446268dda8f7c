"""One image's XML file in Pascal VOC's format. Corners are 1-based and inclusive, as in the devkit."""

from collections import Counter
from pathlib import Path
from typing import Any

from detlight.data.files import read_xml, tag_of
from detlight.data.formats.draft import class_name, side
from detlight.data.formats.records import (
    FLAG_KEYS,
    Record,
    Shape,
    read_flags,
    read_number,
    rectangle_shape,
    refuse_angles,
)
from detlight.errors import UserError

CORNERS = ("xmin", "ymin", "xmax", "ymax")
ORIGIN = 1


def read_voc_record(file: Path, repairs: Counter[str]) -> Record:
    root = read_xml(file)
    if tag_of(root) != "annotation":
        raise UserError(f"{file}: the root is <{tag_of(root)}>, and that of a VOC file is <annotation>")
    fields = _children(root)
    size = _texts(_children(fields.get("size", ())))
    elements = [element for element in root if tag_of(element) == "object"]
    if len(list(root.iter("{*}object"))) > len(elements):
        raise UserError(f"{file}: an <object> is not directly inside <annotation>")
    return Record(
        str(file),
        (_texts(fields).get("filename", ""),),
        (side(size.get("height")), side(size.get("width"))),
        [_read_object(element, f"{file}: object {number}") for number, element in enumerate(elements, start=1)],
    )


def _read_object(element: Any, where: str) -> Shape:
    fields = _children(element)  # direct children only: a <part> has a name and a box of its own
    texts = _texts(fields)
    if not (name := class_name(texts.get("name", ""))):
        raise UserError(f"{where} has no <name>")
    if "bndbox" not in fields:
        hint = "; it has roLabelImg's <robndbox>, which is not read" * ("robndbox" in fields)
        raise UserError(f"{where} has no <bndbox>{hint}")
    if len(element.findall("{*}bndbox")) > 1:
        raise UserError(f"{where} has several <bndbox>; give each box an <object> of its own")
    box = _texts(_children(fields["bndbox"]))
    x1, y1, x2, y2 = (read_number(box.get(corner, ""), f"<{corner}>", where) for corner in CORNERS)
    refuse_angles(texts | box, where)
    listed = map(_texts, map(_children, fields.get("attributes", ())))  # CVAT's
    attributes = {attribute.get("name", ""): attribute.get("value", "") for attribute in listed}
    degrees = read_number(attributes.get("rotation") or 0, "the rotation", where)
    flags = read_flags({f"<{tag}>": text for tag, text in texts.items() if tag in FLAG_KEYS} | attributes, where)
    return rectangle_shape(name, (x1 - ORIGIN, y1 - ORIGIN, x2, y2), degrees, **flags)


def _children(element: Any) -> dict[str, Any]:
    return {tag_of(child): child for child in element}


def _texts(children: dict[str, Any]) -> dict[str, str]:
    return {tag: (child.text or "").strip() for tag, child in children.items()}
