"""Handing a comparison over: to the terminal, to files and to W&B."""

import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from detlight.reports.tables import Table, show
from detlight.runs.wandb_run import WandbSettings
from detlight.storage import Outputs, written_with
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.measuring import measure
from detlight.studies.analysis.verdicts import judge
from detlight.studies.plan import COMPARISON
from detlight.studies.report.files import FILES, PAGE, write_files
from detlight.studies.report.tables import tables
from detlight.studies.report.wandb_media import log_comparison
from detlight.studies.report.wording import sentences
from detlight.studies.runs import Found, find_runs


def compare_study(study: Path) -> None:
    with FileLock(study / ".lock"):  # two jobs of an array can both be the last
        found = find_runs([study])
        claim_folder(study / COMPARISON)
        comparison = measure(found)
        report(comparison, study / COMPARISON, wandb_settings(found))


def claim_folder(folder: Path) -> Outputs:
    """Refuse a folder in which a comparison would replace files that are not its own."""

    def is_from_first_release(path: Path) -> bool:  # which left the ledger empty
        is_marked = outputs.ledger.is_file() and outputs.ledger.stat().st_size == 0
        return is_marked and written_with(path, outputs.ledger)

    outputs = Outputs(folder, "comparison", recognize=is_from_first_release)
    return outputs.check(folder / name for name in FILES)


def wandb_settings(found: Found, mode: Any = None) -> WandbSettings:
    """As the baseline's runs had them, except that images go only if every run sent its own."""
    runs = [run for variant in found.variants.values() for run in variant]
    config = runs[0].config
    settings = WandbSettings(**config["wandb"])
    return replace(
        settings,
        mode=mode or ("disabled" if config["trainer"]["logger"] is False else settings.mode),
        job_type="comparison",
        name=f"{found.name}: comparison",
        log_images=all(run.config["wandb"]["log_images"] for run in runs),
    )


def report(comparison: Comparison, folder: Path, settings: WandbSettings) -> None:
    verdicts, found = judge(comparison), tables(comparison)
    with claim_folder(folder).writing(clear=True):
        write_files(folder, comparison, verdicts, found)
    said = sentences(comparison, verdicts)
    for name in ("scores", "differences"):
        if name in found:
            found[name].print()
    found["verdicts"] = Table("Verdicts", ["verdict"], [[line] for line in (*said, *comparison.notes)])
    # The same figures are the same W&B run, however often they are compared.
    run_id = uuid.uuid5(uuid.NAMESPACE_URL, ascii([folder.resolve(), found])).hex[:12]
    if where := log_comparison(comparison, found, settings, folder, run_id):
        print(f"W&B: {where}")
    print(f"The report is {folder / PAGE}; its plots and tables lie beside it.")
    for line in (comparison.description, *comparison.notes, "", *said):
        print(show(line), flush=True)
