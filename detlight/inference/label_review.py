"""`check --checkpoint`: running a detector over labelled data to find the labels that are probably wrong."""

import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from detlight.config.files import Config
from detlight.data.sources import Split, align_classes, inspect_data
from detlight.errors import UserError
from detlight.inference.datasets import detect_data_set
from detlight.inference.predictor import load
from detlight.metrics.scoring import LEARNED, score
from detlight.metrics.suspects import KINDS
from detlight.reports.drawing import save_image
from detlight.reports.suspect_labels import LISTED, choose_shown, list_suspects, picture_names
from detlight.storage import Outputs

log = logging.getLogger(__name__)


class LabelReview:
    """Make it before any other work: it refuses a checkpoint or a folder that cannot be used."""

    def __init__(self, checkpoint: str, out: Path, trust_code: bool = False) -> None:
        self.outputs = Outputs(out / "suspects", "check", [checkpoint])
        self.outputs.check(self.outputs.folder / name for kind in KINDS for name in picture_names(kind))
        with redirect_stdout(sys.stderr):  # whatever a library prints must not spoil the JSON
            self.predictor = load(checkpoint, trust_code=trust_code)

    def run(self, sources: Config) -> list[dict[str, Any]]:
        """One ranking of the `train` and `val` data in `sources`, which has the keys of a config's `data` section."""
        suspects = []
        folders: dict[Split, str] = {"train": "images", "val": "val_images"}
        for key, images in folders.items():
            if sources.get(key):
                annotations, _ = inspect_data(sources[key], sources.get(images) or sources.get("images"), split=key)
                annotations = align_classes(annotations, self.predictor.classes)
                table = detect_data_set(self.predictor, annotations)
                if (ap := score(annotations, table).summary["AP"]) is not None and ap < LEARNED:
                    log.warning(
                        f"The detector's AP on the {key} data is only {ap:.3f}, so it cannot judge single labels. "
                        "Train it for longer, or look at the contact sheet for a fault in all of them."
                    )
                suspects += list_suspects(annotations, table)
        suspects.sort(key=lambda suspect: -suspect.entry["log_odds"])
        entries = [suspect.entry for suspect in suspects[:LISTED]]
        with self.outputs.writing(clear=True):
            for name, place in choose_shown(entries).items():
                try:
                    save_image(self.outputs.folder / name, suspects[place].draw())
                    entries[place]["picture"] = str(self.outputs.folder / name)
                except (UserError, OSError) as error:  # a picture must not cost the ranking
                    print(f"error: {error}", file=sys.stderr)
        return entries
