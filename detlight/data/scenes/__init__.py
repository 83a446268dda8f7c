"""A seeded generator of scenes worth detecting: textured figures at any angle on clutter, some partly hidden.

Every figure has its exact outline and its full box, hidden parts included. A scene depends only on its seed, its
number and its size, so nothing is stored: `scenes:count=400,seed=0,size=192` is the whole data set.
"""

import re
from dataclasses import dataclass
from functools import lru_cache, partial

import cv2
import numpy as np
from numpy.random import Generator

from detlight.annotations import Annotations, Outlines, offsets_of
from detlight.data.scenes.figures import KINDS, PEBBLE, Kind
from detlight.errors import UserError, did_you_mean

OPTIONS = {"count": (400, 1, 1_000_000), "seed": (0, 0, 2**63), "size": (192, 32, 4096)}  # default, lowest, highest
FIGURES = (2, 5)  # tried in a scene
SIDES = (0.2, 0.42)  # the longer side of a figure's box, as a share of the scene's
MIN_VISIBLE = 0.6  # of a figure's area
MAX_SHARED = 0.4  # of a figure's box with another's
PEBBLE_CHANCE = 0.4  # that one lies on a figure's tip
GRID = 96  # cells a side on which visibility is judged
FINENESS = 4  # samples a pixel and axis for smooth edges
REMEMBERED_SCENES, REMEMBERED_SIZE = 2560, 192  # at most 283 MB, so that a CPU spends later epochs on the detector


@dataclass(frozen=True)
class Figure:
    kind: Kind
    outline: np.ndarray  # [K, 2] in shares of the scene's side
    frame: np.ndarray  # [2, 3] from the scene to the figure's own frame, in which its pattern lies

    @property
    def box(self) -> np.ndarray:
        return np.concatenate([self.outline.min(axis=0), self.outline.max(axis=0)])


def is_generated(name: str) -> bool:
    return name == "scenes" or name.startswith("scenes:")


def read_scenes(source: str) -> Annotations:
    count, seed, size = _options(source)
    layouts = [_objects(seed, index) for index in range(count)]
    figures = [figure for layout in layouts for figure in layout]
    outlines = Outlines.from_lists([figure.outline * size] for figure in figures)
    return Annotations(
        classes=tuple(kind.name for kind in KINDS),
        category_ids=tuple(range(1, len(KINDS) + 1)),
        image_ids=np.arange(count),
        files=np.array([f"scenes:seed={seed},size={size}/{index}" for index in range(count)]),
        sizes=np.full((count, 2), size, np.int32),
        offsets=offsets_of([len(layout) for layout in layouts]),
        boxes=np.array([figure.box for figure in figures]) * size,
        class_indices=np.array([KINDS.index(figure.kind) for figure in figures], np.int32),
        areas=np.array([cv2.contourArea(figure.outline.astype(np.float32)) for figure in figures]) * size**2,
        crowd=np.zeros(len(figures), bool),
        difficult=np.zeros(len(figures), bool),
        read_outlines=partial(Outlines, **vars(outlines)),
    )


def hidden_margins(annotations: Annotations) -> np.ndarray:
    """[N, 4] pixels by which each object's visible part falls short of x1, y1, x2 and y2; 0 for a visible edge."""
    margins = []
    for file in annotations.files.tolist():
        seed, size, index = _parse_name(file)
        figures = _layout(seed, index)
        covered = np.zeros((size * FINENESS,) * 2, bool)
        scene = []
        for figure in reversed(figures):
            mask = _mask(figure.outline * len(covered), covered.shape) > 0
            if figure.kind is not PEBBLE:
                scene.append(abs(_extent(mask & ~covered) - _extent(mask)) / FINENESS)
            covered |= mask
        margins += reversed(scene)
    return np.array(margins)


def render_named(file: str) -> np.ndarray:
    seed, size, index = _parse_name(file)
    return _remembered(seed, size, index).copy() if size <= REMEMBERED_SIZE else _render(seed, size, index)


def _render(seed: int, size: int, index: int) -> np.ndarray:
    random = np.random.default_rng([seed, index, 1])
    image = _clutter(random, size)
    for figure in _layout(seed, index):
        _paint(image, figure, random)
    return image


_remembered = lru_cache(REMEMBERED_SCENES)(_render)


def _options(source: str) -> tuple[int, int, int]:
    values = {key: default for key, (default, _, _) in OPTIONS.items()}
    for option in filter(None, source.partition(":")[2].replace(" ", "").split(",")):
        key, _, value = option.partition("=")
        if key not in OPTIONS:
            raise UserError(f"{source}: scenes take {', '.join(OPTIONS)}, not {key!r}.{did_you_mean(key, OPTIONS)}")
        _, lowest, highest = OPTIONS[key]
        if not re.fullmatch(r"[0-9]{1,20}", value) or not lowest <= int(value) <= highest:
            raise UserError(f"{source}: {key} must be a whole number from {lowest} to {highest}")
        values[key] = int(value)
    return values["count"], values["seed"], values["size"]


def _parse_name(file: str) -> tuple[int, int, int]:
    if not (match := re.fullmatch(r"scenes:seed=(\d+),size=(\d+)/(\d+)", file)):
        raise UserError(f"{file}: not a generated scene")
    return int(match[1]), int(match[2]), int(match[3])


def _objects(seed: int, index: int) -> list[Figure]:
    return [figure for figure in _layout(seed, index) if figure.kind is not PEBBLE]


