"""Finding finished runs, and sorting them into variants."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from detlight.annotations import Annotations
from detlight.config.files import Config, flatten, merge, read_yaml
from detlight.data.files import read_json
from detlight.data.sources import read_data
from detlight.errors import UserError, did_you_mean
from detlight.inference.switches import split_switches
from detlight.runs.folder import RunFolder
from detlight.runs.identity import EXTENDED, FILE_KEYS, Identity, is_edit
from detlight.runs.version_1 import upgrade_config
from detlight.studies.plan import MANIFEST, angle_folder, read_manifest

COST = "cost.json"


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    trained: RunFolder  # another one for a test-time variant
    config: Config
    results: dict[str, Any]
    identities: dict[str, Identity]  # of each stage in order, or of its one fit under ""
    detlight_code: set[str]
    fold: int | None = None  # in cross-validation, the part of the images that it is scored on

    @property
    def seed(self) -> int:
        return self.config["seed_everything"]

    @property
    def identity(self) -> Identity:
        """Of the fit that its results come from."""
        return list(self.identities.values())[-1]

    def differences(self, other: "Run") -> dict[str, tuple[Any, Any]]:
        """All but the seed in which the two differ. An earlier stage is named only where it says something more."""
        changes = self.identity.differences(other.identity)
        names = [[name for name in run.identities if name] or None for run in (self, other)]
        if names[0] != names[1]:
            changes["names of stages"] = names[0], names[1]
        for name in self.identities.keys() & other.identities.keys():
            own = self.identities[name].differences(other.identities[name])
            changes |= {
                f"{key}, in stage {name}": pair for key, pair in sorted(own.items()) if pair != changes.get(key)
            }
        return {key: pair for key, pair in changes.items() if key != "seed_everything"}

    def angles(self) -> set[float]:
        """Those at which its present weights were tested."""
        stamp = self.stamp
        files = self.folder.path.glob(f"angle-*/{self.folder.results.name}")
        current = [file.parent.name for file in files if _read(file).get("tested") == stamp]
        return {0.0, *(float(name.removeprefix("angle-")) for name in current)}

    @property
    def stamp(self) -> Config:
        """Which weights its results are of, and how they were run."""
        return self.results.get("tested") or stamp_of(self.folder.path, {})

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


def was_scored_in_half_precision(config: Config, results: Config) -> bool:
    """As release 0.1.0 scored a run that trained in mixed precision."""
    return "16" in str(last_stage(config)["trainer"]["precision"]) and not results.keys() & {"scored_in", "tested"}


def postprocess_keys(switches: Config) -> Config:
    """Those of `detlight.load`'s keywords that stand for keys of `model.postprocess`."""
    return split_switches(switches)[1]


def last_stage(config: Config) -> Config:
    """The fit that a run's results come from."""
    own = config.get("stages", [{}])[-1]
    return {key: value for key, value in merge(config, own).items() if key not in ("stages", "name")}


def val_source(config: Config) -> tuple[Sequence[str], str | None]:
    """The annotations that a run is scored on, and the folder of their images if one is given."""
    data = last_stage(config)["data"]
    return data["val"], data["val_images"] or data["images"]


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
    found.variants = {
        name: sorted(runs, key=lambda run: (run.seed, run.fold or 0)) for name, runs in ordered.items() if runs
    }
    found.notes += caveats(found.variants)
    return found


def read_run(path: Path, fold: int | None = None) -> Run:
    folder = RunFolder(path)
    if not folder.results.exists():
        raise UserError(f"{path} has not finished, or has failed")
    results = _read(folder.results)
    if results.get("AP") is None or not folder.detections.exists():
        raise UserError(f"{path} has no scored detections; a run needs data.val and model.head for that")
    trained, config, switches = folder, read_yaml(folder.config), {}
    if tested := results.get("tested"):
        trained, switches = RunFolder((path / tested["run"]).resolve()), tested["switches"]
        if not trained.results.exists() or tested != stamp_of(trained.path, switches):
            raise UserError(f"{path} tested weights that are no longer in {trained.path}")
    record = trained.record()
    # An outcome that version 1 set aside has only its config.
    identity = record.identity if record else Identity(flatten(upgrade_config(last_stage(config))))
    *earlier, (name, last) = ((record.stages if record else {}) or {"": identity}).items()
    keys = postprocess_keys(switches)
    last = last.with_settings({f"model.postprocess.{key}" if key in keys else key: switches[key] for key in switches})
    identities, code = dict(earlier) | {name: last}, record.detlight_code if record else set()
    run = Run(folder, trained, config, results, identities, code, fold)
    if (path / COST).exists() and (cost := _read(path / COST)).pop("of", None) == run.stamp:
        results["cost"] = cost
    return run


