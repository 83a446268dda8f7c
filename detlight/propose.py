"""Find region proposals for a data set, store them, and report their recall.

  python -m detlight.propose ImageSets/Main/test.txt
  python -m detlight.propose train.json --checkpoint rpn.ckpt --out train_proposals.npz

DATA is a COCO JSON file, a VOC split file or a folder of VOC XML files; several are their union.
Selective search is used unless a checkpoint is given. `fit --data.proposals FILE` trains on the stored file.
"""

import argparse
import json
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from detlight.annotations import Annotations
from detlight.command import command_parser, run
from detlight.data.proposals import Proposals, cached_selective_search
from detlight.data.selective_search import SelectiveSearch
from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.inference.switches import SWITCHES
from detlight.metrics.recall import THRESHOLDS, proposal_recall
from detlight.reports.tables import print_table
from detlight.storage import Outputs, free_path


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = command_parser("propose", __doc__)
    parser.add_argument("data", nargs="+", metavar="DATA")
    parser.add_argument("--images", metavar="DIR", help="the images, if they are not where the layout keeps them")
    parser.add_argument("--checkpoint", metavar="FILE", help="use this model's RPN")
    parser.add_argument("--trust_code", **SWITCHES["trust_code"])
    parser.add_argument("--device", help="for the RPN: cpu, cuda, cuda:1 (default: a GPU if there is one)")
    parser.add_argument("--out", metavar="FILE", help="default: a new proposals*.npz in this folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    search = parser.add_argument_group("selective search (--max_proposals also applies to an RPN)")
    for name, default in vars(SelectiveSearch()).items():
        values = default if isinstance(default, tuple) else (default,)
        search.add_argument(
            f"--{name}",
            type=type(values[0]),
            nargs="+" if values is default else None,
            metavar="X",
            help=f"default: {' '.join(map(str, values))}",
        )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    given = {
        field.name: value for field in fields(SelectiveSearch) if (value := getattr(arguments, field.name)) is not None
    }
    settings = SelectiveSearch(**given)
    if arguments.checkpoint and (unused := given.keys() - {"max_proposals"}):
        raise UserError(f"--{min(unused)} is a setting of selective search, which --checkpoint replaces")
    out = Path(arguments.out).expanduser() if arguments.out else free_path("proposals", ".npz")
    if out.suffix != ".npz":
        raise UserError(f"--out must be a file that ends in .npz, not {out}")
    outputs = Outputs(out.parent, "propose", [arguments.checkpoint], _holds_proposals).check([out])

    annotations = read_data(arguments.data, arguments.images)
    if arguments.checkpoint:
        proposals = _from_rpn(annotations, arguments)
    else:
        proposals = cached_selective_search(annotations, settings)
    with outputs.writing():
        proposals.save(out, annotations)

    recall = proposal_recall(annotations, proposals)
    if arguments.json:
        counts = {"images": len(proposals), "proposals": len(proposals.boxes)}
        print(json.dumps({"version": 1, "file": str(out), **counts, "recall": recall}, indent=2))
    else:
        print_table(
            f"Recall on {len(proposals):,} images, with {len(proposals.boxes) / len(proposals):,.0f} proposals each",
            ["at most", *(f"IoU {threshold}" for threshold in THRESHOLDS), "mean best IoU"],
            [[count, *row.values()] for count, row in recall.items()],
        )
        print(f"The proposals are in {out}", file=sys.stderr)


def _holds_proposals(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return {"version.npy", "images.npy", "boxes.npy", "offsets.npy"} == set(archive.namelist())


def _from_rpn(annotations: Annotations, arguments: argparse.Namespace) -> Proposals:
    from detlight.inference.datasets import propose_data_set
    from detlight.inference.predictor import load

    predictor = load(arguments.checkpoint, arguments.device, trust_code=arguments.trust_code)
    if (limit := arguments.max_proposals) and (rpn := predictor.detector.rpn) is not None:
        rpn.train_proposals = limit
        rpn.train_candidates = max(limit, rpn.train_candidates)
    return propose_data_set(predictor, annotations)


if __name__ == "__main__":
    run(main)
