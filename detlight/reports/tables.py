"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from detlight.metrics.scoring import Scores

Cell = str | int | float | None


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Strings are shown as they are, never as markup; fractions get three decimals and None a dash."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    cells = list(rows)
    for index, name in enumerate(header):
        words = any(isinstance(row[index], str) for row in cells)
        table.add_column(_text(name), justify="left" if words else "right", overflow="fold", no_wrap=not words)
    for row in cells:
        table.add_row(*map(_text, row))
    Console().print(Text(title, style="bold"), table, "", sep="\n")


def _text(cell: Cell) -> Text:
    if isinstance(cell, str):  # control characters would reach the terminal as commands
        return Text("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in cell))
    return Text("-" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else f"{cell:,}")


def print_scores(scores: Scores) -> None:
    """Each class, then the summary, so that the headline is what stays on the screen."""
    if scores.per_class:
        columns = list(next(iter(scores.per_class.values())))
        print_table("By class", ["class", *columns], [[name, *row.values()] for name, row in scores.per_class.items()])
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
    print_table(title, list(precisions), [list(precisions.values())])
