"""Stored proposals. A file knows its images by their content, so it is never used for other pixels."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm

from detlight.annotations import Annotations, offsets_of
from detlight.data import scenes
from detlight.data.downloads import cache_folder
from detlight.data.files import read_bytes
from detlight.data.images import load_image, read_header
from detlight.data.selective_search import ALGORITHM_VERSION, SelectiveSearch, selective_search
from detlight.errors import UserError
from detlight.storage import write_atomically

VERSION = 1

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Proposals(Sequence[NDArray[np.float32]]):
    """`proposals[i]` is image i's [P, 4] xyxy boxes, best first, in original pixels."""

    boxes: NDArray[np.float32]
    offsets: NDArray[np.int64]

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> Self:
        boxes = np.concatenate([np.zeros((0, 4)), *arrays], dtype=np.float32)
        return cls(boxes, offsets_of([len(array) for array in arrays]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        return self.boxes[self.offsets[place] : self.offsets[place + 1]]

    def save(self, path: str | Path, annotations: Annotations) -> None:
        _write(Path(path).expanduser(), self, _fingerprints(annotations))

    @classmethod
    def load(cls, path: str | Path, annotations: Annotations) -> "Proposals":
        """The proposals of these images, which the file may hold in another order and among others."""
        stored, fingerprints = _read(Path(path).expanduser())
        places = {fingerprint: place for place, fingerprint in enumerate(fingerprints)}
        wanted = _fingerprints(annotations)
        if missing := [index for index, fingerprint in enumerate(wanted) if fingerprint not in places]:
            raise UserError(
                f"{path} has no proposals for {len(missing)} of {len(wanted)} images, such as "
                f"{annotations.files[missing[0]]}; is it for other data, or have the images changed?"
            )
        return stored if wanted == fingerprints else cls.from_arrays([stored[places[each]] for each in wanted])


def cached_selective_search(annotations: Annotations, settings: SelectiveSearch) -> Proposals:
    """Search each image once for these settings; later calls, from any process, read the result."""
    fingerprints = _fingerprints(annotations)
    values = json.loads(json.dumps(asdict(settings)), parse_int=float)  # so that 25 and 25.0 are one setting
    key = hashlib.sha256(repr([VERSION, ALGORITHM_VERSION, values, fingerprints]).encode())
    path = cache_folder() / "proposals" / f"{key.hexdigest()[:32]}.npz"
    if not path.exists():  # it appears by a rename, so reading needs no lock
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                found = _each_image(
                    lambda index: selective_search(load_image(annotations, index), settings), annotations
                )
                progress = tqdm(found, "Selective search", len(annotations), leave=False, unit="image", disable=None)
                _write(path, Proposals.from_arrays(list(progress)), fingerprints)
    return _read(path)[0]


def _each_image(work: Callable[[int], Result], annotations: Annotations) -> Iterator[Result]:
    """Threads suffice: decoding, hashing, segmentation and grouping all release the interpreter's lock."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        yield from pool.map(work, range(len(annotations)))


def _fingerprints(annotations: Annotations) -> list[str]:
    def fingerprint(index: int) -> str:
        file = str(annotations.files[index])
        content = load_image(annotations, index).tobytes() if scenes.is_generated(file) else read_bytes(Path(file))
        digest = hashlib.sha256(content)
        as_stored = annotations.ignore_exif is not None and bool(annotations.ignore_exif[index])
        angle = 0.0 if annotations.angles is None else float(annotations.angles[index])
        # Ignoring the EXIF tag matters only to a photo that has one.
        digest.update(repr((as_stored and read_header(file).orientation > 1, angle)).encode())
        return digest.hexdigest()[:32]

    return list(_each_image(fingerprint, annotations))


def _write(path: Path, proposals: Proposals, fingerprints: list[str]) -> None:
    if len(proposals) != len(fingerprints):
        raise UserError(f"{path}: got proposals for {len(proposals)} images, but the data has {len(fingerprints)}")
    with write_atomically(path) as file:
        np.savez(file, version=VERSION, images=np.array(fingerprints, "S"), **vars(proposals))


def _read(path: Path) -> tuple[Proposals, list[str]]:
    try:
        with path.open("rb") as file:
            stored = np.lib.npyio.NpzFile(file)
            version = int(stored["version"])
            if version == VERSION:
                return Proposals(stored["boxes"], stored["offsets"]), stored["images"].astype(str).tolist()
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise UserError(f"{path} is damaged or is not a file of proposals; delete it and make it again") from error
    raise UserError(f"{path} has format version {version} and this detlight reads {VERSION}; make it again")
