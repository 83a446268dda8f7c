"""What the frozen start of a detector gives for each image, computed once and then read for every epoch and run."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from detlight.data.batches import evaluation_batches
from detlight.data.dataset import DetectionDataset, collate
from detlight.data.settings import Augmentation
from detlight.inference.feature_file import LIMIT_VARIABLE, Entry, FeatureFile, open_features, store_features
from detlight.models import Backbone, Detector
from detlight.precision import tf32
from detlight.structures import PADDING_BOX, ROW_MULTIPLE, SIZE_MULTIPLE, Batch, Extent, RoIs, round_up

Cut = Literal["body", "backbone", "rpn"]  # the last part whose output is stored
Keys = Sequence[tuple[int, int]]  # the epoch and the image of each sample
IMAGES_AT_ONCE = 4


@dataclass
class StoredBatch(Batch):
    """Maps take the place of the pixels: `images` keeps its height and width, but has no channels."""

    maps: list[Tensor] = field(default_factory=list)
    cut: Cut = "body"

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        tensors = {name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors, maps=[change(level) for level in self.maps])  # type: ignore[arg-type]

    def padded(self, extent: Extent) -> Self:
        batch, (height, width, *_) = super().padded(extent), self.extent
        down, right = batch.extent.height - height, batch.extent.width - width
        margins = ((0, right * level.shape[3] // width, 0, down * level.shape[2] // height) for level in self.maps)
        return replace(batch, maps=list(map(nn.functional.pad, self.maps, margins)))


def stored_inputs(detector: Detector, batch: Batch) -> dict[str, Any]:
    """Keywords for the detector's `measure` and `predict`, which then skip what the batch has stored."""
    if not isinstance(batch, StoredBatch):
        return {}
    neck = detector.backbone.neck if batch.cut == "body" else None
    features = {"features": batch.maps if neck is None else neck(batch.maps)}
    return features | ({"proposals": RoIs(batch.proposals, batch.proposals_valid)} if batch.cut == "rpn" else {})  # type: ignore[arg-type]


def frozen_cut(detector: Detector, frozen: Sequence[str]) -> Cut | None:
    """How far the detector stays as it is in training. `frozen` is `model.frozen`."""
    backbone = detector.backbone
    if detector.warps:
        return None
    if "backbone" in frozen:
        return "rpn" if "rpn" in frozen and detector.rpn is not None else "backbone"
    is_fixed = not any(weight.requires_grad for weight in backbone.body.parameters())
    is_fixed &= not any(map(_differs_in_training, backbone.body.modules()))
    return "body" if is_fixed and type(backbone).forward is Backbone.forward else None


def is_repeatable(dataset: DetectionDataset) -> bool:
    """Whether each sample is one of a few: its image at the test size, or a flip of that."""
    if dataset.augmentation is None:
        return True
    unflipped = replace(dataset.augmentation, horizontal_flip=0, vertical_flip=0)
    return unflipped == Augmentation(horizontal_flip=0) and not dataset.size.train_short_sides


