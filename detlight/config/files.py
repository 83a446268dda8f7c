"""Config files and command-line flags, read as layers of plain settings. `schema` merges the layers."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from detlight.errors import UserError, did_you_mean

Config = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
_SHIPPED_IN = (_PACKAGE, _PACKAGE.parent)  # a wheel, a checkout


class _Loader(yaml.SafeLoader):
    """YAML as people type it: `1e-4` is a number, and a key given twice is a mistake."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )


@dataclass(frozen=True)
class Flag:
    """A word from the command line. Only its key's type tells whether `1e-4` is a number or a name."""

    text: str

    def parsed(self) -> Any:
        value = parse_yaml(self.text, self.text) if re.fullmatch(r"[-+]?[\w.][-+\w.]*", self.text) else None
        return value if isinstance(value, int | float) else self.text


def read_layers(
    sources: Sequence[str | Path | Mapping[str, Any]], overrides: Sequence[str] | Mapping[str, Any] = ()
) -> list[Config]:
    """Each of `sources`, a file or a mapping, after the files that it `extends`; and then the overrides.

    Overrides are flags, `["--trainer.max_epochs", "3"]`, or a mapping. Any key may be dotted.
    """
    layers = [layer for source in sources for layer in _layers(source, Path(), ())]
    pairs = overrides.items() if isinstance(overrides, Mapping) else parse_flags(overrides)
    return [*layers, *({key: expand_home(value)} for key, value in pairs)]


def read_yaml(path: Path) -> Any:
    return expand_home(parse_yaml(path.read_bytes(), str(path)))


def to_yaml(config: Mapping[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    """The file `name`: relative to `beside`, or else one of the shipped `configs/...`."""
    given = beside / Path(name).expanduser()
    shipped = [root / name for root in _SHIPPED_IN if Path(name).parts[:1] == ("configs",)]
    for path in (given, *shipped):
        if path.is_file():
            return path.resolve()
    choices = [str(path.relative_to(root)) for root in _SHIPPED_IN for path in root.glob("configs/**/*.yaml")]
    choices += [str(Path(name).with_name(path.name)) for path in given.parent.glob("*.y*ml") if Path(name).name]
    raise UserError(f"{given}: no such config file.{did_you_mean(str(name), choices)}")


def parse_flags(flags: Sequence[str]) -> list[tuple[str, Any]]:
    """`--key value` and `--key=value` as pairs; values are YAML."""
    pairs = []
    words = iter(flags)
    for word in words:
        if not word.startswith("--") or word == "--":
            raise UserError(f"{word!r} belongs to no flag. Write --key value, and a list as '[first, second]'.")
        key, equals, text = word[2:].partition("=")
        if not equals and (text := next(words, "--")).startswith("--"):
            raise UserError(f"--{key} needs a value")
        pairs.append((key, _flag_value(key, text)))
    return pairs


def merge(base: Any, overlay: Any) -> Any:
    """`overlay` on top of `base`: mappings key by key, anything else as a whole. For data that names no class."""
    if not (isinstance(base, Mapping) and isinstance(overlay, Mapping)):
        return overlay
    return {**base, **{key: merge(base.get(key), value) for key, value in overlay.items()}}


def tidy(value: Any) -> Any:
    """With dotted keys nested, and flags read as YAML."""
    if isinstance(value, Flag):
        return value.parsed()
    if not isinstance(value, Mapping):
        return value
    nested: Config = {}
    for key, item in value.items():
        first, _, rest = key.partition(".") if isinstance(key, str) else (key, "", "")
        nested = merge(nested, {first: tidy({rest: item} if rest else item)})
    return nested


def flatten(config: Mapping[str, Any], prefix: str = "") -> Config:
    """The same settings under dotted keys. The classes in a list are numbered."""
    flat: Config = {}
    for key, value in config.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) and "class_path" in item for item in value):
            value = dict(enumerate(value))
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def expand_home(value: Any) -> Any:
    """With each leading `~/` replaced by the home folder."""
    if isinstance(value, list):
        return [expand_home(item) for item in value]
    if isinstance(value, dict):
        return {key: expand_home(item) for key, item in value.items()}
    return str(Path(value).expanduser()) if isinstance(value, str) and value.startswith("~/") else value


def _layers(source: str | Path | Mapping[str, Any], beside: Path, extended_by: tuple[Path, ...]) -> Iterator[Config]:
    """What `source` extends, depth first, and then its own keys."""
    if isinstance(source, Mapping):
        layer = expand_home(dict(source))
    else:
        path = find_config(source, beside)
        if path in extended_by:
            raise UserError(f"{path} extends itself: {' -> '.join(file.name for file in (*extended_by, path))}")
        if not isinstance(layer := read_yaml(path) or {}, dict):
            raise UserError(f"{path}: expected lines of `key: value`")
        beside, extended_by = path.parent, (*extended_by, path)
    for parent in listed(layer.pop("extends", None)):
        yield from _layers(str(parent), beside, extended_by)
    yield layer


def listed(value: Any) -> list[Any]:
    """For keys that take one value, a list or null."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        pasted = isinstance(text, bytes) and "\N{NO-BREAK SPACE}".encode() in text
        hint = "; the file has no-break spaces, as from a web page, which YAML takes for letters" if pasted else ""
        raise UserError(f"{source}{line}: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not UTF-8 text: {str(error).splitlines()[0]}") from None


def _flag_value(key: str, text: str) -> Any:
    return parse_yaml(text, f"--{key}") if text.startswith(("[", "{")) or text == "null" else Flag(expand_home(text))
