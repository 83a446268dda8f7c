"""How images are resized and augmented: the `data.size` and `data.augmentation` sections of a config."""

from dataclasses import dataclass, field
from typing import Any, Literal

from detlight.errors import UserError

LONGEST_SIDE = 16_384


@dataclass
class ImageSize:
    """The size at which the detector sees an image. The aspect ratio is kept.

    Args:
        short_side: The shorter side is scaled to this...
        long_side: ...unless the longer side would then exceed this.
        train_short_sides: For multi-scale training: each sample draws one of these instead of `short_side`.
    """

    short_side: int = 800
    long_side: int = 1333
    train_short_sides: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for side in (self.short_side, self.long_side, *self.train_short_sides):
            if not 1 <= side <= LONGEST_SIDE:
                raise UserError(f"data.size: a side must be from 1 to {LONGEST_SIDE} pixels, not {side}")


@dataclass
class Rotation:
    """Rotation by a random angle, anticlockwise on screen.

    Args:
        sigma: Angles are normal, with mean 0 and this standard deviation in degrees.
        range: If given, angles are uniform between these two instead.
        probability: The share of samples that are rotated.
        labels: What a new box bounds: the ellipse inscribed in the old box, the whole old box, or the object's outline.
        expand: Grow the canvas to hold the whole image. Otherwise its corners are cut off.
    """

    sigma: float = 15.0
    range: tuple[float, float] | None = None
    probability: float = 1.0
    labels: Literal["ellipse", "largest", "outline"] = "ellipse"
    expand: bool = True

    def __post_init__(self) -> None:
        _check_probability("rotation.probability", self.probability)
        if not 0 <= self.sigma <= 360:
            raise UserError(f"data.augmentation.rotation.sigma must be from 0 to 360 degrees, not {self.sigma}")
        if self.range is not None and not -360 <= self.range[0] <= self.range[1] <= 360:
            raise UserError(f"data.augmentation.rotation.range must be [lowest, highest] degrees, not {self.range}")
        if self.labels not in ("ellipse", "largest", "outline"):
            raise UserError(f"data.augmentation.rotation.labels is ellipse, largest or outline, not {self.labels!r}")


@dataclass
class Augmentation:
    """Random changes to training samples, applied in the order: transforms, flips, rotation, resizing.

    Args:
        horizontal_flip: The probability of mirroring left to right.
        vertical_flip: The probability of mirroring top to bottom.
        rotation: No rotation if absent.
        transforms: albumentations transforms, each a name or a `{Name: {argument: value}}`.
    """

    horizontal_flip: float = 0.5
    vertical_flip: float = 0.0
    rotation: Rotation | None = None
    transforms: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        _check_probability("horizontal_flip", self.horizontal_flip)
        _check_probability("vertical_flip", self.vertical_flip)


def _check_probability(key: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise UserError(f"data.augmentation.{key} is a probability from 0 to 1, not {value}")
