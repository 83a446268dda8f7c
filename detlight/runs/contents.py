"""Digests of what a run reads: annotations, images, weights and proposals. None depends on where a file lies."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from detlight.annotations import Annotations
from detlight.data import scenes
from detlight.digests import digest

# An edit to a compressed image shifts all bytes after it, and other pixels differ everywhere.
BLOCKS, BLOCK_BYTES = 4, 2048
FILES_A_TASK = 256


def annotations_digest(annotations: Annotations) -> str:
    names = (
        "classes",
        "category_ids",
        "image_ids",
        "sizes",
        "offsets",
        "boxes",
        "class_indices",
        "areas",
        "crowd",
        "difficult",
    )
    as_stored = [] if annotations.ignore_exif is None else np.flatnonzero(annotations.ignore_exif).tolist()
    return digest([*(getattr(annotations, name) for name in names), as_stored])


def outlines_digest(annotations: Annotations) -> str:
    return digest(vars(annotations.read_outlines()).values() if annotations.read_outlines else ())


def images_digest(annotations: Annotations) -> str:
    """From each file's length and a few blocks of it, so that 100,000 images take seconds."""
    files = annotations.files.tolist()
    tasks = [files[start : start + FILES_A_TASK] for start in range(0, len(files), FILES_A_TASK)]
    with ThreadPoolExecutor(8) as pool:  # a cluster's file system is slow to answer, but answers many at once
        return digest(pool.map(lambda some: digest(map(image_sample, some)), tasks))


def file_digest(path: str) -> str:
    """A checkpoint counts by its classes and weights, and not by the times and paths that it also holds."""
    if Path(path).suffix != ".ckpt":
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    from detlight.models.checkpoints import read_checkpoint  # not at the top: `compare` needs no torch

    described = read_checkpoint(path)["detlight"]
    return digest([described["classes"], *(weight.float().numpy() for weight in described["weights"].values())])


def image_sample(path: str) -> bytes:
    if scenes.is_generated(path):
        return path.encode()
    with Path(path).open("rb", buffering=0) as file:
        length = os.fstat(file.fileno()).st_size
        starts = (max(0, length * block // BLOCKS - BLOCK_BYTES) for block in range(1, BLOCKS + 1))
        return b"".join([length.to_bytes(8), *(os.pread(file.fileno(), BLOCK_BYTES, start) for start in starts)])
