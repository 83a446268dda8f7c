"""Made-up annotations with COCO's mix of image shapes, for nodes that do not have COCO."""

from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from detlight.annotations import Annotations, offsets_of
from detlight.data.formats.writers import LAYOUTS, Label, LabelledImage

CLASSES = 80
MEAN_OBJECTS, MOST_OBJECTS = 7.3, 93  # per image, as in COCO's train2017
# The heights and widths of the 100 COCO images in cocoapi's sample results.
SIZES = [
    *[(480, 640)] * 24, *[(427, 640)] * 12, *[(375, 500), (426, 640)] * 4, *[(428, 640), (640, 480)] * 3,
    *[(640, 426), (640, 427), (640, 428), (500, 375), (500, 333), (335, 500)] * 2,
    *[(height, 640) for height in (218, 226, 327, 347, 360, 406, 407, 424, 425, 444, 478, 479, 483, 485, 491)],
    *[(height, 640) for height in (540, 573, 580)],
    *[(640, width) for width in (359, 424, 425, 443, 502, 516, 520, 565, 586, 621, 638)],
    *[(343, 500), (374, 500), (332, 500), (496, 500), (500, 334), (500, 409), (500, 600), (267, 400), (336, 448)],
]  # fmt: skip


def coco_like(count: int) -> Annotations:
    random = np.random.default_rng(0)
    sizes = random.choice(np.array(SIZES, np.int32), count)
    objects = random.lognormal(np.log(MEAN_OBJECTS) - 0.5, 1, count).round().clip(1, MOST_OBJECTS).astype(int)
    frames = np.repeat(sizes[:, ::-1], objects, axis=0)
    sides = frames * (0.05 + 0.6 * random.random((len(frames), 1)) ** 2) * random.uniform(0.6, 1.4, frames.shape)
    corners, no = (frames - sides) * random.random(frames.shape), np.zeros(len(frames), bool)
    return Annotations(
        classes=tuple(f"class {number}" for number in range(CLASSES)),
        category_ids=tuple(range(CLASSES)),
        image_ids=np.arange(count),
        files=np.array([f"{index}.jpg" for index in range(count)]),
        sizes=sizes,
        offsets=offsets_of(objects),
        boxes=np.hstack([corners, corners + sides]),
        class_indices=random.integers(CLASSES, size=len(frames), dtype=np.int32),
        areas=sides.prod(axis=1),
        crowd=no,
        difficult=no,
    )


def write_coco_like(folder: Path, count: int) -> Path:
    """As a COCO file, whose path is returned. The images of one size are links to one JPEG of noise."""
    annotations, images, random = coco_like(count), [], np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    for index, (height, width) in enumerate(annotations.sizes.tolist()):
        original, rows = folder / f"{height}x{width}.jpg", annotations.rows(index)
        if not original.exists():
            noise = Image.fromarray(random.integers(256, size=(height // 2, width // 2, 3), dtype=np.uint8))
            noise.resize((width, height)).save(original)
        (folder / "images" / annotations.files[index]).hardlink_to(original)
        pairs = zip(annotations.class_indices[rows].tolist(), annotations.boxes[rows].tolist(), strict=True)
        labels = [Label(*pair, score=1) for pair in pairs]
        images.append(LabelledImage(PurePosixPath(annotations.files[index]), height, width, labels))
    (text,) = LAYOUTS["coco"].texts(images, annotations.classes, "made up").values()
    (folder / "images/labels.json").write_text(text)
    return folder / "images/labels.json"
