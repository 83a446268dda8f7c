"""Weights & Biases: online if logged in, otherwise offline. It never prompts, and its failures never stop training."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

from detlight.config.files import Config
from detlight.runs.metrics_file import Row
from detlight.runs.pictures import Example

CONNECT_SECONDS = 20
UPLOAD_SECONDS = 30  # within the time that a scheduler allows after its warning


@dataclass(frozen=True)
class WandbSettings:
    mode: Literal["auto", "offline", "disabled"] = "auto"  # auto also obeys WANDB_MODE
    project: str | None = None  # default: WANDB_PROJECT, or "detlight"
    entity: str | None = None
    group: str | None = None  # in a study: its folder's name
    job_type: str | None = None  # in a study: the variant
    name: str | None = None  # default: the run folder's
    tags: tuple[str, ...] = ()
    log_images: bool = False  # send the drawn validation images, with boxes that can be switched on and off

    @property
    def project_name(self) -> str:
        return self.project or os.environ.get("WANDB_PROJECT", "detlight")


class WandbRun:
    """One W&B run for one run folder, however often training is restarted."""

    def __init__(self, settings: WandbSettings, folder: Path, run_id: str, config: Config, rows: Sequence[Row]) -> None:
        """Open the run and give it those of `rows`, the history so far, that it lacks."""
        self.settings = settings
        self.run: Any = None
        self.next_step = 0
        mode = os.environ.get("WANDB_MODE", "auto") if settings.mode == "auto" else settings.mode
        if mode == "disabled":
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        superseded = list(folder.glob(f"wandb/offline-run-*-{run_id}"))
        if mode not in ("offline", "dryrun"):
            with _survived("logging offline instead"):
                import wandb

                if wandb.login(prompt=False, verify=False):
                    self._open("online", folder, run_id, config)
        if self.run is None:
            with _survived("metrics.csv is still written"):
                # Offline pieces of one run do not merge, so one piece with the whole history replaces them.
                for piece in superseded:
                    shutil.rmtree(piece)
                self._open("offline", folder, run_id, config)
        for row in rows:
            self.log(row)

    def _open(self, mode: Literal["online", "offline"], folder: Path, run_id: str, config: Config) -> None:
        import wandb

        run = wandb.init(
            mode=mode,
            dir=folder,
            id=run_id,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            project=self.settings.project_name,
            entity=self.settings.entity,
            group=self.settings.group,
            job_type=self.settings.job_type,
            name=self.settings.name or folder.name,
            tags=self.settings.tags or None,
            config=config,
            settings=wandb.Settings(console="off", init_timeout=CONNECT_SECONDS, finish_timeout=UPLOAD_SECONDS),
        )
        self.run, self.next_step = run, run.step

    @property
    def where(self) -> str | None:
        """The run's address, or the command that uploads it."""
        if self.run is None:
            return None
        return f"offline; upload it with: wandb sync {Path(self.run.dir).parent}" if self.run.offline else self.run.url

    def log(self, row: Row, media: Mapping[str, Any] | None = None) -> None:
        # A server may already have steps that a killed run did not save.
        if self.run is not None and row["step"] >= self.next_step:
            with _survived("metrics.csv is still written"):
                run, self.run = self.run, None  # one failure, one warning
                run.log(row | dict(media or {}), step=int(row["step"]), commit=True)
                self.run = run

    def log_last(self, row: Row, per_class: Mapping[str, Mapping[str, Any]], examples: Sequence[Example]) -> None:
        """The last row, with the table of classes and, if the config asks, the images."""

        def build() -> dict[str, Any]:
            import wandb

            media: dict[str, Any] = {}
            if per_class:
                columns = list(next(iter(per_class.values())))
                lines = [[name, *(scores[column] for column in columns)] for name, scores in per_class.items()]
                media["val/per_class"] = wandb.Table(["class", *columns], lines)
            if self.settings.log_images and examples:
                media["val/examples"] = [wandb.Image(each.image, boxes=_overlay(each)) for each in examples]
            return media

        self.log_with_media(row, build)

    def log_with_media(self, row: Row, build: Callable[[], Mapping[str, Any]]) -> None:
        """`build` makes W&B's tables, charts and images, and is called only if there is a run to take them."""
        if self.run is None:
            return
        media: Mapping[str, Any] = {}
        with _survived("its tables and images are left out"):
            media = build()
        # W&B stages a table in the home folder, without which an offline run could not be uploaded from elsewhere.
        with patch.dict(os.environ, WANDB_DATA_DIR=str(Path(self.run.dir).parent)):
            self.log(row, media)

    def close(self, finished: bool) -> None:
        if self.run is not None:
            with _survived("metrics.csv is complete"):
                self.run.finish(exit_code=0 if finished else 1)


def _overlay(example: Example) -> dict[str, Any]:
    boxes = [
        {
            "position": dict(zip(("minX", "minY", "maxX", "maxY"), box, strict=True)),
            "domain": "pixel",
            "class_id": label,
            "scores": {"score": score},
        }
        for box, label, score in zip(
            example.boxes.tolist(), example.class_indices.tolist(), example.scores.tolist(), strict=True
        )
    ]
    return {"detections": {"box_data": boxes, "class_labels": dict(enumerate(example.classes))}}


@contextmanager
def _survived(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        print(f"warning: W&B failed ({cause}); {consequence}", file=sys.stderr)
        with suppress(Exception):  # or its service would keep the run's id, and fail once more at exit
            sys.modules["wandb"].teardown()
