"""What a run is known by. `fit`, `study` and `compare` reuse, resume or pool nothing across a difference in it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from detlight.config.files import Config, listed

Changes = dict[str, tuple[Any, Any]]

# A run's hardware, and how it is watched.
FREE_KEYS = (
    *("run_dir", "checkpoint_minutes", "wandb.*", "model.compile", "model.fast", "data.val_batch_size"),
    *("data.num_workers", "data.max_images_per_device", "trainer.accumulate_grad_batches", "trainer.max_time*"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy*", "trainer.profiler*"),
    *("trainer.enable_progress_bar", "trainer.logger*", "trainer.log_every_n_steps"),
    *("trainer.check_val_every_n_epoch", "trainer.val_check_interval*"),
)
LENGTH_KEYS = ("trainer.max_epochs", "trainer.max_steps")
# These name files, whose content counts and not their place. The words are for messages.
FILE_KEYS = {
    "data.train": "the content of data.train",
    "data.val": "the content of data.val",
    "data.images": "the images of data.train",
    "data.val_images": "the images of data.val",
    "outlines": "the outlines of data.train",
    "data.proposals": "the content of data.proposals",
    "data.val_proposals": "the content of data.val_proposals",
    "model.weights": "the content of model.weights",
    "model.backbone.pretrained": "the content of model.backbone.pretrained",
}
IMPLIED = {"data.train": ("data.images", "outlines"), "data.val": ("data.val_images",)}
CONTENT = "the content"
EXTENDED = "steps at which it was extended"
STOCK_PACKAGES = ("detlight.", "lightning.", "torch.")


@dataclass(frozen=True)
class Identity:
    """
    Args:
        settings: The resolved config under dotted keys.
        defaults: The keys that were at their defaults. A run from before such a key existed does not differ in it.
        contents: A digest for each of FILE_KEYS and for each of the user's classes. Format version 1 has none.
        checksums: The coarser ones of version 1, to compare with a run that has no better.
        python: The version whose bytecode the digests of classes are of.
        extensions: The steps at which the run's length, and with it the learning rate, was changed.
    """

    settings: Config
    defaults: list[str] = field(default_factory=list)
    contents: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)
    python: str = ""
    extensions: list[int] = field(default_factory=list)

    @property
    def length(self) -> list[Any]:
        return [self.settings.get(key) for key in LENGTH_KEYS]

    def differences(self, other: "Identity") -> Changes:
        """All in which the two differ, with both values, length and seed included."""
        edited = self._edited(other)
        changes = {
            key: values for key, values in self._changed(other).items() if not self._is_moved(other, key, edited)
        }
        # Other data that is named as such is one difference, however much of it differs.
        named = {*changes, *(name for key in changes for name in IMPLIED.get(key, ()))}
        changes |= {FILE_KEYS.get(name, f"{CONTENT} of {name}"): edited[name] for name in edited if name not in named}
        return changes | (
            {} if self.extensions == other.extensions else {EXTENDED: (self.extensions, other.extensions)}
        )

    def conflicts(self, wanted: "Identity") -> Changes:
        """The differences that keep this run from going on as `wanted`: all but its length."""
        return {key: pair for key, pair in self.differences(wanted).items() if key not in (*LENGTH_KEYS, EXTENDED)}

    def with_settings(self, settings: Mapping[str, Any]) -> "Identity":
        changed = {key for key, value in settings.items() if self.settings.get(key) != value}
        defaults = [key for key in self.defaults if key not in changed]
        return replace(self, settings=self.settings | dict(settings), defaults=defaults)

    def _changed(self, other: "Identity") -> Changes:
        """Under a key whose class differs, only the arguments that were set are named."""
        one, two = self._shown(), other._shown()
        keys = [key for key in one | two if one.get(key) != two.get(key) and not is_free(key)]
        classes = [key.removesuffix("class_path") for key in keys if key.endswith(".class_path")]
        # A section that is null on one side differs as a whole.
        nulls = [f"{key}." for key in one.keys() ^ two.keys() if (one | two)[key] is None and not is_free(key)]
        switched = [key for key in nulls if any(each.startswith(key) for each in one | two)]
        changes = {}
        for key in keys:
            unset = all(key not in side.settings or key in side.defaults for side in (self, other))
            is_new = key not in one or key not in two
            if not (unset and (is_new or key.startswith(tuple(classes)))):
                changes[key.removesuffix(".class_path")] = one.get(key), two.get(key)
        for key in (section[:-1] for section in switched):
            changes.setdefault(key, (None, {}) if key in one else ({}, None))
        return changes

    def _shown(self) -> Config:
        """The settings, with stock classes by their short names."""
        return {
            key: value.rpartition(".")[2] if key.endswith("class_path") and value.startswith(STOCK_PACKAGES) else value
            for key, value in self.settings.items()
        }

    def _edited(self, other: "Identity") -> Changes:
        """The files and classes whose contents differ, by the finest measure that both runs have."""
        pairs: Changes = {
            name: (self.checksums[name], other.checksums[name]) for name in self.checksums if name in other.checksums
        }
        for name in self.contents:
            if name in other.contents and (name in FILE_KEYS or self.python == other.python):
                pairs[name] = self.contents[name], other.contents[name]
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def _is_moved(self, other: "Identity", key: str, edited: Changes) -> bool:
        """Whether `key` names the same files in another place."""
        if key not in FILE_KEYS or key in edited:
            return False
        if self.contents and other.contents:
            return key in self.contents and key in other.contents
        # Without digests, only files that have moved together with the run folder are known to be the same.
        sides = [(listed(side.settings.get(key)), side.settings["run_dir"]) for side in (self, other)]
        relative = [[os.path.relpath(str(path), folder) for path in paths] for paths, folder in sides]
        return relative[0] == relative[1] and not all(Path(str(path)).exists() for paths, _ in sides for path in paths)


def is_free(key: str) -> bool:
    return any(fnmatch(key, free) for free in FREE_KEYS)


def is_edit(change: str) -> bool:
    """Whether a key of `differences` stands for a file or class that has changed under the same name."""
    return change.startswith((CONTENT, *FILE_KEYS.values()))


def describe_changes(changes: Changes) -> str:
    """For a message. Digests would tell a reader nothing."""
    return ", ".join(key if is_edit(key) else f"{key} ({old!r} -> {new!r})" for key, (old, new) in changes.items())
