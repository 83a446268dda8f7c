"""A run's folder: its files, and that only one live run of one experiment writes them."""

import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from detlight.config.files import to_yaml
from detlight.errors import UserError
from detlight.runs.identity import Changes, describe_changes
from detlight.runs.record import NAME, Record, read_record
from detlight.storage import PARTIAL_SUFFIX, Outputs, free_path, write_atomically, write_json, write_text, written_with

LOG = "log.txt"  # of a run in a study
LOCK = ".lock"
PICTURES = 6


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.last = self.path / "checkpoints" / "last.ckpt"
        self.best = self.path / "checkpoints" / "best.ckpt"
        self.detections = self.path / "detections.json"
        self.results = self.path / "results.json"
        self.pictures = self.path / "pictures"
        self.diagnostics = self.path / "diagnostics"

    def record(self) -> Record | None:
        return read_record(self.path)

    def trained(self) -> Record | None:
        """The record, if training has left something. Until then, a mended config or file mixes with nothing."""
        return self.record() if self.last.exists() or self.results.exists() else None

    def read_results(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.results.read_bytes()))
        except (ValueError, TypeError):
            raise UserError(f"{self.results} is damaged. Remove it, and run the same command again.") from None

    def last_words(self) -> str:
        """The last line that a run in a study has printed."""
        log = self.path / LOG
        lines = log.read_text("utf-8", errors="replace").strip().splitlines() if log.exists() else []
        return lines[-1].removeprefix("error: ") if lines else ""

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder for this process, unless another run has it or it holds the user's own files."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / LOCK).open("a") as lock:
            try:  # unlike flock, this lock is not inherited by loader workers, which outlive a killed run
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise UserError(
                    f"{self.path} is in use by another live run. Give this one its own --run_dir."
                ) from None
            if self.record() is None:
                self.guard().check([self.config, self.metrics, self.last, self.best, self.detections, self.results])
            for partial in (*self.path.glob(f".*{PARTIAL_SUFFIX}"), *self.last.parent.glob(f".*{PARTIAL_SUFFIX}")):
                partial.unlink()  # left by a killed run
            yield

    def guard(self) -> Outputs:
        """For the pictures, which no record vouches for. Those of version 1 are known by their age."""

        def is_earlier_picture(path: Path) -> bool:
            is_finished = (self.path / NAME).exists() and self.detections.exists()
            return is_finished and path.parent == self.pictures and written_with(path, self.detections)

        return Outputs(self.path, "fit", recognize=is_earlier_picture, option="--run_dir")

    def picture_files(self) -> list[Path]:
        from detlight.reports import diagnostics  # not at the top: Matplotlib takes half a second

        examples = [self.pictures / f"val_{number + 1}.jpg" for number in range(PICTURES)]
        return examples + [self.diagnostics / name for name in diagnostics.FILES]

    def refuse(self, changes: Changes) -> None:
        if changes:
            raise UserError(
                f"{self.path} holds another experiment; use a new --run_dir. Changed: {describe_changes(changes)}"
            )

    def adopt(self, record: Record) -> None:
        """From now on the folder holds this experiment. What a finished run had ended with is kept in a sub-folder."""
        if self.results.exists() and (earlier := self.record()):
            results = self.read_results()
            kept = RunFolder(free_path(str(self.path / f"finished-at-step-{results['steps']}"), separator="."))
            self.copy_outcome_to(kept)
            write_text(kept.config, to_yaml(earlier.config))
            earlier.write(kept.path)
            write_json(kept.results, results)
            self.results.unlink()
        record.write(self.path)
        write_text(self.config, to_yaml(record.config))

    def start_over(self) -> Path:
        """Move all into a sub-folder, which is returned, so that the run can be trained anew."""
        name = f"finished-at-step-{self.read_results()['steps']}" if self.results.exists() else "unfinished"
        entries = [path for path in self.path.iterdir() if path.name not in (LOG, LOCK)]
        kept = free_path(str(self.path / name), separator=".")
        kept.mkdir()
        for path in sorted(entries, key=lambda path: (path != self.results, path.name == NAME)):
            if not path.name.startswith(("finished-at-step-", "unfinished")):
                path.rename(kept / path.name)
        return kept

    def copy_outcome_to(self, other: "RunFolder") -> None:
        """The checkpoints, detections and pictures."""

        def copy(*paths: Path) -> None:
            for path in filter(Path.exists, paths):
                with path.open("rb") as original, write_atomically(other.path / path.relative_to(self.path)) as file:
                    shutil.copyfileobj(original, file)

        pictures = other.guard().check(other.picture_files())
        copy(self.last, self.best, self.detections)
        with pictures.writing(clear=True):
            copy(*self.picture_files())


def fresh_folder(name: str) -> Path:
    """A new folder under runs/, also when two runs start in the same second."""
    stem = Path("runs").absolute() / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        path = stem if attempt == 1 else stem.with_name(f"{stem.name}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
