import os
from pathlib import Path

import pytest
import torch

from detlight import native

# test_emulation.py runs these tests again in a process where the CUDA kernels stand in for the CPU's.
EMULATED = os.environ.get("DETLIGHT_EMULATED_KERNELS")
if EMULATED:
    native.FOLDER = Path(EMULATED)


@pytest.fixture(params=["emulated"] if EMULATED else ["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def runs_cuda_kernels(device):
    return device.type == "cuda" or bool(EMULATED)
