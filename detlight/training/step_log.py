"""Each step's losses. They stay on the device until something needs them, so that no step waits for the GPU."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detlight.runs.metrics_file import Row
from detlight.training import ranks


class _Pass(NamedTuple):
    step: int
    values: Tensor  # the loss terms, then the metrics
    images: Tensor


class StepLog:
    def __init__(self) -> None:
        self.terms: list[str] = []
        self.metrics: list[str] = []
        self.unchecked: list[_Pass] = []
        self.window: list[list[float]] = []  # checked values since the last row, from all ranks

    def add(self, step: int, terms: dict[str, Tensor], metrics: dict[str, Tensor], images: Tensor) -> None:
        self.terms, self.metrics = list(terms), list(metrics)
        values = torch.stack([value.detach().float() for value in (*terms.values(), *metrics.values())])
        self.unchecked.append(_Pass(step, values, images.clone()))  # a worker's tensor holds a file descriptor

    def check(self, files: np.ndarray) -> None:
        """Fetch the losses since the last check. If one on any rank is not finite, all ranks stop."""
        if not self.unchecked:
            return
        values = torch.stack([each.values for each in self.unchecked]).tolist()
        failure = None
        for position, (each, row) in enumerate(zip(self.unchecked, values, strict=True)):
            terms = [
                f"{name} is {value}" for name, value in zip(self.terms, row, strict=False) if not math.isfinite(value)
            ]
            if terms and failure is None:
                images = ", ".join(Path(str(files[index])).name for index in each.images.tolist())
                failure = position, f"the loss {' and '.join(terms)} at step {each.step}, on the images {images}"
        self.unchecked.clear()
        shared = ranks.gather((values, failure))
        if failures := [failure for _, failure in shared if failure]:
            advice = "check the loss for a log, root or division of 0 or less, or try a lower model.optimization.lr"
            raise ranks.SharedError(f"{min(failures)[1]}. Nothing of it was saved; {advice}.")
        for same_pass in zip(*(values for values, _ in shared), strict=True):
            self.window += same_pass

    def means(self) -> Row:
        """The mean of each term and metric over the window, under their columns' names."""
        if not self.window:
            return {}
        means = torch.tensor(self.window, dtype=torch.float64).nanmean(dim=0).tolist()
        named = dict(zip(self.terms + self.metrics, means, strict=True))
        named = {"loss": sum(named[term] for term in self.terms)} | named
        return {f"train/{name}": value for name, value in named.items()}
