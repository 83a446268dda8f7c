"""A comparison's folder: tables in several formats, plots, and one page that holds it all."""

import base64
import json
import mimetypes
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from detlight.errors import UserError
from detlight.reports.plots import save_figure
from detlight.reports.tables import Table, markdown_text, show
from detlight.storage import write_text
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.verdicts import Verdict
from detlight.studies.report import curve_plots, difference_plots, pictures
from detlight.studies.report.latex import Best, latex
from detlight.studies.report.tables import breakdown_numbers, numbers, runs
from detlight.studies.report.wording import as_json, sentences

DPI, PAGE_DPI = 200, 106  # the second makes the widest plot as wide as the page
PAGE = "report.html"
SEEDS = "A line is the mean over seeds, and its band their range."
BOLD: dict[str, Best] = {"scores": max, "angles": max, "sweeps": max, "cost": min}
LONGEST_LATEX = 100  # rows
SPREADSHEETS = {  # each with its name in W&B
    "comparison.csv": ("numbers", numbers),
    "runs.csv": ("runs", runs),
    "breakdown.csv": ("breakdown", breakdown_numbers),
}


@dataclass(frozen=True)
class Plot:
    draw: Callable[[Comparison], Figure]
    title: str
    caption: str
    has_content: Callable[[Comparison], bool] = lambda comparison: len(comparison.results) > 1


# Each PNG has a PDF beside it. The JPEGs show images of the data.
PLOTS = {
    "differences.png": Plot(
        difference_plots.plot_differences,
        "Differences",
        "Where a bar crosses zero, the runs do not show which is better. The grey band is the margin for equal AP. "
        "The paired IoU is the mean IoU on the objects that both variants find.",
    ),
    "sweeps.png": Plot(
        difference_plots.plot_sweeps,
        "AP against the swept value",
        "The dashed line is the baseline. A bar is the 95% interval of the difference from it.",
        lambda comparison: any(each.key for each in comparison.results),
    ),
    "ap_by_threshold.png": Plot(
        curve_plots.plot_thresholds,
        "AP against IoU threshold",
        "Tighter boxes show at the high thresholds; finding more objects shows at the low ones.",
        lambda comparison: True,
    ),
    "ap_by_angle.png": Plot(
        curve_plots.plot_angles,
        "AP against test angle",
        "The test images are rotated, and the ground truth is taken from the rotated outlines.",
        lambda comparison: len(comparison.angles) > 1,
    ),
    "errors.png": Plot(
        difference_plots.plot_errors,
        "Kinds of error",
        "TIDE's six errors at IoU 0.5. To the left of zero, a variant loses less AP50 to that error than the baseline.",
    ),
    "sizes.png": Plot(
        difference_plots.plot_sizes,
        "Object sizes",
        "As in COCO, a small object covers up to 32 by 32 pixels, and a large one over 96 by 96.",
    ),
    "classes.png": Plot(
        difference_plots.plot_classes,
        "Classes",
        "The most frequent classes, with their numbers of objects. By chance, one bar in twenty misses zero.",
    ),
    "largest_differences.jpg": Plot(
        pictures.plot_largest_differences,
        "The images where they differ most",
        "The largest gains and losses in objects found, as a mean over seeds and IoU thresholds. Each image shows a "
        "typical pair of runs, with as many detections as it has objects. These are extremes, not evidence.",
        lambda comparison: comparison.pictures and bool(pictures.compared_images(comparison)),
    ),
    "training.png": Plot(
        curve_plots.plot_training,
        "Training curves",
        f"Losses have different scales, so these are metrics that all share. {SEEDS} "
        "Boxes look best at the very start, while most positive RoIs are still the ground truth itself.",
        lambda comparison: any(each.runs[0].curves for each in comparison.results),
    ),
    "calibration.png": Plot(
        curve_plots.plot_calibrations,
        "Sigma calibration",
        f"Over the edges of true positives. Below the Gaussian curve, a model is too sure of its boxes. {SEEDS}",
        lambda comparison: any(each.within_sigmas is not None for each in comparison.results),
    ),
    "examples.jpg": Plot(
        pictures.plot_examples,
        "The same images, side by side",
        "Each variant's first seed, with as many of its best detections as the image has objects.",
        lambda comparison: comparison.pictures,
    ),
}
VECTORS = {name: name.replace(".png", ".pdf") for name in PLOTS if name.endswith(".png")}
FILES = (PAGE, "verdicts.json", "comparison.md", "comparison.tex", *SPREADSHEETS, *PLOTS, *VECTORS.values())


def write_files(folder: Path, comparison: Comparison, verdicts: Sequence[Verdict], tables: Mapping[str, Table]) -> None:
    said = sentences(comparison, verdicts)
    write_text(folder / "verdicts.json", json.dumps(as_json(comparison, verdicts), indent=2, ensure_ascii=False))
    remarks = [f"{markdown_text(line)}\n" for line in (*said, *comparison.notes, comparison.description)]
    write_text(folder / "comparison.md", "\n".join([*remarks, *(table.markdown() for table in tables.values())]))
    floats = [latex(table, BOLD.get(name)) for name, table in tables.items() if len(table.rows) <= LONGEST_LATEX]
    write_text(folder / "comparison.tex", "\n".join(["% Needs \\usepackage{booktabs}", *floats]))
    for name, (_, build) in SPREADSHEETS.items():
        write_text(folder / name, build(comparison).csv())

    shown = []
    for name, plot in PLOTS.items():
        try:
            shown += [_save(folder / name, plot, comparison)] if plot.has_content(comparison) else []
        except UserError as error:  # a damaged image must not cost the verdicts
            print(f"warning: {name} is left out: {error}", file=sys.stderr)
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters["show"] = show
    page = pages.from_string(Path(__file__).with_name(PAGE).read_text(encoding="utf-8"))
    content = {"verdicts": said, "tables": tables, "pictures": shown, "runs": runs(comparison)}
    write_text(folder / PAGE, page.render(comparison=comparison, **content))


def _save(path: Path, plot: Plot, comparison: Comparison) -> dict[str, str]:
    """Returns what the page shows of it."""
    figure = plot.draw(comparison)
    save_figure(path, figure, DPI)
    if path.name in VECTORS:
        figure.set_layout_engine("none")  # the layout takes half of the time, and is done
        with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
            save_figure(path.with_name(VECTORS[path.name]), figure)
    source = f"data:{mimetypes.guess_type(path.name)[0]};base64,{base64.b64encode(path.read_bytes()).decode()}"
    width = f"{PAGE_DPI * figure.get_figwidth():.0f}"
    return {"title": plot.title, "caption": plot.caption, "source": source, "name": path.stem, "width": width}
