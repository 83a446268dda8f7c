"""Compiles csrc/ into one library for each back end; detlight.native picks among them at run time.

DETLIGHT_BACKENDS=avx2,cuda builds only those named. TORCH_CUDA_ARCH_LIST chooses the GPU architectures.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup

try:
    import torch
    from torch.utils import cpp_extension
except ImportError:
    sys.exit("error: building detlight needs torch: install it first, or leave out --no-build-isolation")

CSRC = Path("csrc")
BINDINGS = "bindings/*.cpp"
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020B000000000000"  # torch 2.11 and later
# Without fused multiply-adds, every back end computes the same IoU as torchvision.
CXX_FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno"]
LIBRARY_FLAGS = [*CXX_FLAGS, STABLE_ABI, "-fvisibility=hidden"]
NVCC_FLAGS = ["-O3", "--fmad=false", "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage"]
INSTRUCTION_SETS = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mbmi"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mbmi"]


def sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in CSRC.glob(pattern))


def kernel_library(kind, backend: str, files: list[str], flags: list[str], nvcc_flags: list[str]) -> Extension:
    return kind(
        f"detlight._{backend}",
        files,
        depends=["setup.py", *sources("**/*.h", "**/*.cuh", BINDINGS)],
        include_dirs=[str(CSRC.resolve())],
        extra_compile_args={"cxx": [*LIBRARY_FLAGS, *flags], "nvcc": nvcc_flags},
        py_limited_api=True,
    )


def find_cuda() -> Path:
    """The toolkit whose nvcc matches torch's CUDA; otherwise LookupError with the reason."""
    if torch.version.cuda is None:
        raise LookupError("this torch has no CUDA support")
    nvcc = shutil.which(f"{cpp_extension.CUDA_HOME}/bin/nvcc") or shutil.which("nvcc")
    if nvcc is None:
        raise LookupError("nvcc was not found on PATH or under CUDA_HOME")
    # nvcc may be a wrapper script, so ask it where it lives.
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True).stderr
    folder, major = re.search(r"_HERE_=(.+)", plan), re.search(r"__CUDACC_VER_MAJOR__=(\d+)", plan)
    if folder is None or major is None:
        raise LookupError(f"{nvcc} does not run")
    if major[1] != torch.version.cuda.split(".")[0]:
        raise LookupError(f"{nvcc} is for CUDA {major[1]}, but torch is for CUDA {torch.version.cuda}")
    return Path(folder[1]).parent


def cuda_libraries() -> list[Extension]:
    try:
        cpp_extension.CUDA_HOME = str(find_cuda())
    except LookupError as reason:
        print(f"detlight: building for the CPU only, because {reason}", file=sys.stderr)
        return []
    # The GPUs of the building machine, if any, say nothing about a cluster's. Later GPUs compile the PTX.
    oldest = "7.0" if torch.version.cuda.startswith("12.") else "7.5"
    os.environ["TORCH_CUDA_ARCH_LIST"] = os.environ.get("TORCH_CUDA_ARCH_LIST") or f"{oldest};8.0;9.0+PTX"
    files, flags = sources(BINDINGS, "cuda/*.cu"), ["-DDETLIGHT_CUDA", "-DUSE_CUDA"]
    return [kernel_library(cpp_extension.CUDAExtension, "cuda", files, flags, [*NVCC_FLAGS, *flags])]


def libraries() -> list[Extension]:
    known = [*INSTRUCTION_SETS, "cuda"]
    wanted = os.environ.get("DETLIGHT_BACKENDS", "").replace(",", " ").split() or known
    if not set(wanted) <= set(known):
        sys.exit(f"error: DETLIGHT_BACKENDS takes some of {','.join(known)}, not {','.join(wanted)}")
    plain = Extension(
        "detlight._plain", sources("plain/*.cpp"), depends=sources("plain/*.h"), extra_compile_args=[*CXX_FLAGS]
    )
    cpu = [
        kernel_library(cpp_extension.CppExtension, name, sources("cpu/*.cpp"), flags, [])
        for name, flags in INSTRUCTION_SETS.items()
        if name in wanted
    ]
    return [*([plain] if plain.sources else []), *cpu, *(cuda_libraries() if "cuda" in wanted else [])]


class Build(cpp_extension.BuildExtension):
    def __init__(self, *args, **kwargs) -> None:
        # ninja is installed beside Python, which is not on PATH unless the environment is activated.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        super().__init__(*args, no_python_abi_suffix=True, **kwargs)

    def run(self) -> None:
        compiler = shlex.split(cpp_extension.get_cxx_compiler())[0]
        if shutil.which(compiler) is None:
            sys.exit(
                f"error: detlight needs a C++ compiler, and {compiler!r} was not found. Install one (apt install g++, "
                "dnf install gcc-c++, xcode-select --install or module load gcc), or name it in CXX."
            )
        super().run()

    def build_extension(self, extension: Extension) -> None:
        shared = self.build_temp
        if extension.name.removeprefix("detlight._") in INSTRUCTION_SETS:
            # The bindings need no vectors, so the CPU libraries share one compilation of them.
            extension.extra_objects = self.compiler.compile(
                sources(BINDINGS), shared, include_dirs=extension.include_dirs, extra_postargs=LIBRARY_FLAGS
            )
        # The libraries share sources but not flags, so each needs its own folder of objects.
        self.build_temp = str(Path(shared, extension.name))
        super().build_extension(extension)
        self.build_temp = shared

    def copy_file(self, source, destination, *args, **kwargs):
        # A running job may have the old library mapped, or be about to load it.
        Path(shutil.copy(source, f"{destination}.new")).replace(destination)
        return destination, True


setup(
    packages=[*find_namespace_packages(include=["detlight", "detlight.*"]), "detlight.configs"],
    package_dir={"detlight": "detlight", "detlight.configs": "configs"},
    package_data={"detlight.configs": ["**/*"], "": ["*.html", "*.css", "*.js", "py.typed"]},
    include_package_data=False,
    ext_modules=libraries(),
    cmdclass={"build_ext": Build},
)
