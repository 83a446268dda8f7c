"""Config files and command-line flags, merged into one plain dictionary. Nothing here imports torch."""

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
_CLASS_NAME = re.compile(r"(\w+\.)*[A-Z]\w*")
# Here 1e-4 or 007 may be a name.
_TEXT_FLAGS = re.compile(r"run_dir|wandb\.(project|entity|group|name)|data\.(train|val|images|val_images)")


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


def read_config(files: Sequence[str | Path], overrides: Sequence[str] | Mapping[str, Any] = ()) -> Config:
    """Merge `files` in order, each on top of those that it `extends`, and then the overrides.

    Overrides are flags, `["--trainer.max_epochs", "3"]`, or a mapping whose keys may be dotted.
    """
    config: Config = {}
    for file in files:
        for layer in _layers(find_config(file), ()):
            config = merge(config, layer)
    for key, value in overrides.items() if isinstance(overrides, Mapping) else parse_flags(overrides):
        config = merge(config, tidy({key: value}))
    return config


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
    """`overlay` on top of `base`: mappings key by key, anything else as a whole.

    Naming another class drops the arguments of the one before. `stages` can be addressed by name.
    """
    if (old := _class_choice(base)) and (isinstance(overlay, dict) or _class_choice(overlay)):
        new = as_class_choice(overlay)
        old_path, new_path = str(old["class_path"]), str(new.get("class_path", old["class_path"]))
        if not (f".{old_path}".endswith(f".{new_path}") or new_path.endswith(f".{old_path}")):
            return overlay
        arguments = merge(old["init_args"], new["init_args"])
        path = max(old_path, new_path, key=len)
        return {"class_path": path, "init_args": arguments} if arguments else path
    if not (isinstance(base, dict) and isinstance(overlay, dict)):
        return overlay
    merged = dict(base)
    for key, value in overlay.items():
        merged[key] = (_merge_stages if key == "stages" else merge)(base.get(key), value)
    return merged


def as_class_choice(value: str | Mapping[str, Any]) -> Config:
    """The long form, `class_path` and `init_args`, of a class name or of one with its arguments beside it."""
    if isinstance(value, str):
        return {"class_path": value, "init_args": {}}
    nested = value.get("init_args") or {}
    if not isinstance(nested, dict):
        raise UserError(f"init_args must be a mapping of argument names to values, not {nested!r}")
    beside = {key: item for key, item in value.items() if key not in ("class_path", "init_args")}
    named = {"class_path": value["class_path"]} if "class_path" in value else {}
    return named | {"init_args": merge(nested, beside)}


def flatten(config: Mapping[str, Any], prefix: str = "") -> Config:
    """The same settings under dotted keys."""
    flat = {}
    for key, value in config.items():
        if key == "stages" and value:
            flat[f"{prefix}stages"] = [stage["name"] for stage in value]
            value = {stage["name"]: stage for stage in value}
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each dotted key on which two configs disagree, with both values."""
    one, other = flatten(first), flatten(second)
    return {key: (one.get(key), other.get(key)) for key in one | other if one.get(key) != other.get(key)}


def _class_choice(value: Any) -> Config | None:
    named = (
        _CLASS_NAME.fullmatch(value) if isinstance(value, str) else isinstance(value, dict) and "class_path" in value
    )
    return as_class_choice(value) if named else None


def _merge_stages(stages: Any, overlay: Any) -> Any:
    if not (isinstance(stages, list) and isinstance(overlay, dict)):
        return overlay
    names = [str(stage.get("name")) if isinstance(stage, dict) else "" for stage in stages]
    for name in overlay:
        if name not in names:
            raise UserError(f"stages.{name}: there is no stage of that name.{did_you_mean(name, names)}")
    return [merge(stage, overlay.get(name, {})) for name, stage in zip(names, stages, strict=True)]


def _layers(path: Path, extended_by: tuple[Path, ...]) -> Iterator[Config]:
    """What `path` extends, depth first, and then its own keys."""
    if path in extended_by:
        raise UserError(f"{path} extends itself: {' -> '.join(file.name for file in (*extended_by, path))}")
    content = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict | None):
        raise UserError(f"{path}: expected lines of `key: value`")
    layer = tidy(content or {})
    parents = layer.pop("extends", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        yield from _layers(find_config(str(parent), path.parent), (*extended_by, path))
    yield layer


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
    if text.startswith(("[", "{")) or text == "null":
        return parse_yaml(text, f"--{key}")
    if _TEXT_FLAGS.fullmatch(key):
        return text
    value = parse_yaml(text, f"--{key}") if re.fullmatch(r"[-+]?[\w.][-+\w.]*", text) else text
    return value if isinstance(value, int | float) else text


def tidy(value: Any) -> Any:
    """Dotted keys nested, and `~` replaced by the home folder."""
    if isinstance(value, list):
        return [tidy(item) for item in value]
    if isinstance(value, str) and value.startswith("~/"):
        return str(Path(value).expanduser())
    if not isinstance(value, dict):
        return value
    nest: Config = {}
    for key, item in value.items():
        nested = tidy(item)
        for part in reversed(str(key).split(".")):
            nested = {part: nested}
        nest = merge(nest, nested)
    return nest
