"""A short checksum of values in memory. Runs store it, so it must never change."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np


def digest(parts: Iterable[Any]) -> str:
    """Of arrays, bytes and plain values."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            part = np.ascontiguousarray(part).tobytes()
        elif not isinstance(part, bytes):
            part = ascii(part.tolist() if isinstance(part, np.ndarray) else part).encode()
        total.update(len(part).to_bytes(8) + part)
    return total.hexdigest()[:16]
