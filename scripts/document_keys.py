"""Writes docs/keys.md from the signatures and docstrings of the classes that a config builds.

python scripts/document_keys.py
"""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detlight.config.classes import REQUIRED, arguments_of, base_of, context_of, options_of, stock_classes
from detlight.config.schema import plain
from detlight.training.auto import choices
from detlight.training.settings import FitSettings
from detlight.training.trainer import Trainer

PAGE = Path(__file__).parents[1] / "docs/keys.md"
INTRODUCTION = """# Keys

Every key of a [config](configs.md), with its default. `python scripts/document_keys.py` writes this page from the code.
A key whose default is a link takes a class, with that class's keys under it. Keys marked † also take `auto`.
"""


def page() -> str:
    return "\n".join([INTRODUCTION, *_sections(FitSettings, "", set())])


def _sections(base: type, key: str, seen: set[type]) -> Iterator[str]:
    """The stock classes of `base`, and then the classes that their keys take."""
    seen.add(base)
    kinds = [base] if base is Trainer else list(stock_classes(base).values())
    yield f"## {base.__name__}\n\n" + (f"Under `{key}`.\n" if key else "")
    inner: dict[type, str] = {}
    for kind in kinds:
        yield f"{f'**`{kind.__name__}`.** ' if kinds != [base] else ''}{_summary(kind)}\n"
        arguments = {} if base is Trainer else arguments_of(kind)
        rows = []
        for name, (hint, default) in ((name, each) for name, each in arguments.items() if name not in context_of(base)):
            dotted = f"{key}.{name}".lstrip(".")
            part = next((each for each in map(base_of, options_of(hint)) if each and _is_ours(each)), None)
            inner |= {} if part is None or part in inner else {part: dotted}
            shown = "`auto`" if dotted in choices.BY_DEFAULT else _default(default, part)
            meaning = _meanings(kind).get(name) or (f"See [{part.__name__}](#{part.__name__.lower()})" if part else "")
            rows.append(f"| `{name}`{' †' * (dotted in choices.KEYS)} | {shown} | {meaning} |")
        if rows:
            yield "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows, ""])
    for part, dotted in inner.items():
        yield from () if part in seen else _sections(part, dotted, seen)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("detlight.")


def _summary(kind: type) -> str:
    return " ".join((inspect.getdoc(kind) or "").split("\n\n")[0].split())


def _meanings(kind: type) -> dict[str, str]:
    """From the `Args:` of the class and of its bases."""
    blocks = (inspect.cleandoc(each.__doc__ or "").partition("Args:\n")[2] for each in reversed(kind.__mro__))
    entries = (entry for block in blocks for entry in re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", block, re.MULTILINE))
    return {name: " ".join(text.split()).replace("|", r"\|") for name, text in entries}


def _default(value: Any, part: type | None) -> str:
    if value is REQUIRED:
        return "required"
    if part is not None and value is not None and not isinstance(value, str):
        return f"[{(value if inspect.isclass(value) else type(value)).__name__}](#{part.__name__.lower()})"
    return f"`{json.dumps(json.loads(json.dumps(plain(value)), parse_float=lambda text: float(f'{float(text):.4g}')))}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
