"""The test-time choices that `evaluate` and `predict` offer as flags. Importing this does not import torch."""

import argparse
from typing import Any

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
}


def add_switches(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for the checkpoint's model (default: as it was trained)")
    for name, options in SWITCHES.items():
        group.add_argument(f"--{name}", **options)


def given_switches(arguments: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `detlight.load`."""
    return {name: value for name in SWITCHES if (value := getattr(arguments, name)) is not None}
