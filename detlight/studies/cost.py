"""What a variant's detector costs: its parameters, and the FLOPs and latency of one image."""

import statistics
import time

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from detlight.config.files import Config
from detlight.data.images import load_image
from detlight.data.sources import read_data
from detlight.inference.predictor import load
from detlight.runs.folder import RunFolder
from detlight.storage import write_json
from detlight.studies.plan import Study, run_path
from detlight.studies.runs import COST, read_run, val_source

IMAGES = 7  # evenly spaced


def measure_costs(study: Study) -> None:
    """For each variant's first run, one after another and while nothing else runs, so that the times compare."""
    folders = [study.folder / run_path(variant.name, study.seeds[0], study.folds[0]) for variant in study.variants]
    folders = [folder for folder in folders if RunFolder(folder).results.exists()]
    runs = [read_run(folder) for folder in folders]
    if all("cost" in run.results for run in runs):
        return
    val = read_data(*val_source(runs[0].config))
    images = [load_image(val, index) for index in np.unique(np.linspace(0, len(val) - 1, IMAGES).astype(int))]
    for run in (run for run in runs if run.trained.last.exists() and run.identity.settings.get("model.rpn", 1)):
        options = run.results.get("tested", {}).get("switches", {}) | {"trust_code": True}
        options["device"] = "cpu" if run.config["trainer"]["accelerator"] == "cpu" else None
        write_json(run.folder.path / COST, _cost(run.trained, options, images) | {"of": run.stamp})


def _cost(trained: RunFolder, options: Config, images: list[np.ndarray]) -> Config:
    plain, predictor = load(trained.last, fast=False, **options), load(trained.last, **options)
    with FlopCounterMode(display=False, custom_mapping=_CPU_ATTENTION) as counter:
        plain(images[0])
    for image in {image.shape: image for image in images}.values():  # cuDNN and oneDNN prepare each new shape
        predictor(image)
    seconds = []
    for image in images:
        start = time.perf_counter()
        predictor(image)
        seconds.append(time.perf_counter() - start)
    return {
        "parameters": sum(weight.numel() for weight in plain.detector.parameters()),
        "flops": counter.get_total_flops(),
        "latency_ms": 1000 * statistics.median(seconds),
    }


def _attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: object, **__: object) -> int:
    return 2 * query[:-1].numel() * key[-2] * (query[-1] + value[-1])


# torch counts attention only on a GPU.
_CPU_ATTENTION = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
