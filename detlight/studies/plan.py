"""A study file, and the runs that it asks for. Nothing here imports torch."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from detlight.config.files import Config, Flag, find_config, listed, parse_flags, read_layers, read_yaml, tidy
from detlight.data.recipes import without_foreign_validation
from detlight.errors import UserError, did_you_mean
from detlight.runs.identity import Identity
from detlight.storage import Outputs, write_json
from detlight.studies import trunk
from detlight.studies.trunk import Trunk, read_trunk
from detlight.studies.variants import Variant, fit_keys, folder_name, read_variants

VERSION = 2  # 1 lacks only keys that are optional
MANIFEST, COMPARISON = "study.json", "comparison"
FLAG_KEYS = ("seeds", "test_angles", "run_dir", "margin", "metrics", "folds")
KEYS = ("base", "trunk", "common", "variants", *FLAG_KEYS)
MAX_JOB_TYPE = 64  # W&B's limit


@dataclass(frozen=True)
class Task:
    """One training, and all tests of its checkpoint."""

    variant: str
    seed: int | None  # None for the trunk
    fold: tuple[int, int] | None  # which, and of how many
    layers: list[Config]
    folder: Path
    tests: dict[Path, Config]  # the folder and the switches of each test-time variant
    angles: list[float]
    # What the survey has found:
    like: Path | None = None  # a trained run of this variant, whose defaults it keeps
    chosen: dict[str, Config] = field(default_factory=dict)  # by stage, what `auto` comes to in this study
    identities: dict[str, Identity] = field(default_factory=dict)  # by stage
    done: bool = False
    only_features: bool = False  # store the frozen features that it needs, and train nothing

    def __str__(self) -> str:
        if self.only_features:
            return "frozen features"
        seed, fold = "" if self.seed is None else f", seed {self.seed}", f", fold {self.fold[0]}" if self.fold else ""
        return f"{self.variant}{seed}{fold}"


@dataclass(frozen=True)
class Survey:
    trunks: list[Task]
    tasks: list[Task]
    auto: Config  # for the manifest: the values that the runs agree on, and a digest of what they were chosen from
    devices: int  # the most that one run uses
    gpus: int
    scope: str | None = None  # what the verdicts cover
    is_light: bool = False  # the runs train only on stored features, which is fastest with a core each
    notes: list[str] = field(default_factory=list)  # for the comparison


@dataclass(frozen=True)
class Study:
    file: Path
    folder: Path
    base: list[Config]
    trunk: Trunk | None
    variants: list[Variant]  # the first is the baseline
    seeds: list[int]
    folds: list[tuple[int, int] | None]
    angles: list[float]  # without 0, at which every run is tested
    reporting: Config  # the margin and the metrics, if the file gives them
    import_paths: list[str]  # where a user's classes may lie

    def tasks(self) -> list[Task]:
        """Seed by seed, so that a study that is cut short still has pairs to compare."""
        trained = [variant for variant in self.variants if variant.source == variant.name]
        return [self._task(variant, seed, fold) for seed in self.seeds for fold in self.folds for variant in trained]

    def trunk_tasks(self) -> list[Task]:
        if self.trunk is None or self.trunk.checkpoint:
            return []
        folders = {fold: self.trunk.folder(self.folder, fold and fold[0]) for fold in self.folds}
        layers = [*self.base, *self.trunk.layers]
        return [_named(Task(trunk.NAME, None, fold, layers, folders[fold], {}, []), self.folder) for fold in self.folds]

    def _task(self, variant: Variant, seed: int, fold: tuple[int, int] | None) -> Task:
        start = [self.trunk.start(self.folder, fold and fold[0])] if self.trunk else []
        layers = [*self.base, *start, *variant.layers, {"seed_everything": seed}]
        derived = [other for other in self.variants if other.source == variant.name != other.name]
        tests = {self.folder / run_path(other.name, seed, fold): other.switches for other in derived}
        folder = self.folder / run_path(variant.name, seed, fold)
        return _named(Task(variant.name, seed, fold, layers, folder, tests, self.angles), self.folder)

    def guard(self) -> Outputs:
        outputs = Outputs(self.folder, "study", [self.file], lambda _: bool(read_manifest(self.folder)), "--run_dir")
        return outputs.check([self.folder / MANIFEST])

    def write_manifest(self, survey: Survey) -> None:
        """Tell `compare` the names, their order and where the runs lie."""
        places = list(product(self.seeds, self.folds))
        variants = {each.name: [str(run_path(each.name, *place)) for place in places] for each in self.variants}
        sweeps: Config = {}
        for each in (variant for variant in self.variants if variant.point):
            values = list(each.point.values())
            sweep = sweeps.setdefault(each.family, {"key": ", ".join(each.point), "points": {}})
            sweep["points"][each.name] = values if len(values) > 1 else values[0]
        content = {"version": VERSION, "variants": variants, "test_angles": self.angles, "sweeps": sweeps}
        found = {"scope": survey.scope, "notes": survey.notes, "auto": survey.auto}
        with self.guard().writing():
            write_json(self.folder / MANIFEST, content | self.reporting | found)


def read_manifest(folder: Path) -> Config:
    """Empty if the folder has none, or a file of that name that is something else."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, _ = manifest["version"], manifest["variants"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    if version not in (1, VERSION):
        raise UserError(f"{folder / MANIFEST} has format version {version}: upgrade detlight to open it")
    return manifest


