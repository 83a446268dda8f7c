"""`model.compile`: a pass as one graph, compiled once for all shapes of images and numbers of objects."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from detlight.data.extents import MOST_SIDES
from detlight.inference.features import stored_inputs
from detlight.models import Detector, LossReport
from detlight.structures import SIZE_MULTIPLE, Batch

GRAPH_OPTIONS: dict[str, Any] = {"triton.cudagraphs": True, "triton.cudagraph_dynamic_shape_warn_limit": MOST_SIDES**2}


def measure(detector: Detector, batch: Batch, progress: Tensor) -> LossReport:
    return detector.measure(batch, progress, **stored_inputs(detector, batch))


def measure_compiled(
    detector: Detector, batch: Batch, progress: Tensor, cuda_graphs: bool = False, dynamic: bool = True
) -> LossReport:
    """With `cuda_graphs`, the next call overwrites this one's results and gradients. One shape needs no `dynamic`."""
    # In blocks, the compiler knows that each stride divides the sides, and need not ask how they are rounded.
    blocks = batch.images.unflatten(3, (-1, SIZE_MULTIPLE)).unflatten(2, (-1, SIZE_MULTIPLE))
    rows = batch.boxes, batch.labels, batch.ignored, batch.proposals, batch.proposals_valid
    varying = [(blocks, [2, 4]), *((level, [2, 3]) for level in getattr(batch, "maps", ()))]
    varying += [(tensor, [1]) for tensor in rows if tensor is not None]
    for tensor, axes in varying if dynamic else ():
        torch._dynamo.maybe_mark_dynamic(tensor, axes)
    if cuda_graphs:
        torch.compiler.cudagraph_mark_step_begin()
    with torch._dynamo.config.patch(optimize_ddp=False):  # or it is cut into one graph for each of DDP's buckets
        return _compiled(cuda_graphs)(detector, replace(batch, images=blocks), progress)


def keep_gradients(model: nn.Module) -> None:
    """Move them out of the CUDA graphs' memory, so that further passes can add to them."""
    for weight in model.parameters():
        if weight.grad is not None:
            weight.grad = weight.grad.clone()


@cache
def _compiled(cuda_graphs: bool) -> Callable[..., LossReport]:
    """It takes the detector as an argument, so that a copy of the module trains its own."""
    return torch.compile(_measure_blocks, options=GRAPH_OPTIONS if cuda_graphs else None)


def _measure_blocks(detector: Detector, batch: Batch, progress: Tensor) -> LossReport:
    return measure(detector, replace(batch, images=batch.images.flatten(4, 5).flatten(2, 3)), progress)
