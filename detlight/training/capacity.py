"""`data.max_images_per_device`: what `auto` comes to, and what to do when memory runs out."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from detlight.data.extents import largest_extent
from detlight.memory import memory_explained
from detlight.ops.selftest import check_ops
from detlight.structures import Batch
from detlight.training import ranks
from detlight.training.datamodule import DetectionData
from detlight.training.module import DetectionModule
from detlight.training.trainer import Trainer

USABLE_SHARE = 0.75  # of a GPU's memory; the rest is for fragmentation, NCCL and CUDA's libraries
WEIGHT_COPIES = 4  # the weights, the gradients that are being accumulated, and two moments of the optimiser
PROPOSALS = 2000  # for a detector without an RPN
CPU_IMAGES = 4


def images_per_pass(trainer: Trainer, data: DetectionData, build_module: Callable[[], DetectionModule]) -> int:
    """From one image, larger than any in the data, and from the GPU's whole memory, whatever else runs on it now."""
    device = trainer.strategy.root_device
    if device.type != "cuda":
        return min(CPU_IMAGES, data.batch_size)
    check_ops(device)
    with memory_explained("a trial of one image", "lower data.size"):
        most = images_that_fit(trainer, data, build_module(), torch.cuda.get_device_properties(device).total_memory)
    torch.cuda.empty_cache()
    return most


def images_that_fit(trainer: Trainer, data: DetectionData, model: DetectionModule, memory: int) -> int:
    device, blank = trainer.strategy.root_device, {"proposals": torch.tensor([[0.0, 0, 1, 1]])}
    batch = Batch.from_lists([torch.zeros(3, 1, 1, dtype=torch.uint8)], [blank])
    batch = batch.padded(largest_extent(data.training_set(data.train))._replace(proposals=PROPOSALS)).to(device)
    model.to(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    with trainer.precision_plugin.forward_context():
        terms = model.detector.loss(batch)
    torch.stack(list(terms.values())).sum().backward()
    per_image = torch.cuda.max_memory_allocated(device) - before
    fixed = sum(weight.nbytes * (WEIGHT_COPIES if weight.requires_grad else 1) for weight in model.parameters())
    return max(1, min(data.batch_size, int((USABLE_SHARE * memory - fixed) / per_image)))


def shortage_explained(data: DetectionData) -> AbstractContextManager[None]:
    share = -(-data.batch_size // (data.passes * ranks.count()))
    advice = f"set data.max_images_per_device below {share}" if share > 1 else "lower data.size"
    return memory_explained("training", advice)
