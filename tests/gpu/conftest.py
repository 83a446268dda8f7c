import pytest
import torch

from tests.ops.conftest import device  # noqa: F401


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