def _add_study(found: Found, folder: Path, alone: bool) -> None:
    if not (manifest := read_manifest(folder)):
        raise UserError(f"{folder / MANIFEST} is damaged, or is not a study's record")
    if alone:
        found.name, found.angles = folder.name, {0.0, *manifest["test_angles"]}
        found.sweeps = {name: Sweep(**sweep) for name, sweep in manifest.get("sweeps", {}).items()}
        found.margin, found.metrics = manifest.get("margin"), manifest.get("metrics")
        found.scope = manifest.get("scope")
    found.notes += manifest.get("notes", [])
    variants: dict[str, list[Run]] = {}
    for name, paths in manifest["variants"].items():
        name = str(folder / name) if name in found.variants else name
        runs = found.variants[name] = variants[name] = []
        for path in paths:
            seed, fold = (
                int(number) if number else None for number in re.findall(r"seed-(\d+)(?:-fold-(\d+))?$", path)[0]
            )
            try:
                runs.append(read_run(folder / path, fold))
            except UserError as error:
                found.notes.append(f"A run of {name} is left out: {str(error).replace(f'{folder}/', '')}.")
                if cause := _failure(RunFolder(folder / path)):
                    found.failed.setdefault(name, {})[seed or 0] = cause
    for fold in {run.fold for runs in variants.values() for run in runs}:
        refuse_mixed_study({name: [run for run in runs if run.fold == fold] for name, runs in variants.items()})


def _failure(folder: RunFolder) -> str | None:
    words = folder.last_words()
    if diverged := re.search(r"is -?(?:nan|inf) at step (\d+)|step (\d+) made the weights non-finite", words):
        return f"diverged at step {diverged[1] or diverged[2]}"
    return "failed" if words and not words.startswith(("Stopped", "epoch", "Training", "W&B", "Stage")) else None


def _group(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs that differ only in their seed are one variant. A repeated seed, as after an edit, starts another."""
    groups: list[list[Run]] = []
    for run in runs:
        fitting = [
            group
            for group in groups
            if not group[0].differences(run) and all(other.seed != run.seed for other in group)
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


def refuse_mixed_study(variants: dict[str, list[Run]]) -> None:
    """A study's runs differ in their seeds and in the keys that their variants set, and in nothing else."""
    firsts: list[tuple[str, Run]] = []
    for name, runs in variants.items():
        for run in runs[1:]:
            if changes := runs[0].differences(run):
                raise UserError(f"the seeds of {name!r} differ in {', '.join(changes)}; run the study again")
        for other, first in firsts if runs else ():
            changes = first.differences(runs[0])
            for key in (key for key in changes if is_edit(key) or key.startswith(EXTENDED)):
                # The validation set's digest also covers the classes of training.
                if key != FILE_KEYS["data.val"] or "data.train" not in changes:
                    raise UserError(
                        f"{other!r} and {name!r} differ in {key}, which no variant sets; run the study again"
                    )
        firsts += [(name, run) for run in runs[:1]]


def caveats(variants: dict[str, list[Run]]) -> list[str]:
    """What else than their configs may have made the variants differ."""
    (baseline, (first, *_)), *others = variants.items()
    notes = [
        f"{name} and {baseline} also differ in {', '.join(keys)}."
        for name, runs in others
        if (keys := [key for key in first.differences(runs[0]) if is_edit(key) or key.startswith(EXTENDED)])
    ]
    runs = [run for each in variants.values() for run in each]
    if len({version for run in runs for version in run.detlight_code}) > 1:
        names = [
            name for name, each in variants.items() if any(run.detlight_code != first.detlight_code for run in each)
        ]
        notes.append(
            f"detlight's own code differed between the trainings ({', '.join(names or [baseline])} against the first "
            f"run of {baseline}), so a difference may come from that."
        )
    if len({was_scored_in_half_precision(run.config, run.results) for run in runs}) > 1:
        notes.append("Release 0.1.0 scored some runs in half precision, which moves AP. `study` scores its runs again.")
    if len({bool(run.identity.contents) for run in runs}) > 1:
        notes.append("Some runs are of release 0.1.0, which kept no digest of images and starting weights to check.")
    return notes


def refuse_other_data(runs: Sequence[Run], annotations: Annotations, moved: bool) -> None:
    first = runs[0]
    for run in runs[1:]:
        checksums = {each.identity.checksums.get("data.val") for each in (first, run)}
        if list(first.results["per_class"]) == list(run.results["per_class"]) and None not in checksums:
            same = len(checksums) == 1
        else:  # a checksum also covers the classes of training, so here the boxes themselves must tell
            source = val_source(run.config)[0]
            same = moved or np.array_equal(read_without_images(source).boxes, annotations.boxes)
        same &= len({each.identity.contents.get("data.val_images") for each in (first, run)} - {None}) < 2
        if not same or first.results["images"] != run.results["images"]:
            one, other = (f"{each.results['images']:,} images of {val_source(each.config)[0]}" for each in (first, run))
            how = f"{one}, and {other}" if one != other else f"{one}, edited in between"
            raise UserError(f"{first.folder.path} and {run.folder.path} were scored on different data: {how}")
    if len(annotations) < first.results["images"] or not annotations.offsets[first.results["images"]]:
        raise UserError(f"{first.folder.path} was scored on different data, of {first.results['images']:,} images")


def read_without_images(source: Sequence[str]) -> Annotations:
    try:
        return read_data(source, need_images=False)
    except UserError as error:
        raise UserError(f"{error} If the validation data has moved, give compare --truth DATA.") from None


def changes_from(baseline: Run, run: Run) -> dict[str, tuple[object, object]]:
    return baseline.differences(run)


def weights_source(runs: Sequence[Run], found: Found) -> str | None:
    trained = {run.trained.path for run in runs if run.trained is not run.folder}
    return next(
        (name for name, others in found.variants.items() if trained & {run.folder.path for run in others}), None
    )


def _read(path: Path) -> dict[str, Any]:
    return read_json(path, dict, "a JSON object")
