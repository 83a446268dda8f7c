"""A function and its backward pass as CUDA graphs, recorded from the kernels that it launches. Nothing is compiled."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Function = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]  # from an input and weights to outputs


class Workspace:
    """The memory that all recordings on a device share, so that hundreds of shapes need little more than one."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.buffers: dict[Hashable, Tensor] = {}
        self.holder: object = None  # the call whose activations are in the pool

    def buffer(self, name: Hashable, like: Tensor) -> Tensor:
        """Outside the pool. Tensors of one name and of about one size get the same memory."""
        layout = torch.empty_like(like, device="meta")
        key = name, like.dtype, (length := 1 << (like.numel() - 1).bit_length())
        if key not in self.buffers:
            self.buffers[key] = like.new_empty(length, device=self.stream.device)
        return self.buffers[key].as_strided(layout.shape, layout.stride())

    def record(self, work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.pool, capture_error_mode="thread_local")  # the loader's thread goes on pinning
            try:
                return graph, work()
            finally:
                graph.capture_end()


class Recording:
    """`function` for inputs like `x`. It must be pure, and give outputs like `examples`, each with a gradient."""

    def __init__(
        self, function: Function, x: Tensor, weights: Sequence[Tensor], examples: Sequence[Tensor], workspace: Workspace
    ) -> None:
        self.workspace, self.x = workspace, workspace.buffer("input", x)
        # They carry the outputs' gradients too.
        self.outputs = [workspace.buffer(("output", number), each) for number, each in enumerate(examples)]
        self.gradients = [workspace.buffer(("gradient", number), each) for number, each in enumerate(weights)]
        # Autograd would wait for the stream on which the weights' own gradients are added up.
        aliases = [weight.detach().requires_grad_() for weight in weights]

        def forward() -> Sequence[Tensor]:
            outputs = function(self.x, aliases)
            _copy(self.outputs, outputs)
            return outputs

        self.forward, outputs = workspace.record(forward)
        with torch.autocast("cuda", enabled=False):
            self.backward, _ = workspace.record(
                lambda: _copy(self.gradients, torch.autograd.grad(outputs, aliases, self.outputs))
            )

    def __call__(self, x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        return list(_Replay.apply(self, x, *weights))

    def run_forward(self, x: Tensor) -> object:
        self.x.copy_(x)
        self.forward.replay()
        self.workspace.holder = object()
        return self.workspace.holder


class _Replay(torch.autograd.Function):
    """What it returns are copies, which no later replay changes."""

    @staticmethod
    def forward(context: Any, recording: Recording, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        context.recording, context.call = recording, recording.run_forward(x)
        context.save_for_backward(x, *weights)
        return tuple(output.clone() for output in recording.outputs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        recording, x = context.recording, context.saved_tensors[0]
        if recording.workspace.holder is not context.call:  # another pass has overwritten the activations
            recording.run_forward(x)
        _copy(recording.outputs, gradients)
        recording.backward.replay()
        recording.workspace.holder = None
        return None, None, *torch._foreach_mul(recording.gradients, 1)


@torch.no_grad()
def _copy(destinations: list[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(destinations, list(sources))
