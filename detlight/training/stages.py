"""Staged training: a list of ordinary fits, each the base config with an overlay, in sub-folders of the run."""

import json
import re
from pathlib import Path
from typing import Any

from detlight.config.files import Config, flatten, merge
from detlight.errors import UserError
from detlight.runs.folder import RunFolder, write_json
from detlight.runs.metrics_file import read_rows, write_rows
from detlight.training.schema import resolve_fit

STAGE_NAME = re.compile(r"(?!checkpoints$|pictures$|wandb$|selective_search$)\w[\w-]*")
SHARED_KEYS = ("run_dir", "stages", "trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy")


def resolve(config: Config, check_paths: bool = True) -> Config:
    """`config` with every key filled in and checked. With stages, each of them is complete in itself."""
    base = {key: value for key, value in config.items() if key != "stages"}
    overlays = config.get("stages")
    if not overlays:
        return resolve_fit(base, check_paths=check_paths)
    if not isinstance(overlays, list) or not all(isinstance(stage, dict) and "name" in stage for stage in overlays):
        raise UserError("stages must be a list, each entry with a name and the keys that it changes")
    stages: dict[str, Config] = {}
    for overlay in map(dict, overlays):
        name = str(overlay.pop("name"))
        if not STAGE_NAME.fullmatch(name) or name in stages:
            raise UserError(
                f"stages: {name!r} cannot name a stage's folder. Use letters, digits, _ and -, and no name twice."
            )
        for key in flatten(overlay).keys() & SHARED_KEYS:
            raise UserError(f"stages.{name}.{key} must be the same for all stages: set it at the top level")
        try:
            stages[name] = resolve_fit(merge(base, overlay), list(stages), check_paths)
        except UserError as error:
            raise UserError(f"stage {name}: {error}") from None
    return _shared_once(stages)


def stage_configs(config: Config, folder: Path) -> dict[str, Config]:
    """Each stage of a resolved config as an ordinary fit, with earlier stages' names replaced by their checkpoints."""
    base = {key: value for key, value in config.items() if key != "stages"}
    stages: dict[str, Config] = {}

    def locate(value: Any) -> Any:
        if isinstance(value, list):
            return [locate(item) for item in value]
        return str(RunFolder(folder / value).last) if isinstance(value, str) and value in stages else value

    for overlay in map(dict, config["stages"]):
        name = overlay.pop("name")
        stage = merge(base, overlay)
        located = {
            "run_dir": str(folder / name),
            "model": {"weights": locate(stage["model"]["weights"])},
            "data": {key: locate(stage["data"][key]) for key in ("proposals", "val_proposals")},
            "wandb": {
                "name": f"{stage['wandb']['name'] or folder.name}/{name}",
                "group": stage["wandb"]["group"] or folder.name,
            },
        }
        stages[name] = merge(stage, located)
    return stages


def is_finished(top: RunFolder, stages: dict[str, Config], fingerprints: dict[str, dict[str, int]]) -> bool:
    """Whether nothing is left to do. Of the stages that have started, only the latest may change, in its length."""
    started = [name for name in stages if RunFolder(top.path / name).record.exists()]
    for name in started:
        RunFolder(top.path / name).refuse_changes(stages[name], fingerprints[name])
    changed = [
        f"stages.{name}.trainer.{key}"
        for name in started
        for key in ("max_epochs", "max_steps")
        if RunFolder(top.path / name).recorded_config()["trainer"][key] != stages[name]["trainer"][key]
    ]
    if built_on := [key for key in changed if not key.startswith(f"stages.{started[-1]}.")]:
        raise UserError(f"{top.path}: later stages have started, so {', '.join(built_on)} can no longer change")
    return top.results.exists() and not changed


def conclude(top: RunFolder, names: list[str]) -> None:
    """Give the top folder the usual files: the last stage's outcome, and the metrics and times of all."""
    folders = {name: RunFolder(top.path / name) for name in names}
    results = {name: json.loads(folder.results.read_bytes()) for name, folder in folders.items()}
    rows, steps_before = [], 0
    for name, folder in folders.items():
        rows += [row | {"step": steps_before + row["step"], "stage": name} for row in read_rows(folder.metrics)]
        steps_before += results[name]["steps"]
    write_rows(top.metrics, rows)
    folders[names[-1]].copy_outcome_to(top)
    totals = {
        key: sum(each[key] for each in results.values()) for key in ("steps", "train_seconds", "validation_seconds")
    }
    brief = {
        name: {key: each.get(key) for key in ("AP", "AP50", *totals, "validation")} for name, each in results.items()
    }
    write_json(top.results, results[names[-1]] | totals | {"stages": brief})


def _shared_once(stages: dict[str, Config]) -> Config:
    """One config again: what all stages agree on at the top, and under each stage only the rest."""
    shared, own = _split(list(stages.values()))
    return shared | {"stages": [{"name": name} | rest for name, rest in zip(stages, own, strict=True)]}


def _split(sections: list[Config]) -> tuple[Config, list[Config]]:
    shared: Config = {}
    own: list[Config] = [{} for _ in sections]
    for key in sections[0]:
        values = [section[key] for section in sections]
        if all(value == values[0] for value in values):
            shared[key] = values[0]
            continue
        if all(isinstance(value, dict) and "class_path" not in value for value in values):
            shared[key], values = _split(values)
        for rest, value in zip(own, values, strict=True):
            rest[key] = value
    return shared, own
