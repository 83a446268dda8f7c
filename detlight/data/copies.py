"""Finding the images of a data set that are one photo: exact copies, re-encodings, and Roboflow's augmented copies."""

import os
import re
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from detlight.annotations import Annotations
from detlight.data import scenes
from detlight.data.decoding import orient
from detlight.data.images import read_header, read_image

ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9A-Za-z]+\.\w+")
MOST_DECODED = 10_000  # in a larger set, only images that look like copies from the outside are decoded
THUMBNAIL, COARSE = 32, 4  # pixels a side
TOLERANCE = 6  # grey levels by which any pixel of a re-encoding's thumbnail may differ
NEIGHBOURS = 8
MOST_COPIES = (8, 0.05)  # more images that look alike than this count and this share are frames of a fixed camera


def group_copies(annotations: Annotations) -> NDArray[np.int32]:
    """[I] a number from 0 for each image, the same for copies."""
    files = annotations.files.tolist()
    originals = [ROBOFLOW_COPY.fullmatch(file.rpartition(os.sep)[2]) for file in files]
    links = [_equal([found[1] if found else index for index, found in enumerate(originals)])]
    suspects = np.flatnonzero([not scenes.is_generated(file) for file in files])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if len(suspects) > MOST_DECODED:
            suspects = suspects[_look_like_copies(annotations, suspects)]
        thumbnails = np.array(list(pool.map(_thumbnail, [files[index] for index in suspects])))
    if len(suspects):
        links.append(suspects[_equal([thumbnail.tobytes() for thumbnail in thumbnails])])
        alike = suspects[_alike(thumbnails)]
        clusters = _components(len(files), alike)
        is_small = np.bincount(clusters)[clusters] <= max(MOST_COPIES[0], MOST_COPIES[1] * len(files))
        links.append(alike[is_small[alike[:, 0]]])
    return _components(len(files), np.concatenate(links))


def _look_like_copies(annotations: Annotations, indices: np.ndarray) -> NDArray[np.bool_]:
    """Whether another image has the same length and middle bytes, or the same boxes relative to its size."""
    files = annotations.files[indices].tolist()
    lengths = [os.stat(file).st_size for file in files]  # noqa: PTH116 (quicker)
    counts = Counter(lengths)
    contents = [(n, _middle(file, n) if counts[n] > 1 else 0) for file, n in zip(files, lengths, strict=True)]
    shares = (annotations.boxes / np.tile(annotations.sizes[annotations.image_indices, ::-1], 2)).round(3)
    spans = zip(annotations.offsets[indices].tolist(), annotations.offsets[indices + 1].tolist(), strict=True)
    layouts = [shares[start:end].tobytes() or index for index, (start, end) in enumerate(spans)]
    return np.isin(np.arange(len(files)), np.concatenate([_equal(contents), _equal(layouts)]))


def _middle(file: str, length: int) -> int:
    with open(file, "rb", buffering=0) as opened:  # noqa: PTH123
        return zlib.crc32(os.pread(opened.fileno(), 4096, length // 2))


def _thumbnail(file: str) -> np.ndarray:
    status = os.stat(file)  # noqa: PTH116
    return _remembered_thumbnail(file, status.st_size, status.st_mtime_ns)


@lru_cache(2 * MOST_DECODED)  # training reads both parts of a split
def _remembered_thumbnail(file: str, *version: int) -> np.ndarray:
    with open(file, "rb") as opened:  # noqa: PTH123
        content = opened.read()
    try:  # a JPEG decodes several times sooner at a reduced size
        grey = simplejpeg.decode_jpeg(content, "GRAY", min_height=8 * THUMBNAIL, min_width=8 * THUMBNAIL)
        grey = np.ascontiguousarray(orient(grey, read_header(file).orientation))
    except ValueError:
        grey = cv2.cvtColor(read_image(file), cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA)


def _alike(thumbnails: np.ndarray) -> np.ndarray:
    """[K, 2] pairs that differ by at most the tolerance. A tree over coarser thumbnails finds the few to compare."""
    coarse = thumbnails.reshape(-1, COARSE, THUMBNAIL // COARSE, COARSE, THUMBNAIL // COARSE).mean(axis=(2, 4))
    points = coarse.reshape(len(coarse), -1)
    _, near = KDTree(points).query(points, NEIGHBOURS, p=np.inf, distance_upper_bound=TOLERANCE)
    pairs = np.column_stack([np.arange(len(points)).repeat(NEIGHBOURS), near.ravel()])
    pairs = pairs[(pairs[:, 1] < len(points)) & (pairs[:, 0] != pairs[:, 1])]
    is_alike = [cv2.norm(thumbnails[one], thumbnails[two], cv2.NORM_INF) <= TOLERANCE for one, two in pairs.tolist()]
    return pairs[np.array(is_alike, bool)]


def _equal(keys: Sequence[Hashable]) -> np.ndarray:
    """[K, 2] each place whose key came before, with the first place of that key."""
    first: dict[Hashable, int] = {}
    pairs = [(place, first[key]) for place, key in enumerate(keys) if first.setdefault(key, place) != place]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _components(count: int, links: np.ndarray) -> NDArray[np.int32]:
    return connected_components(coo_array((np.ones(len(links)), links.T), (count, count)), directed=False)[1]
