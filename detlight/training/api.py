"""`detlight.train`: what `fit` does, from Python."""

import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detlight.command import tune_process
from detlight.config.files import Config, find_config, listed, read_layers, read_yaml
from detlight.runs import signals
from detlight.runs.folder import RunFolder
from detlight.runs.metrics_file import Row, read_rows
from detlight.training import ranks
from detlight.training.experiment import carry_out, plan

Source = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    folder: Path
    results: dict[str, Any] | None  # what results.json holds; None if `trainer.max_time` or W&B stopped the run

    @property
    def checkpoint(self) -> Path:
        """The weights that `results` are of."""
        return RunFolder(self.folder).last

    @property
    def config(self) -> Config:
        return read_yaml(RunFolder(self.folder).config)

    @property
    def metrics(self) -> list[Row]:
        return read_rows(RunFolder(self.folder).metrics)


def train(config: Source | Sequence[Source], overrides: Mapping[str, Any] | None = None) -> Run:
    """Train as a config says, or go on doing so. `config` is a file, a mapping of the same keys, or a list of them.

    `overrides` may have dotted keys, and classes in place of their names: `{"model.head.box_loss": MyLoss}`.
    """
    tune_process()
    sources = listed(config)
    files = [find_config(source) for source in sources if not isinstance(source, Mapping)]
    sys.path += sorted({str(folder) for folder in (Path.cwd(), *(file.parent for file in files))} - set(sys.path))
    folder, fits = plan(read_layers(sources, dict(overrides or {})), files[-1].stem if files else "run")
    try:
        carry_out(folder, fits)
    except signals.Stopped as stop:
        if stop.signal is not None:  # the run is saved, and now the caller hears of it, so that a loop of runs ends
            signal.raise_signal(stop.signal)
        return Run(folder.path, None)
    return Run(folder.path, ranks.on_first(folder.read_results))
