"""Files of stored feature maps, in a cache of bounded size that any number of processes share.

A file is mapped into memory and never read whole, so runs side by side share one copy in the system's page cache.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from detlight.data.downloads import cache_folder
from detlight.errors import UserError
from detlight.storage import PARTIAL_SUFFIX, write_atomically

LIMIT_VARIABLE, DEFAULT_GB = "DETLIGHT_FEATURES_GB", 20.0
SPARE_BYTES = 2 << 30  # left free on the disk, for checkpoints
Entry = Sequence[np.ndarray]  # of three dimensions each


@dataclass(frozen=True)
class FeatureFile:
    """`file[number]` gives the float32 arrays of one entry."""

    values: np.ndarray
    starts: np.ndarray  # [entries, arrays]
    shapes: np.ndarray  # [entries, arrays, 3]

    def __getitem__(self, number: int) -> list[np.ndarray]:
        places = zip(self.starts[number].tolist(), self.shapes[number].tolist(), strict=True)
        return [self.values[start : start + a * b * c].reshape(a, b, c) for start, (a, b, c) in places]


def open_features(key: str) -> FeatureFile | None:
    values, index = _paths(key)
    try:
        with np.load(index) as stored:
            file = FeatureFile(np.asarray(np.memmap(values, np.float32, "r")), stored["starts"], stored["shapes"])
    except FileNotFoundError:
        return None
    if os.access(values, os.W_OK):
        values.touch()  # the one that was used longest ago goes first
    is_whole = len(file.values) == file.shapes.prod(axis=-1).sum()
    return file if is_whole else None


def store_features(key: str, size: int, compute: Callable[[], Iterable[tuple[int, Entry]]]) -> FeatureFile | None:
    """Computes the numbered entries, unless another process has. None if about `size` bytes do not fit."""
    values, index = _paths(key)
    with FileLock(values.with_name(".lock")):
        if file := open_features(key):
            return file
        if not _make_room(values.parent, size):
            return None
        starts, shapes = {}, {}
        with write_atomically(values) as output:
            for number, arrays in compute():
                shapes[number] = [array.shape for array in arrays]
                starts[number] = output.tell() // 4 + np.cumsum([0, *(array.size for array in arrays[:-1])])
                output.writelines(np.ascontiguousarray(array, np.float32).tobytes() for array in arrays)
        with write_atomically(index) as output:
            np.savez(output, starts=[starts[i] for i in sorted(starts)], shapes=[shapes[i] for i in sorted(shapes)])
        return open_features(key)


def limit_in_bytes() -> float:
    try:
        return float(os.environ.get(LIMIT_VARIABLE) or DEFAULT_GB) * 1e9
    except ValueError:
        raise UserError(f"{LIMIT_VARIABLE} must be a number of gigabytes, such as 50") from None


def _paths(key: str) -> tuple[Path, Path]:
    folder = cache_folder() / "features"
    return folder / f"{key}.float32", folder / f"{key}.npz"


def _make_room(folder: Path, size: int) -> bool:
    """A process that has a deleted file mapped keeps it until it ends."""
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):  # left by a killed run
        partial.unlink()
    files = sorted(folder.glob("*.float32"), key=lambda path: path.stat().st_mtime)
    held = sum(path.stat().st_size for path in files)
    room = min(limit_in_bytes(), held + shutil.disk_usage(folder).free - SPARE_BYTES)
    while size <= room < held + size:
        held -= (oldest := files.pop(0)).stat().st_size
        oldest.with_suffix(".npz").unlink(missing_ok=True)
        oldest.unlink()
    return size <= room
