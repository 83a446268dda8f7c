"""The test-time choices: keywords of `detlight.load`, and flags of the commands. Nothing here imports torch."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from msgspec import Meta

from detlight.config.schema import Schema
from detlight.data.settings import LONGEST_SIDE, ImageSize
from detlight.errors import UserError

Side = Annotated[int, Meta(ge=32, le=LONGEST_SIDE)]
Scale = Annotated[float, Meta(ge=0.25, le=4)]

SWITCHES: dict[str, dict[str, Any]] = {
    "nms": {"choices": ("hard", "linear", "gaussian"), "help": "suppress overlapping boxes, or decay their scores"},
    "nms_iou": {"type": float, "metavar": "IOU", "help": "IoU above which hard and linear NMS act"},
    "nms_sigma": {"type": float, "metavar": "X", "help": "width of Gaussian soft-NMS"},
    "voting": {"action": argparse.BooleanOptionalAction, "help": "variance voting, for a model trained with KLLoss"},
    "voting_sigma": {"type": float, "metavar": "X", "help": "how fast a vote falls with overlap"},
    "score_threshold": {"type": float, "metavar": "X", "help": "only boxes above this score enter NMS"},
    "box_regression": {"action": argparse.BooleanOptionalAction, "help": "without it, proposals stay as they are"},
    "svd": {"type": int, "nargs": "+", "metavar": "RANK", "help": "compress each fully connected layer to a rank"},
    "device": {"help": "cpu, cuda, cuda:1 (default: a GPU if there is one)"},
    "trust_code": {"action": "store_true", "default": None, "help": "import your classes that the checkpoint names"},
    "max_detections": {"type": int, "metavar": "N", "help": "for crowded images: replaces the cap of 100"},
    "size": {"type": int, "nargs": "+", "metavar": "SIDE", "help": "resize to this short side, and at most a long one"},
    "tile": {"type": int, "metavar": "N", "help": "for large images: detect in overlapping tiles of N x N pixels"},
    "tta": {"action": argparse.BooleanOptionalAction, "help": "test-time augmentation over flips and scales"},
    "tta_scales": {"type": float, "nargs": "+", "metavar": "X", "help": "factors on the size (default: 0.8 1 1.25)"},
    "tta_flips": {"choices": ("none", "horizontal", "vertical", "both"), "help": "default: horizontal"},
    "precision": {"choices": ("float32", "bf16"), "help": "bf16 is faster where the processor has it"},
}


@dataclass(frozen=True)
class Options:
    """How images are put through the model. Unlike the other switches, these are no keys of `model.postprocess`."""

    size: Side | Annotated[list[Side], Meta(min_length=1, max_length=2)] | None = None
    tile: Side | None = None
    tta: bool = False
    tta_scales: Annotated[Sequence[Scale], Meta(min_length=1)] = (0.8, 1.0, 1.25)
    tta_flips: Literal["none", "horizontal", "vertical", "both"] = "horizontal"
    precision: Literal["float32", "bf16"] = "float32"

    def __post_init__(self) -> None:
        if isinstance(self.size, list) and self.size[0] > self.size[-1]:
            raise UserError(f"size: the short side comes first, as in {self.size[-1]} {self.size[0]}")

    @property
    def as_in_validation(self) -> bool:
        return not (self.size or self.tile or self.tta) and self.precision == "float32"

    def image_size(self, trained: ImageSize) -> ImageSize:
        """A short side alone scales the limit on the long side with it."""
        if self.size is None:
            return trained
        short_side, *long_side = [self.size] if isinstance(self.size, int) else self.size
        return ImageSize(short_side, long_side[0]) if long_side else scaled(trained, short_side / trained.short_side)


def scaled(size: ImageSize, factor: float) -> ImageSize:
    return ImageSize(round(size.short_side * factor), round(size.long_side * factor))


def split_switches(switches: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The options, checked, and the keys of `model.postprocess`."""
    own = {field.name: switches[field.name] for field in fields(Options) if field.name in switches}
    options = Options(**Schema().resolve(Options, [own]))
    if not options.tta and (unused := own.keys() & {"tta_scales", "tta_flips"}):
        raise UserError(f"{min(unused)} has no effect without tta")
    return options, {key: value for key, value in switches.items() if key not in own and key != "svd"}


def add_switches(parser: argparse.ArgumentParser, hidden: Sequence[str] = ()) -> None:
    """`hidden` are left out of the help, for a command that refuses them in its own words."""
    group = parser.add_argument_group("for the checkpoint's model (default: as it was trained)")
    for name, options in SWITCHES.items():
        group.add_argument(f"--{name}", **dict(options, help=argparse.SUPPRESS) if name in hidden else options)


def given_switches(arguments: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `detlight.load`."""
    return {name: value for name in SWITCHES if (value := getattr(arguments, name)) is not None}
