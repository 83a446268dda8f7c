"""Comparing a draft with its images and with common sense: harmless flaws are counted, harmful ones reported."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from detlight.annotations import Annotations, offsets_of
from detlight.data.decoding import SUFFIXES
from detlight.data.files import visible_files
from detlight.data.formats.draft import Draft, Found, left_out
from detlight.data.formats.locating import locate, missing_images
from detlight.errors import UserError

MAX_BOXES = 50_000  # per image
SLACK = 1.5  # pixels by which a box or a size may be off through rounding and 1-based corners
ROUNDING = 0.02  # COCO's own boxes overhang by a last decimal


def check_draft(draft: Draft, images: Path | None, need_images: bool) -> tuple[Annotations, list[str]]:
    """The repaired annotations, and a line for each harmful flaw."""
    annotations = draft.annotations
    if len(annotations) == 0:
        raise UserError(f"{draft.source}: holds no images")
    for index in np.flatnonzero(np.diff(annotations.offsets) > MAX_BOXES)[:1]:
        raise UserError(f"{draft.name_image(index)} has more than the limit of {MAX_BOXES:,} boxes")
    if len(rows := np.flatnonzero(~(abs(annotations.boxes) < 1e9).all(axis=1))):
        more = f", like {len(rows) - 1} more boxes" * (len(rows) > 1)
        raise UserError(f"{draft.name_object(rows[0])} has a coordinate that is NaN, infinite or far too large{more}")

    repairs = Counter(annotations.repairs)
    ordered = replace(draft, annotations=_in_order(draft))
    annotations, problems = _compare_with_images(ordered, images, need_images, repairs)
    swapped = (annotations.boxes != draft.annotations.boxes).any(axis=1)
    boxes, inside = annotations.boxes, _inside_share(annotations)
    empty = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) <= 0
    overhang = np.maximum(-boxes[:, :2], boxes[:, 2:] - _frames(annotations, annotations.sizes)).max(axis=1)
    problems += _misread_boxes(draft, annotations, empty, swapped, np.where(empty | (overhang > SLACK), inside, 1))
    repairs["boxes drawn backwards, put in order"] = int((swapped & ~empty).sum())
    repairs["boxes with no area, dropped"] = int(empty.sum())
    repairs["boxes wholly outside the image, dropped"] = int((~empty & (inside == 0)).sum())
    repairs["boxes partly outside the image, clipped for training"] = int(((inside > 0) & (overhang > ROUNDING)).sum())
    repairs.update(_like_classes(annotations.classes))
    return replace(annotations.keep_objects(inside > 0), repairs=dict(+repairs)), problems


def _like_classes(classes: Sequence[str]) -> dict[str, int]:
    """`Cat` and `cat.` are probably one class that was typed twice, but `K` and `k` may be two chess pieces."""
    spellings = defaultdict(list)
    for name in classes:
        spellings[re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name].append(name)
    alike = [names for names in spellings.values() if len(names) > 1]
    flaw = "classes whose names differ only by case or punctuation, kept apart"
    return {f"{flaw} (such as {alike[0][0]!r} and {alike[0][1]!r})": sum(map(len, alike))} if alike else {}


def _in_order(draft: Draft) -> Annotations:
    """With x1 <= x2 and y1 <= y2, though a box was dragged up or to the left, and with an area for every box."""
    starts, ends = np.hsplit(draft.annotations.boxes, 2)
    backwards = ends < starts
    starts, ends = np.where(backwards, ends - draft.origin, starts), np.where(backwards, starts + draft.origin, ends)
    areas = np.where(np.isnan(draft.annotations.areas), (ends - starts).prod(axis=1), draft.annotations.areas)
    return replace(draft.annotations, boxes=np.hstack([starts, ends]), areas=areas)


def _compare_with_images(
    draft: Draft, images: Path | None, need_images: bool, repairs: Counter[str]
) -> tuple[Annotations, list[str]]:
    annotations, found = draft.annotations, draft.found
    # Scoring needs no pixels, but a stale size must not make it drop other boxes than training does.
    doubtful = ~_fits(annotations, annotations.sizes) | (annotations.sizes == 0).any(axis=1)
    if found is None:
        if not (need_images or doubtful.any()):
            return annotations, []
        paths, searched = _find_images(draft, images)
        missing = missing_images(paths, draft.name_image, searched, images)
        found = Found.read(paths if need_images else np.where(doubtful, paths, "").tolist(), missing)
        if need_images and draft.label_file and not missing:
            repairs.update(_unlabelled_images(paths, draft.label_file))
    annotations, stale, contradictions = _settle_sizes(draft, found)
    repairs["stale image sizes, taken from the image"] = stale
    if not (need_images or draft.found):
        return annotations, []
    return replace(annotations, files=np.array(found.paths, dtype=str)), found.problems + contradictions


def _find_images(draft: Draft, images: Path | None) -> tuple[list[str], Path]:
    """Each image's path, empty if it is missing, and the folder that was searched."""
    home, places = draft.source.absolute().parent, draft.image_places
    if images is not None:
        places = [images / draft.split, images / home.name, images, images / "JPEGImages", images / "images"]
    paths, searched = locate(draft.image_names, places, SUFFIXES)
    for index, path in enumerate(paths):
        name = draft.image_names[index][-1].replace("\\", "/")
        if path is None and images is None and name.startswith(("/", "../")):  # it leads away from the usual places
            written = (draft.source.absolute() if draft.source.is_dir() else home) / name
            paths[index] = str(written) if os.path.isfile(written) else None  # noqa: PTH113 (takes any bad name)
    return [path or "" for path in paths], searched


