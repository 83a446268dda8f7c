"""Text, JSON and XML files, with limits on their size and errors that name them."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec
from lxml import etree

from detlight.errors import UserError

MAX_FILE_BYTES = 8 << 30  # COCO's training set takes 0.45 GB
MAX_XML_BYTES = 64 << 20  # one image's objects


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    if (size := path.stat().st_size) > limit:
        raise UserError(f"{path}: the file holds {size >> 20:,} MB, and the limit is {limit >> 20:,} MB")
    return path.read_bytes()


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that Windows tools write, with or without a byte-order mark."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}: line {line} is not UTF-8 text; save the file with the UTF-8 encoding") from None


def read_json(path: Path, schema: Any, expected: str) -> Any:
    """Decode only the fields that `schema` declares. Numbers may be written as strings."""
    text = read_text(path)
    try:
        try:
            return msgspec.json.decode(text, type=schema, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Python's parser is slower, but it takes the NaN that Python writes, and its errors give the line.
            return msgspec.convert(json.loads(text), schema, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: not {expected}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON: {error}") from None


def read_xml(path: Path) -> Any:
    """The root element. Entities are refused unexpanded, since they can blow up or read other files."""
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path, MAX_XML_BYTES).lstrip(b" \t\r\n"), parser)
    except etree.XMLSyntaxError as error:
        raise UserError(f"{path}: not valid XML: {' '.join(error.msg.split())}") from None
    declarations = root.getroottree().docinfo.internalDTD
    if declarations is not None and declarations.entities():
        raise UserError(f"{path}: declares XML entities, which are refused")
    return root


def visible_files(folder: Path, suffixes: tuple[str, ...], recursive: bool = True) -> list[Path]:
    """Sorted, and without hidden ones such as the `._a.xml` that macOS leaves behind."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if recursive and not name.startswith(".") and name != "__MACOSX"]
        found += [Path(parent, name) for name in names if not name.startswith(".") and name.lower().endswith(suffixes)]
    return sorted(found)
