"""Merges layers of settings by the types of what they build, checks them, and fills in every default.

The result is plain data. A class is a mapping of its arguments, with a `class_path` unless it is the key's own type.
"""

import dataclasses
import inspect
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from detlight.config.classes import (
    REQUIRED,
    arguments_of,
    base_of,
    context_of,
    defaults_at,
    find_class,
    options_of,
    path_of,
)
from detlight.config.files import Config, Flag, merge, tidy
from detlight.errors import UserError, did_you_mean

AUTO = "auto"
LISTS = (list, tuple, Sequence, Iterable)
UNCHECKED = "dict_kwargs"  # Lightning's name for arguments that a class takes only as **kwargs


@dataclasses.dataclass
class Schema:
    """
    Args:
        trusted: False refuses to import any class but detlight's own.
        automatic: The dotted keys that may be `auto`.
        earlier: Values that replace the defaults of these dotted keys.
        defaults: Filled with each dotted key that came out at its default, and that value.
    """

    trusted: bool = True
    automatic: Collection[str] = ()
    earlier: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    defaults: Config = dataclasses.field(default_factory=dict)

    def resolve(self, hint: Any, layers: Sequence[Any], key: str = "", default: Any = REQUIRED) -> Any:
        """The value of `key`, from what each of `layers` says of it, the weakest first."""
        options = options_of(hint)
        default = self.earlier.get(key, default)
        if isinstance(default, str) and _names_class(default, options):
            default = {"class_path": default}
        layers = [_typed(value, options) for value in layers]
        inner = [name.removeprefix(f"{key}.") for name in self.automatic if name.rpartition(".")[0] == key]
        if key in self.automatic and inner:  # a section that is `auto` as a whole
            layers = [dict.fromkeys(inner, AUTO) if value == AUTO else value for value in layers]
        last = layers[-1] if layers else default
        base = next(filter(None, map(base_of, options)), None)
        by_default = (last is None and type(None) not in options) or (not layers and not _is_data(default))
        if base is not None and (by_default or _names_class(last, options)):
            # Null, or a plain value such as a file's name, ends what the layers before it had said.
            start = max((i + 1 for i, value in enumerate(layers) if not _names_class(value, options)), default=0)
            return self._object(base, layers[start:], key, default)
        if last is REQUIRED:
            raise UserError(f"{key} is missing: give --{key}, or a --config that sets it")
        item = next(filter(None, map(_class_of_items, options)), None)
        if item is not None and isinstance(last, list | tuple):
            return [self.resolve(item, [value], f"{key}.{index}") for index, value in enumerate(last)]
        value = plain(reduce(merge, [default, *map(tidy, layers)]) if isinstance(last, Mapping) else last)
        if layers and not (value == AUTO and key in self.automatic):
            value = _checked(value, options, key)
        if default is not REQUIRED and _is_data(default) and value == plain(default):
            self.defaults[key] = value
        return value

    def _object(self, base: type, layers: Sequence[Any], key: str, default: Any) -> Config:
        usual = base if dataclasses.is_dataclass(base) else getattr(base, "default_class", base)
        first, given = _split(default, key) if _is_object(default) else (None, [])
        usual = kind = find_class(self.earlier.get(f"{key}.class_path", first or usual), base, key)
        for name, arguments in (_split(layer, key) for layer in layers):
            if name is not None and (named := find_class(name, base, key, self.trusted)) is not kind:
                kind, given = named, self._carried(given, kind, named) if getattr(base, "keeps_arguments", 0) else []
            given += arguments
        if inspect.isabstract(kind):
            raise UserError(f"{key}: name a class, as in {{class_path: my_file.MyClass}}; {path_of(kind)} is abstract")

        known = {name: each for name, each in arguments_of(kind).items() if name not in context_of(base)}
        said = defaultdict(list)
        for name, value in given:
            if name not in known and not (name == UNCHECKED and self.trusted):  # it could hide a class
                raise _unknown_key(name, known, key, supplied=name in arguments_of(kind))
            said[name].append(value)
        placed = defaults_at(kind, key)
        resolved: Config = {} if kind is base else {"class_path": path_of(kind)}
        if resolved and kind is usual:
            self.defaults[f"{key}.class_path"] = resolved["class_path"]
        for name, (hint, fallback) in known.items():
            fallback = placed.get(name, fallback)
            # A default that no file could hold, such as a function, is left to the class.
            if name in said or fallback is REQUIRED or _is_data(fallback) or _is_part(fallback, hint):
                resolved[name] = self.resolve(hint, said.get(name, []), f"{key}.{name}".lstrip("."), fallback)
        return resolved | {name: tidy(said[name][-1]) for name in said.keys() & {UNCHECKED}}

    def _carried(self, given: list[tuple[str, Any]], old: type, new: type) -> list[tuple[str, Any]]:
        """The arguments that `new` takes over: not those that only `old` has, and not mere defaults of `old`."""
        before, final = arguments_of(old), dict(given)
        dropped = {
            name
            for name in before.keys() & final.keys()
            if name not in arguments_of(new) or self._is_default(before[name], final[name])
        }
        return [(name, value) for name, value in given if name not in dropped]

    def _is_default(self, argument: tuple[Any, Any], value: Any) -> bool:
        hint, default = argument
        with suppress(UserError):
            fresh = Schema(self.trusted)
            return bool(fresh.resolve(hint, [value], "key", default) == fresh.resolve(hint, [], "key", default))
        return False


