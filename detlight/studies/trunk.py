"""A study's `trunk`: the run or checkpoint from which every variant starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detlight.config.files import Config, Flag
from detlight.errors import UserError
from detlight.runs.folder import RunFolder

NAME = "trunk"
DATA_KEYS = ("data.train", "data.val", "data.images", "data.val_images")
HARDWARE_KEYS = (
    "trainer.accelerator",
    "trainer.devices",
    "trainer.strategy",
    "trainer.logger",
    "wandb.",
    "data.num_workers",
)


@dataclass(frozen=True)
class Trunk:
    layers: list[Config]  # what follows the study's `base`, if the trunk is trained
    checkpoint: Path | None = None

    def folder(self, study: Path, fold: int | None) -> Path:
        """Each fold has its own, which has not seen that fold's test images."""
        return study / NAME / ("" if fold is None else f"fold-{fold}")

    def start(self, study: Path, fold: int | None) -> Config:
        """The layer that makes a run start from it. Its box regressors would favour the loss that trained them."""
        weights = self.checkpoint or RunFolder(self.folder(study, fold)).last
        return {"model.weights": str(weights), "model.fresh_regressors": True, "model.cache_features": True}


def read_trunk(given: Sequence[Any], shared: Sequence[Config]) -> Trunk | None:
    """`given` is what the file and the flags say of it. Of the keys for all variants, it takes data and hardware."""
    last = given[-1].text if given and isinstance(given[-1], Flag) else given[-1] if given else None
    if last is None:
        return None
    if isinstance(last, str):
        path = Path(last).resolve()
        path = RunFolder(path).last if path.is_dir() else path
        if not path.is_file():
            raise UserError(f"trunk: there is no checkpoint {path}")
        return Trunk([], path)
    if not all(isinstance(keys, dict | None) for keys in given) or any("run_dir" in (keys or {}) for keys in given):
        raise UserError("trunk: expected {} or the keys of a run without run_dir, or else the path of a checkpoint")
    taken = [{key: value} for layer in shared for key, value in _leaves(layer, "") if _is_for_all(key)]
    return Trunk([*taken, *filter(None, given)])


def _leaves(layer: Config, prefix: str) -> list[tuple[str, Any]]:
    """Down to the keys of a section, with flags left unread."""
    nested = {key for key, value in layer.items() if key in ("data", "trainer", "wandb") and isinstance(value, dict)}
    inner = [leaf for key in layer if key in nested and not prefix for leaf in _leaves(layer[key], f"{key}.")]
    return inner + [(f"{prefix}{key}", value) for key, value in layer.items() if prefix or key not in nested]


def _is_for_all(key: str) -> bool:
    return key in DATA_KEYS or key.startswith("data.size") or key.startswith(HARDWARE_KEYS)
