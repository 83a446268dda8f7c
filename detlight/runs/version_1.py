"""Run folders of format version 1: their records as today's, and the checksums by which they knew data and code."""

import ast
import inspect
import sys
import zlib
from abc import ABC
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from detlight.annotations import Annotations
from detlight.config.code import is_users
from detlight.config.files import Config, flatten
from detlight.runs.identity import Identity

# The default weights of these losses in the RPN have changed since. A run that had them keeps them.
RPN_WEIGHTS = dict.fromkeys(("IoULoss", "GIoULoss", "DIoULoss", "CIoULoss"), 10.0)
# Fixed then, and chosen from the data now.
CHOSEN = {
    "model.postprocess.max_detections": 100,
    "model.rpn.test_candidates": 1000,
    "model.rpn.test_proposals": 1000,
    "trainer.precision": None,
    "data.max_images_per_device": 4,
}


def upgrade(record: dict[str, Any], folder: Path, stage_names: list[str]) -> dict[str, Any]:
    """The fields that version 2 adds. `stage_names` are those of the staged run that this one is a stage of."""
    config = upgrade_config(record["config"])
    settings = flatten({key: value for key, value in config.items() if key != "stages"})
    beside = Path(config["run_dir"]).parent
    stages = {str(beside / name / "checkpoints/last.ckpt"): name for name in stage_names}
    for key in settings.keys() & {"model.weights", "data.proposals", "data.val_proposals"}:
        value = settings[key]
        settings[key] = (
            [stages.get(each, each) for each in value] if isinstance(value, list) else stages.get(value, value)
        )
    weights = {
        key: settings[key.replace(".weight", ".class_path")] for key in settings if fnmatch(key, "*.rpn.*.weight")
    }
    # A user's class may derive from any of them.
    defaults = [
        key
        for key, path in weights.items()
        if settings[key] in (RPN_WEIGHTS.values() if is_users(path) else [RPN_WEIGHTS.get(path.rpartition(".")[2])])
    ]
    for key, path in weights.items():  # KL did not yet scale the RPN's deltas
        if is_users(path) or path.endswith(".KLLoss"):
            defaults.append(key.replace(".weight", ".min_coder_weight"))
            settings[defaults[-1]] = 0.0
    extensions = sorted(int(path.name.rpartition("-")[2]) for path in folder.glob("finished-at-step-*[0-9]"))
    return {
        "config": config,
        "identity": vars(Identity(settings, defaults, checksums=record["fingerprints"], extensions=extensions)),
        "chosen": {key: value for key, value in CHOSEN.items() if key in settings and settings[key] == value},
    }


def upgrade_config(value: Any) -> Any:
    """A class's arguments stand beside its name, and a null loss is the default one."""
    if isinstance(value, list):
        return [upgrade_config(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("pretrained") in ("True", "False"):
        value = value | {"pretrained": value["pretrained"] == "True"}
    flat: Config = {
        key: item for key, item in value.items() if key != "init_args" and (key, item) != ("box_loss", None)
    }
    return {key: upgrade_config(item) for key, item in (flat | (value.get("init_args") or {})).items()}


def data_checksum(annotations: Annotations) -> int:
    checksum = zlib.crc32(repr(annotations.classes).encode())
    for name in ("sizes", "offsets", "boxes", "class_indices", "crowd", "difficult"):
        checksum = zlib.crc32(np.ascontiguousarray(getattr(annotations, name)).data, checksum)
    return checksum


def code_checksums(kind: type) -> dict[str, int]:
    """For a class and the user's classes that it derives from: its text, and what that uses from the same file."""
    paths = {f"{each.__module__}.{each.__name__}": each for each in kind.__mro__ if each not in (object, ABC)}
    return {path: _code_checksum(each) for path, each in paths.items() if is_users(path)}


def _code_checksum(kind: type) -> int:
    try:
        statements = ast.parse(inspect.getsource(sys.modules[kind.__module__])).body
    except (OSError, TypeError):  # typed into an interpreter
        return 0
    used: list[ast.stmt] = []
    wanted = {kind.__name__}
    while found := [each for each in statements if each not in used and _defined_by(each) & wanted]:
        used += found
        wanted |= {node.id for each in found for node in ast.walk(each) if isinstance(node, ast.Name)}
    return zlib.crc32("\n".join(map(ast.unparse, used)).encode())


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
