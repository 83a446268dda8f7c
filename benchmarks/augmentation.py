"""What test-time augmentation adds on a run's validation data, merged by NMS and by variance voting.

python -m benchmarks.augmentation best.ckpt [--limit 300] [--tta_flips both]

The intervals are 95% percentiles of a paired bootstrap of the images, so they hold for these weights only.
"""

import argparse
import sys
from collections import defaultdict
from copy import copy

import numpy as np
import torch

import detlight
from detlight.command import tune_process
from detlight.data.images import load_image
from detlight.data.sources import align_classes
from detlight.inference.datasets import join_tables, read_validation, to_table
from detlight.inference.switches import add_switches, given_switches
from detlight.metrics.scoring import score
from detlight.studies.analysis.resampling import draw_images, mean_over_classes, resample_ap

SAMPLES = 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--limit", type=int, default=sys.maxsize, help="use only so many images")
    add_switches(parser)
    arguments = parser.parse_args()
    tune_process()
    switches = given_switches(arguments)
    plain = {name: value for name, value in switches.items() if not name.startswith("tta")}
    predictors = {
        "One view": detlight.load(arguments.checkpoint, **plain),
        "Augmented": detlight.load(arguments.checkpoint, **switches | {"tta": True}),
    }
    val = read_validation(arguments.checkpoint)
    val, tables = align_classes(val, predictors["One view"].classes).first_images(arguments.limit), defaultdict(list)
    for name, predictor in predictors.items():
        inputs: list = []  # both ways of merging start from the same candidates
        predictor.detector.postprocess.register_forward_pre_hook(lambda _, given, inputs=inputs: inputs.append(given))
        merge = copy(predictor.detector.postprocess)
        for index in range(len(val)):
            predictor(load_image(val, index))
            candidates, batch = inputs.pop()
            for merge.voting in (False, True) if candidates.sigmas is not None else (False,):
                table = to_table(merge.forward(candidates, batch), torch.tensor([index]))
                tables[f"{name}, {'voting' if merge.voting else 'NMS'}"].append(table)

    counts, baseline = draw_images(len(val), SAMPLES), None
    print(f"| {len(val):,} images | AP | Change | AP50 | Change | AP75 | Change |\n|---{'|--:' * 6}|")
    for name, each in tables.items():
        by_threshold = 100 * mean_over_classes(resample_ap(score(val, join_tables(each)).matches, counts))
        values = np.stack([by_threshold.mean(0), by_threshold[0], by_threshold[5]])
        baseline = values if baseline is None else baseline
        print(f"| {name} |", *map(cells, values, values - baseline))


def cells(value: np.ndarray, change: np.ndarray) -> str:
    low, high = np.percentile(change[1:], [2.5, 97.5])
    return f"{value[0]:.1f} | " + (f"{change[0]:+.1f} ({low:+.1f} to {high:+.1f}) |" if change.any() else "|")


if __name__ == "__main__":
    main()
