"""A recipe's own validation set goes with its own training set, and with no other."""

from collections.abc import Sequence
from typing import Any

from detlight.config.files import Config, flatten, listed, tidy
from detlight.config.schema import AUTO
from detlight.data.downloads import is_named
from detlight.data.scenes import is_generated


def without_foreign_validation(layers: Sequence[Config]) -> list[Config]:
    """If a layer names public or generated data for both, and later ones replace only `train`, `val` becomes `auto`."""
    said = [flatten(tidy(layer)) for layer in layers]
    with_val = [settings for settings in said if "data.val" in settings]
    if not with_val or "data.train" not in with_val[-1]:
        return list(layers)
    train = [settings["data.train"] for settings in said if "data.train" in settings][-1]
    family = _families(with_val[-1]["data.val"]) & _families(with_val[-1]["data.train"])
    return [*layers, *([{"data.val": AUTO}] if family and not family & _families(train) else [])]


def _families(data: Any) -> set[str]:
    """Such as `bccd`, for `bccd:train` and for a fold of that."""
    sources = (f"{part}:" for source in listed(data) for part in str(source).split(":"))
    return {source for source in sources if is_named(source) or is_generated(source)}
