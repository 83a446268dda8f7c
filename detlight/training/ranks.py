"""The processes of one run, and how they agree. Everything here also works in a single process."""

import logging
import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from detlight.errors import UserError

T = TypeVar("T")
_STARTED_BY_FIRST = "DETLIGHT_STARTED_BY_FIRST_RANK"


class SharedError(UserError):
    """An error that every rank raises at the same point, so that none waits for another."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def launched_shape() -> tuple[int, int] | None:
    """Processes a node and nodes, if torchrun or srun has started them."""
    if TorchElasticEnvironment.detect():
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        return devices, int(os.environ["WORLD_SIZE"]) // devices
    if os.environ.get("SLURM_NTASKS") == "1":
        os.environ["SLURM_JOB_NAME"] = "interactive"  # Lightning's switch: a lone task starts the other ranks itself
    if SLURMEnvironment.detect():
        if not os.environ.get("SLURM_NTASKS_PER_NODE", "").isdigit():
            raise UserError("ask SLURM for --nodes and --ntasks-per-node, one task a device, instead of --ntasks")
        devices = int(os.environ["SLURM_NTASKS_PER_NODE"])
        return devices, int(os.environ["SLURM_NTASKS"]) // devices
    return None


def join(trainer: Trainer) -> None:
    """Start the other processes, if no launcher has, and connect. Lightning would do so only inside `fit`."""
    strategy = trainer.strategy
    if strategy.launcher is None or dist.is_initialized():
        return
    if not strategy.cluster_environment.creates_processes_externally:  # type: ignore[attr-defined]
        os.environ[_STARTED_BY_FIRST] = "1"
    strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
    _hosts()
    if rank() > 0:  # the first rank gives the same warnings about the data
        logging.getLogger("detlight").setLevel(logging.ERROR)


def exit_status(status: int) -> int:
    """Lightning kills the first rank when a process that it started fails, which would hide the real status."""
    return 0 if rank() > 0 and _STARTED_BY_FIRST in os.environ else status


def lost_contact(error: RuntimeError) -> bool:
    """Whether this is gloo's report that another rank's process is gone; it has no type of its own."""
    return count() > 1 and any(words in str(error) for words in ("closed by peer", "reset by peer", "Broken pipe"))


def say(text: str) -> None:
    if rank() == 0:
        print(text, flush=True)


def any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether it is set on some rank."""
    if count() == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(votes, group=_hosts())
    return votes.bool().tolist()


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_hosts())
    return values


def gather_on_first(value: T) -> list[T]:
    """Every rank's value on the first rank, and nothing on the others."""
    if count() == 1:
        return [value]
    values: list[Any] | None = [None] * count() if rank() == 0 else None
    dist.gather_object(value, values, group=_hosts())
    return values or []


def on_each(work: Callable[[], T]) -> list[T]:
    """Do `work` on every rank and share what it returns. If it fails on one, it fails on all."""
    if count() == 1:
        return [work()]
    try:
        outcome: tuple[Any, str | None] = (work(), None)
    except (UserError, OSError) as error:
        outcome = (None, str(error))
    outcomes = gather(outcome)
    for _, message in outcomes:
        if message is not None:
            raise SharedError(message)
    return [result for result, _ in outcomes]


def on_first(work: Callable[[], T]) -> T:
    """Do `work` on the first rank, while the others wait for its result or its error."""
    results: list[Any] = on_each(lambda: work() if rank() == 0 else None)
    return results[0]


@cache
def _hosts() -> Any:
    """A group that talks on the CPU, so that agreeing never waits for a GPU. Filling a cache can take hours."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))
