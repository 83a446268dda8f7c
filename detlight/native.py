"""Finds and loads the libraries that setup.py compiles. Importing this does not import torch."""

import ctypes
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from detlight.errors import UserError

FOLDER = Path(__file__).parent
INSTRUCTION_SETS = ("avx512", "avx2", "baseline")  # a processor that runs one also runs those after it
REBUILD = "run `make -B install` in the checkout, or install detlight again with pip --no-cache-dir"


@dataclass(frozen=True)
class Backends:
    cpu: str  # the instruction set in use
    cuda_problem: str | None  # why there are no CUDA kernels, or None if there are


def library_path(name: str) -> Path:
    return FOLDER / f"_{name}.so"


@cache
def plain_library() -> ctypes.CDLL:
    """The `extern "C"` functions of csrc/plain, which need no torch."""
    if not library_path("plain").exists():
        raise UserError(f"detlight's C++ code is not built: {REBUILD}")
    return ctypes.CDLL(str(library_path("plain")))


@cache
def load_kernels() -> Backends:
    """Register the best CPU kernels that this processor runs, and the CUDA kernels if they were built."""
    import torch

    capability = torch.backends.cpu.get_cpu_capability().lower()
    runnable = INSTRUCTION_SETS[INSTRUCTION_SETS.index(capability) if capability in INSTRUCTION_SETS else -1 :]
    cpu = next((name for name in runnable if library_path(name).exists()), None)
    if cpu is None:
        raise UserError(f"detlight's kernels are not built for this processor: {REBUILD}")
    if problem := _load(cpu):
        raise UserError(problem)
    if not library_path("cuda").exists():
        if torch.version.cuda is None:
            return Backends(cpu, "this torch has no CUDA support")
        major = torch.version.cuda.split(".")[0]
        return Backends(cpu, f"detlight was built for the CPU only: put nvcc {major} on PATH, then {REBUILD}")
    return Backends(cpu, _load("cuda"))


def _load(name: str) -> str | None:
    import torch

    try:
        torch.ops.load_library(str(library_path(name)))
    except OSError as error:
        return (
            f"{library_path(name)} does not load with torch {torch.__version__} ({error.__cause__ or error}): {REBUILD}"
        )
    return None
