"""Running out of memory, as one line that says what to lower."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from detlight.errors import UserError

# Of torch's two allocators, the driver, cuBLAS and cuDNN. Only the first has an exception of its own.
SHORTAGE = re.compile(r"out of memory|can't allocate memory|_ALLOC(ATION)?_FAILED")


class OutOfMemoryError(UserError, torch.OutOfMemoryError):
    """Code that catches torch's error, to try again with less, catches this one too."""


@contextmanager
def memory_explained(activity: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, UserError) or not SHORTAGE.search(str(error)):
            raise
        raise OutOfMemoryError(f"memory ran out in {activity}; {advice}") from error
