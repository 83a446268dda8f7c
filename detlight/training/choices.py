"""What `auto` comes to: values chosen from the data and the machine."""

from detlight.annotations import Annotations
from detlight.config.files import Config, flatten, merge, tidy
from detlight.config.schema import AUTO
from detlight.inference.caps import USUAL, caps_for

CAPS = tuple(f"model.{key}" for key in USUAL)
KEYS = CAPS
BY_DEFAULT = dict.fromkeys(CAPS, AUTO)


def choose(config: Config, train: Annotations, val: Annotations | None, settled: Config) -> Config:
    """A value for each dotted key that is `auto`. Those in `settled` were chosen before, and stay."""
    values = {f"model.{key}": value for key, value in caps_for(train, *filter(None, [val])).items()} | settled
    return {key: values[key] for key, value in flatten(config).items() if key in KEYS and value == AUTO}


def with_chosen(config: Config, chosen: Config) -> Config:
    return merge(config, tidy(chosen))
