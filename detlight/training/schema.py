"""Checks a config against the signatures of what it builds, and fills in every default. The result is plain data."""

import dataclasses
import inspect
import pkgutil
import sys
import types
import typing
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

import lightning.pytorch as pl
import msgspec

from detlight import losses
from detlight.config.files import Config, as_class_choice, merge
from detlight.errors import UserError, did_you_mean
from detlight.losses import BoxLoss
from detlight.runs.wandb_run import WandbSettings
from detlight.training.datamodule import DetectionData
from detlight.training.module import DetectionModule

REQUIRED = inspect.Parameter.empty
DEFAULT_EPOCHS = 12
TRAINER_DEFAULTS = {"num_sanity_val_steps": 0, "log_every_n_steps": 20, "enable_model_summary": False}
# Options of Lightning's Trainer that `fit` sets itself, or that have no meaning in it.
TRAINER_UNUSED = (
    *("default_root_dir", "enable_checkpointing", "use_distributed_sampler", "reload_dataloaders_every_n_epochs"),
    *("overfit_batches", "limit_test_batches", "limit_predict_batches", "inference_mode", "barebones"),
    *("enable_autolog_hparams", "model_registry"),
)


@dataclasses.dataclass
class _Fit:
    """The top level of a config, apart from `trainer` and `stages`."""

    data: DetectionData
    model: DetectionModule
    wandb: WandbSettings
    run_dir: str | None = None
    seed_everything: int = 0
    checkpoint_minutes: float = 10.0
    solver: Literal["gradient", "svm", "ridge"] = "gradient"


def resolve_fit(config: Config, earlier_stages: Collection[str] = (), check_paths: bool = True) -> Config:
    """One ordinary fit, with all of its keys and with absolute paths."""
    given = dict(config)
    trainer = _trainer(given.pop("trainer", None) or {})
    if not check_paths:
        given = merge({"data": {"train": "DATA"}}, given)
    resolved: Config = _section(_Fit, given, "", also=("trainer", "stages", "extends")) | {"trainer": trainer}
    data, model = resolved["data"], resolved["model"]
    if not 0 <= resolved["seed_everything"] < 2**32:
        raise UserError("seed_everything must be between 0 and 4294967295")
    _check_together(data, model, resolved["solver"])
    if check_paths:
        for key in ("train", "val"):  # the reader knows which names are not paths, and reports the others
            data[key] = _absolute(data[key], f"data.{key}", must_exist=False)
        for key in ("images", "val_images"):
            data[key] = _absolute(data[key], f"data.{key}")
        for key in ("proposals", "val_proposals"):
            data[key] = _absolute(data[key], f"data.{key}", ("selective_search", *earlier_stages))
        model["weights"] = _absolute(model["weights"], "model.weights", earlier_stages)
    return resolved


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


def _trainer(given: Any) -> Config:
    """Only the keys are checked here; LightningCLI checks the values."""
    defaults = {name: default for name, (_, default) in _parameters(pl.Trainer).items() if name not in TRAINER_UNUSED}
    for name in given if isinstance(given, dict) else ():
        if name in TRAINER_UNUSED:
            hint = " Did you mean 'run_dir'?" if name == "default_root_dir" else ""
            raise UserError(f"trainer.{name} cannot be set: fit takes care of that itself.{hint}")
    _check_keys(given, defaults, "trainer")
    trainer = defaults | TRAINER_DEFAULTS | given
    if trainer["max_epochs"] is None and trainer["max_steps"] == -1:
        trainer["max_epochs"] = DEFAULT_EPOCHS
    lengths = [_value(trainer[name], int | None, f"trainer.{name}") or 0 for name in ("max_epochs", "max_steps")]
    if max(lengths) < 1 or 0 in (trainer["max_epochs"], trainer["max_steps"]):
        raise UserError("trainer.max_epochs or trainer.max_steps must be at least 1: the schedule needs a length")
    for name in ("log_every_n_steps", "accumulate_grad_batches", "num_nodes"):
        if _value(trainer[name], int, f"trainer.{name}") < 1:
            raise UserError(f"trainer.{name} must be at least 1")
    if str(trainer["precision"]) in ("16-true", "bf16-true"):
        raise UserError(f"trainer.precision {trainer['precision']} would round the boxes. Did you mean 'bf16-mixed'?")
    return trainer


def _section(kind: type, given: Any, key: str, also: Sequence[str] = ()) -> Config:
    parameters = _parameters(kind)
    _check_keys(given, [*parameters, *also], key)
    section = {}
    for name, (hint, default) in parameters.items():
        path = f"{key}.{name}".lstrip(".")
        start = {} if default is REQUIRED and _is_section(hint) else _plain(default)
        value = merge(start, given[name]) if name in given else start
        if value is None and _is_section(hint):  # a heading with nothing under it
            value = start
        if value is REQUIRED:
            raise UserError(f"{path} is missing: give --{path}, or a --config that sets it")
        section[name] = _value(value, hint, path)
    return section


