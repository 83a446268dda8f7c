"""From settings to objects. Every part of a detector, and of a run, is made by `build`."""

from collections.abc import Mapping
from typing import Any, TypeVar, get_args, get_origin

from detlight.config.classes import Choice, arguments_of, base_of, find_class, is_choice, is_library, options_of
from detlight.config.schema import LISTS, UNCHECKED, Schema
from detlight.errors import UserError

T = TypeVar("T")


def build(base: type[T], choice: Choice[T], key: str, /, **context: Any) -> T:
    """The subclass of `base` that `choice` names, with its arguments and whichever of `context` it takes.

    An argument whose type is a class is built too, unless it is a `Choice`: that reaches the class as plain data, for
    it to build with a context of its own. `key` is the place in a config, such as "model.head.tower".
    """
    return _construct(base, Schema().resolve(base, [choice], key), key, context)


def _construct(base: type[T], resolved: Mapping[str, Any], key: str, context: Mapping[str, Any]) -> T:
    given = dict(resolved)
    kind, unchecked = find_class(given.pop("class_path", base), base, key), given.pop(UNCHECKED, {})
    known = arguments_of(kind)
    arguments = {name: _argument(known[name].hint, value, f"{key}.{name}") for name, value in given.items()}
    try:
        return kind(**arguments | unchecked | {name: value for name, value in context.items() if name in known})
    except Exception as error:
        if not is_library(kind):  # for a user's own class, the traceback helps
            raise
        raise UserError(f"{key}: {' '.join(str(error).split())}") from error


def _argument(hint: Any, value: Any, key: str) -> Any:
    for option in options_of(hint):
        if isinstance(value, dict) and (base := base_of(option)):
            return value if is_choice(option) else _construct(base, value, key, {})
        if isinstance(value, list) and (origin := get_origin(option) or option) in LISTS:
            items = get_args(option) or (Any,)
            alike = len(items) == 1 or items[-1] is Ellipsis
            built = [_argument(items[0 if alike else i], item, f"{key}.{i}") for i, item in enumerate(value)]
            return tuple(built) if origin is tuple else built
    return value
