"""A study file, and the runs that it asks for. Nothing here imports torch."""

import json
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detlight.config.files import Config, find_config, merge, parse_flags, parse_yaml, read_config
from detlight.errors import UserError, did_you_mean
from detlight.storage import write_text

VERSION = 1
MANIFEST, COMPARISON = "study.json", "comparison"
KEYS = ("base", "common", "seeds", "test_angles", "variants", "run_dir")
FLAG_KEYS = ("seeds", "test_angles", "run_dir")
MAX_FOLDER_LENGTH = 60  # characters of up to four bytes each
MAX_JOB_TYPE = 64  # W&B's limit


@dataclass(frozen=True)
class Variant:
    name: str
    config: Config  # of its training, without a seed
    source: str  # the variant whose checkpoints it tests: itself, if it is trained
    switches: Config  # keywords for `detlight.load`


@dataclass(frozen=True)
class Task:
    """One training, and all tests of its checkpoint."""

    variant: str
    seed: int
    config: Config
    folder: Path
    tests: dict[Path, Config]  # the folder and the switches of each test-time variant
    angles: list[float]

    def __str__(self) -> str:
        return f"{self.variant}, seed {self.seed}"


@dataclass(frozen=True)
class Study:
    folder: Path
    variants: list[Variant]  # the first is the baseline
    seeds: list[int]
    angles: list[float]  # without 0, at which every run is tested
    import_paths: list[str]  # where a user's loss may lie

    def tasks(self) -> list[Task]:
        """Seed by seed, so that a study that is cut short still has pairs to compare."""
        trained = [variant for variant in self.variants if variant.source == variant.name]
        return [self._task(variant, seed) for seed in self.seeds for variant in trained]

    def _task(self, variant: Variant, seed: int) -> Task:
        folder = self.folder / run_path(variant.name, seed)
        group = (variant.config.get("wandb") or {}).get("group") or self.folder.name
        names = {"group": group, "job_type": variant.name[:MAX_JOB_TYPE], "name": f"{variant.name}, seed {seed}"}
        config = merge(variant.config, {"seed_everything": seed, "run_dir": str(folder), "wandb": names})
        derived = [other for other in self.variants if other.source == variant.name != other.name]
        tests = {self.folder / run_path(other.name, seed): other.switches for other in derived}
        return Task(variant.name, seed, config, folder, tests, self.angles)

    def write_manifest(self) -> None:
        """Tell `compare` the names, their order and where the runs lie."""
        variants = {each.name: [str(run_path(each.name, seed)) for seed in self.seeds] for each in self.variants}
        content = {"version": VERSION, "variants": variants, "test_angles": self.angles}
        write_text(self.folder / MANIFEST, json.dumps(content, indent=2) + "\n")


def run_path(variant: str, seed: int) -> Path:
    words = "-".join(re.findall(r"\w+", variant))
    if not words or len(words) > MAX_FOLDER_LENGTH or words.lower() == COMPARISON:
        words = f"{words[: MAX_FOLDER_LENGTH - 9] or 'variant'}-{zlib.crc32(ascii(variant).encode()):08x}"
    return Path(words, f"seed-{seed}")


def angle_folder(run: Path, degrees: float) -> Path:
    return run / f"angle-{degrees:g}" if degrees else run


def read_study(file: str | Path, flags: Sequence[str] = ()) -> Study:
    """From weakest to strongest: `base`, `common`, the flags, a variant's own keys."""
    path = find_config(file)
    given = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(given, dict) or not {"base", "variants"} & given.keys():
        raise UserError(f"{path} is not a study: it needs `base`, `seeds` and `variants`. See docs/comparing.md.")
    for key in given.keys() - KEYS:
        hint = did_you_mean(str(key), KEYS) or " Keys for every run go under `common`."
        raise UserError(f"{path}: a study has no key {key!r}.{hint}")
    overrides = parse_flags(flags)
    given |= {key: value for key, value in overrides if key in FLAG_KEYS}
    if not given.get("base"):
        raise UserError(f"{path}: `base` must name the config that the variants change")
    bases = [find_config(str(name), path.parent) for name in _listed(given["base"])]
    shared = merge(read_config(bases), _fit_keys(given.get("common"), "common"))
    for key, value in overrides:
        if key not in FLAG_KEYS:
            shared = merge(shared, _fit_keys({key: value}, f"--{key}"))
    return Study(
        folder=Path(str(given.get("run_dir") or f"runs/study-{path.stem}")).expanduser().resolve(),
        variants=_variants(given.get("variants"), shared),
        seeds=_seeds(given.get("seeds")),
        angles=_angles(given.get("test_angles")),
        import_paths=[str(folder) for folder in (Path.cwd(), path.parent, *(base.parent for base in bases))],
    )


def _variants(given: Any, shared: Config) -> list[Variant]:
    if not isinstance(given, dict) or not given:
        raise UserError("variants: expected lines of `name: {key: value}`, of which the first is the baseline")
    folders: dict[str, str] = {}
    for name in given:
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"variants: YAML reads one name as {name!r}; write it as text, in quotes")
        if (other := folders.setdefault(str(run_path(name, 0)).casefold(), name)) != name:
            raise UserError(f"variants: {other!r} and {name!r} would share a folder; make them differ in a letter")
    own = {name: _fit_keys(keys, f"variant {name!r}") for name, keys in given.items()}
    trained = [name for name, keys in own.items() if "from" not in keys]
    variants = []
    for name, keys in own.items():
        source, switches = str(keys.get("from", name)), keys.get("test", {})
        if {"from", "test"} & keys.keys() and (keys.keys() != {"from", "test"} or not isinstance(switches, dict)):
            raise UserError(
                f"variant {name!r}: one that reuses checkpoints has just two keys, as in "
                "{from: KL, test: {voting: true}}"
            )
        if source not in trained:
            hint = did_you_mean(source, trained)
            raise UserError(f"variant {name!r}: `from` must name a variant that is trained, not {source!r}.{hint}")
        variants.append(Variant(name, merge(shared, own[source]), source, switches))
    return variants


def _fit_keys(keys: Any, where: str) -> Config:
    if not isinstance(keys, dict | None):
        raise UserError(f"{where}: expected keys, as in {{model.head.box_loss: GIoULoss}}, not {keys!r}")
    config = read_config([], keys or {})
    for key, instead in {"seed_everything": "seeds", "run_dir": "run_dir", "extends": "base"}.items():
        if key in config:
            raise UserError(f"{where}: {key} cannot be set here; use the study's own `{instead}`")
    return config


def _seeds(given: Any) -> list[int]:
    if not (isinstance(given, list) and given and all(type(seed) is int and 0 <= seed < 2**32 for seed in given)):
        raise UserError(f"seeds: expected a list of whole numbers from 0, such as [0, 1, 2], not {given!r}")
    if len(set(given)) < len(given):
        raise UserError(f"seeds: {given} repeats a seed, which would only repeat a run")
    return given


def _angles(given: Any) -> list[float]:
    angles = [] if given is None else _listed(given)
    if not all(type(angle) in (int, float) and math.isfinite(angle) for angle in angles):
        raise UserError(f"test_angles: expected a list of degrees, such as [0, 10, 20], not {given!r}")
    return sorted({float(angle) for angle in angles} - {0.0})


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
