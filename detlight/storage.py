"""Writing files so that a crash or a full disk never leaves half of one."""

import itertools
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` only once it is whole and on the disk."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, since a rename is atomic only within one file system.
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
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


def free_path(stem: str, suffix: str = "") -> Path:
    """The first of stem, stem1, stem2 and so on that is not in use."""
    paths = (Path(f"{stem}{number or ''}{suffix}") for number in itertools.count())
    return next(path for path in paths if not path.exists())
