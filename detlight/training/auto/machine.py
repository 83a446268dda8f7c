"""What `auto` needs to know of the hardware."""

import os
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Machine:
    has_gpu: bool
    has_bf16: bool  # in hardware; emulated, it is slower than float32
    cores: int


def this_machine(accelerator: object) -> Machine:
    cores = len(os.sched_getaffinity(0))
    if accelerator != "cpu" and torch.cuda.is_available():
        return Machine(True, torch.cuda.is_bf16_supported(including_emulation=False), cores)
    return Machine(False, torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported(), cores)
