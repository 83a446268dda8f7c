"""Small truths and detections, written out or generated, and pycocotools' verdict on them."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detlight.annotations import Annotations, DetectionTable

SCENES = "scenes:count=3,seed=1,size=96"
COCO_STATISTICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def truth(*images, classes=("cat", "dog"), image_ids=None, category_ids=None):
    """Each image is a list of (class index, box), optionally followed by "crowd" or "difficult"."""
    objects = [entry for image in images for entry in image]
    boxes = np.array([entry[1] for entry in objects], np.float64).reshape(-1, 4)
    return Annotations(
        classes=tuple(classes),
        category_ids=tuple(category_ids or range(1, len(classes) + 1)),
        image_ids=np.array(range(1, len(images) + 1) if image_ids is None else image_ids),
        files=np.array([f"{index}.png" for index in range(len(images))]),
        sizes=np.full((len(images), 2), 400, np.int32),
        offsets=np.cumsum([0, *map(len, images)]),
        boxes=boxes,
        class_indices=np.array([entry[0] for entry in objects], np.int32),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1),
        crowd=np.array(["crowd" in entry[2:] for entry in objects], bool),
        difficult=np.array(["difficult" in entry[2:] for entry in objects], bool),
    )


def detections(*rows, sigmas=None):
    """Each row is (image index, class index, box, score)."""
    return DetectionTable(
        np.array([row[0] for row in rows], np.int64),
        np.array([row[1] for row in rows], np.int32),
        np.array([row[2] for row in rows], np.float64).reshape(-1, 4),
        np.array([row[3] for row in rows], np.float64),
        None if sigmas is None else np.array(sigmas, np.float64),
    )


def random_case(seed, special="crowd", images=8, most=40):
    """Lists for `truth` and `detections`, on a coarse grid so that scores, overlaps and area limits all tie."""
    rng = np.random.default_rng(seed)

    def random_box():
        corner = 8 * rng.integers(0, 6, 2)
        return np.concatenate([corner, corner + rng.choice([16, 32, 40, 64, 96, 128], 2)]).tolist()

    objects = [
        [(rng.integers(3), random_box(), special if rng.random() < 0.15 else "") for _ in range(rng.integers(12))]
        for _ in range(images)
    ]
    rows = []
    for index, image in enumerate(objects):
        for _ in range(rng.integers(most)):
            label, box = rng.integers(4), random_box()
            if image and rng.random() < 0.7:
                label, box, _ = image[rng.integers(len(image))]
                box = (box + 4 * rng.integers(-1, 2, 4)).tolist()
            rows.append((index, label, box, rng.integers(10) / 10))
    return objects, [rows[index] for index in rng.permutation(len(rows))]


def pycocotools_on(dataset, results, cap=100):
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = dataset
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.params.maxDets = [1, 10, cap]
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation


def as_coco(annotations, table):
    """A COCO data set and its results."""

    def entry(image, label, box, **more):
        bbox = [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]
        return {"image_id": ids[image], "category_id": annotations.category_ids[label], "bbox": bbox, **more}

    ids = annotations.image_ids.tolist()
    owners = np.repeat(np.arange(len(ids)), np.diff(annotations.offsets))
    objects = zip(owners, annotations.class_indices, annotations.boxes, strict=True)
    dataset = {
        "images": [{"id": id_, "file_name": f"{id_}.png", "width": 400, "height": 400} for id_ in ids],
        "categories": [
            {"id": id_, "name": name} for id_, name in zip(annotations.category_ids, annotations.classes, strict=True)
        ],
        "annotations": [
            entry(*row, id=index + 1, area=annotations.areas[index].item(), iscrowd=int(annotations.crowd[index]))
            for index, row in enumerate(objects)
        ],
    }
    rows = zip(table.image_indices, table.class_indices, table.boxes, table.scores.tolist(), strict=True)
    return dataset, [entry(*row, score=score) for *row, score in rows]