def _unlabelled_images(paths: list[str], label_file: str) -> dict[str, int]:
    folders = sorted({path.rpartition(os.sep)[0] for path in paths})
    top, used = os.path.commonpath(folders), set(paths)
    unused = [file for file in visible_files(Path(top), SUFFIXES, len(folders) > 1) if str(file) not in used]
    return left_out(f"images without {label_file}", unused, "; to use them as background, list all in a split file")


def _settle_sizes(draft: Draft, found: Found) -> tuple[Annotations, int, list[str]]:
    """Decide which way up each image was labelled, and whether a differing size is stale or the image was rescaled."""
    annotations = draft.annotations
    written, stored, orientations = annotations.sizes, found.headers[:, :2], found.headers[:, 2]
    upright = found.upright_sizes
    as_upright, as_stored = ((abs(written - size) < SLACK).all(axis=1) for size in (upright, stored))
    # The annotated size tells, unless the boxes fit only the other way up.
    only_stored, only_upright = _fit_only(annotations, stored, upright), _fit_only(annotations, upright, stored)
    shows_stored = only_stored | (as_stored & ~as_upright & ~only_upright)
    shows_upright = only_upright | (as_upright & ~as_stored & ~only_stored)
    # A half turn or a square shows nothing, so it follows the data set's other photos.
    ignore_exif = shows_stored | (shows_stored.any() and not shows_upright.any())
    actual = np.where(ignore_exif[:, None], stored, upright)

    read, known = orientations > 0, (written > 0).all(axis=1)
    differs = read & ~(abs(written - actual) < SLACK).all(axis=1)
    fits_actual = _fits(annotations, actual)
    judged = np.logical_and(known, np.diff(annotations.offsets) > 0)
    pairs = [tuple(pair) for pair in np.hstack([written, actual])[differs].tolist()]
    # A size is only stale if boxes lie beyond it but inside the image; that clears the same mistake in other files.
    proofs = _fit_only(annotations, actual, written)[differs]
    stale = {pair for pair, proof in zip(pairs, proofs, strict=True) if proof}
    problems = [
        f"{draft.name_image(index)} gives the size {pair[1]} x {pair[0]}, but the image is {pair[3]} x {pair[2]}; "
        "was it resized or rotated after labelling? If the boxes are right, correct or delete the size"
        for index, pair in zip(np.flatnonzero(differs).tolist(), pairs, strict=True)
        if judged[index] and not (pair in stale and fits_actual[index])
    ]
    settled = replace(annotations, sizes=np.where(read[:, None], actual, written), ignore_exif=ignore_exif)
    return settled, int((differs & known).sum()) - len(problems), problems


