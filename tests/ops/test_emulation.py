"""The CUDA kernels, unchanged, pass the ops' own tests on the CPU; and a bug in them would not."""

import re
import sys

import pytest

from tests.ops import emulation


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    if sys.platform != "linux" or emulation.compiler_library("libasan.so") is None:
        pytest.skip("needs Linux and GCC's AddressSanitizer")
    return emulation.compile_all(tmp_path_factory.mktemp("objects"))


def test_cuda_kernels_pass_the_op_tests(objects, tmp_path):
    emulation.link(objects.values(), tmp_path)
    run = emulation.run_tests(tmp_path, *emulation.OP_TESTS, "-k", "emulated")
    assert run.returncode == 0, run.stdout
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) > 100


def test_a_planted_indexing_bug_is_caught(objects, tmp_path):
    # One thread too many reads a box past the end. Nothing uses it, so only the sanitizer can tell.
    source = (emulation.ROOT / "csrc/cuda/matching.cu").read_text()
    assert source.count("if (exists) box =") == 1
    (tmp_path / "matching.cu").write_text(source.replace("if (exists) box =", "if (i <= task.size) box ="))
    planted = emulation.compile_source(tmp_path / "matching.cu", tmp_path)
    emulation.link((objects | {"matching.cu": planted}).values(), tmp_path)
    run = emulation.run_tests(tmp_path, "tests/ops/test_matching.py", "-k", "emulated")
    assert run.returncode != 0
    assert re.search(r"heap-buffer-overflow.*matching\.cu", run.stdout, re.DOTALL), run.stdout
