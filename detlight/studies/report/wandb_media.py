"""A comparison as tables, charts and files, in a W&B run of its own beside the runs that it compares."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detlight.reports.plots import SIGMA_MULTIPLES
from detlight.reports.tables import Table
from detlight.runs.wandb_run import WandbRun, WandbSettings
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.quantities import THRESHOLDS
from detlight.studies.report.files import FILES, PAGE, SPREADSHEETS

PREFIX = "comparison/"
# The title and the two axes of each chart of lines.
LINES = {
    "ap_by_threshold": ("AP against IoU threshold", "threshold", "AP"),
    "ap_by_angle": ("AP against test angle", "angle", "AP"),
    "ap_by_value": ("AP against the swept value", "value", "AP"),
    "calibration": ("Share of edges within a multiple of their sigma", "multiple", "share"),
}


def log_comparison(
    comparison: Comparison, tables: Mapping[str, Table], settings: WandbSettings, folder: Path, run_id: str
) -> str | None:
    """With the files in `folder`. Returns where it went, as `WandbRun.where` does."""
    config = {"variants": {result.name: result.seeds for result in comparison.results}, "angle": comparison.angle}
    run = WandbRun(settings, folder, run_id, {"comparison": config}, rows=[])
    files = [folder / name for name in FILES if (folder / name).exists()]
    if comparison.pictures and not settings.log_images:
        files = [file for file in files if file.suffix != ".jpg" and file.name != PAGE]

    def build() -> dict[str, Any]:
        for file in files:  # copies, since W&B's own links would break if an offline run is moved
            run.run.save(shutil.copy(file, run.run.dir), base_path=run.run.dir, policy="now")
        return _media(comparison, tables, [file for file in files if file.suffix == ".jpg"])

    run.log_with_media({"step": 0}, build)
    where = run.where
    run.close(finished=True)
    return where


def _media(comparison: Comparison, tables: Mapping[str, Table], pictures: list[Path]) -> dict[str, Any]:
    import wandb

    found = {**tables, **{name: build(comparison) for name, build in SPREADSHEETS.values()}}
    media: dict[str, Any] = {
        name: wandb.Table(list(table.header), [list(row) for row in table.rows]) for name, table in found.items()
    }
    means = [[result.name, result.mean("AP")] for result in comparison.results]
    media["ap"] = wandb.plot.bar(wandb.Table(["variant", "AP"], means), "variant", "AP", "Mean AP over seeds")
    for name, points in _points(comparison).items():
        title, x, y = LINES[name]
        media[name] = wandb.plot.line(wandb.Table(["variant", x, y], points), x, y, stroke="variant", title=title)
    media |= {picture.stem: wandb.Image(str(picture)) for picture in pictures}
    return {PREFIX + name: item for name, item in media.items()}


def _points(comparison: Comparison) -> dict[str, list[Any]]:
    """For each of LINES that has any, rows of a variant's name, x, and the mean of y over its seeds."""
    points: dict[str, list[Any]] = {}
    for result in comparison.results:
        curves = {"ap_by_threshold": {place: result.values(name) for name, place in THRESHOLDS.items()}}
        if len(comparison.angles) > 1:
            curves["ap_by_angle"] = {angle: result.values(angle) for angle in comparison.angles}
        if swept := {each.value: each.values("AP") for each in result.points if each.is_numeric}:
            curves["ap_by_value"] = dict(sorted(swept.items()))
        if result.within_sigmas is not None:
            curves["calibration"] = dict(zip(SIGMA_MULTIPLES.tolist(), result.within_sigmas.T, strict=True))
        for name, curve in curves.items():
            points.setdefault(name, []).extend([result.name, x, float(y.mean())] for x, y in curve.items())
    return points
