"""Compare variants: is a difference in AP more than the noise of seeds and test images?

  python -m detlight.compare runs/study-instant
  python -m detlight.compare runs/base-0 runs/base-1 runs/giou-0 runs/giou-1 --out report

Runs whose configs differ only in the seed are one variant. The first variant is the baseline.
"""

from collections.abc import Sequence
from pathlib import Path

from detlight.command import command_parser, run
from detlight.storage import free_path
from detlight.studies.plan import COMPARISON, MANIFEST


def main(argv: Sequence[str] | None = None) -> None:
    parser = command_parser("compare", __doc__)
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a study, a run, or a folder of runs")
    parser.add_argument("--out", metavar="DIR", help="default: comparison/ in the study, or a new one in runs/")
    parser.add_argument("--baseline", metavar="NAME", help="the variant that the others are set against")
    parser.add_argument("--names", nargs="+", default=[], metavar="NAME", help="of the variants, in their order")
    parser.add_argument("--margin", type=float, metavar="POINTS", help="of AP, within which two are equal; default 0.5")
    parser.add_argument("--metrics", nargs="+", metavar="NAME", help="to show beside AP, such as AP50 APs 'GIoU AP'")
    parser.add_argument("--angle", type=float, default=0.0, help="compare at one of a study's test angles")
    parser.add_argument("--truth", nargs="+", default=[], metavar="DATA", help="the validation data, if it has moved")
    parser.add_argument("--images", metavar="DIR", help="its images, if they are not where the layout keeps them")
    parser.add_argument("--no-pictures", action="store_true", help="put none of the data's images into the report")
    parser.add_argument("--wandb", choices=("auto", "offline", "disabled"), help="default: as the runs had it")
    parser.add_argument("--dashboard", action="store_true", help="save a W&B dashboard of the study")
    arguments = parser.parse_args(argv)

    from detlight.studies.analysis.measuring import measure
    from detlight.studies.report.wandb_dashboard import check_dashboard, save_dashboard
    from detlight.studies.reporting import claim_folder, report, wandb_settings
    from detlight.studies.runs import find_runs

    folders = [Path(name).expanduser() for name in arguments.folders]
    found = find_runs(folders, arguments.names, arguments.baseline)
    found.margin = found.margin if arguments.margin is None else arguments.margin
    found.metrics = arguments.metrics or found.metrics
    settings = wandb_settings(found, arguments.wandb)
    if arguments.dashboard:
        check_dashboard(settings)
    is_study = len(folders) == 1 and (folders[0] / MANIFEST).exists()
    default = folders[0] / COMPARISON if is_study else free_path(f"runs/{COMPARISON}")
    claim_folder(out := Path(arguments.out or default).expanduser())
    comparison = measure(found, arguments.angle, arguments.truth, arguments.images, not arguments.no_pictures)
    report(comparison, out, settings)
    if arguments.dashboard:
        print(f"The dashboard is {save_dashboard(settings, bool(found.sweeps))}")


if __name__ == "__main__":
    run(main)
