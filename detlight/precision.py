"""TF32: a GPU rounds the inputs of a float32 product to 10 bits. torch allows it in convolutions by default."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """In convolutions and matrix products, for this block. Inside a compiled graph it cannot be changed."""
    if torch.compiler.is_compiling():
        yield
        return
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    # Read by the new name and written by the old one: any other mix can make torch raise an error.
    states = (cudnn, cudnn.conv.fp32_precision), (matmul, matmul.fp32_precision)  # type: ignore[attr-defined]
    changed = [library for library, state in states if (state == "tf32") != allowed]
    for library in changed:
        library.allow_tf32 = allowed  # type: ignore[union-attr]
    try:
        yield
    finally:
        for library in changed:
            library.allow_tf32 = not allowed  # type: ignore[union-attr]
