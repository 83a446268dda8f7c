"""How images are resized and augmented: the `data.size` and `data.augmentation` sections of a config."""

from dataclasses import dataclass, field
from typing import Any, Literal

from detlight.errors import UserError

LONGEST_SIDE = 16_384
SCALES = (0.01, 10)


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
class ScaleJitter:
    """Large-scale jitter: the image is scaled at random, and then cropped or padded to a canvas of a fixed size.

    Args:
        range: The lowest and highest factor on the size that `data.size` gives. Factors are uniform in their logarithm.
        canvas: Height and width. By default there is one for each group of aspect ratios, near its resized images.
    """

    range: tuple[float, float] = (0.5, 2.0)
    canvas: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        _check_scales("scale_jitter.range", self.range)
        if self.canvas is not None and not all(32 <= side <= LONGEST_SIDE for side in self.canvas):
            raise UserError(
                f"data.augmentation.scale_jitter.canvas must be [height, width], each from 32 to {LONGEST_SIDE}, "
                f"not {self.canvas}"
            )


@dataclass
class Mosaic:
    """Parts of four images side by side in one sample.

    Args:
        probability: The share of samples that are mosaics.
        range: As for `scale_jitter`, for each of the four images. At 0.5 about all of an image fits its quarter.
    """

    probability: float = 0.5
    range: tuple[float, float] = (0.5, 1.0)

    def __post_init__(self) -> None:
        _check_probability("mosaic.probability", self.probability)
        _check_scales("mosaic.range", self.range)


@dataclass
class ColorJitter:
    """Random changes of colour, each uniform between no change and the largest one in either direction.

    Args:
        brightness: The factor is from 1 - brightness to 1 + brightness.
        contrast: Likewise, for the distance from the image's mean grey.
        saturation: Likewise, for the distance from each pixel's own grey.
        hue: Degrees on the colour wheel.
    """

    brightness: float = 0.25
    contrast: float = 0.25
    saturation: float = 0.4
    hue: float = 5.0

    def __post_init__(self) -> None:
        for key, most in {"brightness": 1, "contrast": 1, "saturation": 1, "hue": 180}.items():
            if not 0 <= (value := getattr(self, key)) <= most:
                raise UserError(f"data.augmentation.color_jitter.{key} must be from 0 to {most}, not {value}")


@dataclass
class Augmentation:
    """Random changes to training samples, in the order: transforms, flips, rotation, resizing and cropping, colour.

    Args:
        horizontal_flip: The probability of mirroring left to right.
        vertical_flip: The probability of mirroring top to bottom.
        rotation: No rotation if absent.
        transforms: albumentations transforms, each a name or a `{Name: {argument: value}}`.
        right_angles: Rotate by 0, 90, 180 or 270 degrees, as suits aerial and microscope photos.
        scale_jitter: No large-scale jitter if absent.
        mosaic: No mosaics if absent.
        color_jitter: No colour jitter if absent.
        plain_share: The share of the epochs, at the end, that go without scale jitter, mosaic and colour jitter.
    """

    horizontal_flip: float = 0.5
    vertical_flip: float = 0.0
    rotation: Rotation | None = None
    transforms: list[Any] = field(default_factory=list)
    right_angles: bool = False
    scale_jitter: ScaleJitter | None = None
    mosaic: Mosaic | None = None
    color_jitter: ColorJitter | None = None
    plain_share: float = 0.0

    def __post_init__(self) -> None:
        _check_probability("horizontal_flip", self.horizontal_flip)
        _check_probability("vertical_flip", self.vertical_flip)
        if not 0 <= self.plain_share <= 1:
            raise UserError(f"data.augmentation.plain_share is a share from 0 to 1, not {self.plain_share}")


def _check_scales(key: str, scales: tuple[float, float]) -> None:
    if not SCALES[0] <= scales[0] <= scales[1] <= SCALES[1]:
        raise UserError(f"data.augmentation.{key} must be [lowest, highest] within {list(SCALES)}, not {scales}")


def _check_probability(key: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise UserError(f"data.augmentation.{key} is a probability from 0 to 1, not {value}")
