"""How well the ranking of suspect labels finds damaged ones, beside cleanlab's ObjectLab (`pip install cleanlab`).

  python -m benchmarks.labels --truth voc2007:val --detections runs/kl/detections.json

A share of the labels is damaged, a third each way: removed, given another class, or with one edge moved in or out by
20 to 50% of the box's side. Both methods see the same detections, which should be of images that were not trained on.
A suspect is right if it points at a damaged label that no earlier suspect found. The data's own errors count as wrong.
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np
from cleanlab.object_detection import rank

from detlight.annotations import Annotations, DetectionTable
from detlight.data.results import read_detections
from detlight.data.sources import read_data
from detlight.metrics.overlaps import image_overlaps
from detlight.metrics.suspects import CLASS, EDGE, KINDS, MISSING, rank_suspects

SHIFTS = (0.2, 0.5)
# ObjectLab ignores detections below a score. Its own are 0.95 and, for edges, 0.5, which may not suit a detector.
PEER_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
PEER_DEFAULTS = (0.95, 0.95, 0.5)


@dataclass(frozen=True)
class Ranking:
    kinds: np.ndarray
    places: np.ndarray  # the row of a detection for a missing object, and of a label otherwise
    suspicion: np.ndarray


@dataclass(frozen=True)
class Damaged:
    annotations: Annotations
    kinds: np.ndarray  # of each original label, or -1
    originals: np.ndarray  # of each label that is left
    removed_under: np.ndarray  # for each detection, the removed label that it matches, or -1

    def precision(self, ranking: Ranking, top: int, kind: int | None = None) -> float:
        order = np.argsort(-ranking.suspicion, kind="stable")
        order = order if kind is None else order[ranking.kinds[order] == kind]
        suspects = list(dict.fromkeys(zip(ranking.kinds[order] == MISSING, ranking.places[order], strict=True)))[:top]
        labels = {(self.removed_under if missing else self.originals)[place] for missing, place in suspects} - {-1}
        kinds = self.kinds[list(labels)]
        return float(np.sum(kinds >= 0 if kind is None else kinds == kind) / top)


def damage(annotations: Annotations, table: DetectionTable, share: float, seed: int) -> Damaged:
    rng = np.random.default_rng(seed)
    ordinary = np.flatnonzero(~(annotations.crowd | annotations.difficult))
    chosen = rng.choice(ordinary, round(share * len(ordinary)), replace=False)
    kinds = np.full(len(annotations.boxes), -1)
    kinds[chosen] = np.arange(len(chosen)) % len(KINDS)

    classes, boxes, count = annotations.class_indices.copy(), annotations.boxes.copy(), len(annotations.classes)
    classes[kinds == CLASS] = (classes[kinds == CLASS] + rng.integers(1, count, np.sum(kinds == CLASS))) % count
    frames = annotations.sizes[annotations.image_indices, ::-1]
    for row in np.flatnonzero(kinds == EDGE):
        edge, box = rng.integers(4), boxes[row]
        outwards = rng.uniform(*SHIFTS) * (box[edge] - box[edge - 2])
        fits = 0 <= box[edge] + outwards <= frames[row, edge % 2]
        box[edge] += outwards if fits and rng.random() < 0.5 else -outwards

    removed, removed_under = np.flatnonzero(kinds == MISSING), np.full(len(table.scores), -1)
    for rows, objects, ious in image_overlaps(annotations.keep_objects(kinds == MISSING), table):
        removed_under[rows] = np.where(ious.max(axis=1) >= 0.5, removed[objects][ious.argmax(axis=1)], -1)
    left = replace(annotations, class_indices=classes, boxes=boxes).keep_objects(kinds != MISSING)
    return Damaged(left, kinds, np.flatnonzero(kinds != MISSING), removed_under)


def ours(annotations: Annotations, table: DetectionTable) -> Ranking:
    found = rank_suspects(annotations, table)
    return Ranking(found.kinds, np.where(found.kinds == MISSING, found.rows, found.objects), found.log_odds)


def objectlab(annotations: Annotations, table: DetectionTable) -> dict[tuple[int, float], Ranking]:
    """Its score for each box, by kind and by the least score of the detections that it looks at."""
    rows = np.flatnonzero(table.scores >= min(PEER_THRESHOLDS))
    rows = rows[np.lexsort((table.class_indices[rows], table.image_indices[rows]))]  # the order of its results
    entries = np.column_stack([table.boxes, table.scores])
    labels, predictions = [], []
    for index, own in enumerate(np.split(rows, np.searchsorted(table.image_indices[rows], range(1, len(annotations))))):
        objects = annotations.rows(index)
        labels.append({"bboxes": annotations.boxes[objects], "labels": annotations.class_indices[objects]})
        predictions.append([entries[own[table.class_indices[own] == each]] for each in range(len(annotations.classes))])
    # cleanlab would compute the overlaps again for every call.
    inputs = rank._get_valid_inputs_for_compute_scores(rank.ALPHA, labels, predictions)
    found = {}
    for threshold in PEER_THRESHOLDS:
        high = {"auxiliary_inputs": inputs, "high_probability_threshold": threshold}
        qualities = {
            MISSING: rank.compute_overlooked_box_scores(**high),
            CLASS: rank.compute_swap_box_scores(**high),
            EDGE: rank.compute_badloc_box_scores(auxiliary_inputs=inputs, low_probability_threshold=threshold),
        }
        for kind, parts in qualities.items():
            quality = np.concatenate(parts)
            places = (rows if kind == MISSING else np.arange(len(quality)))[quality < 1]
            found[kind, threshold] = Ranking(np.full(len(places), kind), places, -quality[quality < 1])
    return found


def joined(rankings: list[Ranking]) -> Ranking:
    return Ranking(*map(np.concatenate, zip(*(vars(each).values() for each in rankings), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--truth", nargs="+", required=True, metavar="DATA")
    parser.add_argument("--detections", required=True, metavar="PATH")
    parser.add_argument("--share", type=float, default=0.05, help="of the labels that are damaged (%(default)s)")
    parser.add_argument("--top", type=int, default=100, help="suspects that are looked at (%(default)s)")
    parser.add_argument("--seeds", type=int, default=5, help="damaged copies to average over (%(default)s)")
    arguments = parser.parse_args()
    annotations = read_data(arguments.truth, need_images=False)
    table, top = read_detections(arguments.detections, annotations), arguments.top

    copies = [damage(annotations, table, arguments.share, seed) for seed in range(arguments.seeds)]
    peers = [objectlab(copy.annotations, table) for copy in copies]

    def precision(rankings: list[Ranking], kind: int | None) -> float:
        return float(np.mean([copy.precision(each, top, kind) for copy, each in zip(copies, rankings, strict=True)]))

    def peer_with(thresholds: tuple[float, ...]) -> list[Ranking]:
        return [joined([peer[key] for key in enumerate(thresholds)]) for peer in peers]

    tuned = tuple(
        max(PEER_THRESHOLDS, key=lambda threshold: precision([peer[kind, threshold] for peer in peers], kind))
        for kind in range(len(KINDS))
    )
    methods = {"detlight": [ours(copy.annotations, table) for copy in copies]}
    if table.sigmas is not None:
        methods["detlight, without the sigmas"] = [
            ours(copy.annotations, replace(table, sigmas=None)) for copy in copies
        ]
    methods |= {"ObjectLab": peer_with(PEER_DEFAULTS), f"ObjectLab, its best thresholds {tuned}": peer_with(tuned)}

    damaged = np.sum(copies[0].kinds >= 0)
    print(f"Precision of the top {top}; {damaged:,} labels are damaged; mean of {len(copies)} seeds\n")
    print(f"| Method | {' | '.join(KINDS)} | overall |\n|---|--:|--:|--:|--:|")
    for name, rankings in methods.items():
        print(f"| {name} | {' | '.join(f'{precision(rankings, kind):.2f}' for kind in (MISSING, CLASS, EDGE, None))} |")


if __name__ == "__main__":
    main()