def _layout(seed: int, index: int) -> list[Figure]:
    """Back to front. A figure that would hide too much of an earlier one is left out."""
    random = np.random.default_rng([seed, index, 0])
    figures: list[Figure] = []
    owners = np.zeros((GRID, GRID), np.uint8)  # 1 + the figure on top
    needed: list[float] = []

    def lay(figure: Figure) -> bool:
        nonlocal owners
        mask = _mask(figure.outline * GRID, owners.shape)
        after = np.maximum(owners, mask & (len(figures) + 1))
        visible = np.bincount(after.ravel(), minlength=len(figures) + 2)[1:]
        if (visible[:-1] < needed).any():
            return False
        owners = after
        figures.append(figure)
        needed.append(0 if figure.kind is PEBBLE else MIN_VISIBLE * visible[-1])
        return True

    for _ in range(random.integers(FIGURES[0], FIGURES[1] + 1)):
        kind = KINDS[random.integers(len(KINDS))]
        for _attempt in range(3):
            figure = _place(kind, random.uniform(*SIDES), None, random)
            if all(_shared(figure.box, other.box) <= MAX_SHARED for other in figures) and lay(figure):
                break
    for figure in list(figures):
        if random.random() < PEBBLE_CHANCE:
            tip = figure.outline[(figure.outline[:, random.integers(2)] * random.choice([-1, 1])).argmax()]
            inward = (figure.outline.mean(axis=0) - tip) * random.uniform(-0.1, 0.25)
            lay(_place(PEBBLE, random.uniform(0.12, 0.2), tip + inward, random))
    return figures


def _place(kind: Kind, side: float, center: np.ndarray | None, random: Generator) -> Figure:
    """Stretched and rotated at random; without a `center`, anywhere wholly inside the scene."""
    turn = cv2.getRotationMatrix2D((0, 0), random.uniform(0, 360), 1)[:, :2] * [1, random.uniform(0.8, 1.1)]
    outline = kind.outline(random) @ turn.T
    low, high = outline.min(axis=0), outline.max(axis=0)
    scale = side / (high - low).max()
    if center is None:
        center = random.uniform(0.01 - low * scale, 0.99 - high * scale)
    return Figure(kind, outline * scale + center, cv2.invertAffineTransform(np.column_stack([turn * scale, center])))


def _shared(a: np.ndarray, b: np.ndarray) -> float:
    """The share of the smaller box that the other covers."""
    width, height = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0)
    return width * height / min((a[2] - a[0]) * (a[3] - a[1]), (b[2] - b[0]) * (b[3] - b[1]))


def _mask(outline: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    sixteenths = np.rint((outline - 0.5) * 16).astype(np.int32)
    return cv2.fillPoly(np.zeros(shape, np.uint8), [sixteenths], (255,), shift=4)


def _extent(mask: np.ndarray) -> np.ndarray:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return np.array([x, y, x + width, y + height])


def _clutter(random: Generator, size: int) -> np.ndarray:
    """A dark ground strewn with twigs, rings and specks, some in the figures' hues."""
    ground = random.uniform(40, 75) + random.uniform(-8, 8, 3) + random.uniform(-14, 14, (4, 4, 1))
    image = cv2.resize(ground.astype(np.uint8), (size, size), interpolation=cv2.INTER_CUBIC)
    places = (random.random((36, 2)) * size).astype(int)
    ends = places + (random.uniform(-0.18, 0.18, places.shape) * size).astype(int)
    colors = ground.mean() + random.uniform(-15, 45, (len(places), 1)) + random.uniform(-18, 18, (len(places), 3))
    radii = (random.uniform(0.01, 0.06, len(places)) * size).astype(int)
    pen = max(1, round(size / 160))
    for i, (place, end, color, radius) in enumerate(
        zip(places.tolist(), ends.tolist(), colors.tolist(), radii.tolist(), strict=True)
    ):
        if i % 3 == 0:
            cv2.line(image, place, end, color, pen, cv2.LINE_AA)
        else:
            cv2.circle(image, place, radius // (i % 3), color, pen if i % 3 == 1 else cv2.FILLED, cv2.LINE_AA)
    return image


def _paint(image: np.ndarray, figure: Figure, random: Generator) -> None:
    size = len(image)
    box = figure.box * size
    left, top = np.floor(box[:2]).clip(0, size - 1).astype(int)
    right, bottom = np.ceil(box[2:]).clip([left + 1, top + 1], size).astype(int)
    patch = image[top:bottom, left:right]
    height, width = patch.shape[:2]
    fine = _mask((figure.outline * size - [left, top]) * FINENESS, (height * FINENESS, width * FINENESS))
    cover = cv2.resize(fine, (width, height), interpolation=cv2.INTER_AREA).astype(np.float32) / 255

    columns, rows = (np.arange(left, right) + 0.5) / size, (np.arange(top, bottom)[:, None] + 0.5) / size
    x, y = ((a * columns + b * rows + c).astype(np.float32) for a, b, c in figure.frame)
    colors = np.array(figure.kind.colors) * random.uniform(0.8, 1.05) + random.uniform(-15, 15, 3)
    texture = colors.clip(0, 255).astype(np.uint8).take(figure.kind.pattern(x, y).view(np.uint8), axis=0)
    # A darker rim keeps two figures of one class apart.
    rim = np.rint((figure.outline * size - [left, top] - 0.5) * 16).astype(np.int32)
    cv2.polylines(texture, [rim], True, (0.7 * colors[0]).tolist(), max(1, round(size / 192)), cv2.LINE_AA, shift=4)
    patch[:] = cv2.blendLinear(cv2.GaussianBlur(texture, (3, 3), 0.5), patch, cover, 1 - cover)
