"""Where a run's rows go: metrics.csv, W&B, the terminal and the user's own loggers."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger

from detlight.config.build import build
from detlight.runs.folder import RunFolder
from detlight.runs.metrics_file import MetricsFile, Row, read_rows
from detlight.runs.pictures import Example
from detlight.runs.progress import Progress
from detlight.runs.record import Record
from detlight.runs.signals import StopRequest
from detlight.runs.wandb_run import WandbRun, WandbSettings
from detlight.training.trainer import Trainer


class Collector(Logger):
    """Holds what callbacks and subclasses log, until the next row takes it."""

    name, version = "callbacks", ""  # where a ModelCheckpoint puts its files

    def __init__(self) -> None:
        self.pending: Row = {}

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.pending |= {name: float(value) for name, value in metrics.items() if name not in ("epoch", "step")}

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run's folder holds the whole config."""

    def take(self) -> Row:
        taken, self.pending = self.pending, {}
        return taken


class Logs:
    """Only the first rank has them."""

    def __init__(self, trainer: Trainer, folder: RunFolder, record: Record, stop: StopRequest) -> None:
        """Take the logs up at the trainer's step."""
        self.folder, self.first_step, config = folder, trainer.global_step, record.config
        self.loggers = [logger for logger in trainer.loggers if not isinstance(logger, Collector)]
        self.metrics = MetricsFile(folder.metrics, resumed_at=self.first_step)
        settings = {"mode": "disabled"} if config["trainer"]["logger"] is False else config["wandb"]
        rows = read_rows(folder.metrics)
        self.wandb = WandbRun(
            build(WandbSettings, settings, "wandb"), folder.path, record.id, config, rows, stop.cancel
        )
        self.stop = stop
        if self.wandb.where:
            print(f"W&B: {self.wandb.where}", flush=True)
        has_bar = any(isinstance(callback, ProgressBar) for callback in trainer.callbacks)
        wants_bar = config["trainer"]["enable_progress_bar"] is not False and not has_bar
        self.progress = Progress(self.first_step, trainer.total_steps, wants_bar)

    def write(self, row: Row, collected: Row) -> None:
        """Lightning has given the user's loggers `collected` already."""
        self.metrics.append(row | collected)
        self.progress.show(row)
        for logger in self.loggers:
            logger.log_metrics(row, int(row["step"]))

    def send_last(self, row: Row, per_class: Mapping[str, Any], examples: Sequence[Example]) -> None:
        self.wandb.log_last(row, per_class, examples)
        for logger in self.loggers:
            logger.finalize("success")

    def close(self, finished: bool) -> None:
        self.progress.close()
        if not finished and self.folder.results.exists():  # an extension that saved nothing leaves no rows
            MetricsFile(self.folder.metrics, resumed_at=self.first_step)
        self.wandb.close(finished, stopping=lambda: self.stop.signal is not None or self.stop.is_overdue)
