"""The user's own classes, as they are in memory: a digest of each, and reloading the files that were edited since.

A digest covers a class's bytecode and attributes, and every function, class and value that these reach in the user's
modules. Comments, layout and whatever else the files hold do not count. Libraries count by name only.
"""

import dis
import importlib
import importlib.util
import inspect
import pkgutil
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from detlight.digests import digest

PYTHON = "{}.{}".format(*sys.version_info)
LIBRARIES = ("detlight", "torch", "torchvision", "timm", "lightning")
LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
ANY_NAME = {"getattr", "globals", "vars", "eval"}  # code that calls these may reach anything in a module
BOOKKEEPING = re.compile(r"__(doc|module|qualname|dict|weakref|slotnames|firstlineno|annotat\w+|dataclass_\w+)__|_abc_")

_loaded: dict[str, tuple[Path, bytes, Any]] = {}  # each user's module with its file, its text and its spec
_before_training: dict[str, str] = {}  # a class's digest after a run has changed its state, and the one before


def is_users(class_path: str) -> bool:
    return "." in class_path and class_path.partition(".")[0] not in LIBRARIES  # a bare name is a stock class


def class_digest(class_path: str) -> str:
    kind = pkgutil.resolve_name(class_path)
    found = digest([_Reach(kind.__module__).describe(kind)])
    return _before_training.get(found, found)


def edited_classes(stored: Mapping[str, Any], parts: Iterable[object]) -> list[str]:
    """The user's classes among `parts` that are no longer what a checkpoint's `code` says that they were."""
    paths = sorted({f"{type(part).__module__}.{type(part).__qualname__}" for part in parts})
    digests = stored["digests"] if stored.get("python") == PYTHON else {}
    return [path for path in paths if path in digests and class_digest(path) != digests[path]]


@contextmanager
def state_ignored(digests: Mapping[str, str]) -> Iterator[None]:
    """What these classes' own code changes in this block, such as a counter or a cache, is no edit."""
    try:
        yield
    finally:
        for class_path, before in digests.items():
            _before_training[class_digest(class_path)] = before


@contextmanager
def current_code() -> Iterator[None]:
    """Reload the user's modules that were edited, and watch those that this block imports."""
    edited = {name for name, (file, text, _) in _loaded.items() if file.is_file() and file.read_bytes() != text}
    for name in edited:  # Python would tell an edit only by the file's length and a time in whole seconds
        Path(importlib.util.cache_from_source(str(_loaded[name][0]))).unlink(missing_ok=True)
    importlib.invalidate_caches()
    before: dict[str, Any] = dict(sys.modules)
    reloaded: list[bytes] = []
    try:
        for name in filter(_loaded.__contains__, before):  # a module comes after those that it imports
            file, text, spec = _loaded[name]
            imports_one = any(re.search(rb"import\b.*\b%b\b|from\b.*\b%b\b" % (each, each), text) for each in reloaded)
            if (name in edited or imports_one) and spec is before[name].__spec__:  # else the user has reloaded it
                for attribute in [each for each in vars(before[name]) if not each.startswith("__")]:
                    delattr(before[name], attribute)
                spec.loader.exec_module(before[name])
                _loaded[name] = file, file.read_bytes(), spec
                reloaded.append(name.rpartition(".")[2].encode())
        yield
    finally:
        for name in filter(_is_own, sys.modules.keys() - before.keys()):
            _watch(sys.modules[name])


@cache
def package_digest(*packages: str) -> str:
    """Of detlight's own source, or of some of its packages."""
    folders = [Path(__file__).parents[1] / package for package in packages or [""]]
    return digest(file.read_bytes() for folder in folders for file in sorted(folder.rglob("*.py")))


def _watch(module: ModuleType) -> None:
    file = Path(getattr(module, "__file__", None) or "")
    is_new = _loaded.get(module.__name__, (None,))[-1] is not module.__spec__
    if is_new and file.suffix == ".py" and file.is_file() and module.__name__ != "__main__":
        _loaded[module.__name__] = file, file.read_bytes(), module.__spec__


