"""Small data sets on disk, and what the reader makes of them."""

import json
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

from detlight.data.dataset import DetectionDataset
from detlight.data.settings import ImageSize

WIDTH, HEIGHT = 64, 48
OBJECTS = [("cat", [10, 5, 30, 25]), ("dog", [35, 20, 60, 45])]
EXPECTED = [OBJECTS]


def write_image(path, width=WIDTH, height=HEIGHT, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((width, height)).save(path, **options)
    return path


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def coco(images=None, size=(WIDTH, HEIGHT)):
    """A clean file's content; `images` maps file names to lists of (class, xyxy)."""
    images = {"a.jpg": OBJECTS} if images is None else images
    names = sorted({name for objects in images.values() for name, _ in objects})
    return {
        "images": [{"id": i, "file_name": file, "width": size[0], "height": size[1]} for i, file in enumerate(images)],
        "categories": [{"id": i + 1, "name": name} for i, name in enumerate(names)],
        "annotations": [
            {"image_id": i, "category_id": names.index(name) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for i, objects in enumerate(images.values())
            for name, (x1, y1, x2, y2) in objects
        ],
    }


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return path


def write_coco(folder, content=None):
    """The file, with its images beside it."""
    content = coco() if content is None else content
    for seed, image in enumerate(content["images"]):
        write_image(folder / image["file_name"], seed=seed)
    return write_json(folder / "truth.json", content)


def voc(objects=OBJECTS, filename="a.jpg", size=(WIDTH, HEIGHT), inside=""):
    """A clean file's text; `inside` goes first in each object."""
    listed = "".join(
        f"<object>{inside}<name>{escape(name)}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, (x1, y1, x2, y2) in objects
    )
    sizes = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n<filename>{escape(filename)}</filename>{sizes}\n{listed}</annotation>\n"


def write_voc(root, files=None):
    """The devkit's layout; `files` maps stems to XML text or bytes. Returns the split file."""
    files = {"a": voc()} if files is None else files
    for seed, (stem, text) in enumerate(files.items()):
        write_image(root / "JPEGImages" / f"{stem}.jpg", seed=seed)
        path = root / "Annotations" / f"{stem}.xml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    split = root / "ImageSets/Main/train.txt"
    split.parent.mkdir(parents=True, exist_ok=True)
    split.write_text("".join(f"{stem}\n" for stem in files), encoding="utf-8")
    return split


def objects_of(annotations):
    """For each image, its (class, xyxy)."""
    named = [
        (annotations.classes[index], box)
        for index, box in zip(annotations.class_indices, annotations.boxes.tolist(), strict=True)
    ]
    return [[named[row] for row in annotations.rows(index)] for index in range(len(annotations))]


def unscaled_sample(annotations, index=0):
    """The pixels [H, W, 3] and boxes that the detector gets."""
    size = annotations.sizes[index].tolist()
    image, target = DetectionDataset(annotations, ImageSize(min(size), max(size)))[0, index]
    return image.permute(1, 2, 0).numpy(), target["boxes"].tolist()


def yolo(objects=OBJECTS, names=("cat", "dog"), size=(WIDTH, HEIGHT)):
    """A label file's text, with six decimals."""
    lines = []
    for name, (x1, y1, x2, y2) in objects:
        shares = np.divide([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], size * 2)
        lines.append(f"{names.index(name)} {' '.join(f'{share:.6f}' for share in shares)}\n")
    return "".join(lines)


def labelme(objects=OBJECTS, image="a.jpg", shapes=()):
    boxes = [{"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"} for name, box in objects]
    content = {"version": "5.5.0", "flags": {}, "shapes": [*boxes, *shapes], "imagePath": image, "imageData": None}
    return json.dumps(content | {"imageHeight": HEIGHT, "imageWidth": WIDTH})


def cvat(images=None, inside=""):
    """`images` maps an image's attributes to its objects; `inside` goes last in each image."""
    text = ""
    for attributes, objects in (images or {'name="a.jpg"': OBJECTS}).items():
        boxes = "".join(
            f'<box label={quoteattr(name)} occluded="0" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>\n'
            for name, (x1, y1, x2, y2) in objects
        )
        text += f'<image id="0" {attributes} width="{WIDTH}" height="{HEIGHT}">\n{boxes}{inside}</image>\n'
    return f"<annotations>\n<version>1.1</version>\n{text}</annotations>\n"


def write_tree(root, files):
    """`files` maps paths to text, or to None for an image."""
    for seed, (name, text) in enumerate(files.items()):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            write_image(root / name, seed=seed)
        else:
            (root / name).write_text(text, encoding="utf-8")
    return root
