"""Running a study's tasks in processes of their own, so that one that fails or leaks harms no other.

The processes are forked from a server that has imported torch and Lightning once. This module imports neither.
"""

import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import connection, forkserver
from multiprocessing.process import BaseProcess
from typing import Any

from detlight.command import run, tune_process
from detlight.errors import UserError
from detlight.runs import signals
from detlight.runs.folder import LOG, RunFolder
from detlight.studies.plan import Study, Survey, Task

MOST_JOBS = 8  # on a CPU, by default: each holds a model and its data
_CONTEXT = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Outcome:
    failures: list[str]  # a line for each
    stopped: int  # the exit status if runs were cut short, or else 0


def call(function: str, study: Study, *arguments: Any) -> Any:
    """Run `module:function` of this package in a fresh process."""
    _CONTEXT.set_forkserver_preload(["detlight.studies.survey", "wandb"])
    # A scheduler signals every process of a job. The server must outlive that, to report how its children ended.
    with signals.handled(signal.SIG_IGN):  # type: ignore[arg-type]
        forkserver.ensure_running()
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(_call, function, arguments or (study,), _environment(study)).result()


def gpu_shares(found: Survey, jobs: int | None) -> list[str | None]:
    """CUDA_VISIBLE_DEVICES for each job. By default there is a job for each GPU; more than that share them."""
    if not found.gpus:
        return [None] * (jobs or (min(MOST_JOBS, len(os.sched_getaffinity(0))) if found.is_light else 1))
    if found.devices > found.gpus:
        raise UserError(f"trainer.devices is {found.devices}, and there are only {found.gpus} GPUs")
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found.gpus)))).split(",")
    starts = range(0, found.gpus - found.devices + 1, found.devices)
    shares = [",".join(names[start : start + found.devices]) for start in starts]
    return [shares[job % len(shares)] for job in range(jobs or len(shares))]


def run_tasks(study: Study, tasks: Sequence[Task], shares: Sequence[str | None]) -> Outcome:
    """As many at a time as there are `shares`. After a signal, those that run save themselves and no more start."""
    waiting, free = list(tasks), list(shares[: len(tasks)])
    jobs = len(free)
    running: dict[BaseProcess, tuple[Task, str | None, float]] = {}
    failures, stop, status = [], signals.StopRequest(), 0
    with stop.listening():
        while running or (waiting and stop.signal is None):
            while waiting and free and stop.signal is None:
                task, share = waiting.pop(0), free.pop(0)
                task.folder.mkdir(parents=True, exist_ok=True)
                gpus = {} if share is None else {"CUDA_VISIBLE_DEVICES": share}
                started = _CONTEXT.Process(target=_carry_out, args=(task, _environment(study) | gpus, jobs))
                started.start()
                running[started] = task, share, time.monotonic()
                print(f"[{len(tasks) - len(waiting)}/{len(tasks)}] {task}: see {task.folder / LOG}", flush=True)
            connection.wait([process.sentinel for process in running], timeout=0.5)
            for process, (task, share, since) in list(running.items()):
                if process.is_alive():
                    if stop.signal is not None:
                        process.terminate()  # again and again, since one that has only just started cannot hear it
                    continue
                del running[process]
                free.append(share)
                if process.exitcode == 0:
                    print(f"{task}: finished in {time.monotonic() - since:,.0f} s", flush=True)
                elif process.exitcode in (signals.UNFINISHED, signals.CANCELLED) or stop.signal is not None:
                    status = max(
                        status, process.exitcode if process.exitcode == signals.CANCELLED else signals.UNFINISHED
                    )
                    print(f"{task}: stopped", flush=True)
                else:
                    failures.append(f"{task} failed: {_cause(process.exitcode or 0, RunFolder(task.folder))}")
                    print(failures[-1], file=sys.stderr, flush=True)
    return Outcome(failures, status or signals.UNFINISHED * bool(waiting))


def _cause(status: int, folder: RunFolder) -> str:
    if status < 0:
        return f"killed by signal {-status}{'; did memory run out?' if -status == signal.SIGKILL else ''}"
    return f"{folder.last_words() or f'status {status}'} (see {folder.path / LOG})"


def _environment(study: Study) -> dict[str, str]:
    """Without SLURM_NTASKS, Lightning starts a run's ranks itself instead of expecting them from srun."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), *study.import_paths])
    kept = {name: value for name, value in os.environ.items() if name != "SLURM_NTASKS"}
    return kept | {"PYTHONPATH": os.pathsep.join(paths)}


def _enter(environment: dict[str, str]) -> None:
    """Make a forked process like one started just now."""
    os.environ.clear()
    os.environ.update(environment)
    sys.path += environment["PYTHONPATH"].split(os.pathsep)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)  # for loaders


def _call(function: str, arguments: Sequence[Any], environment: dict[str, str]) -> Any:
    _enter(environment)
    tune_process()
    return pkgutil.resolve_name(f"{__package__}.{function}")(*arguments)


def _carry_out(task: Task, environment: dict[str, str], jobs: int) -> None:
    import torch

    from detlight.studies import work

    with (task.folder / LOG).open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _enter(environment)
    if jobs > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // jobs))
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with signals.handled():
        run(lambda: work.carry_out(task))


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
