"""Many labelled pictures on one sheet, so that a person can see what the detector will be shown."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detlight.data.images import read_image, resize_image
from detlight.errors import UserError
from detlight.reports.drawing import draw_boxes

TILE, GAP, COLUMNS = 400, 6, 4  # pixels, pixels, tiles
PAPER = 235


class Picture(NamedTuple):
    image: np.ndarray  # uint8 [H, W, 3]
    boxes: np.ndarray  # [N, 4]
    names: Sequence[str]


def contact_sheet(pictures: Sequence[Picture]) -> np.ndarray:
    tiles = [_tile(picture) for picture in pictures]
    height, width = (max(tile.shape[axis] for tile in tiles) + GAP for axis in (0, 1))
    rows, columns = math.ceil(len(tiles) / COLUMNS), min(len(tiles), COLUMNS)
    sheet = np.full((rows * height + GAP, columns * width + GAP, 3), PAPER, np.uint8)
    for place, tile in enumerate(tiles):
        top, left = GAP + place // COLUMNS * height, GAP + place % COLUMNS * width
        sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return sheet


def is_contact_sheet(path: Path) -> bool:
    """Known by its frame of blank paper."""
    try:
        pixels = read_image(path)
    except UserError:
        return False
    frame = pixels[:GAP], pixels[-GAP:], pixels[:, :GAP], pixels[:, -GAP:]
    return all((side == PAPER).all() for side in frame)


def _tile(picture: Picture) -> np.ndarray:
    """Drawn after scaling, so that lines stay sharp."""
    image = resize_image(picture.image, TILE, TILE)
    scale = np.divide(image.shape[1::-1], picture.image.shape[1::-1])
    return draw_boxes(image, picture.boxes * np.tile(scale, 2), picture.names)
