"""metrics.csv: one row for each logged step. It is the record from which W&B is filled again after a restart."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from detlight.data.files import read_text
from detlight.errors import UserError
from detlight.storage import write_text

Row = dict[str, float]


class MetricsFile:
    def __init__(self, path: Path, resumed_at: int) -> None:
        """Drop the rows after step `resumed_at`: those steps were lost, and will be logged again."""
        self.path = path
        self.columns = write_rows(path, [row for row in read_rows(path) if row["step"] <= resumed_at])

    def append(self, row: Row) -> None:
        if row.keys() - self.columns:
            self.columns = write_rows(self.path, [*read_rows(self.path), row])
            return
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns).writerow(row)
            file.flush()
            os.fsync(file.fileno())  # no checkpoint may get to the disk before its rows


def read_rows(path: Path) -> list[Row]:
    """The rows without their empty cells, and without a last line that a crash cut short."""
    lines = read_text(path).split("\n")[:-1] if path.exists() else []
    # In many countries, a spreadsheet saves it with semicolons and decimal commas.
    reader = csv.DictReader(lines, delimiter=max(",;\t", key="".join(lines[:1]).count))
    try:
        rows = [{name: _number(name, cell) for name, cell in row.items() if cell} for row in reader]
        return sorted(filter(None, rows), key=itemgetter("step"))
    except (ValueError, KeyError, AttributeError, csv.Error):
        raise UserError(
            f"{path} is no longer a table of numbers with a column `step`. Restore it, or remove it to go on without."
        ) from None


def _number(name: str, cell: str) -> Any:
    return cell if name == "stage" else int(cell) if cell.isdigit() else float(cell.replace(",", "."))


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Replace the file, and return its columns."""
    columns = list(dict.fromkeys(name for row in rows for name in row)) or ["step"]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())
    return columns
