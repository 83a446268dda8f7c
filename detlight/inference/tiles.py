"""Detecting in a large image tile by tile, so that each object comes out whole and once.

A grid of overlapping tiles comes first. A box that reaches a tile's inner edge is only a piece of an object, so it is
not reported. Instead, the detector looks again in a window around it, which grows until the object fits.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detlight.geometry import box_centers, box_sizes, paired_iou

# Shares of a window's side:
OVERLAP = 1 / 3  # of neighbouring tiles, at least
EDGE = 0.03  # a box this close to an inner edge is cut
RIM = 0.15  # a box whose centre is this close to an inner edge is left to the neighbour
STEP = 0.25  # windows lie on a lattice, so that pieces near each other share one
ROOM = 0.1  # around a piece in its window, or else the window grows

GROWTH = 1.5
LEAST_PIECE_SCORE = 0.1  # that is worth a window
DUPLICATE_IOU = 0.5

Found = dict[str, Tensor]  # one image's boxes, scores, labels and any sigmas
Detect = Callable[[Iterable[NDArray[np.uint8]]], Iterator[Found]]


class Window(NamedTuple):
    left: int
    top: int
    side: int  # it ends earlier where the image does

    @property
    def box(self) -> Tensor:
        return torch.tensor([self.left, self.top, self.left + self.side, self.top + self.side]).float()


def detect_in_tiles(detect: Detect, pixels: NDArray[np.uint8], tile: int) -> Found:
    """`detect` reads the crops as it needs them, so memory holds only a few of them at a time."""
    size = torch.tensor(pixels.shape[1::-1])
    windows = [Window(left, top, tile) for top, left in product(*(_starts(side, tile) for side in pixels.shape[:2]))]
    seen: dict[Window, Found] = {}
    while windows:
        crops = (pixels[top : top + side, left : left + side] for left, top, side in windows)
        is_grid, wanted = not seen, list[Window]()
        for window, found in zip(windows, detect(crops), strict=True):
            boxes = found["boxes"] = found["boxes"] + window.box[:2].tile(2)
            is_own = _clearance(box_centers(boxes).tile(2), window, size) >= RIM * window.side
            if not is_grid:  # a smaller object was whole in the grid, or in a smaller window
                is_own &= box_sizes(boxes).amax(-1) >= 2 * (RIM - EDGE) * window.side
            is_cut = _clearance(boxes, window, size) < EDGE * window.side
            seen[window] = {name: rows[is_own & ~is_cut] for name, rows in found.items()}
            pieces = boxes[is_own & is_cut & (found["scores"] >= LEAST_PIECE_SCORE)]
            wanted += [_window_around(piece, window.side, size) for piece in pieces]
        windows = [window for window in dict.fromkeys(wanted) if window not in seen]
    return _without_duplicates(seen)


def _starts(length: int, tile: int) -> list[int]:
    room = max(0, length - tile)
    return np.linspace(0, room, 1 + math.ceil(room / (tile * (1 - OVERLAP)))).round().astype(int).tolist()


def _clearance(boxes: Tensor, window: Window, size: Tensor) -> Tensor:
    """How far each box lies inside the nearest edge of the window that is not an edge of the image."""
    is_inner = torch.cat([window.box[:2] > 0, window.box[2:] < size])
    return ((boxes - window.box) * torch.tensor([1, 1, -1, -1])).where(is_inner, torch.inf).amin(-1)


def _window_around(piece: Tensor, side: int, size: Tensor) -> Window:
    corner = ((box_centers(piece) - side / 2) / (STEP * side)).round() * (STEP * side)
    left, top = corner.minimum(size - side).clamp(min=0).int().tolist()
    if _clearance(piece, window := Window(left, top, side), size) >= ROOM * side:
        return window
    return _window_around(piece, min(round(GROWTH * side), int(size.max())), size)


def _without_duplicates(seen: dict[Window, Found]) -> Found:
    """The boxes of one window have been through the model's own NMS, so only other windows' boxes suppress them."""
    joined = {name: torch.cat([found[name] for found in seen.values()]) for name in next(iter(seen.values()))}
    sources = torch.repeat_interleave(torch.tensor([len(found["scores"]) for found in seen.values()]))
    order = joined["scores"].argsort(descending=True, stable=True)
    boxes, labels, sources = joined["boxes"][order], joined["labels"][order], sources[order]
    ranks, keep = torch.arange(len(order)), torch.ones(len(order), dtype=torch.bool)
    for number, window in enumerate(seen):
        own = ranks[sources == number, None]
        others = ranks[(sources != number) & (paired_iou(boxes, window.box) > 0)]
        is_better = (others < own) & (labels[others] == labels[own])
        keep[own[:, 0]] = ~(is_better & (paired_iou(boxes[own], boxes[others]) > DUPLICATE_IOU)).any(-1)
    return {name: rows[order[keep]] for name, rows in joined.items()}
