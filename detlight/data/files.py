"""Text, JSON and XML files, with limits on their size and errors that name them."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import msgspec
from lxml import etree

from detlight.errors import UserError

MAX_FILE_BYTES = 8 << 30  # COCO's training set takes 0.45 GB
MAX_XML_BYTES = 64 << 20  # one image's objects
NOT_JSON = {
    r"\A\s*\Z": "the file is empty",
    r"(?m)^\s*(```|~~~)": "it has a Markdown code fence (```); keep only what is inside that",
    r"\Aversion https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    r"(?i)\A\s*<(!doctype|html)": "it is a web page; was the download refused?",
}

log = logging.getLogger(__name__)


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


def read_start(path: Path) -> str:
    """Enough of a file to tell its format."""
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return start.decode(json.detect_encoding(start), "ignore")


def read_json(path: Path, schema: Any, expected: str, raw: str | None = None) -> Any:
    """Decode only the fields that `schema` declares. Numbers may be written as strings.

    `raw` is the name of a field that the schema leaves undecoded, as a `msgspec.Raw`.
    """

    def with_raw(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {raw: msgspec.Raw(json.dumps(fields[raw]).encode())} if raw and raw in fields else fields

    text = read_text(path)
    try:
        try:
            return msgspec.json.decode(text, type=schema, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Python's parser is slower, but it takes the NaN that Python writes, and its errors give the line.
            return msgspec.convert(json.loads(text, object_hook=with_raw), schema, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: not {expected}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON: {_why_not_json(text, error)}") from None


def _why_not_json(text: str, error: Exception) -> str:
    for pattern, cause in NOT_JSON.items():
        if re.search(pattern, text):
            return cause
    if isinstance(error, json.JSONDecodeError):
        if text.startswith(("//", "/*", "#"), error.pos):
            return f"line {error.lineno} has a comment, which JSON does not allow"
        if error.msg == "Extra data" and text[error.pos] in "{[":
            return f"another value starts in line {error.lineno}, as in JSON Lines; a file must hold one"
    return str(error)


def read_xml(path: Path, limit: int = MAX_XML_BYTES) -> Any:
    """The root element. Entities are refused unexpanded, since they can blow up or read other files."""
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path, limit).lstrip(b" \t\r\n"), parser)
    except etree.XMLSyntaxError as error:
        raise UserError(f"{path}: not valid XML: {' '.join(error.msg.split())}") from None
    declarations = root.getroottree().docinfo.internalDTD
    if declarations is not None and declarations.entities():
        raise UserError(f"{path}: declares XML entities, which are refused")
    return root


def tag_of(element: Any) -> str:
    """In lower case, and without a namespace."""
    return str(element.tag).rpartition("}")[2].lower()


def visible_files(folder: Path, suffixes: tuple[str, ...], recursive: bool = True) -> list[Path]:
    """Sorted, and without hidden ones such as the `._a.xml` that macOS leaves behind.

    Links to folders are followed, each folder once and under its real name if that is inside too.
    """
    found: list[Path] = []
    waiting, seen = [folder], set(map(str, folder.resolve().parents))  # a link upwards would bring in everything
    for top in waiting:
        for parent, folders, names in os.walk(top, onerror=lambda error: log.warning("Left out: %s", error)):
            if (real := os.path.realpath(parent)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if recursive and name[0] != "." and name != "__MACOSX")
            waiting += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
            found += [Path(parent, name) for name in names if name[0] != "." and name.lower().endswith(suffixes)]
    return sorted(found, key=lambda path: path.parts)
