"""A run's two checkpoints: the latest state, and the weights that were best in validation."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, BinaryIO

import torch

from detlight.errors import UserError
from detlight.runs.folder import RunFolder
from detlight.storage import write_atomically

KEPT_IN_BEST = ("detlight", "config", "code", "global_step", "hyper_parameters", "pytorch-lightning_version")


def save_checkpoints(folder: RunFolder, checkpoint: dict[str, Any], is_best: bool, commit: Callable[[], None]) -> None:
    """`commit` runs once both are written, just before they take the place of the earlier ones."""
    weights = checkpoint["detlight"]["weights"]
    # The last update can overflow before any loss shows it.
    if not torch.stack([weight.isfinite().all() for weight in checkpoint["state_dict"].values()]).all():
        raise UserError(
            f"step {checkpoint['global_step']} made the weights non-finite. They were not saved; "
            "try a lower model.optimization.lr."
        )
    with ExitStack() as files:  # best.ckpt gets its name first: a resumed run would not write it again
        _save(checkpoint, files.enter_context(write_atomically(folder.last)))
        if is_best:
            # For Lightning's `load_from_checkpoint`. The same tensors under further names take no more room.
            state = checkpoint["state_dict"]
            state = {name: weights.get(name.partition(".")[2], value) for name, value in state.items()}
            best = {key: checkpoint[key] for key in KEPT_IN_BEST} | {"state_dict": state}
            _save(best, files.enter_context(write_atomically(folder.best)))
        commit()


def _save(checkpoint: dict[str, Any], file: BinaryIO) -> None:
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:  # torch reports a failed write as a fault of its zip writer
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    file.flush()
