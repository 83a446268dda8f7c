"""run.json: which experiment a folder holds, and the circumstances of each start."""

import json
import platform
import shutil
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from detlight.config.code import package_digest
from detlight.config.files import Config
from detlight.errors import UserError
from detlight.runs import version_1
from detlight.runs.identity import Identity
from detlight.storage import write_json

VERSION = 2
NAME = "run.json"
PACKAGES = ("detlight", "torch", "torchvision", "lightning", "timm", "albumentations", "numpy")


@dataclass(frozen=True)
class Record:
    id: str
    config: Config
    identity: Identity  # of a staged run: that of its last stage
    chosen: Config = field(default_factory=dict)  # what each `auto` came to
    starts: list[dict[str, Any]] = field(default_factory=list)
    stages: dict[str, Identity] = field(default_factory=dict)

    @property
    def kept_defaults(self) -> Config:
        """A run keeps these if a later release has other defaults."""
        return {key: self.identity.settings[key] for key in self.identity.defaults if key in self.identity.settings}

    @property
    def detlight_code(self) -> set[str]:
        """What tells apart the versions of detlight's own source that have trained it."""
        return {start.get("detlight_source") or f"release {start['versions']['detlight']}" for start in self.starts}

    def write(self, folder: Path) -> None:
        write_json(folder / NAME, {"version": VERSION, **asdict(self)})


def read_record(folder: Path) -> Record | None:
    if not (folder / NAME).exists():
        return None
    try:
        stored = json.loads((folder / NAME).read_bytes())
        if stored["version"] == 1:
            stored |= version_1.upgrade(stored, folder, _stage_names(folder.parent))
            records = {name: read_record(folder / name) for name in _stage_names(folder)}
            stored["stages"] = {name: vars(record.identity) for name, record in records.items() if record}
        elif stored["version"] != VERSION:
            raise UserError(f"{folder} has format version {stored['version']}: upgrade detlight to open it")
        stages = {name: Identity(**identity) for name, identity in stored["stages"].items()}
        identity = [Identity(**stored["identity"]), *stages.values()][-1]
        return Record(stored["id"], stored["config"], identity, stored["chosen"], stored["starts"], stages)
    except UserError:
        raise
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / NAME} is damaged, or is not a run's record. Choose another --run_dir.") from None


def describe_start(**circumstances: Any) -> dict[str, Any]:
    return {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        **circumstances,
        "versions": {"python": platform.python_version()} | {name: package_version(name) for name in PACKAGES},
        "git_commit": _git_commit(Path.cwd()),
        "detlight_git_commit": _git_commit(Path(__file__).parents[2], only_at_top=True),
        "detlight_source": package_digest(),
    }


def package_version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _stage_names(folder: Path) -> list[str]:
    try:
        return [stage["name"] for stage in json.loads((folder / NAME).read_bytes())["config"]["stages"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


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
