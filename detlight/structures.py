"""What goes into a detector and what comes out: padded tensors, so that no shape depends on the data.

Boxes are xyxy in continuous pixels. Labels count from 1, as in torchvision; 0 is background and marks padding.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from detlight.errors import UserError

SIZE_MULTIPLE = 32  # the coarsest stride of a backbone
ROW_MULTIPLE = 32  # few distinct shapes mean few recompilations
PADDING_BOX = (0.0, 0.0, 1.0, 1.0)  # has an area, so that encoding it gives no NaN


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def pad_rows(rows: Sequence[Tensor], fill: Tensor) -> Tensor:
    """Stack tensors of different lengths, filling up with `fill`, which also sets the type and a row's shape."""
    length = round_up(max(1, *(len(row) for row in rows)), ROW_MULTIPLE)
    padded = fill.to(rows[0].device).expand(len(rows), length, *fill.shape).clone()
    for destination, row in zip(padded, rows, strict=True):
        destination[: len(row)] = row.reshape(len(row), *fill.shape)
    return padded


def pad_images(images: Sequence[Tensor]) -> Tensor:
    """Stack [3, H, W] images, channels last, with zeros below and to the right."""
    height, width = (round_up(max(image.shape[axis] for image in images), SIZE_MULTIPLE) for axis in (1, 2))
    padded = images[0].new_zeros(len(images), height, width, 3).permute(0, 3, 1, 2)
    for destination, image in zip(padded, images, strict=True):
        destination[:, : image.shape[1], : image.shape[2]] = image
    return padded


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[b, indices[b, k]]` for [B, N, ...] rows and [B, K] indices. Index -1 gives the last row."""
    return rows[torch.arange(rows.shape[0], device=rows.device)[:, None], indices]


class RoIs(NamedTuple):
    """Regions of interest: proposals, or the samples drawn from them."""

    boxes: Tensor  # [B, P, 4]
    valid: Tensor  # [B, P]


class Candidates(NamedTuple):
    """A box for each of P RoIs and K classes, before NMS."""

    scores: Tensor  # [B, P, K], minus infinity for padding
    boxes: Tensor  # [B, P, K, 4]
    sigmas: Tensor | None = None  # [B, P, K, 4]


class Extent(NamedTuple):
    """The padded sizes of a batch."""

    height: int
    width: int
    objects: int
    proposals: int


@dataclass
class _Tensors:
    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: change(value) for name, value in values.items() if value is not None})

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self.map(Tensor.pin_memory)


@dataclass
class Batch(_Tensors):
    """B images at the size that the detector sees, with up to G objects and P stored proposals each."""

    images: Tensor  # [B, 3, H, W] RGB: uint8, or floating point in 0..1
    sizes: Tensor  # [B, 2] height and width before padding
    original_sizes: Tensor  # [B, 2] before resizing; detections are reported at this size
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G]
    ignored: Tensor  # [B, G] crowd or difficult: neither a positive nor a negative
    angles: Tensor  # [B] degrees by which augmentation rotated the image
    seeds: Tensor  # [B] decide which anchors and RoIs are sampled
    indices: Tensor  # [B] each image's place in its data set
    proposals: Tensor | None = None  # [B, P, 4]
    proposals_valid: Tensor | None = None  # [B, P]

    @property
    def objects(self) -> Tensor:
        """[B, G] the rows to train on."""
        return self.labels.masked_fill(self.ignored, 0) > 0

    @property
    def extent(self) -> Extent:
        proposals = 0 if self.proposals is None else self.proposals.shape[1]
        return Extent(self.images.shape[2], self.images.shape[3], self.boxes.shape[1], proposals)

    def padded(self, extent: Extent) -> Self:
        """With more padding, wherever `extent` is larger than its own."""
        down, right, objects, proposals = (max(0, new - own) for new, own in zip(extent, self.extent, strict=True))

        def more_boxes(boxes: Tensor, count: int) -> Tensor:
            return torch.cat([boxes, boxes.new_tensor(PADDING_BOX).expand(len(boxes), count, 4)], dim=1)

        batch = replace(
            self,
            images=pad(self.images, (0, right, 0, down)),
            boxes=more_boxes(self.boxes, objects),
            labels=pad(self.labels, (0, objects)),
            ignored=pad(self.ignored, (0, objects)),
        )
        if self.proposals is not None and self.proposals_valid is not None:
            batch.proposals = more_boxes(self.proposals, proposals)
            batch.proposals_valid = pad(self.proposals_valid, (0, proposals))
        return batch

    @classmethod
    def from_lists(cls, images: Sequence[Tensor], targets: Sequence[Mapping[str, Tensor]] | None = None) -> "Batch":
        """Pad torchvision's input lists, without resizing.

        A target has `boxes` and `labels`. Optional: `iscrowd` and `proposals`, and one value each of `angle`, `seed`,
        `index` and `original_size`. Without seeds, torch's global generator supplies them.
        """
        if len(images) == 0 or any(image.ndim != 3 or image.shape[0] != 3 for image in images):
            raise UserError(f"expected images of shape [3, H, W], got {[list(image.shape) for image in images]}")
        given = targets if targets is not None else [{} for _ in images]
        if len(given) != len(images):
            raise UserError(f"got {len(images)} images but {len(given)} targets")
        nothing = torch.zeros(0)

        def rows(key: str, fill: Tensor) -> Tensor:
            return pad_rows([target.get(key, nothing) for target in given], fill)

        def values(key: str, defaults: Tensor) -> Tensor:
            pairs = zip(given, defaults, strict=True)
            return torch.stack([torch.as_tensor(target.get(key, default)).to(default) for target, default in pairs])

        sizes = torch.tensor([image.shape[1:] for image in images])
        labels = rows("labels", torch.tensor(0))
        crowds = rows("iscrowd", torch.tensor(False))
        batch = cls(
            images=pad_images(images),
            sizes=sizes,
            original_sizes=values("original_size", sizes),
            boxes=rows("boxes", torch.tensor(PADDING_BOX)),
            labels=labels,
            ignored=pad(crowds, (0, labels.shape[1] - crowds.shape[1])),
            angles=values("angle", torch.zeros(len(images))),
            seeds=values("seed", torch.randint(2**31, (len(images),))),
            indices=values("index", torch.arange(len(images))),
        )
        if any("proposals" in target for target in given):
            batch.proposals = rows("proposals", torch.tensor(PADDING_BOX))
            counts = torch.tensor([len(target.get("proposals", nothing)) for target in given])
            batch.proposals_valid = torch.arange(batch.proposals.shape[1]) < counts[:, None]
        return batch.to(images[0].device)


@dataclass
class Detections(_Tensors):
    """Up to D detections per image, best first, in the image's original pixels."""

    boxes: Tensor  # [B, D, 4]
    scores: Tensor  # [B, D]
    labels: Tensor  # [B, D]
    sigmas: Tensor | None = None  # [B, D, 4] standard deviation of x1, y1, x2, y2

    @property
    def valid(self) -> Tensor:
        return self.labels > 0

    def to_lists(self) -> list[dict[str, Tensor]]:
        """torchvision's output: one dictionary per image, without the padding."""
        columns = {name: value for name, value in vars(self).items() if value is not None}
        return [{name: value[i][valid] for name, value in columns.items()} for i, valid in enumerate(self.valid)]
