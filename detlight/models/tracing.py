"""Learning how any timm model is wired, from the autograd graph of one tiny image."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

PROBE_SHAPE = (64, 96)


class Wiring:
    """Which parameters each output of `body` depends on, and which convolutions feed only a batch norm."""

    def __init__(self, body: nn.Module) -> None:
        producers: dict[Any, nn.Module] = {}
        sources: dict[nn.Module, Any] = {}
        calls: Counter[nn.Module] = Counter()

        def note_conv(conv: nn.Module, _: Any, output: Tensor) -> None:
            producers[output.grad_fn] = conv
            calls[conv] += 1

        def note_norm(norm: nn.Module, inputs: tuple[Tensor]) -> None:
            sources[norm] = inputs[0].grad_fn
            calls[norm] += 1

        hooks = [m.register_forward_hook(note_conv) for m in body.modules() if type(m) is nn.Conv2d]
        hooks += [m.register_forward_pre_hook(note_norm) for m in body.modules() if isinstance(m, nn.BatchNorm2d)]
        with torch.enable_grad():
            self.outputs: list[Tensor] = body.eval()(torch.zeros(1, 3, *PROBE_SHAPE))
        body.train()
        for hook in hooks:
            hook.remove()

        readers = Counter(_edges(self.outputs))
        self.norm_after: dict[nn.Module, nn.Module] = {
            producers[node]: norm
            for norm, node in sources.items()
            if node in producers and readers[node] == calls[norm] == calls[producers[node]] == 1
        }

    @staticmethod
    def parameters_behind(outputs: Iterable[Tensor]) -> set[Tensor]:
        return {node.variable for node in _edges(outputs) if hasattr(node, "variable")}


def _edges(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """Each node of the graph, once for each of its readers."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None:
            yield node
            if node not in seen:
                seen.add(node)
                pending += [source for source, _ in node.next_functions]
