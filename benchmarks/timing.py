"""Times detlight beside a peer, in one run, and prints the results as a Markdown table."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from detlight.command import tune_process

SHORTEST_SAMPLE = 0.02  # seconds; quicker work is repeated within a sample
# On a busy machine, DETLIGHT_CLOCK=process_time with OMP_NUM_THREADS=1 counts only the CPU time of this process.
CLOCK = getattr(time, os.environ.get("DETLIGHT_CLOCK", "perf_counter"))


@dataclass(frozen=True)
class Comparison:
    """Seconds a call, for each round."""

    name: str
    ours: list[float]
    peer: list[float]

    @property
    def ratios(self) -> list[float]:
        return [peer / ours for ours, peer in zip(self.ours, self.peer, strict=True)]


def compare(
    name: str,
    ours: Callable[[], object],
    peer: Callable[[], object],
    *,
    rounds: int = 5,
    wait: Callable[[], object] = lambda: None,
) -> Comparison:
    return Comparison(name, *take_turns([ours, peer], rounds, wait))


def take_turns(
    works: Sequence[Callable[[], object]], rounds: int, wait: Callable[[], object] = lambda: None
) -> list[list[float]]:
    """Each work's seconds a call, for each round. A change in the machine's load hits all. `wait` drains a GPU."""
    tune_process()  # as the commands do; the peers gain from it too

    def seconds(work: Callable[[], object], calls: int) -> float:
        wait()
        start = CLOCK()
        for _ in range(calls):
            work()
        wait()
        return (CLOCK() - start) / calls

    def warm_up(work: Callable[[], object]) -> int:
        """The number of calls that fill a sample."""
        first = seconds(work, 1)
        return 1 if first > 10 * SHORTEST_SAMPLE else max(1, int(SHORTEST_SAMPLE / seconds(work, 3)))

    calls = [warm_up(work) for work in works]
    samples = [list(map(seconds, works, calls)) for _ in range(rounds)]
    return [list(column) for column in zip(*samples, strict=True)]


def format_seconds(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def print_table(comparisons: Iterable[Comparison], peer: str = "torchvision") -> None:
    """Medians, and the lowest and highest ratio of any round. Each row appears as soon as it is measured."""
    print(f"| Work | detlight | {peer} | Ratio | Spread |\n|---|--:|--:|--:|--:|")
    for row in comparisons:
        ours, theirs = format_seconds(statistics.median(row.ours)), format_seconds(statistics.median(row.peer))
        ratio, spread = statistics.median(row.ratios), f"{min(row.ratios):.3g} to {max(row.ratios):.3g}"
        print(f"| {row.name} | {ours} | {theirs} | {ratio:.3g}x | {spread} |", flush=True)