def _value(value: Any, hint: Any, key: str) -> Any:
    options = get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)
    if value is None and type(None) in options:
        return None
    for option in options:
        if _is_loss(option) and isinstance(value, str | dict):
            return _loss(value, key)
        if _is_section(option) and isinstance(value, dict):
            return _section(option, value, key)
        items = get_args(option)
        if items and get_origin(option) in (list, tuple, Sequence) and (_is_loss(items[0]) or _is_section(items[0])):
            return [_value(item, items[0], f"{key}[{i}]") for i, item in enumerate(_value(value, list, key))]
    if isinstance(value, int | float) and str in options and not {int, float} & set(options):
        return str(value)
    simple = [option for option in options if not (_is_loss(option) or _is_section(option))]
    if simple in ([], [type(None)]):
        raise UserError(
            f"{key}: expected {'the name of a loss' if _is_loss(options[0]) else 'keys under it'}, not {value!r}"
        )
    try:
        return _plain(msgspec.convert(value, Union[tuple(simple)]))  # noqa: UP007
    except msgspec.ValidationError as error:
        choices = [str(choice) for choice in _literals(hint)]
        if choices and str(error).startswith("Invalid enum"):
            raise UserError(
                f"{key}: {value!r} is not among {', '.join(choices)}.{did_you_mean(str(value), choices)}"
            ) from None
        raise UserError(f"{key}: {value!r} does not fit. {error}") from None
    except TypeError:  # a type that only LightningCLI can check
        return value


def _loss(value: str | Config, key: str) -> Config:
    choice = as_class_choice(value)
    name = str(choice.get("class_path", "SmoothL1Loss"))
    shipped = [name for name, item in vars(losses).items() if _is_loss(item) and item is not BoxLoss]
    if "." not in name and name not in shipped:
        hint = did_you_mean(name, shipped) or f" The losses are {', '.join(shipped)}."
        raise UserError(f"{key}: there is no loss {name!r}.{hint} Name one of your own as my_file.MyLoss.")
    path = name if "." in name else f"{losses.__name__}.{name}"
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        module, _, wanted = path.rpartition(".")
        inside = [f"{module}.{own}" for own, item in vars(sys.modules.get(module, object)).items() if _is_loss(item)]
        hint = did_you_mean(path, inside) or (f" Write it as {module}.MyLoss." if wanted == "py" else "")
        raise UserError(f"{key}: cannot import {path} from here or from beside the config: {error}.{hint}") from None
    if not _is_loss(kind):
        raise UserError(f"{key}: {path} is not a subclass of detlight.losses.BoxLoss")
    return {"class_path": _class_path(kind), "init_args": _section(kind, choice["init_args"], key)}


def _parameters(kind: type) -> dict[str, tuple[Any, Any]]:
    """The type and default of each argument of `kind`, including those that it passes on as **kwargs."""
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return {field.name: (hints[field.name], _default(field)) for field in dataclasses.fields(kind) if field.init}
    found: dict[str, tuple[Any, Any]] = {}
    for ancestor in (ancestor for ancestor in kind.__mro__ if "__init__" in vars(ancestor)):
        parameters = list(inspect.signature(vars(ancestor)["__init__"], eval_str=True).parameters.values())[1:]
        for each in parameters:
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                found.setdefault(each.name, (Any if each.annotation is REQUIRED else each.annotation, each.default))
        if all(each.kind is not each.VAR_KEYWORD for each in parameters):
            break
    return found


def _default(field: dataclasses.Field) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return REQUIRED if field.default is dataclasses.MISSING else field.default


def _plain(value: Any) -> Any:
    """A default as it would be written in YAML."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if not (isinstance(value, BoxLoss) or dataclasses.is_dataclass(value)):
        return value
    arguments = {name: _plain(getattr(value, name)) for name in _parameters(type(value)) if hasattr(value, name)}
    return {"class_path": _class_path(type(value)), "init_args": arguments} if isinstance(value, BoxLoss) else arguments


def _class_path(kind: type) -> str:
    return f"{losses.__name__ if getattr(losses, kind.__name__, None) is kind else kind.__module__}.{kind.__name__}"


def _check_keys(given: Any, known: Collection[str], key: str) -> None:
    if not isinstance(given, dict):
        raise UserError(f"{key}: expected keys under it, not {given!r}")
    for name in given:
        if name not in known:
            hint = did_you_mean(name, known) or f" The keys are {', '.join(known) or 'none'}."
            raise UserError(f"{f'{key}.{name}'.lstrip('.')}: no such key.{hint}")


def _absolute(value: Any, key: str, names: Collection[str] = (), must_exist: bool = True) -> Any:
    if isinstance(value, list):
        return [_absolute(item, key, names, must_exist) for item in value]
    if not isinstance(value, str) or value in names:
        return value
    path = Path(value)
    if path.exists():
        return str(path.resolve())
    if not must_exist and ":" in value:
        return value
    neighbours = [str(other) for other in path.parent.glob("*")]
    raise UserError(f"{key}: {value} does not exist.{did_you_mean(value, [*names, *neighbours])}")


def _literals(hint: Any) -> list[Any]:
    return (
        list(get_args(hint)) if get_origin(hint) is Literal else [x for part in get_args(hint) for x in _literals(part)]
    )


def _is_loss(hint: Any) -> bool:
    return inspect.isclass(hint) and issubclass(hint, BoxLoss)


def _is_section(hint: Any) -> bool:
    return hint in (DetectionData, DetectionModule) or (dataclasses.is_dataclass(hint) and not _is_loss(hint))