def _misread_boxes(
    draft: Draft, annotations: Annotations, empty: np.ndarray, swapped: np.ndarray, inside: np.ndarray
) -> list[str]:
    """Signs that the numbers mean something other than the format says."""
    boxes, owners = annotations.boxes, annotations.image_indices
    tiny = (abs(boxes) <= 2).all(axis=1)
    fractional = tiny & ~empty & (boxes != boxes.round()).any(axis=1)
    for row in np.flatnonzero(fractional & ~np.isin(owners, owners[~tiny]))[:1]:
        return [f"{draft.name_object(row)} looks normalised to 0..1; boxes must be in pixels"]

    if draft.has_box_sizes and len(boxes):
        starts, ends = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]  # the numbers as written, read as corners
        possible = ((starts < ends) & (ends <= _frames(annotations, annotations.sizes) + SLACK)).all(axis=1)
        by_area = np.isclose(annotations.areas, (ends - starts).prod(axis=1), rtol=1e-3) & (starts > 1).any(axis=1)
        telling = possible & (inside < 0.85) if by_area.mean() < 0.9 else possible & by_area
        if (possible | empty).mean() >= 0.95 and telling.mean() >= 0.1:
            return [f"{draft.name_object(telling.argmax())} looks like corners; a bbox is [x, y, width, height]"]

    if draft.found and len(boxes):  # YOLO's centres and sizes, read as corners
        starts, ends = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        if (starts < ends).all() and (inside < 0.85).sum() > max(len(boxes) / 2, 1):
            return [f"{draft.name_object(int(inside.argmin()))} looks like corners, not a centre and a size"]

    bad = inside < 0.5
    written = draft.annotations.boxes
    # Corners in the wrong order may be a corner and a size, if all boxes would then fit.
    if draft.origin and (written[:, :2] + written[:, 2:] <= _frames(annotations, annotations.sizes) + SLACK).all():
        bad |= swapped
    if bad.sum() > max(len(boxes) / 4, min(len(boxes) / 2, 10)):
        return [
            f"{draft.name_object(int(bad.argmax()))} has no area or lies mostly outside the image, like {bad.sum()} of "
            f"{len(boxes)} boxes; are corners, centres and sizes mixed up, or were the images resized?"
        ]
    return []


def _frames(annotations: Annotations, sizes: np.ndarray) -> np.ndarray:
    """[N, 2] the width and height of each object's image, endless where unknown."""
    return np.repeat(np.where(sizes > 0, sizes, np.inf)[:, ::-1], np.diff(annotations.offsets), axis=0)


def _fits(annotations: Annotations, sizes: np.ndarray) -> np.ndarray:
    """[I] whether images of these sizes would hold their boxes, give or take a careless hand."""
    frames = _frames(annotations, sizes)
    beyond = (annotations.boxes[:, 2:] > 1.05 * frames + SLACK) | (annotations.boxes[:, :2] >= frames)
    return ~_in_any_box(annotations, beyond)


def _fit_only(annotations: Annotations, sizes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[I] whether the boxes fit these sizes, while with the others a box's very centre would be outside."""
    centers = (annotations.boxes[:, :2] + annotations.boxes[:, 2:]) / 2
    return _fits(annotations, sizes) & _in_any_box(annotations, centers > _frames(annotations, others))


def _in_any_box(annotations: Annotations, flags: np.ndarray) -> np.ndarray:
    """[N, 2] flags for x and y -> [I] whether any of an image's is set."""
    return np.diff(offsets_of(flags[:, 0] | flags[:, 1])[annotations.offsets]) > 0


def _inside_share(annotations: Annotations) -> np.ndarray:
    """[N] the share of each box that is in its image; 0 for one with no area."""
    starts, ends = annotations.boxes[:, :2], annotations.boxes[:, 2:]
    within = (np.minimum(ends, _frames(annotations, annotations.sizes)) - starts.clip(0)).clip(0)
    return (within / (ends - starts).clip(1e-12)).prod(axis=1)
