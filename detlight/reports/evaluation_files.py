"""The folder that `evaluate --out` writes."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from detlight.annotations import Annotations
from detlight.data.results import DEVKIT_PREFIX, write_coco_results, write_voc_results
from detlight.metrics.scoring import Scores
from detlight.reports import diagnostics, plots
from detlight.storage import Outputs, write_text, written_with

SCORES, DETECTIONS, DEVKIT, CALIBRATION = "scores.json", "detections.json", "devkit", "calibration.png"
ALWAYS_WRITTEN = (SCORES, DETECTIONS, "precision_recall.png", "confusion.png")


def claim_report(folder: Path, inputs: Iterable[str | Path | None]) -> Outputs:
    """Call it before the work, so that a refusal loses none."""
    paths = [folder / name for name in (*ALWAYS_WRITTEN, CALIBRATION, *diagnostics.FILES, f"{DEVKIT}/{DEVKIT_PREFIX}")]
    outputs = Outputs(folder, "evaluate", inputs, lambda path: _is_from_first_release(folder, path))
    return outputs.check([*paths, *(folder / DEVKIT).glob(f"{DEVKIT_PREFIX}*.txt")])


def write_report(
    outputs: Outputs, scores: Scores, confusion_score: float, locate_images: Callable[[], Annotations | None]
) -> None:
    """The results come first, so that they are kept if a picture fails."""
    folder, annotations = outputs.folder, scores.matches.annotations
    with outputs.writing(clear=True):
        write_text(folder / SCORES, json.dumps(scores.to_json(), indent=2))
        write_coco_results(folder / DETECTIONS, scores.detections, annotations)
        write_voc_results(folder / DEVKIT, scores.detections, annotations)
        plots.save_plots(folder, scores, confusion_score)
        diagnostics.save_threshold_plot(folder, scores)
        if images := locate_images():
            diagnostics.save_worst_images(folder, scores, images)


def _is_from_first_release(folder: Path, path: Path) -> bool:
    """Release 0.1.0 kept no checksums, so its report is known by its scores and by being whole."""
    if path.name in diagnostics.FILES or not all((folder / name).exists() for name in (*ALWAYS_WRITTEN, DEVKIT)):
        return False
    try:
        keys = json.loads((folder / SCORES).read_bytes()).keys()
    except (ValueError, AttributeError):
        return False
    needed = {"protocol", "overlap", "AP_by_threshold", *(["calibration"] if path.name == CALIBRATION else [])}
    return needed <= keys and "max_detections" not in keys and written_with(path, folder / SCORES)
