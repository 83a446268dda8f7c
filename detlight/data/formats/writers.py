"""Writing a model's labels as a data set, in the layouts that CVAT and Label Studio import."""

import json
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import yaml
from lxml import etree
from lxml.builder import E

from detlight.data.formats.voc import CORNERS, ORIGIN


class Label(NamedTuple):
    class_index: int
    box: Sequence[float]  # xyxy
    score: float


class LabelledImage(NamedTuple):
    file: PurePosixPath  # its name in the folder of images
    height: int = 0
    width: int = 0
    labels: Sequence[Label] = ()


class Layout(NamedTuple):
    images: str  # the folder
    texts: Callable[[Sequence[LabelledImage], Sequence[str], str], dict[str, str]]  # from classes and a note, by path


def _coco(images: Sequence[LabelledImage], classes: Sequence[str], note: str) -> dict[str, str]:
    """Ids count from 1, since CVAT takes the category 0 for no label. It also insists on a `segmentation`."""
    objects = [(image_id, label) for image_id, image in enumerate(images, 1) for label in image.labels]
    content = {
        "info": {"description": note},
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes, 1)],
        "images": [
            {"id": number, "file_name": image.file.name, "height": image.height, "width": image.width}
            for number, image in enumerate(images, 1)
        ],
        "annotations": [
            {
                "id": number,
                "image_id": image_id,
                "category_id": class_index + 1,
                "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                "area": round((x2 - x1) * (y2 - y1), 2),
                "iscrowd": 0,
                "segmentation": [],
                "score": round(score, 4),
            }
            for number, (image_id, (class_index, (x1, y1, x2, y2), score)) in enumerate(objects, 1)
        ],
    }
    return {"annotations/instances_train.json": json.dumps(content)}


def _voc(images: Sequence[LabelledImage], classes: Sequence[str], note: str) -> dict[str, str]:
    def element(label: Label) -> etree._Element:
        corners = zip(CORNERS, label.box, (ORIGIN, ORIGIN, 0, 0), strict=True)
        box = E.bndbox(*(E(corner, f"{value + origin:.2f}") for corner, value, origin in corners))
        return E.object(E.name(classes[label.class_index]), E.difficult("0"), box)

    texts = {
        "ImageSets/Main/train.txt": "".join(f"{image.file.stem}\n" for image in images),
        "dataset_meta.json": json.dumps({"labels": classes}),  # CVAT's labelmap.txt cannot hold a name with a colon
    }
    for image in images:
        size = E.size(E.width(str(image.width)), E.height(str(image.height)), E.depth("3"))
        root = E.annotation(
            E.filename(image.file.name), E.source(E.annotation(note)), size, *map(element, image.labels)
        )
        texts[f"Annotations/{image.file.stem}.xml"] = etree.tostring(root, encoding="unicode", pretty_print=True)
    return texts


def _yolo(images: Sequence[LabelledImage], classes: Sequence[str], note: str) -> dict[str, str]:
    """CVAT reads the classes from data.yaml, and Label Studio from classes.txt."""
    texts = {
        "data.yaml": f"# {note}\n" + yaml.safe_dump({"train": "images", "names": dict(enumerate(classes))}),
        "classes.txt": "".join(f"{name}\n" for name in classes),
    }
    for file, height, width, labels in images:
        texts[f"labels/{file.stem}.txt"] = "".join(
            f"{number} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
            f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
            for number, (x1, y1, x2, y2), _ in labels
        )
    return texts


LAYOUTS = {"coco": Layout("images", _coco), "voc": Layout("JPEGImages", _voc), "yolo": Layout("images", _yolo)}
