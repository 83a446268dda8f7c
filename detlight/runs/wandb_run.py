"""Weights & Biases: online if logged in, otherwise offline. It never prompts, and its failures never stop training."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from detlight.config.files import Config
from detlight.runs.metrics_file import Row
from detlight.runs.pictures import Example
from detlight.runs.wandb_upload import DELETED, finish, first_line, release, sync_command
from detlight.storage import write_text

CONNECT_SECONDS = 20

BuildMedia = Callable[[], Mapping[str, Any]]


@dataclass(frozen=True)
class WandbSettings:
    """Weights & Biases: online if you are logged in, and otherwise offline, in the run's folder.

    Args:
        mode: Or `offline` or `disabled`. `auto` obeys `WANDB_MODE`.
        project: Null for `WANDB_PROJECT`, or else `detlight`.
        entity: The user or team.
        group: In a study, null stands for its folder's name.
        job_type: In a study, the variant.
        name: Null for the run folder's.
        tags: As in W&B.
        log_images: Send the six drawn validation images, with boxes as overlays. Otherwise no image leaves the machine.
    """

    mode: Literal["auto", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    job_type: str | None = None
    name: str | None = None
    tags: tuple[str, ...] = ()
    log_images: bool = False

    @property
    def project_name(self) -> str:
        return self.project or os.environ.get("WANDB_PROJECT", "detlight")


@dataclass(frozen=True)
class _Address:
    """Where a folder's history goes. It is stored when a deletion or a sweep has changed it."""

    id: str
    project: str | None = None  # a sweep's, like the entity
    entity: str | None = None
    step_offset: int = 0  # a sweep's run may hold earlier stages, or the user's own steps


