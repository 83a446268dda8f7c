"""Tables for a paper. They compile with pdfLaTeX, XeLaTeX and LuaLaTeX, whatever the names hold."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from detlight.reports.tables import Cell, Table, show

Best = Callable[[Iterable[float]], float]
GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
FOREIGN = "[^\x00-\u03ff]"  # neither Latin nor Greek
MOST_ROWS = 40  # on a page
WIDEST_NAME = 28  # characters; a longer one is broken into lines
SMALL_WIDTH, PAGE_WIDTH = 64, 86  # characters that fit into the article class in \small and in \scriptsize
# The default font encoding lacks a few Latin letters, such as those with an ogonek.
LATIN = r"\def\TextSymbolUnavailable#1{\csname UseText\ifx#1\k Accent\else Symbol\fi\endcsname{T1}#1}"


def _greek(letter: str) -> str:
    _, case, _, name = unicodedata.name(letter).replace("LAMDA", "LAMBDA").split()
    return rf"$\{name.lower() if case == 'SMALL' else name.title()}$"


SIGNS = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {letter: f"{{{letter}}}" for letter in "[]*`"}
SIGNS |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
SIGNS |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "°": r"$^\circ$"}
SIGNS |= {letter: _greek(letter) for letter in GREEK}


def latex(table: Table, best: Best | None = None) -> str:
    """Floats that need the booktabs package: several if one would not fit. `best` picks a column's bold value."""
    columns = enumerate(zip(table.header, zip(*table.rows, strict=True), strict=True))
    bold = {
        (place, cell)
        for place, (name, cells) in columns
        if best and place >= table.labels and name != "seeds"
        for cell in _best_cells(cells, best)
    }
    return "\n".join(
        _float(replace(table, rows=table.rows[first : first + MOST_ROWS]), places, bold)
        for places in _pages(table)
        for first in range(0, len(table.rows), MOST_ROWS)
    )


def _best_cells(cells: Sequence[Cell], best: Best) -> list[Cell]:
    """By the figure as it is printed, so that two which look the same are both bold. If all do, none is."""
    figures = {cell: float(str(cell).split()[0]) for cell in cells if cell is not None}
    distinct = set(figures.values())
    return [cell for cell, figure in figures.items() if len(distinct) > 1 and figure == best(distinct)]


def _lengths(table: Table) -> list[int]:
    """At most, since a letter of another script may be printed as its code point."""
    columns = zip(table.header, *table.rows, strict=True)
    return [max(len(re.sub(FOREIGN, "[U+0000]", show(cell))) for cell in column) for column in columns]


def _width(table: Table, places: Iterable[int]) -> int:
    lengths = _lengths(table)
    return sum(2 + min(lengths[place], WIDEST_NAME) for place in places)


def _pages(table: Table) -> Iterator[list[int]]:
    """The columns of each part: the names, and as many figures as fit beside them."""
    page = list(range(table.labels))
    for place in range(table.labels, len(table.header)):
        if len(page) > table.labels and _width(table, [*page, place]) > PAGE_WIDTH:
            yield page
            page = page[: table.labels]
        page.append(place)
    yield page


def _float(table: Table, places: Sequence[int], bold: set[tuple[int, Cell]]) -> str:
    lengths, width = _lengths(table), _width(table, places)

    def cell(place: int, content: Cell, is_header: bool) -> str:
        text = _text(content)
        if place >= table.labels and not is_header:
            text = text.replace("-", "$-$") if content is not None else "--"
            return rf"\textbf{{{text}}}" if (place, content) in bold else text
        return text if lengths[place] <= WIDEST_NAME else rf"\raggedright {_breakable(content)}"

    def line(row: Sequence[Cell], is_header: bool = False) -> str:
        return " & ".join(cell(place, row[place], is_header) for place in places) + r" \tabularnewline"

    paragraph = f"p{{{WIDEST_NAME / 2 * min(1, PAGE_WIDTH / width):.1f}em}}"
    kinds = "".join(paragraph if lengths[each] > WIDEST_NAME else "lr"[each >= table.labels] for each in places)
    size = r"\scriptsize\setlength{\tabcolsep}{3pt}" if width > SMALL_WIDTH else r"\small"
    lines = [
        rf"\centering{size}",
        rf"\caption[{_text(table.title.encode('ascii', 'ignore').decode())}]{{{_text(table.title)}}}\smallskip",
    ]
    lines += [rf"\begin{{tabular}}{{{kinds}}}", r"\toprule", line(table.header, True), r"\midrule"]
    lines += [*map(line, table.rows), r"\bottomrule", r"\end{tabular}"]
    return "\n".join([r"\begin{table*}", *_fallbacks("".join(lines)), *lines, r"\end{table*}", ""])


def _breakable(cell: Cell) -> str:
    """A key or a path has no spaces at which a line could break."""
    words = unicodedata.normalize("NFC", show(cell)).split(" ")
    pieces = (re.findall(rf".{{0,20}}?(?:[./,_]|{FOREIGN})|.{{1,20}}", word) for word in words)
    return " ".join(r"\allowbreak{}".join(map(_text, own)) for own in pieces)


def _fallbacks(text: str) -> list[str]:
    """pdfLaTeX stops at a character that no loaded package defines. With these lines it prints its code point."""
    letters = sorted({letter for letter in text if not letter.isascii()})
    define = r"\expandafter\providecommand\csname u8:\detokenize{{{}}}\endcsname{{[U+{:04X}]}}"
    return [LATIN, *(define.format(letter, ord(letter)) for letter in letters)] if letters else []


def _text(cell: Cell) -> str:
    letters = unicodedata.normalize("NFC", show(cell))
    return re.sub(r"-(?=-)", "-{}", "".join(SIGNS.get(letter, letter) for letter in letters))
