"""From layers of settings to fits that are ready to train, each with its data and its identity."""

import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from detlight.annotations import Annotations
from detlight.config import code
from detlight.config.build import build
from detlight.config.files import Config, flatten, listed, merge
from detlight.config.schema import AUTO, Schema, without_auto
from detlight.data.selective_search import ALGORITHM_VERSION
from detlight.errors import UserError
from detlight.runs import contents, version_1
from detlight.runs.folder import RunFolder
from detlight.runs.identity import Identity, is_free
from detlight.training import leaks, ranks
from detlight.training.auto import choices
from detlight.training.capacity import images_per_pass
from detlight.training.datamodule import LOADER_KEYS, DetectionData
from detlight.training.module import DetectionModule
from detlight.training.settings import Resolved, resolve_fit
from detlight.training.stages import ONLY, locate, split_stages
from detlight.training.trainer import Trainer

PRETRAINED = {"frozen_stride": 4, "frozen_norm": True}


@dataclass(frozen=True)
class Fit:
    """One ordinary training: a whole run, or a stage of one."""

    config: Config  # as its folder records it
    portable: Config  # with earlier stages under their names instead of their paths
    identity: Identity
    chosen: Config  # what each `auto` came to
    train: Annotations
    val: Annotations | None
    diagnoses: bool = True  # whether it ends by drawing its mistakes, which a study's comparison does instead

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config["run_dir"])

    @cached_property
    def seen_images(self) -> int:
        """How many validation images it trains on, or its starting weights were trained on."""
        if self.val is None:
            return 0
        return leaks.count_copies(self.train, self.val) or leaks.count_seen_by_weights(self.config, self.val)

    @property
    def code(self) -> dict[str, str]:
        """The digest of each of the user's classes."""
        return {path: self.identity.contents[path] for path in _users_classes(self.identity.settings)}

    def build_data(self) -> DetectionData:
        data = build(DetectionData, self.config["data"], "data")
        data.train, data.val, data.seed = self.train, self.val, self.config["seed_everything"]
        return data

    def build_module(self, **changes: Any) -> DetectionModule:
        settings = merge(self.config["model"], changes)
        module = build(DetectionModule, settings, "model", classes=self.train.classes)
        module.build_detector(self.train.classes)  # unless it has done so, since a subclass need not take `classes`
        return module

    def check(self, **changes: Any) -> None:
        """Build all once, with nothing loaded, so that a bad value shows before earlier fits have trained."""
        self.build_data()
        build(Trainer, self.config["trainer"] | ({} if ranks.count() > 1 else {"devices": 1}), "trainer")
        self.build_blank_module(**changes)

    def images_per_pass(self) -> int:
        """What `data.max_images_per_device: auto` comes to on this machine."""
        unlimited = replace(self, config=merge(self.config, {"data": {"max_images_per_device": None}}))
        trainer = build(Trainer, self.config["trainer"], "trainer")
        with code.state_ignored(self.code):
            return images_per_pass(trainer, unlimited.build_data(), self.build_blank_module)

    def build_blank_module(self, **changes: Any) -> DetectionModule:
        """With nothing downloaded or loaded, and otherwise as it would train."""
        backbone = self.config["model"]["backbone"]
        unloaded: Config = {"pretrained": False} if "pretrained" in backbone else {}
        if backbone.get("pretrained"):  # which these two follow if they are null
            unloaded |= {key: value for key, value in PRETRAINED.items() if backbone.get(key, value) is None}
        return self.build_module(weights=None, backbone=unloaded, **changes)


@dataclass
class Inputs:
    """Reads and digests each data set and file once, for all the stages or variants that share it."""

    _sets: dict[str, tuple[Annotations, Annotations | None]] = field(default_factory=dict)
    _digests: dict[Any, Any] = field(default_factory=dict)

    def read(self, config: Config) -> tuple[Annotations, Annotations | None]:
        sources = {key: value for key, value in config["data"].items() if key not in LOADER_KEYS}
        sources |= {key: without_auto(sources[key]) for key in sources.keys() & {"augmentation"}}
        sources |= {"val": None} if config["trainer"]["limit_val_batches"] == 0 else {}
        if (key := repr(sources)) not in self._sets:
            self._sets[key] = build(DetectionData, sources, "data").read()
        return self._sets[key]

    def digest(self, function: Any, subject: Any) -> Any:
        key = function, subject if isinstance(subject, str) else id(subject)
        if key not in self._digests:
            self._digests[key] = function(subject)
        return self._digests[key]


