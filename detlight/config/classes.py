"""The classes that a config can name: finding them, and reading their arguments.

A base class may set these attributes:

- `context`: the arguments that its owner supplies, which are therefore no config keys.
- `keeps_arguments`: naming another class keeps the arguments given so far, as a recipe's head settings should.
- `default_class`: the class meant by arguments without a `class_path`, where the key's own default names none.

Any class may set `defaults_under`, as in `{"model.rpn": {"weight": 1.0}}`, for defaults that depend on its place.
"""

import dataclasses
import inspect
import pkgutil
import sys
import typing
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin

from detlight.errors import UserError, did_you_mean

T = TypeVar("T")
UNBUILT = "unbuilt"
REQUIRED = inspect.Parameter.empty
# A subclass of T, its name, or a mapping of `class_path` and arguments. Its owner passes it to `build`.
Choice = Annotated[type[T] | str | Mapping[str, Any], UNBUILT]
# The `context` of base classes that are not ours to give an attribute.
FOREIGN_CONTEXT = {
    "torch.optim.Optimizer": ("params", "lr", "momentum", "weight_decay"),
    "torch.optim.lr_scheduler.LRScheduler": ("optimizer", "total_steps"),
}


class Argument(NamedTuple):
    hint: Any
    default: Any


@lru_cache(512)
def arguments_of(kind: Any) -> dict[str, Argument]:
    """The arguments of `kind`, including those that it passes on as **kwargs."""
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind, include_extras=True)
        return {each.name: Argument(hints[each.name], _default(each)) for each in dataclasses.fields(kind) if each.init}
    found: dict[str, Argument] = {}
    for ancestor in (ancestor for ancestor in kind.__mro__ if "__init__" in vars(ancestor)):
        constructor = vars(ancestor)["__init__"]
        try:
            signature = inspect.signature(constructor, eval_str=True)
        except NameError:  # a type that is imported only for type checkers
            signature = inspect.signature(constructor)
        parameters = list(signature.parameters.values())[1:]
        for each in parameters:
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                untyped = each.annotation is REQUIRED or isinstance(each.annotation, str)
                found.setdefault(each.name, Argument(Any if untyped else each.annotation, each.default))
        if is_library(ancestor) or all(each.kind is not each.VAR_KEYWORD for each in parameters):
            break
    return found


def is_library(kind: type) -> bool:
    """These pass their **kwargs to other things than their base class."""
    return kind.__module__.startswith(("torch.", "lightning."))


def context_of(base: type) -> tuple[str, ...]:
    return getattr(base, "context", None) or FOREIGN_CONTEXT.get(path_of(base), ())


def defaults_at(kind: type, key: str) -> dict[str, Any]:
    """What `defaults_under` says for this place. A subclass that gives an argument another default keeps that."""
    owner = next((each for each in kind.__mro__ if "defaults_under" in vars(each)), kind)
    places = [own for place, own in getattr(owner, "defaults_under", {}).items() if key.startswith(place)]
    now, before = ({name: each.default for name, each in arguments_of(which).items()} for which in (kind, owner))
    return {name: value for own in places[::-1] for name, value in own.items() if now.get(name) == before.get(name)}


def options_of(hint: Any) -> tuple[Any, ...]:
    """The members of a union."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def base_of(option: Any) -> type | None:
    """The class whose arguments a value of this type holds, or None if the value is plain data."""
    if is_choice(option):
        return get_args(get_args(get_args(option)[0])[0])[0]
    is_class = inspect.isclass(option) and get_origin(option) is None
    return option if is_class and option.__module__.partition(".")[0] not in sys.stdlib_module_names else None


def is_choice(option: Any) -> bool:
    return get_origin(option) is Annotated and UNBUILT in option.__metadata__


def find_class(name: Any, base: type, key: str, trusted: bool = True) -> type:
    """The subclass of `base` with this import path, or the stock one of this name."""
    kind: Any = name
    if isinstance(name, str) and "." not in name:
        stock = stock_classes(base)
        if name not in stock:
            hint = did_you_mean(name, stock) or f" The choices are {', '.join(sorted(stock)) or 'none'}."
            raise UserError(f"{key}: there is no class {name!r}.{hint} Name one of your own as my_file.MyClass.")
        kind = stock[name]
    elif isinstance(name, str):
        if not (trusted or name.startswith("detlight.")):
            raise UntrustedClass(name)
        kind = _import(name, base, key)
    if not (inspect.isclass(kind) and issubclass(kind, base)):
        raise UserError(f"{key}: {name} is not a subclass of {path_of(base)}")
    if "<locals>" in kind.__qualname__:
        raise UserError(f"{key}: define {kind.__name__} at the top level of a file, so that a config can name it")
    return kind


def stock_classes(base: type) -> dict[str, type]:
    """Those that a config can name without their module."""
    kinds = (kind for kind in _subclasses(base) if "short_cut_of" not in vars(kind))  # `model.fast` applies those
    return {kind.__name__: kind for kind in kinds if _is_stock(kind, base)}


class UntrustedClass(UserError):
    """A file names a class whose import would run somebody's code. The message is the class's path."""


def path_of(kind: type) -> str:
    """Where `kind` is documented: the outermost sub-package that exports it, such as `detlight.losses.L1Loss`."""
    parts = kind.__module__.split(".")
    packages = (".".join(parts[:length]) for length in range(2, len(parts)))
    exporting = (name for name in packages if getattr(sys.modules.get(name), kind.__qualname__, None) is kind)
    return f"{next(exporting, kind.__module__)}.{kind.__qualname__}"


def _import(path: str, base: type, key: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        module, _, wanted = path.rpartition(".")
        inside = [path_of(each) for each in _subclasses(base) if each.__module__.startswith(module)]
        hint = did_you_mean(path, inside) or (f" Write it as {module}.MyClass." if wanted == "py" else "")
        raise UserError(f"{key}: cannot import {path} from here or from beside the config: {error}.{hint}") from None


def _subclasses(base: Any) -> Iterator[type]:
    yield base
    for child in base.__subclasses__():
        yield from _subclasses(child)


def _is_stock(kind: type, base: type) -> bool:
    same_package = kind.__module__.partition(".")[0] == base.__module__.partition(".")[0]
    return same_package and not (inspect.isabstract(kind) or kind.__name__.startswith("_"))


def _default(field: dataclasses.Field) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return REQUIRED if field.default is dataclasses.MISSING else field.default