class StoredFeatures:
    """`features[keys]` is that batch of a repeatable `dataset`, with a detector's outputs up to `cut`."""

    def __init__(self, dataset: DetectionDataset, cut: Cut) -> None:
        self.dataset, self.cut = dataset, cut
        augmentation = dataset.augmentation or Augmentation(horizontal_flip=0)
        chances = augmentation.horizontal_flip, augmentation.vertical_flip
        self.flips = list(product(*([flip for flip in (False, True) if chance != 1 - flip] for chance in chances)))
        self.file: FeatureFile | None = None

    @tf32(False)  # they may be scored
    def fill(self, detector: Detector, key_of: Callable[[Cut, Any], str], for_training: bool) -> bool:
        """Open or compute the file, and return whether there is one. `key_of` names the data and a cut of the model."""
        key = key_of(self.cut, (self.flips, for_training and self.cut == "rpn"))
        if file := open_features(key):
            self.file = file
            return True
        body = StoredFeatures(self.dataset, "body")
        body.file = open_features(key_of("body", (self.flips, False)))  # from training the trunk, perhaps
        plan = evaluation_batches(self.dataset.annotations, self.dataset.size, IMAGES_AT_ONCE)

        def entries(flips: int, indices: list[int]) -> list[tuple[int, Entry]]:
            batch = (
                body.assemble([self._number(flips, i) for i in indices]) if body.file else self._read(flips, indices)
            )
            computed = self._compute(detector, batch.to(detector.device), for_training)
            return [(self._number(flips, index), entry) for index, entry in zip(indices, computed, strict=True)]

        def all_entries() -> Iterator[tuple[int, Entry]]:
            print(f"Storing the frozen features of {len(self.dataset):,} images ({size / 1e9:.2f} GB)", flush=True)
            for work in tqdm(list(product(range(len(self.flips)), plan)), unit="batch", leave=False, disable=None):
                yield from entries(*work)

        trial = [entry for indices in plan[:: 1 + len(plan) // 4] for _, entry in entries(0, indices[:1])]
        size = int(4 * np.mean([sum(array.size for array in entry) for entry in trial]))
        size *= len(self.dataset) * len(self.flips)
        self.file = store_features(key, size, all_entries)
        if self.file is None:
            advice = f"which exceeds the free disk or {LIMIT_VARIABLE}, so they are computed in every epoch"
            print(f"The frozen features would take {size / 1e9:.1f} GB, {advice}.", file=sys.stderr)
        return self.file is not None

    def __getitem__(self, keys: Keys) -> StoredBatch:
        draws = [self.dataset.seed_and_flips(*key) for key in keys]
        numbers = [self._number(self.flips.index(flips), key[1]) for key, (_, flips) in zip(keys, draws, strict=True)]
        return replace(self.assemble(numbers), seeds=torch.tensor([seed for seed, _ in draws]))

    def assemble(self, numbers: Sequence[int]) -> StoredBatch:
        assert self.file is not None
        facts, objects, proposals, *maps = zip(*(self.file[number] for number in numbers), strict=True)
        sizes, indices = torch.from_numpy(np.concatenate(facts)[:, 0]).long(), torch.tensor(numbers) % len(self.dataset)
        rows, stored = _padded(objects, ROW_MULTIPLE)[:, :, 0], _padded(proposals, 1)[:, :, 0]
        filler, valid = torch.tensor(PADDING_BOX), stored[..., 4] > 0
        has_proposals = self.cut == "rpn" or self.dataset.proposals is not None
        return StoredBatch(
            images=torch.empty(
                len(numbers), 0, *(round_up(side, SIZE_MULTIPLE) for side in sizes[:, :2].amax(0).tolist())
            ),
            sizes=sizes[:, :2],
            original_sizes=sizes[:, 2:],
            boxes=rows[..., :4].where(rows[..., 4:5] > 0, filler),
            labels=rows[..., 4].long(),
            ignored=rows[..., 5] > 0,
            angles=torch.zeros(len(numbers)),
            seeds=torch.zeros_like(indices),
            indices=indices,
            proposals=stored[..., :4].where(valid[..., None], filler) if has_proposals else None,
            proposals_valid=valid if has_proposals else None,
            maps=[_padded(level, 1).permute(0, 3, 1, 2) for level in maps],
            cut=self.cut,
        )

    def _number(self, flips: int, index: int) -> int:
        return flips * len(self.dataset) + index

    def _read(self, flips: int, indices: list[int]) -> Batch:
        own, (horizontally, vertically) = self.dataset, self.flips[flips]
        flipped = Augmentation(horizontal_flip=float(horizontally), vertical_flip=float(vertically))
        dataset = DetectionDataset(own.annotations, own.size, flipped, 0, own.proposals)
        return collate([dataset[0, index] for index in indices])

    @torch.no_grad()
    def _compute(self, detector: Detector, batch: Batch, for_training: bool) -> Iterator[Entry]:
        """For each image: its sizes, objects and proposals, and then its maps."""
        if self.cut == "body":
            maps = detector.backbone.body_maps(detector.backbone.normalize(batch.images, batch.sizes))
        else:
            maps = stored_inputs(detector, batch).get("features") or detector.features(batch)
        proposals = torch.zeros(len(batch.sizes), 0, 5)
        if self.cut == "rpn" or batch.proposals is not None:
            boxes, valid = detector.proposals(maps, batch, for_training)
            proposals = torch.cat([boxes, valid[..., None]], dim=-1)
        objects = torch.cat([batch.boxes, batch.labels[..., None], batch.ignored[..., None]], dim=-1)
        for image, sizes in enumerate(torch.cat([batch.sizes, batch.original_sizes], dim=1)):
            leading = sizes[None], objects[image][batch.labels[image] > 0], proposals[image]
            tensors = *(rows[:, None] for rows in leading), *(level[image].permute(1, 2, 0) for level in maps)
            yield [tensor.float().cpu().numpy() for tensor in tensors]


def _padded(arrays: Sequence[np.ndarray], multiple: int) -> Tensor:
    """Stacked, with zeros after the ends of the first two axes."""
    rows, columns, depth = np.max([array.shape for array in arrays], axis=0).tolist()
    stacked = torch.empty(len(arrays), round_up(max(rows, 1), multiple), columns, depth)
    for target, array in zip(stacked.numpy(), arrays, strict=True):
        height, width, _ = array.shape
        target[:height, :width], target[height:], target[:height, width:] = array, 0, 0
    return stacked


def _differs_in_training(layer: nn.Module) -> bool:
    """Live batch norm, dropout and drop path."""
    chance = getattr(layer, "p", 0) if isinstance(layer, nn.Dropout) else getattr(layer, "drop_prob", 0)
    return isinstance(layer, nn.modules.batchnorm._BatchNorm) or bool(chance)
