"""Filling in each `auto` of a config, and saying what was chosen."""

import json
import textwrap

from detlight.annotations import Annotations
from detlight.config.files import Config, flatten, merge, tidy
from detlight.config.schema import AUTO, plain
from detlight.data.sources import validation_source
from detlight.data.splits import holdout_source
from detlight.inference.caps import USUAL
from detlight.training.auto.machine import this_machine
from detlight.training.auto.rules import RULES, Rules

IMAGES_PER_PASS = "data.max_images_per_device"  # no rule: it is measured, once all else is chosen
KEYS = (*RULES, "data.size", "data.val", IMAGES_PER_PASS)
BY_DEFAULT = {f"model.{key}": AUTO for key in USUAL}


def choose(config: Config, train: Annotations, val: Annotations | None, settled: Config) -> Config:
    """A value for each dotted key that is `auto`. Those in `settled` were chosen before, and stay."""
    settings = flatten(config)
    open_keys = [key for key in RULES if settings.get(key) == AUTO]
    given = settings | {key: settled[key] for key in open_keys if key in settled}
    rules = Rules(given, train, val, this_machine(config["trainer"]["accelerator"]), open_keys)
    return {key: plain(rules[key]) for key in open_keys}


def with_chosen(config: Config, chosen: Config) -> Config:
    return merge(config, tidy(chosen))


def describe_choices(chosen: Config) -> str | None:
    """A few lines, or None if all is as usual."""
    shown = {key: value for key, value in chosen.items() if USUAL.get(key.removeprefix("model.")) != value}
    items = (f"{key.removeprefix('model.')}={json.dumps(value, separators=(',', ':'))}" for key, value in shown.items())
    text = f"Chosen from the data and the machine: {', '.join(items)}".replace('"', "")
    return textwrap.fill(text, 116, subsequent_indent="  ", break_on_hyphens=False) if shown else None


def settle_validation(data: Config) -> None:
    """`val: auto` is the validation data that the training data names itself, or else a part that is held out of it."""
    if data["val"] == AUTO and data["train"]:
        train, data["val"] = data["train"], validation_source(data["train"])
        if data["val"] is None:
            data |= {"train": holdout_source(train, "train"), "val": holdout_source(train, "val"), "val_images": None}
