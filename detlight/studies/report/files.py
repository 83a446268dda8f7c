"""A comparison's folder: plots, tables in several formats, and one page that holds it all."""

import base64
import mimetypes
from pathlib import Path

import jinja2

from detlight.reports.plots import save_figure
from detlight.reports.tables import markdown_text, show
from detlight.storage import write_text
from detlight.studies.analysis.comparison import Comparison, numbers, runs, tables, verdicts
from detlight.studies.report import plots

DPI = 200
PAGE, EXAMPLES = "report.html", "examples.jpg"
SEEDS = "A line is the mean over seeds, and its band their range."
PLOTS = {
    "differences.png": (
        plots.plot_differences,
        "Differences",
        "Where a bar crosses zero, the runs cannot tell that variant from the baseline.",
    ),
    "ap_by_threshold.png": (
        plots.plot_thresholds,
        "AP against IoU threshold",
        "Tighter boxes show at the high thresholds; finding more objects shows at the low ones.",
    ),
    "ap_by_angle.png": (
        plots.plot_angles,
        "AP against test angle",
        "The test images are turned, and the true boxes are taken from the turned outlines.",
    ),
    "training.png": (
        plots.plot_training,
        "Training curves",
        f"Losses have different scales, so these are yardsticks that all share. {SEEDS} "
        "Boxes look best at the very start, while most positive regions are still the true boxes themselves.",
    ),
    "calibration.png": (
        plots.plot_calibrations,
        "Sigma calibration",
        f"Over the edges of true positives. Below the Gaussian curve, a model is too sure of its boxes. {SEEDS}",
    ),
    EXAMPLES: (
        plots.plot_examples,
        "The same images, side by side",
        "Each variant's first seed, with as many of its best detections as the image has objects.",
    ),
}
FILES = (PAGE, "comparison.md", "comparison.tex", "comparison.csv", "runs.csv", *PLOTS)


def write_files(folder: Path, comparison: Comparison) -> None:
    found, sentences = tables(comparison), verdicts(comparison)
    remarks = [f"{markdown_text(line)}\n" for line in (*sentences, *comparison.notes, comparison.scope)]
    write_text(folder / "comparison.md", "\n".join([*(table.markdown() for table in found.values()), *remarks]))
    latex = ["% Needs \\usepackage{booktabs}", *(table.latex() for table in found.values())]
    write_text(folder / "comparison.tex", "\n".join(latex))
    for name, table in {"comparison.csv": numbers(comparison), "runs.csv": runs(comparison)}.items():
        write_text(folder / name, table.csv())

    pictures = []
    for name, (plot, title, caption) in PLOTS.items():
        if not _has_content(name, comparison):
            continue
        save_figure(folder / name, plot(comparison), DPI)
        encoded = base64.b64encode((folder / name).read_bytes()).decode()
        source = f"data:{mimetypes.guess_type(name)[0]};base64,{encoded}"
        pictures.append({"title": title, "caption": caption, "source": source, "name": Path(name).stem})
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters["show"] = show
    page = pages.from_string(Path(__file__).with_name(PAGE).read_text(encoding="utf-8"))
    content = {"verdicts": sentences, "tables": found, "pictures": pictures, "runs": runs(comparison)}
    write_text(folder / PAGE, page.render(comparison=comparison, **content))


def _has_content(plot: str, comparison: Comparison) -> bool:
    return {
        "differences.png": len(comparison.results) > 1,
        "ap_by_angle.png": len(comparison.angles) > 1,
        "training.png": any(result.runs[0].curves for result in comparison.results),
        "calibration.png": any(result.within_sigmas is not None for result in comparison.results),
        EXAMPLES: bool(comparison.shown),
    }.get(plot, True)
