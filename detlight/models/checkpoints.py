"""A detector as tensors and plain values, kept in a checkpoint under the key "detlight".

It names a user's class only if prediction needs that class, which is then imported only with `trust_code`.
"""

import re
import sys
import zipfile
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor, nn

from detlight.config.classes import UntrustedClass
from detlight.config.schema import Schema
from detlight.data.settings import ImageSize
from detlight.errors import UserError
from detlight.losses import BoxLoss, ClassLoss
from detlight.models.assigners import Assigner
from detlight.models.detector import Detector
from detlight.models.regression import BoxRegressor
from detlight.models.samplers import Sampler
from detlight.models.transfer import transfer_weights
from detlight.storage import write_atomically

VERSION = 2
SECTIONS = ("backbone", "rpn", "head", "postprocess")
STAND_INS = {"assigner": "IoUAssigner", "sampler": "RandomSampler", "class_loss": "CrossEntropyLoss"}

Description = dict[str, Any]


def describe(
    detector: Detector,
    size: ImageSize,
    category_ids: Sequence[int | str] | None = None,
    search: Any = None,
    weights: Mapping[str, Tensor] | None = None,
) -> Description:
    """All that prediction needs.

    `search` is the selective search settings of a detector without an RPN. `weights` replace the detector's own.
    """
    weights, unneeded = detector.state_dict() if weights is None else weights, _training_only(detector)
    return {
        "version": VERSION,
        "classes": list(detector.classes),
        "category_ids": list(category_ids or range(1, len(detector.classes) + 1)),
        "size": asdict(size),
        "search": None if search is None else asdict(search),
        **_sections(detector),
        "weights": {name: value for name, value in weights.items() if not name.startswith(unneeded)},
    }


def save(detector: Detector, path: str | Path, short_side: int = 800, long_side: int = 1333) -> None:
    """Store a detector for `detlight.load` or `model.weights`, with the size that images are to be resized to."""
    with write_atomically(Path(path).expanduser()) as file:
        torch.save({"detlight": describe(detector, ImageSize(short_side, long_side))}, file)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """The file as it was stored, once its checksums are verified: torch alone would load a damaged file."""
    path = Path(path).expanduser()
    if not path.is_file():
        hint = f"; did you mean {path}/checkpoints/best.ckpt?" if (path / "checkpoints").is_dir() else ""
        raise UserError(f"there is no checkpoint file {path}{hint}")
    with path.open("rb") as file:
        try:
            if entry := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {entry}")
        except Exception as error:  # damage to the archive's index shows as errors of many types
            raise UserError(f"{path} is damaged, cut short or not a checkpoint ({str(error)[:80]!r})") from error
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, UnpicklingError) as error:
        raise UserError(f"{path} is not a checkpoint, or holds more than tensors and plain values") from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("detlight"), dict):
        raise UserError(f"{path} is not a detlight checkpoint; detlight.from_torchvision converts torchvision's")
    if (version := checkpoint["detlight"].get("version")) not in (1, VERSION):
        raise UserError(
            f"{path} has format version {version} and this detlight reads up to {VERSION}: upgrade detlight"
        )
    return checkpoint


def rebuild(description: Description, trust_code: bool = False, **postprocess: Any) -> Detector:
    """The described detector, plain and ready to predict, with any post-processing settings replaced."""
    description = upgrade(description)
    layers = [{name: description[name] for name in SECTIONS}, {"postprocess": postprocess}]
    try:
        config = Schema(trusted=trust_code).resolve(Detector, layers, "model")
    except UntrustedClass as name:
        advice = "If you trust that code, give --trust_code (in Python, trust_code=True)"
        raise UserError(f"this checkpoint needs the class {name}, and importing it runs its file. {advice}") from None
    if "pretrained" in config["backbone"]:
        config["backbone"]["pretrained"] = False
    with torch.random.fork_rng(devices=[]):
        detector = Detector(description["classes"], **config)
    unneeded = _training_only(detector)
    fresh = {name: value for name, value in detector.state_dict().items() if name.startswith(unneeded)}
    try:
        detector.load_state_dict(fresh | description["weights"])
    except RuntimeError as error:
        reason = " ".join(str(error).split()[6:])[:200]
        raise UserError(f"the checkpoint's weights do not fit its classes as they are today: {reason}") from None
    return detector.eval()


