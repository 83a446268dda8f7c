import os
from pathlib import Path

import pytest
import torch

from detlight import native

# test_emulation.py runs these tests again in a process where the CUDA kernels stand in for the CPU's.
EMULATED = os.environ.get("DETLIGHT_EMULATED_KERNELS")
if EMULATED:
    native.FOLDER = Path(EMULATED)

DEVICES = ["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available()]


@pytest.fixture(params=["emulated"] if EMULATED else DEVICES)
def device(request):
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def runs_cuda_kernels(device):
    return device.type == "cuda" or bool(EMULATED)
