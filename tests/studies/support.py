"""Finished runs without training: made-up detections, stored and scored as `fit` does it."""

import json
import tarfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import yaml

from detlight.annotations import DetectionTable
from detlight.data.results import write_coco_results
from detlight.data.sources import read_data
from detlight.metrics.scoring import score
from detlight.studies.runs import Found, read_run

VAL = "scenes:count=40,seed=0,size=64"
read_once = cache(partial(read_data, need_images=False))


@cache
def _released_config():
    with tarfile.open(Path(__file__).parents[1] / "released/version_1.tar.xz") as archive:
        return yaml.safe_load(archive.extractfile("study/KL/seed-0/config.yaml"))


def detect(annotations, error, seed):
    """Each object once, with its edges off by about `error` pixels."""
    random = np.random.default_rng(seed)
    boxes = annotations.boxes + random.normal(size=annotations.boxes.shape) * error
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1)
    return DetectionTable(annotations.image_indices, annotations.class_indices, boxes, random.random(len(boxes)))


def store_run(folder, seed, table, val=VAL, cap=None, **results):
    """A result of None is left out, as in a run that an earlier release wrote."""
    annotations, config = read_once(val), _released_config()
    write_coco_results(folder / "detections.json", table, annotations)
    results = score(annotations, table, max_detections=cap).to_json() | {"train_seconds": 60.0} | results
    (folder / "results.json").write_text(json.dumps({key: each for key, each in results.items() if each is not None}))
    config = config | {"seed_everything": seed, "data": config["data"] | {"val": val}}
    (folder / "config.yaml").write_text(json.dumps(config))
    return read_run(folder)


def study_of(folder, errors, val=VAL, **fields):
    """`errors` gives each variant's error in pixels for each of its seeds."""
    variants = {
        name: [
            store_run(folder / f"{number}-{seed}", seed, detect(read_once(val), error, [number, seed]), val)
            for seed, error in enumerate(own)
        ]
        for number, (name, own) in enumerate(errors.items())
    }
    return Found(variants=variants, **fields)