def load_initial_weights(detector: Detector, path: str | Path) -> list[str]:
    """Start from every layer of a checkpoint that fits and still means the same. Names and returns the others."""
    source = upgrade(read_checkpoint(path)["detlight"])
    weights, fresh, unused = transfer_weights(source, describe(detector, ImageSize()))
    if not weights:
        raise UserError(f"model.weights: {path} holds another architecture, of which no layer fits")
    detector.load_state_dict(weights, strict=False)
    if fresh:
        print(
            f"{path} has no weights that fit these layers, which stay as they are: {', '.join(fresh)}", file=sys.stderr
        )
    if unused:
        print(f"{path} has layers that this model lacks: {', '.join(unused)}", file=sys.stderr)
    return fresh


def upgrade_weights(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of format version 1 under today's names, whatever prefix they have."""

    def renamed(name: str) -> str:
        name = re.sub(r"\bbackbone\.fpn\.", "backbone.neck.", name)
        return re.sub(r"\bhead\.(convs|hidden)\.", r"head.tower.\1.", name)

    return {renamed(name): value for name, value in state_dict.items()}


def upgrade(description: Description) -> Description:
    if description["version"] == VERSION:
        return description
    upgraded = description | {"version": VERSION, "weights": upgrade_weights(description["weights"])}
    for name in ("rpn", "head"):
        if description[name] is not None:
            upgraded[name] = section = dict(description[name])
            section["box_loss"] = _stand_in(section.pop("coder"), section.pop("variance"))
    return upgraded


def _sections(detector: Detector) -> Description:
    """The config, with stock parts in the place of those that only training uses."""
    config = deepcopy(detector.config)
    for name, kind in detector.part_classes().items():
        if kind is not detector.configured.get(name) and not _is_training_only(detector.get_submodule(name)):
            advice = "give it to Detector(...) instead, so that a checkpoint can name it"
            raise UserError(f"the {kind.__name__} in detector.{name} was put there afterwards: {advice}")
    backbone = config["backbone"]
    backbone |= {key: getattr(detector.backbone, key) for key in backbone.keys() & {"frozen_stride", "frozen_norm"}}
    if "pretrained" in backbone:
        backbone["pretrained"] = False
    for name in ("rpn", "head"):
        section, part = config[name] or {}, getattr(detector, name)
        for key in section.keys() & STAND_INS.keys():
            if _is_training_only(getattr(part, key, None)):
                section[key] = {"class_path": STAND_INS[key]}
        if "box_loss" in section and isinstance(regressor := getattr(part, "regressor", None), BoxRegressor):
            section["box_loss"] = _stand_in(regressor.coder_name, regressor.log_variances is not None)
            if "coder_weights" in section:  # as the loss has raised them
                section["coder_weights"] = [regressor.coder.position_weight, regressor.coder.size_weight]
    return config


def _stand_in(coder: str, variance: bool) -> Description:
    """A stock box loss with the two properties that prediction depends on."""
    loss = {"class_path": "KLLoss", "min_coder_weight": 0.0} if variance else {"class_path": "SmoothL1Loss"}
    return {"coder": coder, **loss}


def _training_only(detector: Detector) -> tuple[str, ...]:
    """The prefixes of the weights that prediction does not read."""
    return tuple(f"{name}." for name, module in detector.named_modules() if _is_training_only(module))


def _is_training_only(module: nn.Module | None) -> bool:
    keeps_softmax = isinstance(module, ClassLoss) and type(module).scores is ClassLoss.scores
    return keeps_softmax or isinstance(module, BoxLoss | Assigner | Sampler)
