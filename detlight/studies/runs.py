"""Finding finished runs, and sorting them into variants."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from detlight.annotations import Annotations
from detlight.config.files import Config, as_class_choice, differing_keys, flatten, merge, read_config
from detlight.data.files import read_json
from detlight.data.sources import read_data
from detlight.errors import UserError, did_you_mean
from detlight.runs.folder import FREE_KEYS, RunFolder
from detlight.studies.plan import MANIFEST, VERSION, angle_folder

LENGTH_KEYS = ("trainer.max_epochs", "trainer.max_steps")


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    trained: RunFolder  # another one for a test-time variant
    config: Config
    results: dict[str, Any]
    fingerprints: dict[str, int]  # of its data
    fold: int | None = None  # in cross-validation, the part of the images that it is scored on

    @property
    def seed(self) -> int:
        return self.config["seed_everything"]

    @property
    def settings(self) -> Config:
        """What makes it the variant that it is, under dotted keys."""
        *earlier, last = (flatten(_as_calls(stage)) for stage in _stages(self.config))
        names = [stage["name"] for stage in self.config.get("stages", ())]
        flat = last | {"names of stages": names or None}
        for name, stage in zip(names, earlier, strict=False):
            flat |= {f"stages.{name}.{key}": value for key, value in stage.items() if value != last.get(key)}
        flat["svd"] = self.results.get("tested", {}).get("switches", {}).get("svd")
        return {
            key: value
            for key, value in flat.items()
            if key.endswith(LENGTH_KEYS) or not any(fnmatch(key, free) for free in ("seed_everything", *FREE_KEYS))
        }

    def angles(self) -> set[float]:
        """Those at which its present weights were tested."""
        stamp = self.results.get("tested") or stamp_of(self.folder.path, {})
        files = self.folder.path.glob(f"angle-*/{self.folder.results.name}")
        current = [file.parent.name for file in files if _read(file).get("tested") == stamp]
        return {0.0, *(float(name.removeprefix("angle-")) for name in current)}

    def at(self, angle: float) -> RunFolder:
        return RunFolder(angle_folder(self.folder.path, angle))


@dataclass(frozen=True)
class Sweep:
    """A variant that is trained at several values of one key."""

    key: str  # dotted
    points: dict[str, Any]  # the value of each point, by the name that the point has in `Found.variants`


@dataclass
class Found:
    name: str = "Runs"
    variants: dict[str, list[Run]] = field(default_factory=dict)  # the first is the baseline
    notes: list[str] = field(default_factory=list)
    angles: set[float] | None = None  # those that a study asks for
    sweeps: dict[str, Sweep] = field(default_factory=dict)  # by the name of the swept variant
    scope: str | None = None  # what the verdicts cover, such as "with this trunk's features"
    margin: float | None = None  # in AP points: a smaller difference counts as equal
    metrics: list[str] | None = None  # those that the tables show
    failed: dict[str, dict[int, str]] = field(default_factory=dict)  # by variant and seed, why a run is left out


def stamp_of(trained: Path, switches: Config) -> Config:
    """Kept with a test's results: which weights it was of, and how they were run."""
    checksum = zlib.crc32(RunFolder(trained).results.read_bytes())
    return {"run": str(Path("..", "..", *trained.parts[-2:])), "results_checksum": checksum, "switches": switches}


def last_stage(config: Config) -> Config:
    """The fit that a run's results come from."""
    return _stages(config)[-1]


def val_source(config: Config) -> tuple[Sequence[str], str | None]:
    """The annotations that a run is scored on, and the folder of their images if one is given."""
    data = last_stage(config)["data"]
    return data["val"], data["val_images"] or data["images"]


def _stages(config: Config) -> list[Config]:
    base = {key: value for key, value in config.items() if key != "stages"}
    return [merge(base, {key: own[key] for key in own if key != "name"}) for own in config.get("stages", [{}])]


def find_runs(folders: Sequence[Path], names: Sequence[str] = (), baseline: str | None = None) -> Found:
    """From studies' folders, run folders, or folders of run folders."""
    found, loose = Found(), []
    for folder in dict.fromkeys(folder.resolve() for folder in folders):
        if (folder / MANIFEST).exists():
            _add_study(found, folder, alone=len(folders) == 1)
        elif RunFolder(folder).config.exists():
            loose.append(folder)
        elif inside := sorted(file.parent for file in folder.glob("*/config.yaml")):
            loose += inside
        else:
            raise UserError(f"{folder} {'holds no run or study' if folder.is_dir() else 'is not a folder'}")
    for runs in _group([read_run(folder) for folder in dict.fromkeys(loose)]):
        name = _label(runs[0])
        found.variants[str(runs[0].folder.path) if name in found.variants else name] = runs
    if names:
        if len(set(names)) != len(names) or len(names) != len(found.variants):
            raise UserError(f"--names needs a different name for each of these: {', '.join(map(repr, found.variants))}")
        found.variants = dict(zip(names, found.variants.values(), strict=True))
    baseline = next(iter(found.variants)) if baseline is None else baseline
    if baseline not in found.variants:
        hint = did_you_mean(baseline, found.variants) or f" There are {', '.join(map(repr, found.variants))}."
        raise UserError(f"--baseline: there is no variant {baseline!r}.{hint}")
    if not found.variants[baseline]:
        raise UserError(f"the baseline, {baseline!r}, has no finished run to compare with")
    ordered = {baseline: found.variants[baseline]} | found.variants
    found.variants = {name: sorted(runs, key=lambda run: run.seed) for name, runs in ordered.items() if runs}
    return found


