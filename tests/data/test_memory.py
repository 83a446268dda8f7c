import gc
import pickle
import tracemalloc

import numpy as np

from detlight.data.sources import read_data
from tests.data.writers import OBJECTS, coco, write_json


def test_annotations_are_a_few_flat_arrays_whatever_their_number(tmp_path):
    """Reading a Python object writes to its page, so each worker would end up with a copy of them all."""
    content = coco({f"{index:012}.jpg": OBJECTS * 4 for index in range(2000)})
    for item in content["annotations"]:
        item["segmentation"] = [list(range(48))]
    path = write_json(tmp_path / "truth.json", content)
    read_data(path, need_images=False)  # whatever is imported or cached on first use
    tracemalloc.start()
    annotations = read_data(path, need_images=False)
    gc.collect()
    held = tracemalloc.take_snapshot().traces
    tracemalloc.stop()
    assert len(held) < 200
    assert sum(trace.size for trace in held) < 80 * len(annotations.boxes)
    assert not any(value.dtype == object for value in vars(annotations).values() if isinstance(value, np.ndarray))
    assert len(pickle.loads(pickle.dumps(annotations)).read_outlines()) == 16_000
