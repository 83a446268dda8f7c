"""Learning how any network is wired, from the autograd graph of one tiny image."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

PROBE_SHAPE = (64, 96)


def probe(network: nn.Module, run: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
    """`run` on a tiny image, with a graph. `network` is in evaluation mode meanwhile, so it stays as it is."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    with torch.enable_grad():
        outputs = run(next(network.parameters()).new_zeros(1, 3, *PROBE_SHAPE).requires_grad_())
    for module, training in modes.items():
        module.training = training
    return outputs


def parameters_behind(outputs: Iterable[Tensor]) -> set[Tensor]:
    return {node.variable for node in edges(outputs) if hasattr(node, "variable")}


def edges(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """Each node of the graph, once for each of its readers."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None:
            yield node
            if node not in seen:
                seen.add(node)
                pending += [source for source, _ in node.next_functions]
