"""Writing files safely: never half of one, and never over a file that is not ours to replace."""

import hashlib
import itertools
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, Self
from urllib.parse import quote, unquote_to_bytes

from detlight.errors import UserError

PARTIAL_SUFFIX = ".partial"
LONGEST_WRITING = 600  # seconds from the first to the last file of a report

_open_outputs: ContextVar["Outputs | None"] = ContextVar("open_outputs", default=None)


class Outputs:
    """Guards what one command writes in `folder`: it may replace only its own files, unchanged, and never its inputs.

    Call `check` before the work, and write inside `writing`. The hidden file `.detlight-COMMAND` lists the name and
    checksum of each file written. `recognize` decides about files that it does not list, such as an older release's.
    `inputs` are files, or folders whose direct children are read. `option` is the flag that chose the place.
    """

    def __init__(
        self,
        folder: Path,
        command: str,
        inputs: Iterable[str | os.PathLike[str] | None] = (),
        recognize: Callable[[Path], bool] = lambda path: False,
        option: str = "--out",
    ) -> None:
        self.folder, self.ledger = folder, folder / f".detlight-{command}"
        self._inputs = {Path(path).expanduser().resolve() for path in inputs if path}
        self._recognize, self._option = recognize, option
        self._checksums: dict[Path, set[str]] = {}
        self._recognized: dict[Path, str] = {}
        for line in self.ledger.read_bytes().split() if self.ledger.is_file() else ():
            checksum, _, name = line.decode(errors="replace").partition(":")
            path = folder / os.fsdecode(unquote_to_bytes(name))
            if self._holds(path):
                self._checksums.setdefault(path, set()).add(checksum)

    def check(self, paths: Iterable[Path]) -> Self:
        """Refuse unless all of these paths in the folder may be written. Nothing on the disk changes."""
        for path in paths:
            nearest = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise UserError(
                    f"cannot write {path}: {nearest} is not a writable folder; choose another {self._option}"
                )
            self._refuse_foreign(path)
        return self

    @contextmanager
    def writing(self, clear: bool = False) -> Iterator[None]:
        """In this block, `write_atomically` checks and lists each file that it writes in the folder.

        `clear` first deletes the command's earlier files, so that old and new results never lie side by side.
        """
        while self._recognized:
            self._note(*self._recognized.popitem())
        if clear:
            for path in self._checksums:
                if self._is_unchanged(path) and not self._is_input(path):
                    path.unlink()
            self.ledger.unlink(missing_ok=True)
            self._checksums.clear()
        token = _open_outputs.set(self)
        try:
            yield
        finally:
            _open_outputs.reset(token)

    def _admit(self, path: Path, content: Path) -> None:
        """Before the rename, so that a crash cannot leave a file that the ledger does not know."""
        path = self.folder / os.path.relpath(path, self.folder)
        if self._holds(path):
            self._refuse_foreign(path)  # again, since the work may have taken hours
            self._note(path, _checksum(content))

    def _refuse_foreign(self, path: Path) -> None:
        if not os.path.lexists(path):
            return
        if self._is_input(path):
            reason = ", which is an input of this command"
        elif self._is_unchanged(path):
            return
        elif path in self._checksums:
            reason = ", which was changed after detlight wrote it"
        elif path.is_file() and self._recognize(path):
            self._recognized[path] = _checksum(path)
            return
        else:
            reason = ", which this command did not write"
        raise UserError(f"{self._option} would overwrite {path}{reason}; move it, or choose another {self._option}")

    def _note(self, path: Path, checksum: str) -> None:
        with self.ledger.open("a") as file:  # the line break comes first, in case a full disk cut the last line
            file.write(f"\n{checksum}:{quote(os.fsencode(path.relative_to(self.folder)))}")
        self._checksums.setdefault(path, set()).add(checksum)

    def _holds(self, path: Path) -> bool:
        return path.is_relative_to(self.folder) and ".." not in path.relative_to(self.folder).parts

    def _is_input(self, path: Path) -> bool:
        return not self._inputs.isdisjoint((path.resolve(), path.parent.resolve()))

    def _is_unchanged(self, path: Path) -> bool:
        return path in self._checksums and path.is_file() and _checksum(path) in self._checksums[path]


def written_with(path: Path, first: Path) -> bool:
    """For files without a checksum: whether `path` is as old as `first`, which was written just before it."""
    return abs(path.stat().st_mtime - first.stat().st_mtime) < LONGEST_WRITING


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` only once it is whole and on the disk."""
    try:
        target = Path(path).resolve()
    except (ValueError, RuntimeError) as error:  # a character that the file system lacks, or a loop of links
        raise UserError(f"cannot write {str(path)!r}: {error}") from error
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, since a rename is atomic only within one file system.
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if outputs := _open_outputs.get():
            outputs._admit(Path(path), partial)
        partial.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with write_atomically(path) as file:
        file.write(text.encode())


def write_json(path: str | os.PathLike[str], content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def free_path(stem: str, suffix: str = "", separator: str = "") -> Path:
    """The first of stem, stem1, stem2 and so on that is not in use."""
    paths = (Path(f"{stem}{separator}{number}{suffix}" if number else stem + suffix) for number in itertools.count())
    return next(path for path in paths if not path.exists())
