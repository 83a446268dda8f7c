"""Labels that are probably wrong: as entries for JSON, as a table, and drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detlight.annotations import Annotations, DetectionTable
from detlight.data.images import load_image
from detlight.metrics.suspects import CLASS, KINDS, MISSING, rank_suspects
from detlight.reports.drawing import GREEN, GREY, RED, YELLOW, Mark, draw_marks
from detlight.reports.tables import Cell, print_table

LISTED = 1000  # in the JSON
SHOWN = 8  # of each kind, in the table and as pictures, since one kind can fill the top of the ranking
EDGES = ("left", "top", "right", "bottom")


@dataclass(frozen=True)
class Suspect:
    annotations: Annotations
    image: int
    entry: dict[str, Any]

    def draw(self) -> np.ndarray:
        detection, label = self.entry["detection"], self.entry["label"]
        marks = [Mark(detection["box"], f"{detection['class']} {detection['score']:.2f}", RED, detection["sigmas"])]
        if label:
            marks.append(Mark(label["box"], "", YELLOW))  # named in the caption, since the two corners may coincide
        marks += [Mark(self.annotations.boxes[row], "", GREEN) for row in self.annotations.rows(self.image)]
        caption = [(f"label: {label['class']}", YELLOW)] if label else []
        caption += [(self.entry["reason"], RED), (Path(self.entry["file"]).name, GREY)]
        return draw_marks(load_image(self.annotations, self.image), marks, caption)


def list_suspects(annotations: Annotations, table: DetectionTable) -> list[Suspect]:
    found, suspects = rank_suspects(annotations, table), []
    columns = zip(found.kinds[:LISTED], found.objects, found.rows, found.log_odds, found.sigmas, strict=False)
    for kind, label, row, log_odds, sigmas in columns:
        image, name = int(table.image_indices[row]), annotations.classes[table.class_indices[row]]
        if kind == MISSING:
            reason = f"{name} without a label"
        elif kind == CLASS:
            reason = f"looks like {name}"
        else:
            errors = np.abs(annotations.boxes[label] - table.boxes[row])
            edge = (errors / sigmas).argmax()
            reason = f"{EDGES[edge]} edge is {errors[edge]:.0f} px off, {errors[edge] / sigmas[edge]:.1f} sigmas"
        entry = {
            "kind": KINDS[kind],
            "reason": reason,
            "log_odds": float(log_odds),
            "file": str(annotations.files[image]),
            "image_id": annotations.image_ids[[image]].tolist()[0],
            "label": None if kind == MISSING else _describe(annotations.classes, annotations, label),
            "detection": _describe(annotations.classes, table, row)
            | {"score": float(table.scores[row]), "sigmas": sigmas.tolist()},
        }
        suspects.append(Suspect(annotations, image, entry))
    return suspects


def choose_shown(entries: Sequence[dict[str, Any]]) -> dict[str, int]:
    """The places in the ranking of each kind's first entries, by the name of their picture."""
    places = {kind: [place for place, entry in enumerate(entries) if entry["kind"] == kind] for kind in KINDS}
    return {name: place for kind in KINDS for name, place in zip(picture_names(kind), places[kind], strict=False)}


def picture_names(kind: str) -> list[str]:
    return [f"{kind}_{number}.jpg" for number in range(1, SHOWN + 1)]


def print_suspects(entries: Sequence[dict[str, Any]]) -> None:
    if not entries:
        print("The detector disagrees with no label.")
        return
    rows: list[list[Cell]] = []
    for name, place in sorted(choose_shown(entries).items(), key=lambda item: item[1]):
        entry = entries[place]
        label = entry["label"] and entry["label"]["class"]
        rows.append([place + 1, Path(entry["file"]).name, label, entry["reason"], name])
    title = "Labels that are probably wrong: the first of each kind; --json lists more"
    print_table(title, ["rank", "image", "label", "reason", "picture"], rows)
    if picture := entries[0].get("picture"):
        print(f"Their pictures: {Path(picture).parent}")


def _describe(classes: Sequence[str], boxes: Annotations | DetectionTable, row: int) -> dict[str, Any]:
    return {"class": classes[boxes.class_indices[row]], "box": boxes.boxes[row].tolist()}
