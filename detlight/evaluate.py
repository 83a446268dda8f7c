"""Score a checkpoint, or a file of detections.

  python -m detlight.evaluate --checkpoint runs/demo/checkpoints/best.ckpt
  python -m detlight.evaluate --checkpoint best.ckpt --truth test.json --nms gaussian --voting --out report
  python -m detlight.evaluate --truth ImageSets/Main/test.txt --detections results/ --protocol voc07

DATA is a COCO JSON file, a VOC split file or a folder of VOC XML files; several are their union.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from detlight.annotations import Annotations, DetectionTable
from detlight.command import command_parser, run
from detlight.data.downloads import NAMES
from detlight.data.results import read_detections
from detlight.data.sources import align_classes, inspect_data, read_data
from detlight.errors import UserError
from detlight.inference.switches import add_switches, given_switches
from detlight.metrics.protocols import OVERLAPS, PROTOCOLS
from detlight.metrics.scoring import score
from detlight.reports.tables import print_scores


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = command_parser("evaluate", __doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--checkpoint", type=_path, metavar="FILE")
    source.add_argument("--detections", type=_path, metavar="PATH", help="COCO results, or a folder of devkit files")
    parser.add_argument(
        "--truth", nargs="+", action="extend", metavar="DATA", help="default: the checkpoint's validation data"
    )
    parser.add_argument("--images", metavar="DIR", help="the images, if they are not where the layout keeps them")
    parser.add_argument("--protocol", choices=PROTOCOLS, default="coco")
    parser.add_argument("--overlap", choices=OVERLAPS, default="iou", help="what a match is judged by")
    parser.add_argument("--angle", type=float, default=0.0, help="rotate the test images anticlockwise, in degrees")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    parser.add_argument(
        "--out", type=_path, metavar="DIR", help="write scores, detections, plots and the worst images here"
    )
    parser.add_argument("--confusion_score", type=float, default=0.5, metavar="X", help="least score in that matrix")
    add_switches(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    if arguments.out:
        from detlight.reports.evaluation_files import claim_report, write_report  # Matplotlib is slow to import

        outputs = claim_report(arguments.out, [arguments.checkpoint, arguments.detections, *(arguments.truth or ())])
    with redirect_stdout(sys.stderr):  # whatever a library prints must not spoil the JSON
        annotations, table = _detect(arguments) if arguments.checkpoint else _read(arguments)
    scores = score(annotations, table, arguments.protocol, arguments.overlap, arguments.max_detections)
    cap = scores.matches.protocol.max_detections
    if cap and (left_out := int((scores.matches.ranks >= cap).sum())):
        print(
            f"{left_out:,} detections are past {cap} for their image and class: see --max_detections", file=sys.stderr
        )

    if arguments.json:
        print(json.dumps(scores.to_json(), indent=2))
    else:
        print_scores(scores)
    if arguments.out:
        write_report(outputs, scores, arguments.confusion_score, lambda: _locate_images(arguments, annotations))
        print(f"Scores, detections and plots are in {arguments.out}", file=sys.stderr)


def _read(arguments: argparse.Namespace) -> tuple[Annotations, DetectionTable]:
    if not arguments.truth:
        raise UserError("--detections needs --truth DATA to compare them with")
    if switches := given_switches(arguments).keys() - {"max_detections"}:
        raise UserError(f"--{min(switches)} needs --checkpoint: detections in a file are scored as they are")
    annotations = _rotated(read_data(arguments.truth, arguments.images, need_images=False), arguments.angle)
    table = read_detections(arguments.detections, annotations)
    covered = set(table.image_indices.tolist())
    if not covered.issuperset(annotations.image_indices.tolist()):
        print(
            f"{len(annotations) - len(covered):,} of {len(annotations):,} images have no detection at all, so their "
            "objects count as missed; do the detections cover only part of the data?",
            file=sys.stderr,
        )
    return annotations, table


def _detect(arguments: argparse.Namespace) -> tuple[Annotations, DetectionTable]:
    from detlight.inference.datasets import detect_data_set, read_validation
    from detlight.inference.predictor import load

    truth, images, checkpoint = arguments.truth, arguments.images, arguments.checkpoint
    annotations = read_data(truth, images) if truth else read_validation(checkpoint, images)
    predictor = load(checkpoint, **given_switches(arguments))
    annotations = _rotated(align_classes(annotations, predictor.classes), arguments.angle)
    return annotations, detect_data_set(predictor, annotations)


def _locate_images(arguments: argparse.Namespace, annotations: Annotations) -> Annotations | None:
    """A file of detections is scored without the images, so they are looked for only now, and never downloaded."""
    if arguments.checkpoint:
        return annotations
    problems = [
        f"{name} would have to download them" for name in arguments.truth if name in NAMES and NAMES[name].images
    ]
    if not problems:
        located, problems = inspect_data(arguments.truth, arguments.images)
    if problems:
        print(f"The worst images are not drawn: {problems[0]}", file=sys.stderr)
        return None
    return _rotated(located, arguments.angle)


def _rotated(annotations: Annotations, degrees: float) -> Annotations:
    if degrees == 0:
        return annotations
    from detlight.data.rotation import rotated_test_set

    return rotated_test_set(annotations, degrees)


def _path(text: str) -> Path:
    return Path(text).expanduser()


if __name__ == "__main__":
    run(main)
