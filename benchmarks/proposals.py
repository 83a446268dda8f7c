"""Selective search beside OpenCV's fast mode, on one thread each: seconds an image, and recall.

OpenCV's contrib build clashes with the one that albumentations needs, so it runs from an environment of its own:

  python -m venv opencv && opencv/bin/pip install opencv-contrib-python-headless
  python -m benchmarks.proposals opencv/bin/python bccd:test
"""

import argparse
import json
import subprocess
import time

import cv2
import numpy as np

from benchmarks.timing import Comparison, print_table
from detlight.data.images import load_image
from detlight.data.selective_search import selective_search
from detlight.data.sources import read_data
from detlight.metrics.recall import best_overlaps

MAX_PROPOSALS = 2000
OPENCV_SCRIPT = """
import json, sys, time, cv2
cv2.setNumThreads(1)
image = cv2.imread(sys.argv[1])
start = time.perf_counter()
search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
search.setBaseImage(image)
search.switchToSelectiveSearchFast()
boxes = search.process()
print(json.dumps([time.perf_counter() - start, boxes.tolist()]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="an interpreter that has OpenCV's contrib build")
    parser.add_argument("data", nargs="?", default="bccd:test")
    parser.add_argument("--count", type=int, default=12, help="images to use, evenly spaced")
    arguments = parser.parse_args()
    annotations = read_data(arguments.data)
    chosen = np.unique(np.linspace(0, len(annotations) - 1, arguments.count).astype(int))
    cv2.setNumThreads(1)
    selective_search(load_image(annotations, 0))  # pays for importing scikit-image

    times = Comparison(f"Selective search, one of {len(chosen)} images", [], [])
    found = {name: [np.zeros((0, 4))] * len(annotations) for name in ("detlight", "OpenCV")}
    for index in chosen:
        image = load_image(annotations, index)
        start = time.perf_counter()
        found["detlight"][index] = selective_search(image)
        times.ours.append(time.perf_counter() - start)
        seconds, boxes = json.loads(
            subprocess.check_output([arguments.python, "-c", OPENCV_SCRIPT, annotations.files[index]])
        )
        found["OpenCV"][index] = np.reshape(boxes, (-1, 2, 2)).cumsum(axis=1).reshape(-1, 4)[:MAX_PROPOSALS]
        times.peer.append(seconds)

    print_table([times], peer="OpenCV")
    print("\n| Search | Proposals an image | Recall at IoU 0.5 | Recall at IoU 0.7 |\n|---|--:|--:|--:|")
    truth = annotations.keep_objects(np.isin(annotations.image_indices, chosen))
    for name, proposals in found.items():
        [best] = best_overlaps(truth, proposals, [MAX_PROPOSALS])
        count = sum(map(len, proposals)) / len(chosen)
        print(f"| {name} | {count:,.0f} | {np.mean(best >= 0.5):.3f} | {np.mean(best >= 0.7):.3f} |")


if __name__ == "__main__":
    main()
