"""The keys of a fit, and what must hold between them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from detlight.config.classes import Choice
from detlight.config.code import current_code
from detlight.config.files import Config
from detlight.config.schema import AUTO, Schema
from detlight.data.sources import absolute_source
from detlight.errors import UserError, did_you_mean
from detlight.runs.wandb_run import WandbSettings
from detlight.training.auto import choices
from detlight.training.datamodule import DetectionData
from detlight.training.module import DetectionModule
from detlight.training.trainer import Trainer

DEFAULT_EPOCHS = 12


@dataclass
class FitSettings:
    """The top level of a config.

    Args:
        run_dir: Where everything goes; null for a new folder in `runs/`. Give the same one again to resume.
        seed_everything: Decides the initial weights, the order of images, augmentation and sampling.
        checkpoint_minutes: The longest time between two checkpoints. Each validation writes one too.
        solver: `svm` and `ridge` replace gradient descent by R-CNN's SVM and box-regression steps.
    """

    data: Choice[DetectionData] = DetectionData
    model: Choice[DetectionModule] = DetectionModule
    wandb: WandbSettings = field(default_factory=WandbSettings)
    run_dir: str | None = None
    seed_everything: int = 0
    checkpoint_minutes: float = 10.0
    solver: Literal["gradient", "svm", "ridge"] = "gradient"
    trainer: Choice[Trainer] = Trainer


class Resolved(NamedTuple):
    config: Config  # with every key, some of which may still be `auto`
    defaults: list[str]  # the dotted keys that are at their defaults


def resolve_fit(
    layers: Sequence[Config],
    earlier_stages: Collection[str] = (),
    kept_defaults: Mapping[str, Any] | None = None,
    check_paths: bool = True,
) -> Resolved:
    """One ordinary fit, with absolute paths."""
    schema = Schema(automatic=choices.KEYS, earlier=kept_defaults or {})
    placeholder: list[Config] = [] if check_paths else [{"data.train": []}]
    with current_code():
        config = schema.resolve(FitSettings, [choices.BY_DEFAULT, *placeholder, *layers])
    data, model = config["data"], config["model"]
    if not 0 <= config["seed_everything"] < 2**32:
        raise UserError("seed_everything must be between 0 and 4294967295")
    _settle_length(config["trainer"])
    _check_together(data, model, config["solver"])
    if check_paths:
        for key in ("train", "val"):  # the reader knows which names are not paths, and reports the others
            data[key] = _absolute(data[key], f"data.{key}", [AUTO] * (key == "val"), must_exist=False)
        choices.settle_validation(data)
        for key in ("images", "val_images"):
            data[key] = _absolute(data[key], f"data.{key}")
        for key in ("proposals", "val_proposals"):
            data[key] = _absolute(data[key], f"data.{key}", ("selective_search", *earlier_stages))
        model["weights"] = _absolute(model["weights"], "model.weights", earlier_stages)
        if isinstance(file := model["backbone"].get("pretrained"), str):
            model["backbone"]["pretrained"] = _absolute(file, "model.backbone.pretrained")
    return Resolved(config, list(schema.defaults))


def _settle_length(trainer: Config) -> None:
    if trainer["max_epochs"] is None and trainer["max_steps"] == -1:
        trainer["max_epochs"] = DEFAULT_EPOCHS
    lengths = trainer["max_epochs"], trainer["max_steps"]
    if 0 in lengths or not any(isinstance(length, str) or (length or 0) > 0 for length in lengths):
        raise UserError("trainer.max_epochs or trainer.max_steps must be at least 1: the schedule needs a length")


def _check_together(data: Config, model: Config, solver: str) -> None:
    """Settings that contradict each other. In a late stage, they would otherwise show after hours of training."""
    if model["rpn"] is None and data["proposals"] is None:
        raise UserError("model.rpn is null, so data.proposals must name a source, such as selective_search")
    if model["rpn"] is not None and data["proposals"] is not None:
        raise UserError("data.proposals would go unused beside an RPN; set one of the two to null")
    if all(model[part] is None or part in model["frozen"] for part in ("backbone", "rpn", "head")):
        raise UserError("model.frozen leaves nothing to train")
    if solver != "gradient" and find_spec("sklearn") is None:
        raise UserError(f"solver: {solver} needs scikit-learn: pip install '.[rcnn]' in the checkout")


def _absolute(value: Any, key: str, names: Collection[str] = (), must_exist: bool = True) -> Any:
    if isinstance(value, list):
        return [_absolute(item, key, names, must_exist) for item in value]
    if not isinstance(value, str) or value in names:
        return value
    path = Path(value)
    if path.exists():
        return str(path.resolve())
    if not must_exist and ":" in value:
        return absolute_source(value)
    neighbours = [str(other) for other in path.parent.glob("*")]
    raise UserError(f"{key}: {value} does not exist.{did_you_mean(value, [*names, *neighbours])}")