def read_run(path: Path) -> Run:
    folder = RunFolder(path)
    if not folder.results.exists():
        raise UserError(f"{path} has not finished, or has failed")
    results = _read(folder.results)
    if results.get("AP") is None or not folder.detections.exists():
        raise UserError(f"{path} has no scored detections; a run needs data.val and model.head for that")
    trained, config = folder, read_config([folder.config])
    if tested := results.get("tested"):
        trained = RunFolder((path / tested["run"]).resolve())
        if not trained.results.exists() or tested != stamp_of(trained.path, tested["switches"]):
            raise UserError(f"{path} tested weights that are no longer in {trained.path}")
    record = RunFolder(trained.path / config["stages"][-1]["name"]).record if "stages" in config else trained.record
    return Run(folder, trained, config, results, _read(record)["fingerprints"] if record.exists() else {})


def read_without_images(source: Sequence[str]) -> Annotations:
    try:
        return read_data(source, need_images=False)
    except UserError as error:
        raise UserError(f"{error} If the validation data has moved, give compare --truth DATA.") from None


def refuse_other_data(runs: Sequence[Run], annotations: Annotations, moved: bool) -> None:
    first = runs[0]
    for run in runs[1:]:
        checksums = {each.fingerprints.get("data.val") for each in (first, run)}
        if list(first.results["per_class"]) == list(run.results["per_class"]) and None not in checksums:
            same = len(checksums) == 1
        else:  # a checksum also covers the classes of training, so here the boxes themselves must tell
            source = val_source(run.config)[0]
            same = moved or np.array_equal(read_without_images(source).boxes, annotations.boxes)
        if not same or first.results["images"] != run.results["images"]:
            one, other = (f"{each.results['images']:,} images of {val_source(each.config)[0]}" for each in (first, run))
            how = f"{one}, and {other}" if one != other else f"{one}, edited in between"
            raise UserError(f"{first.folder.path} and {run.folder.path} were scored on different data: {how}")
    if len(annotations) < first.results["images"] or not annotations.offsets[first.results["images"]]:
        raise UserError(f"{first.folder.path} was scored on different data, of {first.results['images']:,} images")


def changes_from(baseline: Run, run: Run) -> dict[str, tuple[object, object]]:
    changes = differing_keys(baseline.settings, run.settings)
    checksums = baseline.fingerprints.get("data.train"), run.fingerprints.get("data.train")
    if checksums[0] != checksums[1] and "data.train" not in changes:
        changes["checksum of data.train"] = checksums
    return changes


def weights_source(runs: Sequence[Run], found: Found) -> str | None:
    trained = {run.trained.path for run in runs if run.trained is not run.folder}
    return next(
        (name for name, others in found.variants.items() if trained & {run.folder.path for run in others}), None
    )


def _add_study(found: Found, folder: Path, alone: bool) -> None:
    manifest = _read(folder / MANIFEST)
    if manifest.get("version") != VERSION:
        raise UserError(f"{folder / MANIFEST} is not a study's record of version {VERSION}")
    if alone:
        found.name, found.angles = folder.name, {0.0, *manifest["test_angles"]}
    for name, paths in manifest["variants"].items():
        name = str(folder / name) if name in found.variants else name
        runs = found.variants[name] = []
        for path in paths:
            try:
                runs.append(read_run(folder / path))
            except UserError as error:
                found.notes.append(f"A run of {name} is left out: {str(error).replace(f'{folder}/', '')}.")
        for run in runs[1:]:
            for key in differing_keys(runs[0].settings, run.settings):
                raise UserError(f"the seeds of {name!r} differ in {key}; run the study again to complete it")


def _group(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs that differ only in their seed are one variant. A repeated seed, as after an edit, starts another."""
    groups: list[list[Run]] = []
    for run in runs:
        fitting = [
            group
            for group in groups
            if group[0].settings == run.settings and all(other.seed != run.seed for other in group)
        ]
        if fitting:
            max(fitting, key=lambda group: _label(group[0]) == _label(run)).append(run)
        else:
            groups.append([run])
    return groups


def _label(run: Run) -> str:
    """The folder's name less the seed at its end, or else the name of the folder around it."""
    path = run.folder.path
    return re.sub(rf"(^|[-_ .])(seed|s)?[-_=]?{run.seed}$", "", path.name) or path.parent.name


def _as_calls(value: Any) -> Any:
    """With each choice of a class as one value, such as `GIoULoss(weight=1.0)`."""
    if isinstance(value, list):
        return [_as_calls(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "class_path" not in value:
        return {key: _as_calls(item) for key, item in value.items()}
    arguments = ", ".join(f"{key}={_as_calls(item)}" for key, item in as_class_choice(value)["init_args"].items())
    return f"{value['class_path'].removeprefix('detlight.losses.')}({arguments})"


def _read(path: Path) -> dict[str, Any]:
    return read_json(path, dict, "a JSON object")
