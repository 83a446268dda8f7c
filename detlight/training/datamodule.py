"""The LightningDataModule: the training and validation data, and each rank's share of them."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from detlight.annotations import Annotations
from detlight.config.build import build
from detlight.config.classes import Choice
from detlight.data.batches import evaluation_batches, training_batches
from detlight.data.dataset import DetectionDataset, collate
from detlight.data.extents import CoarsePadding, extents_vary
from detlight.data.proposals import Proposals, cached_selective_search
from detlight.data.selective_search import SelectiveSearch
from detlight.data.settings import Augmentation, ImageSize
from detlight.data.trainable import read_training_data
from detlight.digests import digest
from detlight.errors import UserError
from detlight.inference.datasets import propose_data_set
from detlight.inference.predictor import load
from detlight.runs import contents
from detlight.runs.signals import shield_worker
from detlight.structures import Batch
from detlight.training import ranks

MOST_WORKERS = 8
# These have no part in which images and annotations are read.
LOADER_KEYS = (
    *("batch_size", "max_images_per_device", "val_batch_size", "num_workers"),
    *("size", "proposals", "val_proposals"),
)
Keys = list[tuple[int, int]]  # the epoch and the image of each sample in a batch


class DetectionData(LightningDataModule):
    """The `data` section of a config.

    Args:
        train: Annotations, or a list of them for their union.
        val: What the detector is scored on. Without it, nothing is.
        images: The images' folder, if the layout does not tell.
        val_images: The same for `val`; by default `images`.
        batch_size: Images in one optimiser step, over all devices.
        max_images_per_device: Above this, gradients are accumulated. `auto` takes what fits the GPU's memory.
        val_batch_size: On each device.
        num_workers: Loader processes for each device; null for none on a CPU and up to 8 on a GPU. It changes no batch.
        augmentation: Null leaves only the resizing.
        proposals: For a detector without an RPN: `selective_search` or its settings, a stage's name, a `.ckpt` file,
            or a file that `propose` stored.
        val_proposals: The same for `val`; by default `proposals`.
    """

    keeps_arguments = True
    train: Annotations
    val: Annotations | None

    def __init__(
        self,
        train: str | list[str],
        val: str | list[str] | None = None,
        images: str | None = None,
        val_images: str | None = None,
        batch_size: int = 16,
        max_images_per_device: int | None = None,
        val_batch_size: int = 4,
        num_workers: int | None = None,
        size: Choice[ImageSize] = ImageSize,
        augmentation: Choice[Augmentation] | None = Augmentation,
        proposals: Choice[SelectiveSearch] | str | None = None,
        val_proposals: str | None = None,
    ) -> None:
        super().__init__()
        counts = {"batch_size": batch_size, "val_batch_size": val_batch_size}
        for key, value in (counts | {"max_images_per_device": max_images_per_device}).items():
            if value is not None and value < 1:
                raise UserError(f"data.{key} must be at least 1, not {value}")
        if num_workers is not None and num_workers < 0:
            raise UserError(f"data.num_workers must not be negative, not {num_workers}")
        self.train_source, self.val_source = (train, images), (val, val_images or images)
        self.batch_size, self.val_batch_size = batch_size, val_batch_size
        self.max_images_per_device, self.num_workers = max_images_per_device or batch_size, num_workers
        self.size = build(ImageSize, size, "data.size")
        unchanged = {"horizontal_flip": 0}
        self.augmentation = build(
            Augmentation, unchanged if augmentation is None else augmentation, "data.augmentation"
        )
        search = {} if proposals == "selective_search" else proposals
        is_search = not isinstance(search, str | None)
        self.search = build(SelectiveSearch, search or {}, "data.proposals") if is_search else None
        self.proposal_sources = self.search or search, val_proposals or self.search or search
        self.proposals: list[Proposals | None] = []  # for training and for validation, once they are set up
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))  # which `seed_everything` sets
        self.storing_seconds = 0.0  # spent on storing frozen features
        self.passes = 1  # into which a step is split
        self._stored: dict[tuple[bool, bool], Any] = {}
        self._position: tuple[Callable[[], int], int] | None = None

    def read(self) -> tuple[Annotations, Annotations | None]:
        """The training and validation annotations. A subclass may get them in its own way."""
        (train, images), (val, val_images) = self.train_source, self.val_source
        return read_training_data(train, val, images, val_images, self.augmentation)

    def setup(self, stage: str | None = None) -> None:
        if not hasattr(self, "train"):
            self.train, self.val = self.read()
        if self._position is None:  # under a plain Trainer, the next call may come with another model
            self._stored = {}
        pairs = zip(self.proposal_sources, (self.train, self.val), strict=True)
        self.proposals = self.proposals or [self._find_proposals(*pair) for pair in pairs]

    @property
    def classes(self) -> tuple[str, ...]:
        self.setup()
        return self.train.classes

    @property
    def steps_per_epoch(self) -> int:
        return self._position[1] if self._position else math.ceil(len(self.train) / self.batch_size)

    @cached_property
    def extents_vary(self) -> bool:
        return extents_vary(self.training_set(self.train, self.proposals[0]))

    def passes_needed(self, devices: int, at_least: int = 1) -> int:
        """The fewest equal parts of a batch that fit the devices and leave none of them idle."""
        for parts in range(at_least, self.batch_size // devices + 1):
            share = math.ceil(self.batch_size / parts / devices)
            if self.batch_size % parts == 0 and share <= self.max_images_per_device:
                return parts
        raise UserError(
            f"data.batch_size {self.batch_size} is the total of a step, and cannot be split into {at_least} or more"
            f" equal parts that give each of {devices} devices from 1 to {self.max_images_per_device} images"
        )

    def follow(self, step: Callable[[], int], steps_per_epoch: int, passes: int) -> None:
        """Take the position from a count of finished steps instead of Lightning's epoch, to resume within an epoch."""
        self._position, self.passes = (step, steps_per_epoch), passes

    def limit_validation(self, limit: float) -> None:
        """Shorten the data set itself to a number of batches or to a share, so that every rank sees the same one."""
        if self.val is not None:
            count = limit * self.val_batch_size if isinstance(limit, int) else math.ceil(limit * len(self.val))
            self.val = self.val.first_images(count)

    def training_set(self, annotations: Annotations, proposals: Proposals | None = None) -> DetectionDataset:
        lengths = (self.trainer.max_epochs or 0, self.trainer.max_steps / self.steps_per_epoch) if self.trainer else ()
        epochs = min((length for length in lengths if length > 0), default=math.inf)
        return DetectionDataset(annotations, self.size, self.augmentation, self.seed, proposals, epochs)

    def train_dataloader(self) -> DataLoader:
        def rest_of_epoch() -> Iterator[Keys]:
            epoch, done = self.trainer.current_epoch if self.trainer else 0, 0
            if self._position:
                epoch, done = divmod(self._position[0](), self.steps_per_epoch)
            for batch in training_batches(self.train, self.batch_size, self.seed, epoch)[done : self.steps_per_epoch]:
                for part in np.split(batch, self.passes):
                    yield [(epoch, index) for index in part[ranks.rank() :: ranks.count()].tolist()]

        self.passes_needed(ranks.count())
        dataset = self.training_set(self.train, self.proposals[0])
        return self._loader(dataset, _Share(rest_of_epoch, self.steps_per_epoch * self.passes), for_training=True)

    def unaugmented_dataloader(self) -> DataLoader:
        """Every training image once, as at test time."""
        batches = evaluation_batches(self.train, self.size, self.val_batch_size)
        return self._loader(
            DetectionDataset(self.train, self.size, None, self.seed, self.proposals[0]), _fixed(batches)
        )

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        if self.val is None:
            return []
        batches = evaluation_batches(self.val, self.size, self.val_batch_size)
        # A rank without any still needs a batch, or Lightning skips its hooks. A repeated batch counts once.
        share = batches[ranks.rank() :: ranks.count()] or batches[:1]
        return self._loader(DetectionDataset(self.val, self.size, None, 0, self.proposals[1]), _fixed(share))

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch.to(device, non_blocking=True)

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _loader(self, dataset: DetectionDataset, share: "_Share", for_training: bool = False) -> DataLoader:
        module = self.trainer and self.trainer.lightning_module
        store = getattr(module, "stored_features", None)
        if store and (key := (dataset.annotations is self.train, for_training)) not in self._stored:
            start = time.monotonic()
            self._stored[key] = ranks.together(lambda: store(dataset, for_training))
            self.storing_seconds += time.monotonic() - start if self._stored[key] else 0
        on_gpu, workers = self._device.type == "cuda", self.num_workers
        if workers is None:  # on a CPU, the model needs every core
            workers = min(MOST_WORKERS, ranks.own_cores(self.trainer.num_devices)) if self.trainer and on_gpu else 0
        needs_few_shapes = for_training and getattr(module, "uses_cuda_graphs", False)
        return DataLoader(
            (store and self._stored[key]) or _Batches(dataset),
            sampler=share,
            batch_size=None,
            collate_fn=CoarsePadding(dataset) if needs_few_shapes else _as_it_is,
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=shield_worker,
            pin_memory=on_gpu,
        )

    def _find_proposals(self, source: Any, annotations: Annotations | None) -> Proposals | None:
        """The first rank computes what is missing. An RPN's proposals are kept in the run's folder."""
        if source is None or annotations is None:
            return None
        if isinstance(source, SelectiveSearch):
            return ranks.on_first(lambda: cached_selective_search(annotations, source))

        def stored() -> Path:
            if Path(source).suffix != ".ckpt":
                return Path(source)
            name = digest([contents.file_digest(source), contents.images_digest(annotations)])
            file = Path(self.trainer.default_root_dir if self.trainer else ".", "proposals", f"{name}.npz")
            if not file.exists():
                propose_data_set(load(source, self._device, trust_code=True), annotations).save(file, annotations)
            return file

        return ranks.on_first(lambda: Proposals.load(stored(), annotations))


class _Batches(Dataset):
    def __init__(self, samples: DetectionDataset) -> None:
        self.samples = samples

    def __getitem__(self, keys: Keys) -> Batch:
        return collate([self.samples[key] for key in keys])


def _as_it_is(batch: Any) -> Batch:
    return batch


class _Share(DistributedSampler):
    """This rank's batches. Its base class tells Lightning that they are shared out already."""

    def __init__(self, batches: Callable[[], Iterator[Keys]], length: int) -> None:
        self.batches, self.length = batches, length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Keys]:
        return self.batches()


def _fixed(batches: Sequence[Sequence[int]]) -> _Share:
    return _Share(lambda: ([(0, int(index)) for index in batch] for batch in batches), len(batches))
