"""A run's folder: which experiment it holds, how far that has come, and that only one live run uses it."""

import fcntl
import json
import pickle
import platform
import shutil
import subprocess
import uuid
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatch
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import IO, Any

from detlight.config.files import Config, differing_keys, to_yaml
from detlight.errors import UserError
from detlight.storage import PARTIAL_SUFFIX, write_atomically, write_text

VERSION = 1
PACKAGES = ("detlight", "torch", "torchvision", "lightning", "timm", "albumentations", "numpy")
# What may differ when a run resumes: its length, its hardware and how it is watched.
FREE_KEYS = (
    *("run_dir", "checkpoint_minutes", "wandb.*", "model.compile", "data.num_workers", "data.max_images_per_device"),
    *("trainer.max_epochs", "trainer.max_steps", "trainer.accelerator", "trainer.devices", "trainer.num_nodes"),
    *("trainer.strategy*", "trainer.accumulate_grad_batches", "trainer.enable_progress_bar", "trainer.logger*"),
    *("trainer.log_every_n_steps", "trainer.check_val_every_n_epoch", "trainer.val_check_interval"),
    *("data.val_batch_size", "trainer.profiler*"),
)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.csv"
        self.last = self.path / "checkpoints" / "last.ckpt"
        self.best = self.path / "checkpoints" / "best.ckpt"
        self.detections = self.path / "detections.json"
        self.results = self.path / "results.json"
        self.pictures = self.path / "pictures"
        self._lock: IO[str] | None = None

    def claim(self, config: Config, fingerprints: dict[str, int]) -> str:
        """Lock the folder for `config`, unless it holds something else. Returns the run's lasting id."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = (self.path / ".lock").open("a")
        try:  # unlike flock, this lock is not inherited by loader workers, which outlive a killed run
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"{self.path} is in use by another live run. Give this one its own --run_dir.") from None
        if not self.record.exists():
            for path in (self.config, self.metrics, self.last, self.best, self.detections, self.results):
                if path.exists():
                    raise UserError(f"{path} would be overwritten, and is not from a run. Choose another --run_dir.")
            return uuid.uuid4().hex[:12]
        self.refuse_changes(config, fingerprints)
        for partial in (*self.path.glob(f".*{PARTIAL_SUFFIX}"), *self.last.parent.glob(f".*{PARTIAL_SUFFIX}")):
            partial.unlink()  # left by a killed run
        return self._read_record()["id"]

    def refuse_changes(self, config: Config, fingerprints: dict[str, int] | None = None) -> None:
        record = self._read_record()
        staged = "stages" in config or "stages" in record["config"]  # then each stage's folder answers for its keys
        changes = [
            f"{key} ({old!r} -> {new!r})"
            for key, (old, new) in differing_keys(record["config"], config).items()
            if (key == "stages" if staged else not any(fnmatch(key, free) for free in FREE_KEYS))
        ]
        trained = self.last.exists() or self.results.exists()  # until then, a mended file mixes with nothing
        if fingerprints and trained and not changes:
            changes = [
                f"the content of {key}" for key, new in fingerprints.items() if record["fingerprints"].get(key) != new
            ]
        if changes:
            raise UserError(f"{self.path} holds another experiment; use a new --run_dir. Changed: {', '.join(changes)}")

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def note_start(self, run_id: str, config: Config, fingerprints: dict[str, int], **circumstances: Any) -> None:
        """Record the config, and the software that this start uses. It also proves the folder writable."""
        starts = self._read_record()["starts"] if self.record.exists() else []
        start = {
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            **circumstances,
            "versions": {"python": platform.python_version()} | {name: _version(name) for name in PACKAGES},
            "git_commit": _git_commit(Path.cwd()),
            "detlight_git_commit": _git_commit(Path(__file__).parents[2], only_at_top=True),
        }
        record = {"version": VERSION, "id": run_id, "starts": [*starts, start], "fingerprints": fingerprints}
        write_json(self.record, record | {"config": config})
        write_text(self.config, to_yaml(config))
        with write_atomically(probe := self.last.with_name(".writable")):
            pass
        probe.unlink()

    def position(self) -> dict[str, Any]:
        """From the last checkpoint: `global_step`, and if it ended the run, `results` and `total_steps`."""
        if not self.last.exists():
            if self.results.exists():
                raise UserError(f"{self.path} holds a finished run, but not {self.last}. Choose another --run_dir.")
            return {"global_step": 0}
        import torch  # not at the top: `compare` reads run folders without it

        try:
            checkpoint = torch.load(self.last, map_location="cpu", weights_only=True, mmap=True)
        except (RuntimeError, EOFError, pickle.UnpicklingError):
            raise UserError(f"{self.last} is damaged. Remove it to train again from the start.") from None
        return {key: checkpoint[key] for key in ("global_step", "total_steps", "results") if key in checkpoint}

    def set_aside(self, step: int, results: dict[str, Any]) -> None:
        """Keep what a finished run ended with, before it trains on."""
        kept = RunFolder(self.path / f"finished-at-step-{step}")
        if not kept.results.exists():
            self.copy_outcome_to(kept)
            write_text(kept.config, to_yaml(self.recorded_config()))
            write_json(kept.results, results)
        self.results.unlink(missing_ok=True)

    def recorded_config(self) -> Config:
        """The config of the latest start."""
        return self._read_record()["config"]

    def copy_outcome_to(self, other: "RunFolder") -> None:
        """The checkpoints, detections and pictures."""
        for path in (self.last, self.best, self.detections, *self.pictures.glob("*.jpg")):
            if path.exists():
                copy_file(path, other.path / path.relative_to(self.path))

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self.record.read_bytes())
            if record["version"] == VERSION:
                return record
        except (ValueError, KeyError, TypeError):
            pass
        raise UserError(f"{self.record} is not a run record of version {VERSION}. Choose another --run_dir.")


def fresh_folder(name: str) -> Path:
    """A new folder under runs/, also when two runs start in the same second."""
    stem = Path("runs").absolute() / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        path = stem if attempt == 1 else stem.with_name(f"{stem.name}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def save_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    import torch

    with write_atomically(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch reports a failed write as a fault of its zip writer
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, write_atomically(target) as copy:
        shutil.copyfileobj(original, copy)


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _git_commit(folder: Path, only_at_top: bool = False) -> str | None:
    """The commit checked out in `folder`, ending in -dirty if tracked files were changed."""
    if shutil.which("git") is None or (only_at_top and not (folder / ".git").exists()):
        return None
    # Unlike `describe --dirty`, these never take git's lock, which a killed run would leave behind.
    commit, changes = (
        subprocess.run(["git", "--no-optional-locks", *words], cwd=folder, capture_output=True).stdout.strip()
        for words in (("rev-parse", "--verify", "HEAD"), ("status", "--porcelain", "--untracked-files=no"))
    )
    return commit.decode() + ("-dirty" if changes else "") if commit else None
