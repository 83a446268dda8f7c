"""Fake CUDA tensors have a shape, a type and a device but no values. They take a GPU's route through the code."""

import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode


@contextmanager
def fake_gpu() -> Iterator[None]:
    """`.to("cuda")` works, and so does CUDA's autocast. Mixing devices raises an error, as does reading a value."""
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
        patch("torch.cuda.is_bf16_supported", return_value=True),
    ):
        yield


@torch.no_grad()
def backward(loss: Tensor) -> None:
    """Run the nodes of the backward pass in autograd's order. Its own engine needs a real GPU to do so."""
    gradients, queue = {loss.grad_fn: [torch.ones_like(loss)]}, [(0, loss.grad_fn)]
    while queue:
        node = heapq.heappop(queue)[1]
        results = getattr(node, "apply", node)(*gradients.pop(node))
        for (earlier, place), result in zip(node.next_functions, _as_tuple(results), strict=False):
            if earlier is None or result is None:
                continue
            wanted = earlier._input_metadata
            if earlier not in gradients:
                gradients[earlier] = [None] * len(wanted)
                if earlier.next_functions:  # or it is a weight's
                    heapq.heappush(queue, (-earlier._sequence_nr(), earlier))
            result, held = result.sum_to_size(wanted[place].shape).to(wanted[place].dtype), gradients[earlier][place]
            gradients[earlier][place] = result if held is None else held + result


def _as_tuple(results: object) -> tuple:
    return results if isinstance(results, tuple) else (results,)
