"""When a network's training pass is replayed as CUDA graphs, which spares the host most of its launches.

A replay runs no Python, so it is only for networks that hold none of the user's code and keep no state.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from operator import is_
from typing import NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from detlight.models.fast.layers import is_unchanged
from detlight.models.fast.recording import Recording, Workspace
from detlight.models.tracing import parameters_behind

# Where the layers come from that are known to read no value on the host.
KNOWN_LAYERS = (
    *("torch.nn.modules.", "detlight.models.", "timm.layers."),
    *("timm.models._features", "timm.models.resnet", "timm.models.convnext"),
)
MEMORY_SHARE = 1 / 6  # of the GPU's, for all recordings. A pass that needs more keeps the GPU busy without them.
MOST_SHAPES = 512


def can_replay(x: Tensor) -> bool:
    return (
        x.is_cuda
        and torch.is_grad_enabled()
        and not (x.requires_grad or torch.is_anomaly_enabled() or is_in_torch_dispatch_mode())
        and not (nn.modules.module._has_any_global_hook() or torch.cuda.is_current_stream_capturing())
    )


class Snapshot:
    """Tells whether any layer, setting or hook of a network has changed, or a tensor has moved. Its values may."""

    def __init__(self, network: nn.Module) -> None:
        self.modules = [ref(module) for module in network.modules()]
        attributes = [vars(module) for module in network.modules()]
        tables = [value for each in attributes for value in each.values() if isinstance(value, dict)]
        self.views = [each.values() for each in (*attributes, *tables)]
        self.tensors = [*network.parameters(), *network.buffers()]
        self.values, self.marks = list(self._values()), self._marks()

    def holds(self) -> bool:
        values = list(self._values())
        return len(values) == len(self.values) and all(map(is_, values, self.values)) and self._marks() == self.marks

    def _values(self) -> Iterator[object]:
        return chain.from_iterable(self.views)

    def _marks(self) -> list[object]:
        kinds = [type(module()) for module in self.modules]
        return [kinds, [each.data_ptr() for each in self.tensors], [each.requires_grad for each in self.tensors]]


class _Trial(NamedTuple):
    outputs: list[Tensor]  # without values
    memory: int  # that the pass holds until its backward pass


class Replayer:
    """The first pass with a shape is a plain one. The second is recorded, and replayed from then on."""

    def __init__(self, network: nn.Module) -> None:
        self.snapshot = Snapshot(network)
        self.weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.is_fit = bool(self.weights) and all(
            type(each).__module__.startswith(KNOWN_LAYERS) and is_unchanged(each, type(each))
            for each in network.modules()
        )
        self.trials: dict[Hashable, _Trial] = {}
        self.recordings: dict[Hashable, Recording] = {}
        self.workspace: Workspace | None = None
        self.memory = 0

    def __call__(self, network: nn.Module, plain: Callable[[Tensor], list[Tensor]], x: Tensor) -> list[Tensor]:
        key = x.shape, x.stride(), x.dtype, _settings()
        with torch.cuda.device(x.device):
            if key in self.trials and key not in self.recordings and self._has_room(self.trials[key]):
                self.recordings[key] = self._record(network, x, self.trials[key])
            if key in self.recordings:
                return self.recordings[key](x, list(self.weights.values()))
            if not self.is_fit or key in self.trials or len(self.trials) == MOST_SHAPES:
                return plain(x)
            state, memory = _state(network), torch.cuda.memory_allocated()
            outputs = plain(x)
            self.is_fit = (
                state == _state(network)
                and all(output.requires_grad for output in outputs)
                and len(parameters_behind(outputs)) == len(self.weights)
            )
            if self.is_fit:
                examples = [torch.empty_like(output, device="meta") for output in outputs]
                self.trials[key] = _Trial(examples, torch.cuda.memory_allocated() - memory)
            return outputs

    def _has_room(self, trial: _Trial) -> bool:
        return self.memory + 2 * trial.memory <= MEMORY_SHARE * torch.cuda.get_device_properties().total_memory

    def _record(self, network: nn.Module, x: Tensor, trial: _Trial) -> Recording:
        def with_weights(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
            # Autocast's cache would keep casts of the weights that only a replay fills.
            with torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False):
                return torch.func.functional_call(network, dict(zip(self.weights, weights, strict=True)), x)

        self.workspace, before = self.workspace or Workspace(x.device), torch.cuda.memory_reserved()
        recording = Recording(with_weights, x, list(self.weights.values()), trial.outputs, self.workspace)
        self.memory += torch.cuda.memory_reserved() - before
        return recording


def _settings() -> Hashable:
    """Those of torch that choose kernels."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        (cudnn.conv.fp32_precision, matmul.fp32_precision),  # type: ignore[attr-defined]
        (cudnn.enabled, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()),
    )


def _state(network: nn.Module) -> list[int]:
    """What dropout and a norm's running statistics move."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    return [generator.get_offset(), *(buffer._version for buffer in network.buffers())]
