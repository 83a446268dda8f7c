"""Finding the files that annotations name, although names go stale when a data set is moved or converted."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

from detlight.data.decoding import SUFFIXES

SAMPLE = 200  # names by which a folder is judged


class Folder:
    """Looks files up from one listing a folder, whatever the separators, the case or the extension in their names."""

    def __init__(self, root: Path, suffixes: tuple[str, ...]) -> None:
        self.root, self.suffixes = str(root), suffixes
        self._listings: dict[str, tuple[set[str], dict[str, str]]] = {}

    def find(self, name: str) -> str | None:
        """Leading folders that do not exist here, such as the labeller's `C:\\Users\\...`, are left off."""
        if name in self._listing(self.root)[0] and name.lower().endswith(self.suffixes):
            return f"{self.root}{os.sep}{name}"
        parts = parts_of(name)
        return next(filter(None, (self._follow(parts[start:]) for start in range(len(parts)))), None)

    def _follow(self, parts: list[str]) -> str | None:
        path = self.root
        for depth, part in enumerate(parts, start=1):
            exact, loose = self._listing(path)
            is_file = depth == len(parts)
            found: str | None = part
            if part not in exact or (is_file and not part.lower().endswith(self.suffixes) and fold(part) in loose):
                found = loose.get(fold(part) if is_file else fold(part) + "/")
            if found is None and is_file:
                found = loose.get(fold(stem_of(part)))
            if found is None:
                return None
            path = f"{path}{os.sep}{found}"
        return path

    def _listing(self, path: str) -> tuple[set[str], dict[str, str]]:
        if path not in self._listings:
            try:
                names = sorted(os.listdir(path))  # noqa: PTH208 (a Path for each of 100,000 files is slow)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                names = []
            files = [name for name in names if name.lower().endswith(self.suffixes)]
            files.sort(key=lambda name: -self.suffixes.index(name[name.rindex(".") :].lower()))  # the usual one wins
            loose = {fold(name) + "/": name for name in set(names).difference(files)}
            loose |= {fold(name.rpartition(".")[0]): name for name in files} | {fold(name): name for name in files}
            self._listings[path] = set(names), loose
        return self._listings[path]


def parts_of(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def stem_of(name: str) -> str:
    """Without a file extension; the end of `scan.2021` or `frame.000123` is not one."""
    stem, _, extension = name.rpartition(".")
    is_extension = (extension.isalpha() and len(extension) in (3, 4)) or name.lower().endswith(SUFFIXES)
    return stem if stem and is_extension else name


def locate(
    names: Sequence[Sequence[str]], places: Sequence[Path], suffixes: tuple[str, ...]
) -> tuple[list[str | None], Path]:
    """Each file's path, given its possible names, and the folder that was searched.

    They come from the place that holds the most. Another place adds what is missing only if no name is in both, so that
    a missing `val/1.jpg` is not replaced by another `1.jpg`.
    """

    def find(folder: Folder, choices: Sequence[str]) -> str | None:
        return next(filter(None, map(folder.find, choices)), None)

    sample = names[:: max(1, len(names) // SAMPLE)]
    folders = [Folder(place, suffixes) for place in places if place.is_dir()] or [Folder(places[0], suffixes)]
    best = max(folders, key=lambda folder: sum(find(folder, choices) is not None for choices in sample))
    paths = [find(best, choices) for choices in names]
    if None in paths and any(paths):
        each = ([find(folder, choices) for choices in names] for folder in folders if folder is not best)
        elsewhere = [found for found in each if all(a == b for a, b in zip(paths, found, strict=True) if a and b)]
        for index in (index for index, path in enumerate(paths) if path is None):
            others = {found[index] for found in elsewhere} - {None}
            paths[index] = others.pop() if len(others) == 1 else None
    # A loose match must not take the file of another entry: `a/1.jpg` and `b/1.jpg` are different pictures.
    claims = Counter(path for path, _ in set(zip(paths, (choices[0] for choices in names), strict=True)))
    for i, (path, choices) in enumerate(zip(paths, names, strict=True)):
        if path is not None and claims[path] > 1 and not _is_literal(path, choices[0]):
            paths[i] = None
    return paths, Path(best.root)


def missing_images(paths: list[str], name: Callable[[int], str], searched: Path, images: Path | None) -> list[str]:
    """A line if any of the paths is empty."""
    if not (count := paths.count("")):
        return []
    where = searched if count < len(paths) else images or "any usual folder"
    return [
        f"{name(paths.index(''))}: the image is not in {where}; {count} of {len(paths)} images are missing. "
        "If they are elsewhere, name their folder with the images option"
    ]


def _is_literal(path: str, name: str) -> bool:
    ending = os.sep + os.path.normpath(name.replace("\\", "/")).lstrip(os.sep)
    return path.endswith(ending) or path.rpartition(".")[0].endswith(ending)


def fold(name: str) -> str:
    """What is left of a name whichever system or web server it has passed through."""
    return unicodedata.normalize("NFC", unquote(as_utf8(name))).strip().casefold()


def as_utf8(name: str) -> str:
    """In an ASCII locale, Python gives a file's name with its other bytes undecoded."""
    try:
        return name.encode(errors="surrogateescape").decode()
    except UnicodeError:
        return name
