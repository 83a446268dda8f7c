"""A detector as tensors and plain values, kept in a checkpoint under the key "detlight".

It names no class and no module, so reading one runs nobody's code, and needs none of the user's.
"""

import pickle
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from detlight.data.settings import ImageSize
from detlight.errors import UserError
from detlight.losses import KLLoss, SmoothL1Loss
from detlight.models.detector import Detector
from detlight.models.head import BoxHead
from detlight.models.rpn import RPN
from detlight.models.settings import BackboneSettings, HeadSettings, PostprocessSettings, RPNSettings
from detlight.storage import write_atomically

VERSION = 1

Description = dict[str, Any]


def describe(
    detector: Detector, size: ImageSize, category_ids: Sequence[int | str] | None = None, search: Any = None
) -> Description:
    """All that prediction needs. `search` is the selective search settings of a detector without an RPN."""
    return {
        "version": VERSION,
        "classes": list(detector.classes),
        "category_ids": list(category_ids or range(1, len(detector.classes) + 1)),
        "size": asdict(size),
        "search": None if search is None else asdict(search),
        "backbone": asdict(replace(detector.backbone.settings, pretrained=False)),
        "rpn": _describe_part(detector.rpn),
        "head": _describe_part(detector.head),
        "postprocess": asdict(detector.postprocess),
        "weights": {name: value for name, value in detector.state_dict().items() if ".regressor.loss." not in name},
    }


def save(detector: Detector, path: str | Path, short_side: int = 800, long_side: int = 1333) -> None:
    """Store a detector for `detlight.load` or `model.weights`, with the size that images are to be resized to."""
    with write_atomically(Path(path).expanduser()) as file:
        torch.save({"detlight": describe(detector, ImageSize(short_side, long_side))}, file)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    path = Path(path).expanduser()
    if not path.is_file():
        hint = f"; did you mean {path}/checkpoints/best.ckpt?" if (path / "checkpoints").is_dir() else ""
        raise UserError(f"there is no checkpoint file {path}{hint}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError) as error:
        raise UserError(
            f"{path} is not a checkpoint, is damaged, or holds more than tensors and plain values"
        ) from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("detlight"), dict):
        raise UserError(f"{path} is not a detlight checkpoint; detlight.from_torchvision converts torchvision's")
    if (version := checkpoint["detlight"].get("version")) != VERSION:
        raise UserError(f"{path} has format version {version} and this detlight reads {VERSION}: upgrade detlight")
    return checkpoint


def rebuild(description: Description, **postprocess: Any) -> Detector:
    """The described detector, ready to predict, with any post-processing settings replaced."""
    with torch.random.fork_rng(devices=[]):
        detector = Detector(
            description["classes"],
            BackboneSettings(**{**description["backbone"], "pretrained": False}),
            description["rpn"] and RPNSettings(**_part_settings(description["rpn"])),
            description["head"] and HeadSettings(**_part_settings(description["head"])),
            PostprocessSettings(**{**description["postprocess"], **postprocess}),
        )
    detector.load_state_dict(description["weights"])
    return detector.eval()


def load_initial_weights(detector: Detector, path: str | Path) -> None:
    """Start from a checkpoint. Layers that it lacks stay fresh, as do those whose outputs now mean something else."""
    source = read_checkpoint(path)["detlight"]
    stale = _layers_with_another_meaning(source, detector)
    own, weights = detector.state_dict(), source["weights"]
    parts = tuple(f"{part}." for part in ("backbone", "rpn", "head") if source[part] and getattr(detector, part))

    def carries_over(name: str) -> bool:
        optional = ".log_variances." in name or ".regressor.loss." in name
        return (
            name.startswith(parts)
            and not name.startswith(stale)
            and (not optional or (name in own and name in weights))
        )

    names = sorted(filter(carries_over, own.keys() | weights.keys()))
    for name in names:
        if name not in own or name not in weights or own[name].shape != weights[name].shape:
            raise UserError(f"model.weights: {path} holds another architecture, which differs at {name}")
    detector.load_state_dict({name: weights[name] for name in names}, strict=False)
    if stale:
        print(f"{path} has other classes or box coding, so these start afresh: {', '.join(stale)}", file=sys.stderr)


def _layers_with_another_meaning(source: Description, detector: Detector) -> tuple[str, ...]:
    stale = set()
    if source["head"] and detector.head is not None and tuple(source["classes"]) != detector.classes:
        stale |= {"head.classifier", "head.regressor"}
    for name in ("rpn", "head"):
        old, new = source[name], _describe_part(getattr(detector, name))
        if old and new and any(old.get(key) != new.get(key) for key in ("coder", "coder_weights", "regressor")):
            stale.add(f"{name}.regressor")
    return tuple(sorted(stale))


def _describe_part(part: RPN | BoxHead | None) -> Description | None:
    """Its settings, with the two things that prediction needs to know of its loss."""
    if part is None:
        return None
    settings = {name: value for name, value in vars(part.settings).items() if name != "box_loss"}
    settings["coder_weights"] = list(settings["coder_weights"])
    return {**settings, "coder": part.regressor.coder_name, "variance": part.regressor.log_variances is not None}


def _part_settings(described: Description) -> Description:
    settings = dict(described)
    stand_in = KLLoss if settings.pop("variance") else SmoothL1Loss
    settings["box_loss"] = stand_in(coder=settings.pop("coder"))
    return settings
