"""What a user's loss keeps in plain attributes, such as a running mean, which torch's own state dict would miss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from detlight.losses.base import BoxLoss, ClassLoss

State = dict[str, dict[str, Any]]  # by the loss's name in its owner, and then by attribute
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def read_state(owner: nn.Module) -> State:
    """Copies of the numbers and tensors, and of the lists and dictionaries of them."""
    return {
        name: {
            key: _copy(value) for key, value in vars(loss).items() if key not in MODULE_ATTRIBUTES and _is_plain(value)
        }
        for name, loss in owner.named_modules()
        if isinstance(loss, BoxLoss | ClassLoss) and not type(loss).__module__.startswith("detlight.")
    }


def write_state(owner: nn.Module, state: State, device: Any = None) -> None:
    for name, now in read_state(owner).items():
        attributes = vars(owner.get_submodule(name))
        for key in now.keys() - state.get(name, now).keys():
            del attributes[key]
        attributes.update({key: _copy(value, device) for key, value in state.get(name, {}).items()})


@contextmanager
def state_kept(owner: nn.Module) -> Iterator[None]:
    state = read_state(owner)
    try:
        yield
    finally:
        write_state(owner, state)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, [*value, *value.values()] if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str, Tensor)


def _copy(value: Any, device: Any = None) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_copy(item, device) for item in value)
    return value.detach().to(device or value.device, copy=True) if isinstance(value, Tensor) else value
