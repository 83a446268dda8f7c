"""A resolved config becomes a trainer, a model and data, through LightningCLI."""

import logging
import warnings
from argparse import ArgumentError
from copy import deepcopy
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import disable_possible_user_warnings
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from detlight.config.files import Config
from detlight.errors import UserError
from detlight.runs.wandb_run import WandbSettings
from detlight.training import ranks
from detlight.training.datamodule import DetectionData
from detlight.training.module import DetectionModule
from detlight.training.trainer import Trainer

BATCH_LIMITS = ("limit_train_batches", "limit_val_batches", "val_check_interval")


class Parts(LightningCLI):
    trainer: Trainer
    model: DetectionModule
    datamodule: DetectionData

    def __init__(self, config: Config) -> None:
        _quieten_lightning()
        # To Lightning 1 is one batch and 1.0 is all of them, but its parser may turn the first into the second.
        self.limits = {key: value for key in BATCH_LIMITS if isinstance(value := config["trainer"][key], int | float)}
        try:
            super().__init__(
                DetectionModule,
                DetectionData,
                trainer_class=Trainer,
                save_config_callback=None,
                parser_kwargs={"exit_on_error": False},
                args={key: deepcopy(config[key]) for key in ("seed_everything", "trainer", "model", "data", "wandb")},
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )
        except (ArgumentError, MisconfigurationException, ValueError) as error:
            raise UserError(_one_line(error)) from error

    @property
    def wandb(self) -> WandbSettings:
        return WandbSettings(mode="disabled") if self.config.trainer.logger is False else self.config_init.wandb

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--wandb", type=WandbSettings)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init.trainer
        callbacks = given.callbacks if isinstance(given.callbacks, list) else [given.callbacks]
        chosen = self.limits | {
            "logger": given.logger if given.logger not in (None, True) else False,
            "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
            "enable_progress_bar": False,
            "use_distributed_sampler": False,
            "inference_mode": False,
        }
        if given.accelerator == "auto":
            chosen["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"  # the kernels have no other back end
        if shape := ranks.launched_shape():
            chosen["devices"] = shape[0] if given.devices == "auto" else given.devices
            chosen["num_nodes"] = shape[1] if given.num_nodes == 1 else given.num_nodes
        trainer = super().instantiate_trainer(**chosen)
        if shape and shape != (trainer.num_devices, trainer.num_nodes):
            raise UserError(
                f"the launcher started {shape[0]} processes on each of {shape[1]} nodes, but trainer.devices and"
                f" trainer.num_nodes ask for {trainer.num_devices} on {trainer.num_nodes}; leave both keys out"
            )
        return trainer  # type: ignore[return-value]


def _one_line(error: BaseException) -> str:
    """Our own message if one is wrapped in `error`, or else all of its lines joined."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, UserError):
        cause = cause.__cause__
    return " ".join(str(cause or error).split())


def _quieten_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    disable_possible_user_warnings()
    for message in ("LightningCLI's args parameter", "GPU available but not used", ".*LeafSpec.* is deprecated"):
        warnings.filterwarnings("ignore", message=message)
    # A 1 x 1 convolution's gradient lies in memory in the same way, whatever the strides of its last two axes.
    warnings.filterwarnings("ignore", message=r"(?s)Grad strides do not match.*grad.sizes\(\) = \[\d+, \d+, 1, 1\]")
