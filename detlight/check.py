"""Say what a data set holds and what is wrong with it, before any training.

  python -m detlight.check train.json --val val.json --config configs/bccd/faster_rcnn.yaml

Every image is decoded. With a config, the contact sheet shows samples after its augmentation, and the boxes are
compared with its anchors. Exit status: 0 if training would accept the data, otherwise 2.
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detlight.annotations import Annotations
from detlight.command import command_parser, run
from detlight.config.build import build
from detlight.config.files import Config, find_config, read_layers
from detlight.config.schema import without_auto
from detlight.data.images import load_image
from detlight.data.proposals import Proposals
from detlight.data.recipes import without_foreign_validation
from detlight.data.settings import Augmentation, ImageSize
from detlight.data.sources import FORMS, validation_source
from detlight.data.survey import PERCENTILES, Decoded, decode_all, describe, shared_images
from detlight.data.trainable import inspect_training_data
from detlight.errors import UserError
from detlight.inference.switches import SWITCHES
from detlight.reports.contact_sheet import Picture, contact_sheet, is_contact_sheet
from detlight.reports.drawing import save_image
from detlight.reports.suspect_labels import print_suspects
from detlight.reports.tables import print_table
from detlight.storage import Outputs

VERSION = 1  # of the JSON
PICTURES = 16
LISTED = 20  # problems and shared images on the terminal; the JSON has all


def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser("check", __doc__)
    parser.add_argument("data", nargs="*", metavar="DATA", help=f"{FORMS}; by default the config's data")
    parser.add_argument("--val", action="append", metavar="DATA", help="validation data, to compare with DATA")
    parser.add_argument("--images", metavar="DIR", help="the images, if they are not where the layout keeps them")
    parser.add_argument("--val_images", metavar="DIR", help="the validation images, if they are elsewhere again")
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help="for anchors and augmentation")
    parser.add_argument("--checkpoint", metavar="FILE", help="rank the labels that this detector finds doubtful")
    parser.add_argument("--trust_code", **SWITCHES["trust_code"])
    parser.add_argument("--out", default="runs/check", metavar="DIR", help="for the pictures (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    arguments = parser.parse_args(argv)
    config = _read_config(arguments.config) if arguments.config else None
    sources = dict(config["data"]) if config and not arguments.data else {}
    sources |= {key: value for key, value in (vars(arguments) | {"train": arguments.data}).items() if value}
    sources["val"] = sources.get("val") or validation_source(sources.get("train") or [])

    if arguments.checkpoint:
        from detlight.inference.label_review import LabelReview  # torch takes seconds

        review = LabelReview(arguments.checkpoint, Path(arguments.out).expanduser(), arguments.trust_code)
    report = check(sources, config, Path(arguments.out).expanduser() / "contact_sheet.png")
    if arguments.checkpoint and not report["problems"]:
        report["suspects"] = review.run(sources)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    for problem in report["problems"][:LISTED]:
        print(f"error: {problem}", file=sys.stderr)
    if len(report["problems"]) > LISTED:
        print(f"error: {len(report['problems']) - LISTED:,} more, which --json lists", file=sys.stderr)
    return 2 if report["problems"] else 0


def check(sources: Config, config: Config | None, sheet: Path) -> dict[str, Any]:
    """`sources` has the keys of a config's `data` section: train, and optionally val, images and val_images."""
    outputs = Outputs(sheet.parent, "check", recognize=is_contact_sheet).check([sheet])
    section = config and config["data"].get("augmentation")
    augmentation = build(Augmentation, without_auto(section), "data.augmentation") if section else None
    val_data, images, val_images = (sources.get(key) for key in ("val", "images", "val_images"))
    train, val, problems = inspect_training_data(sources.get("train") or [], val_data, images, val_images, augmentation)
    decoded, survey = _survey(train, sources.get("proposals"), problems)
    report = {"version": VERSION, **survey, "pixel_range": train.pixel_range}
    if val is not None:
        val_decoded, report["val"] = _survey(val, sources.get("val_proposals") or sources.get("proposals"), problems)
        report["in_train_and_val"] = [[train.files[i], val.files[j]] for i, j in shared_images(decoded, val_decoded)]
    if config is not None and not problems:
        from detlight.training.auto.choices import choose, describe_choices, with_chosen

        config = with_chosen(config, chosen := choose(config, train, val, {}))
        if text := describe_choices(chosen):
            print(text, file=sys.stderr)
    if config is not None and not problems and (rpn := config["model"]["rpn"]) is not None:
        from detlight.reports.anchor_coverage import anchor_coverage

        size = build(ImageSize, config["data"]["size"], "data.size")
        report["anchors"] = anchor_coverage(train, size, config["model"]["backbone"]["strides"], rpn)
    if sound := np.random.default_rng(0).permutation(list(decoded.digests))[:PICTURES].tolist():
        pictures = _plain(train, sound) if config is None or problems else _augmented(train, sound, config)
        with outputs.writing():
            save_image(sheet, contact_sheet(pictures))
        report["contact_sheet"] = str(sheet)
    return report | {"problems": list(dict.fromkeys(problems))}


