"""Tables for the terminal, Markdown and spreadsheets. In each, a name stays the text that it is."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from detlight.metrics.breakdown import ERRORS
from detlight.metrics.scoring import Scores

Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    labels: int = 1  # the leading columns that hold names; the others hold figures

    @property
    def width(self) -> int:
        """In characters, with two between columns."""
        columns = zip(self.header, *self.rows, strict=True)
        return sum(2 + max(len(show(cell)) for cell in column) for column in columns) - 2

    def print(self) -> None:
        """In two parts if the terminal is too narrow, since a figure broken over lines is hard to read."""
        lines, names = [self.header, *self.rows], range(self.labels)
        figures = range(self.labels, len(self.header))
        half = (len(figures) + 1) // 2 if self.width > _console().width else len(figures)
        for title, part in ((self.title, figures[:half]), ("continued", figures[half:]))[: 1 + (half < len(figures))]:
            header, *rows = ([line[index] for index in (*names, *part)] for line in lines)
            print_table(title, [show(name) for name in header], rows, self.labels)

    def markdown(self) -> str:
        rule = ["---" if index < self.labels else "---:" for index in range(len(self.header))]
        body = [[*map(markdown_text, row[: self.labels]), *map(show, row[self.labels :])] for row in self.rows]
        lines = [f"| {' | '.join(row)} |" for row in (self.header, rule, *body)]
        return "\n".join([f"**{markdown_text(self.title)}**", "", *lines, ""])

    def csv(self) -> str:
        """A name that a spreadsheet would run as a formula gets an apostrophe in front."""
        text = io.StringIO()
        csv.writer(text).writerows(
            [re.sub(r"^(?=\s*[-+=@])", "'", show(cell)) if isinstance(cell, str) else cell for cell in row]
            for row in (self.header, *self.rows)
        )
        return text.getvalue()


def show(cell: Cell) -> str:
    """Fractions get three decimals and None a dash. Control characters, which terminals obey, are spelled out."""
    if isinstance(cell, str):
        return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in cell)
    return "-" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else f"{cell:,}"


def markdown_text(cell: Cell) -> str:
    """Escapes marks anywhere, and at the start also what would begin a list."""
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", show(cell).strip())
    return re.sub(r"^(\d+(?=[.)]\s)|(?=[-+]))", r"\1\\", escaped)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Cell]], labels: int | None = None) -> None:
    """Strings are shown as they are, never as markup. Unless `labels` counts the columns of names, all strings are."""
    table = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    cells = list(rows)
    for index, name in enumerate(header):
        words = any(isinstance(row[index], str) for row in cells) if labels is None else index < labels
        table.add_column(Text(show(name)), justify="left" if words else "right", overflow="fold", no_wrap=not words)
    for row in cells:
        table.add_row(*(Text(show(cell)) for cell in row))
    _console().print(Text(show(title), style="bold"), table, "", sep="\n")


def _console() -> Console:
    console = Console()
    if not console.is_terminal:  # a log file has no width to keep to
        console.width = 200
    return console


def print_scores(scores: Scores) -> None:
    """Each class, then the summary, so that the headline is what stays on the screen."""
    if scores.per_class:
        columns = list(next(iter(scores.per_class.values())))
        print_table("By class", ["class", *columns], [[name, *row.values()] for name, row in scores.per_class.items()])
    print_table(
        "Errors at IoU 0.5 (TIDE); dAP is the AP50 gained by correcting one kind",
        ["error", "meaning", "count", "dAP"],
        [[name, ERRORS[name], *row.values()] for name, row in scores.errors.items()],
    )
    if best := scores.best_threshold:
        print_table("Score threshold with the best F1", ["score", "precision", "recall", "F1"], [list(best.values())])
    recalls = {name: value for name, value in scores.summary.items() if name.startswith("AR")}
    precisions = {name: value for name, value in scores.summary.items() if name not in recalls}
    if recalls:
        print_table("Average recall", list(recalls), [list(recalls.values())])
    if calibration := scores.calibration:
        print_table(
            "Sigma calibration (Gaussian errors would give 0.683 and 0.954)",
            ["edges", "within 1 sigma", "within 2 sigma", "mean sigma, px", "mean error, px"],
            [list(vars(calibration).values())],
        )
    title = f"{scores.title}, on {len(scores.matches.annotations):,} images"
    if cap := scores.matches.protocol.max_detections:
        title += f", with up to {cap:,} detections per image and class"
    print_table(title, list(precisions), [list(precisions.values())])
