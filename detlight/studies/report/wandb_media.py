"""A comparison as tables and charts, in a W&B run of its own beside the runs that it compares."""

from pathlib import Path
from typing import Any

from detlight.reports.plots import SIGMA_MULTIPLES
from detlight.reports.tables import Table
from detlight.runs.wandb_run import WandbRun, WandbSettings
from detlight.studies.analysis.comparison import THRESHOLDS, Comparison, numbers, runs, tables, verdicts

PREFIX = "comparison/"
# The title and the two axes of each chart of lines.
LINES = {
    "ap_by_threshold": ("AP against IoU threshold", "threshold", "AP"),
    "ap_by_angle": ("AP against test angle", "angle", "AP"),
    "calibration": ("Share of edges within a multiple of their sigma", "multiple", "share"),
}


def log_comparison(
    comparison: Comparison, settings: WandbSettings, folder: Path, run_id: str, examples: Path
) -> str | None:
    """Returns where it went, as `WandbRun.where` does."""
    config = {"variants": {result.name: result.seeds for result in comparison.results}, "angle": comparison.angle}
    run = WandbRun(settings, folder, run_id, {"comparison": config}, rows=[])
    picture = examples if settings.log_images and comparison.shown else None
    run.log_with_media({"step": 0}, lambda: _media(comparison, picture))
    where = run.where
    run.close(finished=True)
    return where


def _media(comparison: Comparison, picture: Path | None) -> dict[str, Any]:
    import wandb

    said = Table("Verdicts", ["verdict"], [[line] for line in (*verdicts(comparison), *comparison.notes)])
    found = tables(comparison) | {"numbers": numbers(comparison), "runs": runs(comparison), "verdicts": said}
    media: dict[str, Any] = {
        name: wandb.Table(list(table.header), [list(row) for row in table.rows]) for name, table in found.items()
    }
    means = [[result.name, float(result.values("AP").mean())] for result in comparison.results]
    media["ap"] = wandb.plot.bar(wandb.Table(["variant", "AP"], means), "variant", "AP", "Mean AP over seeds")
    for name, points in _points(comparison).items():
        title, x, y = LINES[name]
        media[name] = wandb.plot.line(wandb.Table(["variant", x, y], points), x, y, stroke="variant", title=title)
    if picture is not None:
        media["examples"] = wandb.Image(str(picture))
    return {PREFIX + name: item for name, item in media.items()}


def _points(comparison: Comparison) -> dict[str, list[Any]]:
    """For each of LINES that has any, rows of a variant's name, x, and the mean of y over its seeds."""
    points: dict[str, list[Any]] = {}
    for result in comparison.results:
        curves = {"ap_by_threshold": {place: result.values(name) for name, place in THRESHOLDS.items()}}
        if len(comparison.angles) > 1:
            curves["ap_by_angle"] = {angle: result.values(angle) for angle in comparison.angles}
        if result.within_sigmas is not None:
            curves["calibration"] = dict(zip(SIGMA_MULTIPLES.tolist(), result.within_sigmas.T, strict=True))
        for name, curve in curves.items():
            points.setdefault(name, []).extend([result.name, x, float(y.mean())] for x, y in curve.items())
    return points