def _survey(annotations: Annotations, proposals: object, problems: list[str]) -> tuple[Decoded, dict[str, Any]]:
    """Adds to `problems` what training would meet only after reading the annotations."""
    decoded, files = decode_all(annotations, os.cpu_count() or 1), annotations.files.tolist()
    problems += decoded.problems
    if isinstance(proposals, str) and proposals.endswith(".npz") and not problems:
        try:
            Proposals.load(proposals, annotations)
        except (UserError, OSError) as error:
            problems.append(str(error))
    return decoded, describe(annotations) | {
        "identical_images": [[files[i], files[j]] for i, j in shared_images(decoded, decoded)],
        "blank_images": [files[index] for index in decoded.blank],
    }


def _read_config(files: list[str]) -> Config:
    """As `fit` reads it. Of a staged run, this is the first stage."""
    from detlight.training.auto.choices import settle_validation
    from detlight.training.fits import resolve

    sys.path += [str(find_config(file).parent) for file in files]
    config = next(iter(resolve(without_foreign_validation(read_layers(files)), check_paths=False).values())).config
    settle_validation(config["data"])
    return config


def _plain(train: Annotations, indices: list[int]) -> list[Picture]:
    names = np.array(train.classes)[train.class_indices]
    return [Picture(load_image(train, i), train.boxes[train.rows(i)], names[train.rows(i)].tolist()) for i in indices]


def _augmented(train: Annotations, indices: list[int], config: Config) -> list[Picture]:
    from detlight.training.datamodule import DetectionData

    dataset, pictures = build(DetectionData, config["data"], "data").training_set(train), []
    for epoch in range(PICTURES):  # a small data set shows each image in several ways
        image, target = dataset[epoch, indices[epoch % len(indices)]]
        labels = zip(target["labels"].tolist(), target["iscrowd"].tolist(), strict=True)
        names = [train.classes[label - 1] + " (ignored)" * is_ignored for label, is_ignored in labels]
        pictures.append(Picture(image.permute(1, 2, 0).numpy(), target["boxes"].numpy(), names))
    return pictures


def _print_report(report: dict[str, Any]) -> None:
    sets = {"train": report, "val": report["val"]} if "val" in report else {"data": report}

    def compare(title: str, heading: str, counts: list[dict[str, int]]) -> None:
        names = dict.fromkeys(name for column in counts for name in column)
        if names:
            print_table(title, [heading, *sets], [[name, *(part.get(name, 0) for part in counts)] for name in names])

    totals = ("images", "empty_images", "boxes", "crowd_or_difficult")
    counts = [{key.replace("_", " "): part[key] for key in totals} | part["box_areas"] for part in sets.values()]
    compare("Counts", "", counts)
    compare("Boxes by class", "class", [part["class_counts"] for part in sets.values()])
    rows = [[name.replace("_", " "), *map("{:g}".format, row.values())] for name, row in report["sizes"].items()]
    print_table("Sizes, in original pixels", ["", *PERCENTILES], rows)
    if anchors := report.get("anchors"):
        rows = [
            [f"matched: {anchors['positive_iou']:g} or more", anchors["matched"]],
            ["weakly matched: in between", anchors["weakly_matched"]],
            [f"unmatched: under {anchors['negative_iou']:g}", anchors["unmatched"]],
        ]
        print_table("Boxes by their best anchor", ["IoU", "boxes"], rows)
    compare("Repaired", "flaw", [part["repairs"] for part in sets.values()])
    if pairs := [pair for part in sets.values() for pair in part["identical_images"]]:
        print_table(f"{len(pairs):,} images have the same pixels as another", ["first", "again"], pairs[:LISTED])
    if blank := [[file] for part in sets.values() for file in part["blank_images"]]:
        print_table(f"{len(blank):,} images have boxes, but show only one colour", ["image"], blank[:LISTED])
    if report["pixel_range"]:
        print("16-bit images are scaled so that {} is black and {} is white.".format(*report["pixel_range"]))
    if shared := report.get("in_train_and_val"):
        print_table(f"{len(shared):,} images are in both train and val, which inflates AP", [*sets], shared[:LISTED])
    if "suspects" in report:
        print_suspects(report["suspects"])
    if "contact_sheet" in report:
        print(f"Contact sheet: {report['contact_sheet']}")
    if not report["problems"]:
        print("Nothing stops training.")


if __name__ == "__main__":
    run(main)