def run_path(variant: str, seed: int, fold: tuple[int, int] | None = None) -> Path:
    return Path(folder_name(variant), f"seed-{seed}" + (f"-fold-{fold[0]}" if fold else ""))


def angle_folder(run: Path, degrees: float) -> Path:
    return run / f"angle-{degrees:g}" if degrees else run


def read_study(file: str | Path, flags: Sequence[str] = ()) -> Study:
    """From weakest to strongest: `base`, `common`, the flags, a variant's own keys."""
    path = find_config(file)
    given = read_yaml(path)
    if not isinstance(given, dict) or not {"base", "variants"} & given.keys():
        raise UserError(f"{path} is not a study: it needs `base`, `seeds` and `variants`. See docs/comparing.md.")
    for key in given.keys() - KEYS:
        hint = did_you_mean(str(key), KEYS) or " Keys for every run go under `common`."
        raise UserError(f"{path}: a study has no key {key!r}.{hint}")
    shared, of_trunk = [fit_keys(given.get("common"), "common")], [given.get("trunk")]
    for key, value in parse_flags(flags):
        if key in FLAG_KEYS:
            given[key] = value.text if key == "run_dir" and isinstance(value, Flag) else tidy(value)
        elif key.partition(".")[0] == "trunk":
            of_trunk.append({key.removeprefix("trunk."): value} if "." in key else value)
        else:
            shared.append(fit_keys({key: value}, f"--{key}"))
    if not given.get("base"):
        raise UserError(f"{path}: `base` must name the config that the variants change")
    bases = [find_config(str(name), path.parent) for name in listed(given["base"])]
    base = read_layers(bases)
    shared = without_foreign_validation([*base, *shared])[len(base) :]
    variants = read_variants(given.get("variants"), shared)
    if of_trunk[-1] is not None and trunk.NAME in (folder_name(variant.name).casefold() for variant in variants):
        raise UserError("variants: `trunk` names the study's trunk; give the variant another name")
    return Study(
        file=path,
        folder=Path(str(given.get("run_dir") or f"runs/study-{path.stem}")).expanduser().resolve(),
        base=base,
        trunk=read_trunk(of_trunk, shared),
        variants=variants,
        seeds=_seeds(given.get("seeds")),
        folds=_folds(given.get("folds")),
        angles=_angles(given.get("test_angles")),
        reporting=_reporting(given.get("margin"), given.get("metrics")),
        import_paths=[str(folder) for folder in (Path.cwd(), path.parent, *(file.parent for file in bases))],
    )


def _named(task: Task, study: Path) -> Task:
    """With its folder, and its names in W&B."""
    group = next(filter(None, map(_group_in, reversed(task.layers))), study.name)
    names = {"group": group, "job_type": task.variant[:MAX_JOB_TYPE], "name": str(task)}
    return replace(task, layers=[*task.layers, {"run_dir": str(task.folder), "wandb": names}])


def _group_in(layer: Config) -> Any:
    section = layer.get("wandb")
    return layer.get("wandb.group") or (section.get("group") if isinstance(section, dict) else None)


def _seeds(given: Any) -> list[int]:
    if not (isinstance(given, list) and given and all(type(seed) is int and 0 <= seed < 2**32 for seed in given)):
        raise UserError(f"seeds: expected a list of whole numbers from 0, such as [0, 1, 2], not {given!r}")
    if len(set(given)) < len(given):
        raise UserError(f"seeds: {given} repeats a seed, which would only repeat a run")
    return given


def _folds(count: Any) -> list[tuple[int, int] | None]:
    if count is not None and not (type(count) is int and count > 1):
        raise UserError(f"folds: expected the number of parts for cross-validation, such as 5, not {count!r}")
    return [(fold + 1, count) for fold in range(count)] if count else [None]


def _angles(given: Any) -> list[float]:
    if not all(type(angle) in (int, float) and math.isfinite(angle) for angle in listed(given)):
        raise UserError(f"test_angles: expected a list of degrees, such as [0, 10, 20], not {given!r}")
    return sorted({float(angle) for angle in listed(given)} - {0.0})


def _reporting(margin: Any, metrics: Any) -> Config:
    if margin is not None and not (type(margin) in (int, float) and 0 < margin < 100):
        raise UserError(f"margin: expected a number of AP points, such as 0.5, not {margin!r}")
    return {"margin": margin, "metrics": [str(name) for name in listed(metrics)] or None}
