"""Staged training: a list of ordinary fits, each the base config with an overlay, in sub-folders of the run."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detlight.config.files import Config, flatten, merge, tidy
from detlight.errors import UserError, did_you_mean
from detlight.runs.folder import RunFolder
from detlight.runs.identity import EXTENDED, Identity
from detlight.runs.metrics_file import read_rows, write_rows
from detlight.runs.record import Record
from detlight.storage import write_json

ONLY = ""  # stands for the one fit of a config without stages
STAGE_NAME = re.compile(
    r"(?!(checkpoints|pictures|diagnostics|wandb|selective_search|unfinished|finished-at-.*)$)\w[\w-]*"
)
SHARED_KEYS = ("run_dir", "stages", "trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy")


def split_stages(layers: Sequence[Config]) -> dict[str, list[Config]]:
    """Each stage's layers: all that is said outside `stages`, and then its own keys."""
    base = [{key: value for key, value in layer.items() if not _is_under_stages(key)} for layer in layers]
    stages: dict[str, list[Config]] = {}
    for key, value in (pair for layer in layers for pair in layer.items() if _is_under_stages(pair[0])):
        if key == "stages" and not isinstance(value, Mapping):
            stages = _named(value or [])
            continue
        for dotted, keys in value.items() if key == "stages" else [(key.removeprefix("stages."), value)]:
            name, _, rest = str(dotted).partition(".")
            if name not in stages:
                raise UserError(f"stages.{name}: there is no stage of that name.{did_you_mean(name, stages)}")
            stages[name].append({rest: keys} if rest else keys)
    for name, own in stages.items():
        for key in {key for layer in own if isinstance(layer, Mapping) for key in flatten(tidy(layer))} & {
            *SHARED_KEYS
        }:
            raise UserError(f"stages.{name}.{key} must be the same for all stages: set it at the top level")
    return {name: [*base, *own] for name, own in stages.items()} or {ONLY: base}


def locate(config: Config, top: Path, name: str, stages: Sequence[str]) -> Config:
    """A stage in its sub-folder, with the names of other stages replaced by their checkpoints."""

    def checkpoints(value: Any) -> Any:
        if isinstance(value, list):
            return [checkpoints(item) for item in value]
        return str(RunFolder(top / value).last) if value in stages else value

    wandb = config["wandb"]
    located = {
        "model": {"weights": checkpoints(config["model"]["weights"])},
        "data": {key: checkpoints(config["data"][key]) for key in ("proposals", "val_proposals")},
        "wandb": {"name": f"{wandb['name'] or top.name}/{name}", "group": wandb["group"] or top.name},
    }
    return merge(config, {"run_dir": str(top / name)} | ({} if name == ONLY else located))


def join_stages(stages: Mapping[str, Config]) -> Config:
    """One config again: what all stages agree on at the top, and under each stage only the rest."""
    if ONLY in stages:
        return stages[ONLY]
    shared, own = _split(list(stages.values()))
    return shared | {"stages": [{"name": name} | rest for name, rest in zip(stages, own, strict=True)]}


def is_finished(top: RunFolder, wanted: Mapping[str, Identity]) -> bool:
    """Whether nothing is left to do. What a trained stage was built on cannot change, nor can it, but in length."""
    record = top.record()
    trained = {name: own.identity for name in wanted if (own := RunFolder(top.path / name).trained())}
    concluded = record.stages if record and top.results.exists() else {}
    names = [stage["name"] for stage in record.config.get("stages", ())] if record else []
    if record and (top.trained() or any(RunFolder(top.path / name).trained() for name in names)):
        top.refuse({} if names == list(wanted) else {"stages": (names or None, list(wanted))})
    known = concluded | trained
    # With no stage's folder left, the top folder's outcome is all there is, and is kept from being mixed up.
    latest = list(trained or concluded or wanted)[-1]
    for name in list(wanted)[: list(wanted).index(latest) + 1] if known else ():
        if name in known:
            RunFolder(top.path / name).refuse(known[name].conflicts(wanted[name]))
        if name in known and name != latest and (keys := known[name].differences(wanted[name]).keys() - {EXTENDED}):
            raise UserError(f"{top.path}: later stages have started, so stages.{name}.{min(keys)} can no longer change")
    if concluded and not any(concluded[name].differences(wanted[name]).keys() - {EXTENDED} for name in concluded):
        return True
    for name in list(wanted)[: list(wanted).index(latest)] if trained else ():
        if not RunFolder(top.path / name).results.exists():
            raise UserError(f"{top.path / latest} was built on the stage {name}, which is gone. Remove it too.")
    return False


def conclude(top: RunFolder, record: Record) -> None:
    """Give the top folder the usual files: the last stage's outcome, and the metrics and times of all."""
    folders = {name: RunFolder(top.path / name) for name in record.stages}
    results = {name: folder.read_results() for name, folder in folders.items()}
    rows, steps_before = [], 0
    for name, folder in folders.items():
        rows += [row | {"step": steps_before + row["step"], "stage": name} for row in read_rows(folder.metrics)]
        steps_before += results[name]["steps"]
    top.adopt(record)
    write_rows(top.metrics, rows)
    last = list(folders)[-1]
    folders[last].copy_outcome_to(top)
    totals = {
        key: sum(each[key] for each in results.values()) for key in ("steps", "train_seconds", "validation_seconds")
    }
    brief = {
        name: {key: each.get(key) for key in ("AP", "AP50", *totals, "validation")} for name, each in results.items()
    }
    write_json(top.results, results[last] | totals | {"stages": brief})


def _is_under_stages(key: Any) -> bool:
    return str(key).partition(".")[0] == "stages"


def _named(overlays: Any) -> dict[str, list[Config]]:
    if not isinstance(overlays, list) or not all(isinstance(stage, dict) and "name" in stage for stage in overlays):
        raise UserError("stages must be a list, each entry with a name and the keys that it changes")
    stages: dict[str, list[Config]] = {}
    for overlay in map(dict, overlays):
        name = str(overlay.pop("name"))
        if not STAGE_NAME.fullmatch(name) or name in stages:
            raise UserError(
                f"stages: {name!r} cannot name a stage's folder. Use letters, digits, _ and -, and no name twice."
            )
        stages[name] = [overlay]
    return stages


def _split(sections: list[Config]) -> tuple[Config, list[Config]]:
    shared: Config = {}
    own: list[Config] = [{} for _ in sections]
    for key in sections[0]:
        values = [section[key] for section in sections]
        if all(value == values[0] for value in values):
            shared[key] = values[0]
            continue
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values) and (
            len({value.get("class_path") for value in values}) == 1
        ):
            shared[key], values = _split(values)
        for rest, value in zip(own, values, strict=True):
            rest[key] = value
    return shared, own
