"""The `variants` of a study file: trained ones, test-time ones, and the points of their sweeps."""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from detlight.config.files import Config, tidy
from detlight.errors import UserError, did_you_mean

MAX_FOLDER_LENGTH = 60  # characters of up to four bytes each
MAX_POINTS = 100


@dataclass(frozen=True)
class Variant:
    name: str
    layers: list[Config]  # all that follow the study's `base`; the last is the variant's own
    source: str  # the variant whose checkpoints it tests: itself, if it is trained
    switches: Config  # keywords for `detlight.load`
    family: str  # the name in the file, which the points of a sweep share
    point: Config  # the value of each swept key


def read_variants(given: Any, shared: Sequence[Config]) -> list[Variant]:
    """`shared` holds the keys for every variant, which may have sweeps too."""
    if not isinstance(given, dict) or not given:
        raise UserError("variants: expected lines of `name: {key: value}`, of which the first is the baseline")
    for name in given:
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"variants: YAML reads one name as {name!r}; write it as text, in quotes")
    own = {name: fit_keys(keys, f"variant {name!r}") for name, keys in given.items()}
    trained = {
        name: [
            Variant(at := _named(name, point), layers, at, {}, name, point)
            for layers, point in _points([*shared, keys])
        ]
        for name, keys in own.items()
        if not {"from", "test"} & keys.keys()
    }
    variants = [each for name, keys in own.items() for each in trained.get(name) or _tested(name, keys, trained)]
    folders: dict[str, Variant] = {}
    for each in variants:
        if (other := folders.setdefault(folder_name(each.name).casefold(), each)) is not each:
            raise UserError(
                f"variants: {other.name!r} and {each.name!r} would share a folder; make them differ in a letter"
            )
    return variants


def fit_keys(keys: Any, where: str) -> Config:
    if not isinstance(keys, dict | None):
        raise UserError(f"{where}: expected keys, as in {{model.head.box_loss: GIoULoss}}, not {keys!r}")
    for key, instead in {"seed_everything": "seeds", "run_dir": "run_dir", "extends": "base"}.items():
        if key in (keys or {}):
            raise UserError(f"{where}: {key} cannot be set here; use the study's own `{instead}`")
    return keys or {}


def folder_name(variant: str) -> str:
    words = "-".join(re.findall(r"\w+", variant))
    if not words or len(words) > MAX_FOLDER_LENGTH or words.lower() == "comparison":
        return f"{words[: MAX_FOLDER_LENGTH - 9] or 'variant'}-{zlib.crc32(ascii(variant).encode()):08x}"
    return words


def _tested(name: str, keys: Config, trained: dict[str, list[Variant]]) -> list[Variant]:
    nested = tidy(keys)
    if nested.keys() != {"from", "test"} or not isinstance(nested["test"], dict):
        raise UserError(
            f"variant {name!r}: a test-time variant has just two keys, as in {{from: KL, test: {{voting: true}}}}"
        )
    if (source := str(nested["from"])) not in trained:
        hint = did_you_mean(source, trained)
        raise UserError(f"variant {name!r}: `from` must name a variant that is trained, not {source!r}.{hint}")
    return [
        Variant(_named(name, each.point | point), each.layers, each.name, switches, name, each.point | point)
        for each in trained[source]
        for (switches,), point in _points([nested["test"]])
    ]


def _points(layers: Sequence[Config]) -> Iterator[tuple[list[Config], Config]]:
    """The layers at each combination of their swept values, and those values by dotted key."""
    sweeps = {key: values for layer in layers for key, values in _sweeps(layer, "")}
    for key, values in sweeps.items():
        if not (isinstance(values, list) and values and len({repr(value) for value in values}) == len(values)):
            raise UserError(f"{key}: a sweep is a list of different values, as in {{sweep: [1, 2, 5]}}, not {values!r}")
    for number, combination in enumerate(product(*sweeps.values())):
        if number == MAX_POINTS:
            raise UserError(f"the sweeps of {', '.join(sweeps)} have more than the limit of {MAX_POINTS} combinations")
        point = dict(zip(sweeps, combination, strict=True))
        yield [_at(layer, "", point) for layer in layers], point


def _children(value: Any, key: str) -> list[tuple[Any, str, Any]]:
    pairs = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [(name, f"{key}.{name}".lstrip("."), item) for name, item in pairs]


def _is_sweep(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"sweep"}


def _sweeps(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if _is_sweep(value):
        yield key, value["sweep"]
    for _, path, item in () if _is_sweep(value) else _children(value, key):
        yield from _sweeps(item, path)


def _at(value: Any, key: str, point: Config) -> Any:
    if _is_sweep(value):
        return point[key]
    filled = {name: _at(item, path, point) for name, path, item in _children(value, key)}
    return filled if isinstance(value, dict) else list(filled.values()) if isinstance(value, list) else value


def _named(name: str, point: Config) -> str:
    shown = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in point.values())
    return ", ".join([name, *(f"{key.rpartition('.')[2]} {value}" for key, value in zip(point, shown, strict=True))])
