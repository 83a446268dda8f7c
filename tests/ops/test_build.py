"""Which libraries setup.py builds, and which of them detlight.native loads."""

import os
import runpy
import subprocess
import sys

import pytest
import setuptools
import torch
from torch.utils import cpp_extension

from detlight import native
from detlight.errors import UserError
from tests.ops.emulation import OP_TESTS, ROOT


@pytest.fixture
def plan(monkeypatch, tmp_path):
    """Runs setup.py up to its call of setup(), with nothing but `tmp_path` on PATH."""
    settings = {}
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    monkeypatch.setattr(setuptools, "setup", settings.update)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")

    def run_setup():
        runpy.run_path("setup.py")
        return settings

    return run_setup


def install_nvcc_wrapper(folder, major):
    plan = f"_HERE_={folder}/toolkit/bin\ngcc -D__CUDACC_VER_MAJOR__={major} -E"
    (folder / "nvcc").write_text(f"#!/bin/sh\necho '{plan}' >&2\n")
    (folder / "nvcc").chmod(0o755)


def names(settings):
    return {extension.name for extension in settings["ext_modules"]}


def test_cuda_is_built_with_a_matching_nvcc_and_no_gpu(plan, tmp_path):
    install_nvcc_wrapper(tmp_path, 13)
    assert {"detlight._cuda", "detlight._baseline", "detlight._plain"} <= names(plan())
    assert str(tmp_path / "toolkit") == cpp_extension.CUDA_HOME
    assert os.environ["TORCH_CUDA_ARCH_LIST"].endswith("+PTX")


@pytest.mark.parametrize(("major", "reason"), [(None, "nvcc was not found"), (12, "is for CUDA 12, but torch")])
def test_otherwise_the_build_says_why_it_is_cpu_only(plan, tmp_path, capsys, major, reason):
    if major:
        install_nvcc_wrapper(tmp_path, major)
    assert "detlight._cuda" not in names(plan())
    assert reason in capsys.readouterr().err


def test_a_missing_compiler_gets_a_plain_message(plan):
    os.environ["CXX"] = "no-such-compiler"
    build = plan()["cmdclass"]["build_ext"](setuptools.Distribution())
    with pytest.raises(SystemExit, match=r"needs a C\+\+ compiler, and 'no-such-compiler' was not found"):
        build.run()


def test_back_ends_can_be_chosen(plan):
    os.environ["DETLIGHT_BACKENDS"] = "baseline"
    assert names(plan()) == {"detlight._plain", "detlight._baseline"}
    os.environ["DETLIGHT_BACKENDS"] = "gpu"
    with pytest.raises(SystemExit, match="takes some of baseline"):
        plan()


def test_a_missing_or_damaged_library_says_how_to_rebuild(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "FOLDER", tmp_path)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    (tmp_path / "_avx512.so").touch()
    with pytest.raises(UserError, match=r"not built for this processor.*make"):
        native.load_kernels.__wrapped__()
    (tmp_path / "_baseline.so").touch()
    with pytest.raises(UserError, match=r"_baseline\.so does not load.*make"):
        native.load_kernels.__wrapped__()


@pytest.mark.parametrize(
    "name", native.INSTRUCTION_SETS[native.INSTRUCTION_SETS.index(native.load_kernels().cpu) + 1 :]
)
def test_older_instruction_sets_pass_the_op_tests_too(name):
    if not native.library_path(name).exists():
        pytest.skip(f"the {name} library was not built")
    script = f"import pytest, detlight.native as n; assert n.load_kernels().cpu == {name!r}; exit(pytest.main())"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": name.replace("baseline", "default"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", script, "-q", "-x", "-p", "no:cacheprovider", *OP_TESTS]
    run = subprocess.run(command, cwd=ROOT, env=environment, text=True, capture_output=True)
    assert run.returncode == 0, run.stdout + run.stderr
