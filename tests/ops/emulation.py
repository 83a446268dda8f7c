"""Builds csrc/cuda for the CPU, on the shim in emulator/, and runs op tests on it under AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from detlight import native

ROOT = Path(__file__).parents[2]
SHIM = Path(__file__).with_name("emulator")
OP_TESTS = [f"tests/ops/test_{name}.py" for name in ("nms", "soft_nms", "matching", "regions", "finish")]
TORCH = Path(torch.__file__).parent
COMPILER = os.environ.get("CXX", "g++")
FLAGS = [
    *("-std=c++20", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden"),
    *(
        "-DDETLIGHT_CUDA",
        "-DTORCH_TARGET_VERSION=0x020B000000000000",
        f"-I{SHIM}",
        f"-I{ROOT / 'csrc'}",
        f"-I{TORCH / 'include'}",
    ),
]
SANITIZERS = [
    "-fsanitize=address,alignment,bounds,shift,float-cast-overflow,signed-integer-overflow",
    "-fno-sanitize-recover=all",
]


def compiler_library(name):
    path = Path(subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip())
    return path if path.is_absolute() else None


def compile_source(source, folder):
    # Only kernels are instrumented: the sanitizer cannot follow the scheduler from one stack to another.
    options = {".cu": ["-O1", "-g1", *SANITIZERS], ".cpp": ["-O2" if source.parent == SHIM else "-O0"]}[source.suffix]
    output = folder / f"{source.name}.o"
    subprocess.run([COMPILER, *FLAGS, *options, "-x", "c++", "-c", source, "-o", output], check=True)
    return output


def compile_all(folder):
    sources = [*ROOT.glob("csrc/cuda/*.cu"), *ROOT.glob("csrc/bindings/*.cpp"), SHIM / "fibres.cpp"]
    return {source.name: compile_source(source, folder) for source in sources}


def link(objects, folder):
    """The library takes the place of the CPU kernels, under the name that detlight.native looks for."""
    libraries = [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
    subprocess.run([COMPILER, "-shared", *SANITIZERS, *objects, *libraries, "-o", folder / "_baseline.so"], check=True)
    (folder / "_plain.so").symlink_to(native.library_path("plain"))


def run_tests(folder, *arguments):
    environment = os.environ | {
        "DETLIGHT_EMULATED_KERNELS": str(folder),
        # Python is not linked with libstdc++, which the sanitizer must find at start in order to follow exceptions.
        "LD_PRELOAD": f"{compiler_library('libasan.so')} {compiler_library('libstdc++.so')}",
        # Fresh memory reads as NaN or -1, so a cell that a kernel leaves unwritten fails its test.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=16777216:malloc_context_size=0:"
        "detect_stack_use_after_return=0:quarantine_size_mb=16",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    options = ["-q", "-x", "--capture=no", "-p", "no:cacheprovider", f"--confcutdir={SHIM.parent}"]
    command = [sys.executable, "-m", "pytest", *options, *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