def _is_own(name: str, package: str = "") -> bool:
    """Whether this is the user's module: not an installed one, unless it belongs to `package`."""
    top = name.partition(".")[0]
    if top in LIBRARIES or top in sys.stdlib_module_names:
        return False
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    places = [spec.origin] if spec and spec.origin else list((spec and spec.submodule_search_locations) or [])
    return top in (package, "__main__") or any(not place.startswith(LIBRARY_FOLDERS) for place in places)


class _Reach:
    """Turns an object into plain values that change when its behaviour may have."""

    def __init__(self, module: str) -> None:
        self.package = module.partition(".")[0]
        self.seen: dict[Any, Any] = {}

    def describe(self, value: Any, names: Collection[str] | None = None) -> Any:
        """`names` are the attributes that may be read, if `value` is a module; None means all."""
        if value is None or type(value) in (str, bytes, int, float, bool):
            return value
        if isinstance(value, tuple | frozenset | set):
            items = [self.describe(item) for item in value]
            return items if isinstance(value, tuple) else sorted(map(ascii, items))
        if (key := (id(value), names if isinstance(value, ModuleType) else None)) in self.seen:
            return self.seen[key][0]
        self.seen[key] = f"#{len(self.seen)}", value  # kept alive, so that its id is not used again
        if isinstance(value, ModuleType):
            return self._attributes(value, names) if self._owns(value.__name__) else value.__name__
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, FunctionType) and self._owns(value.__globals__.get("__name__", "builtins")):
            return self._function(value)
        if inspect.isclass(value):
            own = self._owns(value.__module__)
            return (
                [self.describe(value.__bases__), self._attributes(value)] if own else [value.__module__, value.__name__]
            )
        return self._object(value)

    def _object(self, value: Any) -> Any:
        if isinstance(value, list | Mapping):
            return self.describe(tuple(value.items() if isinstance(value, Mapping) else value))
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, Path):  # which differs between copies
            return value.name
        # Decorators, properties and bound methods.
        inner = [getattr(value, name, None) for name in ("__wrapped__", "__func__", "fget", "func")]
        if wrapped := [each for each in inner if isinstance(each, FunctionType)]:
            return self.describe(wrapped[0])
        if hasattr(value, "dtype") and hasattr(value, "tolist"):
            return value.tolist()
        if hasattr(value, "__dict__") and (self._owns(type(value).__module__) or hasattr(value, "state_dict")):
            return self.describe((type(value), vars(value)))
        return [getattr(value, "__module__", None), re.sub(r"0x[0-9a-f]+", "", repr(value))]

    def _function(self, function: FunctionType) -> Any:
        steps = list(_instructions(function.__code__))
        words = frozenset(step.argval for step in steps if step.opcode in dis.hasname)
        names = None if words & ANY_NAME else words
        used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        reached = [function.__globals__[name] for name in sorted(used) if name in function.__globals__]
        reached += [function.__globals__] * ("globals" in words)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                reached.append(cell.cell_contents)
        for step in (step for step in steps if step.opname == "IMPORT_NAME"):
            with suppress(ImportError):
                reached += [importlib.import_module(step.argval)] if step.argval and self._owns(step.argval) else []
        own = self.describe((function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)))
        return [own, *(self.describe(each, names) for each in reached)]

    def _code(self, code: CodeType) -> Any:
        steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]

        def argument(step: dis.Instruction) -> Any:
            is_jump = step.opcode in dis.hasjrel
            return sum(other.offset < step.argval for other in steps) if is_jump else self.describe(step.argval)

        return [code.co_varnames[: code.co_argcount], *([step.opname, argument(step)] for step in steps)]

    def _attributes(self, owner: Any, names: Collection[str] | None = None) -> Any:
        is_module = isinstance(owner, ModuleType)
        return [
            [name, self.describe(item, names)]
            for name, item in sorted(vars(owner).items())
            if (names is None or name in names)
            and not (name.startswith("__") if is_module else BOOKKEEPING.match(name))
        ]

    def _owns(self, module: str) -> bool:
        if (own := _is_own(module, self.package)) and module in sys.modules:
            _watch(sys.modules[module])
        return own


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of inner functions too."""
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
