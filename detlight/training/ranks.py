"""The processes of one run, and how they agree. Everything here also works in a single process."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from detlight.command import print_error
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


def own_cores(ranks_on_node: int) -> int:
    """The cores that this rank may use. srun has bound each task to its own already; other launchers have not."""
    cores = len(os.sched_getaffinity(0))
    is_slurm_task = SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
    granted = os.environ.get("SLURM_CPUS_PER_TASK", "") if is_slurm_task else ""
    return min(cores, int(granted)) if granted.isdigit() else cores // ranks_on_node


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


@contextmanager
def leaving_at_once() -> Iterator[None]:
    """End the process if this rank alone fails, so that the others notice.

    An orderly exit would wait in Lightning's hook for the other ranks, which under NCCL wait for this one.
    """
    try:
        yield
    except Exception as error:
        if count() == 1 or isinstance(error, SharedError):
            raise
        if is_users := isinstance(error, UserError | OSError):
            print_error(error)
        else:
            traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(2 if is_users else 1)


@contextmanager
def failures_explained() -> Iterator[None]:
    """One line for the death of another process, which torch reports by errors that have no type of their own."""
    try:
        yield
    except RuntimeError as error:
        # A traceback from every other rank would bury the one line that gives the cause.
        if count() > 1 and any(words in str(error) for words in ("closed by peer", "reset by peer", "Broken pipe")):
            raise UserError(f"rank {rank()} stops because another rank has failed or was killed") from None
        if str(error).startswith("DataLoader worker (pid"):
            raise UserError(
                "a loader's worker process was killed, most likely for lack of memory or of shared memory. "
                "Lower data.num_workers, and run the same command again to resume."
            ) from None
        raise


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


def together(work: Callable[[], T]) -> T:
    """Do `work` on every rank, each for itself. If it fails on one, it fails on all."""
    if count() == 1:
        return work()
    failure = None
    try:
        result = work()
    except (UserError, OSError) as error:
        failure = str(error)
    for message in filter(None, gather(failure)):
        raise SharedError(message)
    return result


def on_first(work: Callable[[], T]) -> T:
    """Do `work` on the first rank, while the others wait for its result or its error."""
    results: list[Any] = gather(together(lambda: work() if rank() == 0 else None))
    return results[0]


@cache
def _hosts() -> Any:
    """A group that talks on the CPU, so that agreeing never waits for a GPU. Filling a cache can take hours."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))
