"""Running a detector over a data set, in the batches that validation uses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.utils.data import DataLoader

from detlight.annotations import Annotations, DetectionTable
from detlight.data.batches import evaluation_batches
from detlight.data.dataset import DetectionDataset, collate
from detlight.data.images import load_image
from detlight.data.proposals import Proposals, cached_selective_search
from detlight.data.sources import read_data
from detlight.data.splits import Data, Division, listed
from detlight.errors import UserError
from detlight.geometry import frames
from detlight.inference.predictor import Predictor
from detlight.models.checkpoints import read_checkpoint
from detlight.precision import tf32
from detlight.structures import Batch, Detections

GPU_BATCH_SIZE, GPU_WORKERS = 4, 4  # on a CPU, neither is much faster

T = TypeVar("T")


def validation_data(stored: Mapping[str, Any]) -> tuple[Data, str | None]:
    """What a checkpoint's run was validated on, and the folder of its images if the run names one."""
    data = stored.get("config", {}).get("data", {})
    return data.get("val") or [], data.get("val_images") or data.get("images")


def read_validation(checkpoint: str | Path, images: str | None = None) -> Annotations:
    """The images that a checkpoint's run was validated on, with the labels that they have now."""
    sources, own_images = validation_data(stored := read_checkpoint(checkpoint))
    if not sources:
        raise UserError(f"{checkpoint} names no validation data; give --truth DATA")
    if (split := stored["detlight"].get("split")) is None:
        return read_data(sources, images or own_images)
    # Dividing the data again after any edit would put training images among them.
    whole = read_data([Division.parse(source)[1] for source in listed(sources)], images or own_images, split="train")
    if missing := sorted(set(split["val"]).difference(whole.files.tolist())):
        raise UserError(f"the run held out {missing[0]}, which its data no longer has; give --truth DATA")
    return whole.keep_images(np.isin(whole.files, split["val"]))


def detect_data_set(predictor: Predictor, annotations: Annotations) -> DetectionTable:
    """`annotations` must list the predictor's classes, as `align_classes` makes them."""
    predictor.raise_caps(annotations)
    predictor.warn_if_shrunk(annotations.sizes.tolist())
    if predictor.options.tile or predictor.options.tta:
        return _detect_in_originals(predictor, replace(annotations, pixel_range=predictor.pixel_range))
    needs_proposals = predictor.detector.rpn is None
    proposals = cached_selective_search(annotations, predictor.required_search()) if needs_proposals else None
    batches = _batches(predictor, annotations, proposals, "Detecting")
    return join_tables([to_table(predictor.predict(batch), batch.indices) for batch in batches])


@tf32(False)
def propose_data_set(predictor: Predictor, annotations: Annotations) -> Proposals:
    """The RPN's proposals for each image, best first, in original pixels."""
    if predictor.detector.rpn is None:
        raise UserError("this checkpoint has no RPN to propose with")
    found = {}
    for batch in _batches(predictor, annotations, None, "Proposing"):
        boxes, valid = predictor.detector.propose(batch)
        boxes = boxes * frames(batch.original_sizes) / frames(batch.sizes)
        for index, rows, kept in zip(batch.indices.tolist(), boxes, valid, strict=True):
            found[index] = rows[kept].cpu().numpy()
    return Proposals.from_arrays([found[index] for index in range(len(annotations))])


def to_table(detections: Detections, indices: Tensor) -> DetectionTable:
    """The valid rows, copied, for the images that have `indices` in their data set."""
    found = detections.to("cpu")
    valid = found.valid
    return DetectionTable(
        image_indices=indices.cpu()[:, None].expand_as(valid)[valid].numpy(),
        class_indices=(found.labels[valid] - 1).int().numpy(),
        boxes=found.boxes[valid].double().numpy(),
        scores=found.scores[valid].double().numpy(),
        sigmas=None if found.sigmas is None else found.sigmas[valid].double().numpy(),
    )


def join_tables(tables: Sequence[DetectionTable]) -> DetectionTable:
    """In the order of the images, however they were batched."""
    if not tables:
        return DetectionTable(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros((0, 4)), np.zeros(0))
    order = np.argsort(np.concatenate([table.image_indices for table in tables]), kind="stable")
    names = [field.name for field in fields(DetectionTable) if getattr(tables[0], field.name) is not None]
    return DetectionTable(**{name: np.concatenate([getattr(t, name) for t in tables])[order] for name in names})


def _detect_in_originals(predictor: Predictor, annotations: Annotations) -> DetectionTable:
    """Tiles and augmented views are made from the images at their own size."""
    images = (load_image(annotations, index) for index in _tracked(range(len(annotations)), "Detecting"))
    tables = []
    for index, found in enumerate(predictor.stream(images)):
        detections = Detections(found.boxes, found.scores, found.labels, found.sigmas).map(lambda rows: rows[None])
        tables.append(to_table(detections, torch.tensor([index])))
    return join_tables(tables)


def _batches(predictor: Predictor, annotations: Annotations, proposals: Proposals | None, task: str) -> Iterator[Batch]:
    on_gpu = predictor.device.type == "cuda"
    plan = evaluation_batches(annotations, predictor.size, GPU_BATCH_SIZE if on_gpu else 1)
    loader: DataLoader = DataLoader(
        DetectionDataset(replace(annotations, pixel_range=predictor.pixel_range), predictor.size, proposals=proposals),
        batch_sampler=[[(0, index) for index in indices] for indices in plan],
        collate_fn=collate,
        num_workers=GPU_WORKERS if on_gpu else 0,
    )
    for batch in _tracked(loader, task):
        yield batch.to(predictor.device)


def _tracked(items: Iterable[T], task: str) -> Iterable[T]:
    console = Console(stderr=True)
    return track(items, task, console=console, transient=True, disable=not console.is_terminal)