def run_dir_of(layers: Sequence[Config]) -> Path | None:
    given = Schema().resolve(str | None, [layer["run_dir"] for layer in layers if "run_dir" in layer], "run_dir", None)
    return Path(given).resolve() if given else None


def resolve(layers: Sequence[Config], like: Path | None = None, check_paths: bool = True) -> dict[str, Resolved]:
    """Each stage with every key checked and filled in, and with the defaults that the run in `like` had."""
    stages: dict[str, Resolved] = {}
    for name, own in split_stages(layers).items():
        record = like and RunFolder(like / name).trained()
        with _blamed_on(name):
            stages[name] = resolve_fit(own, list(stages), record.kept_defaults if record else None, check_paths)
    return stages


def prepare(
    stages: dict[str, Resolved],
    top: Path,
    inputs: Inputs,
    like: Path | None = None,
    chosen: dict[str, Config] | None = None,
) -> dict[str, Fit]:
    """The fits of a run in `top`. An `auto` is what it was for the run in `like`, or else what `chosen` says."""

    def settle(name: str, train: Annotations, val: Annotations | None) -> tuple[Config, Identity]:
        config, defaults = stages[name]
        record = like and RunFolder(like / name).trained()
        settled = (chosen or {}).get(name, {}) | (record.chosen if record else {})
        values = choices.choose(config, train, val, settled)
        config = choices.with_chosen(config, values) | {"run_dir": str(top / name)}
        identity = _identify(config, defaults, train, val, inputs, list(stages))
        if identity.settings.get(key := choices.IMAGES_PER_PASS) == AUTO:
            draft = Fit(config, config, identity, values, train, val)
            values[key] = settled[key] if key in settled else draft.images_per_pass()
            identity = identity.with_settings({key: values[key]})
        return values, identity

    fits = {}
    for name, (config, _) in stages.items():
        with _blamed_on(name):
            train, val = ranks.together(lambda: inputs.read(config))  # noqa: B023 (called at once)
            values, identity = ranks.on_first(lambda: settle(name, train, val))  # noqa: B023
        portable = choices.with_chosen(config, values) | {"run_dir": str(top)}
        fits[name] = Fit(locate(portable, top, name, list(stages)), portable, identity, values, train, val)
    return fits


def _identify(
    config: Config, defaults: list[str], train: Annotations, val: Annotations | None, inputs: Inputs, stages: list[str]
) -> Identity:
    settings = flatten(config)
    assert AUTO not in (settings.get(key) for key in choices.KEYS if key != choices.IMAGES_PER_PASS)
    if train.pixel_range is not None:  # which release 0.1.0 did not apply
        settings["range of 16-bit pixels"] = list(train.pixel_range)
    digests, checksums = {}, {}
    if settings.get("data.augmentation.rotation.labels") == "outline":
        digests["outlines"] = inputs.digest(contents.outlines_digest, train)
    for key, images_key, annotations in (("data.train", "data.images", train), ("data.val", "data.val_images", val)):
        if annotations is not None:
            digests[key] = inputs.digest(contents.annotations_digest, annotations)
            digests[images_key] = inputs.digest(contents.images_digest, annotations)
            checksums[key] = version_1.data_checksum(annotations)
    for key in ("model.weights", "model.backbone.pretrained", "data.proposals", "data.val_proposals"):
        # A stage counts by its name: its own identity answers for what it holds.
        names = {"selective_search": f"selective search {ALGORITHM_VERSION}"} | {stage: stage for stage in stages}
        if files := [file for file in listed(settings.get(key)) if isinstance(file, str)]:
            digests[key] = "+".join(names.get(file) or inputs.digest(contents.file_digest, file) for file in files)
    for class_path in _users_classes(settings):
        digests[class_path] = code.class_digest(class_path)
        checksums |= version_1.code_checksums(pkgutil.resolve_name(class_path))
    return Identity(settings, defaults, digests, checksums, code.PYTHON)


def _users_classes(settings: Config) -> list[str]:
    paths = (value for key, value in settings.items() if key.endswith(".class_path") and not is_free(key))
    return sorted(set(filter(code.is_users, paths)))


@contextmanager
def _blamed_on(stage: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise error if stage == ONLY else type(error)(f"stage {stage}: {error}") from None