def plain(value: Any) -> Any:
    """`value` as it would be written in YAML."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () else value  # NumPy's numbers


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return all(map(_is_data, value.values() if isinstance(value, Mapping) else value))
    return value is None or type(value) in (str, int, float, bool)


def _is_part(default: Any, hint: Any) -> bool:
    """Whether this default is a class that the key takes, or an object that can be described by its arguments."""
    return any(map(base_of, options_of(hint))) and (inspect.isclass(default) or bool(arguments_of(default.__class__)))


def _is_object(value: Any) -> bool:
    return value is not REQUIRED and (isinstance(value, Mapping) or not _is_data(value))


def _typed(value: Any, options: Sequence[Any]) -> Any:
    """Where only text fits, `1e-4` and `007` are names."""
    only_text = str in options and not {int, float, bool} & set(options)
    if bool in options and isinstance(value, str) and value in ("True", "False"):  # as release 0.1.0 wrote them
        return value == "True"
    if isinstance(value, Flag):
        return value.text if only_text else value.parsed()
    return str(value) if only_text and type(value) in (int, float) else value


def _names_class(value: Any, options: Sequence[Any]) -> bool:
    if isinstance(value, str):
        nameable = any(base and not dataclasses.is_dataclass(base) for base in map(base_of, options))
        return nameable and str not in options and not (_literals(options) and "." not in value)
    return isinstance(value, Mapping) or inspect.isclass(value) or dataclasses.is_dataclass(value)


def _split(value: Any, key: str) -> tuple[Any, list[tuple[str, Any]]]:
    """The class that one layer names, if it does, and the arguments that it gives."""
    if isinstance(value, str) or inspect.isclass(value):
        return value, []
    if not isinstance(value, Mapping):
        kind: Any = type(value)  # a dataclass, or a default that is an object
        return kind, [(name, getattr(value, name)) for name in arguments_of(kind) if hasattr(value, name)]
    name, arguments = None, []
    for dotted, item in value.items():
        first, _, rest = str(dotted).partition(".")
        item = {rest: item} if rest else item
        if first == "class_path":
            name = item.text if isinstance(item, Flag) else item
        elif first != "init_args":
            arguments.append((first, item))
        elif isinstance(item, Mapping | None):
            arguments += _split(item or {}, key)[1]
        else:
            raise UserError(f"{key}.init_args must be a mapping of argument names to values, not {item!r}")
    return name, arguments


def _class_of_items(option: Any) -> Any:
    items = get_args(option) if get_origin(option) in LISTS else ()
    return items[0] if items and any(map(base_of, options_of(items[0]))) else None


def _checked(value: Any, options: Sequence[Any], key: str) -> Any:
    if not _is_data(value):
        raise UserError(f"{key}: a config holds plain values and classes, not the object {value!r}")
    simple = [option for option in options if not (base_of(option) or _class_of_items(option))]
    if simple in ([], [type(None)]) and value is not None:
        base = next(filter(None, map(base_of, options)), None)
        wanted = "a list" if base is None else "keys under it" if dataclasses.is_dataclass(base) else "a class's name"
        raise UserError(f"{key}: expected {wanted}, not {value!r}")
    try:
        return plain(msgspec.convert(value, Union[tuple(simple)]))  # noqa: UP007
    except msgspec.ValidationError as error:
        if (choices := [str(choice) for choice in _literals(options)]) and str(error).startswith("Invalid enum"):
            hint = did_you_mean(str(value), choices)
            raise UserError(f"{key}: {value!r} is not among {', '.join(choices)}.{hint}") from None
        raise UserError(f"{key}: {value!r} does not fit. {error}") from None
    except TypeError:  # a type that msgspec does not know, which is left to the class
        return value


def _literals(options: Iterable[Any]) -> list[Any]:
    return [
        value
        for option in options
        for value in (get_args(option) if get_origin(option) is Literal else _literals(get_args(option)))
    ]


def _unknown_key(name: str, known: Collection[str], key: str, supplied: bool) -> UserError:
    dotted = f"{key}.{name}".lstrip(".")
    if supplied:
        return UserError(f"{dotted} cannot be set here: detlight supplies it, from the data or from another key.")
    hint = did_you_mean(name, known) or f" The keys are {', '.join(known) or 'none'}."
    return UserError(f"{dotted}: no such key.{hint}")


def without_auto(section: Any) -> Any:
    """For use before the data is read: each key that is still `auto` falls back to its default."""
    if not isinstance(section, Mapping):
        return section
    return {key: without_auto(value) for key, value in section.items() if value != AUTO}