class WandbRun:
    """One W&B run for one run folder, however often training is restarted. In a sweep, it is the agent's run."""

    def __init__(
        self,
        settings: WandbSettings,
        folder: Path,
        run_id: str,
        config: Config,
        rows: Sequence[Row],
        on_stop: Callable[[], None] | None = None,
    ) -> None:
        """Open the run and give it those of `rows`, the history so far, that it lacks.

        W&B's Stop button calls `on_stop` from another thread. Without it, the button raises SIGINT.
        """
        self.settings, self.folder, self.run_id, self.config, self.on_stop = settings, folder, run_id, config, on_stop
        self.history: list[tuple[Row, BuildMedia]] = [(row, dict) for row in rows]
        self.address, self.address_file = _Address(run_id), folder / "wandb" / f"address-{run_id}.json"
        self.run: Any = None
        self.users_run = self.failed = False
        mode = os.environ.get("WANDB_MODE", "auto") if settings.mode == "auto" else settings.mode
        if mode != "disabled":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            os.environ.setdefault("WANDB_SILENT", "true")
            self._open(online=mode not in ("offline", "dryrun"))

    def _open(self, online: bool) -> None:
        self.run, self.failed, self.next_step = None, False, 0
        with _survived("metrics.csv is still written"):
            import wandb

            if self.address_file.exists():
                self.address = _Address(**json.loads(self.address_file.read_bytes()))
            self.users_run = wandb.run is not None and wandb.run.settings.sweep_id is not None
            run: Any = wandb.run if self.users_run else None
            if self.users_run:
                run.config.setdefaults(self.config)
            elif online:
                with _survived("logging offline instead"):
                    run = self._init_online() if wandb.login(prompt=False, verify=False) else None
            self.run = run = run or self._init("offline")
            if run.id != self.address.id:  # in a sweep, W&B takes the agent's id
                self._remember(_Address(run.id, run.project, run.entity or None, step_offset=_next_step(run)))
            self.next_step = _next_step(run) - self.address.step_offset
            # Offline pieces of one run do not merge, so this one, with the whole history, replaces them.
            for name in {self.run_id, run.id}:
                for piece in self.folder.glob(f"wandb/offline-run-*-{name}*"):
                    if not piece.samefile(run.settings.sync_dir):
                        shutil.rmtree(piece)
        for row, build in self.history:
            self._send(row, build)

    def _init_online(self) -> Any:
        try:
            return self._init("online")
        except Exception as error:
            if DELETED not in str(error):
                raise
        self._replace_deleted()
        return self._init("online")

    def _replace_deleted(self) -> None:
        self._remember(replace(self.address, id=f"{self.run_id}-{secrets.token_hex(3)}", step_offset=0))
        print(f"This run was deleted on W&B, so its history goes to a new run, {self.address.id}.", file=sys.stderr)

    def _init(self, mode: Literal["online", "offline"]) -> Any:
        import wandb

        try:
            return wandb.init(
                mode=mode,
                dir=self.folder,
                id=self.address.id,
                resume="allow" if mode == "online" else None,
                reinit="create_new",
                project=self.address.project or self.settings.project_name,
                entity=self.address.entity or self.settings.entity,
                group=self.settings.group,
                job_type=self.settings.job_type,
                name=self.settings.name or self.folder.name,
                tags=self.settings.tags or None,
                config=self.config,
                settings=wandb.Settings(console="off", init_timeout=CONNECT_SECONDS, stop_fn=self.on_stop),
            )
        except Exception:
            release(os.environ.get("WANDB_RUN_ID", "") if os.environ.get("WANDB_SWEEP_ID") else self.address.id)
            raise

    def _remember(self, address: _Address) -> None:
        self.address = address
        write_text(self.address_file, json.dumps(asdict(address)))

    @property
    def where(self) -> str | None:
        """The run's address, or the command that uploads it."""
        if self.run is None:
            return None
        return f"offline; upload it with: {sync_command(self.run)}" if self.run.offline else self.run.url

    def log(self, row: Row) -> None:
        self.log_with_media(row, dict)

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

    def log_with_media(self, row: Row, build: BuildMedia) -> None:
        """`build` makes W&B's tables, charts and images, and is called only if there is a run to take them."""
        if self.run is not None:
            self.history.append((row, build))
            self._send(row, build)

    def _send(self, row: Row, build: BuildMedia) -> None:
        # A server may already have steps that a killed run did not save.
        if self.run is None or self.failed or row["step"] < self.next_step:
            return
        media: Mapping[str, Any] = {}
        with _survived("its tables and images are left out"):
            media = _with_tables_as_files(build(), self.run, int(row["step"]))
        with _survived("metrics.csv is still written"):
            self.failed = True  # one failure, one warning
            # W&B drops a row whose step it has passed, and the user may be logging too.
            step = max(int(row["step"]) + self.address.step_offset, _next_step(self.run) if self.users_run else 0)
            self.run.log(row | dict(media), step=step, commit=True)
            self.failed = False

    def close(self, finished: bool, stopping: Callable[[], bool] = lambda: False) -> None:
        """A finished run uploads for as long as that progresses, until `stopping()` says that the job must end."""
        if self.run is None or self.users_run:
            return
        hurry = stopping if finished else lambda: True
        end = partial(finish, exit_code=0 if finished else 1, stopping=hurry)
        with _survived("metrics.csv is complete"):
            cause = end(self.run)
            if cause == DELETED:
                self._replace_deleted()
                if not hurry():
                    self._open(online=True)
                    print(f"W&B: {self.where}", flush=True)
                    cause = end(self.run)
            # Syncing an online piece repeats the rows that did arrive; an offline one with the whole history does not.
            if cause and not self.address.step_offset:
                self._open(online=False)
                end(self.run)
            if cause:
                advice = "Upload the rest with" if finished else "The next start uploads the rest, and so does"
                command = sync_command(self.run)
                print(f"warning: the upload to W&B is incomplete ({cause}). {advice}: {command}", file=sys.stderr)


def _next_step(run: Any) -> int:
    return run.step or run.summary.get("_step", -1) + 1  # a resumed run's step is 0 until it logs


def _with_tables_as_files(media: Mapping[str, Any], run: Any, step: int) -> Mapping[str, Any]:
    """Bind tables to the run first, or W&B also logs them as artifacts, by absolute paths that a move breaks."""
    import wandb

    for name, item in media.items():
        if isinstance(table := getattr(item, "table", item), wandb.Table):
            table.bind_to_run(run, name, step)
    return media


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
        print(f"warning: W&B failed ({first_line(error)}); {consequence}", file=sys.stderr)
