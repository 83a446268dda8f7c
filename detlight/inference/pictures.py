"""The pictures of `predict`: drawn while the model works, but put in place only once the detections are saved."""

import os
import sys
import zlib
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Self

import numpy as np

from detlight.errors import UserError
from detlight.storage import write_atomically

if TYPE_CHECKING:
    from detlight.inference.predictor import Prediction

LONGEST_NAME = 255  # bytes
WAITING_PIXELS = 2**24  # of images that are not drawn yet; past this, the model waits


def picture_name(name: str) -> Path:
    path = Path(name if name.endswith(".jpg") else f"{name}.drawn.jpg")
    if len(encoded := os.fsencode(path.name)) <= LONGEST_NAME:
        return path
    return path.with_name(f"{path.name[:50]}.{zlib.crc32(encoded):08x}.jpg")


class Pictures:
    """They wait in a file without a name, so that an interrupted run leaves none beside an earlier result."""

    def __init__(self, folder: Path, least_score: float) -> None:
        self.least_score = least_score
        self._spool, self._thread = TemporaryFile(dir=folder, buffering=0), ThreadPoolExecutor(1)  # noqa: SIM115
        self._places: dict[Path, Future[tuple[int, int]]] = {}  # each picture's start and length in the spool
        self._waiting: dict[Future[tuple[int, int]], int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._spool.close()

    def draw(self, path: Path, image: np.ndarray, found: "Prediction") -> None:
        while sum(self._waiting.values()) > WAITING_PIXELS:
            wait([oldest := next(iter(self._waiting))])
            del self._waiting[oldest]
        self._places[path] = future = self._thread.submit(self._draw, path, image, found)
        self._waiting = {each: pixels for each, pixels in self._waiting.items() if not each.done()}
        self._waiting[future] = image.shape[0] * image.shape[1]

    def publish(self) -> int:
        """Returns how many failed. The last goes first, so that the spool shrinks as the pictures take up room."""
        failures = 0
        for path, future in reversed(self._places.items()):
            try:
                start, length = future.result()
                content = os.pread(self._spool.fileno(), length, start)
                self._spool.truncate(start)
                with write_atomically(path) as file:
                    file.write(content)
            except (UserError, OSError) as error:
                print(f"error: {error}", file=sys.stderr)
                failures += 1
        return failures

    def _draw(self, path: Path, image: np.ndarray, found: "Prediction") -> tuple[int, int]:
        from detlight.reports import drawing  # Matplotlib's fonts are slow to import

        count = sum(score >= self.least_score for score in found.scores.tolist())
        sigmas = None if found.sigmas is None else found.sigmas[:count].tolist()
        picture = drawing.draw_boxes(
            image, found.boxes[:count].tolist(), found.names[:count], found.scores[:count].tolist(), sigmas
        )
        content, start = drawing.encode_image(path, picture), self._spool.tell()
        if self._spool.write(content) < len(content):
            raise UserError(f"{path}: cannot write the picture, since the disk is full")
        return start, len(content)
