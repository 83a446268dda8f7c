import csv
import io

import lxml.html
import pytest
from markdown_it import MarkdownIt

from detlight.reports.tables import Table, markdown_text

NAMES = [
    "a | b",
    "<img src=x>",
    "*L1* _2_ `c`",
    "[a](b)",
    "\\",
    "&amp;",
    "~~x~~",
    "# h",
    "- l",
    "+ l",
    "1. n",
    "> q",
    "0.5",
]


@pytest.mark.parametrize("name", NAMES)
def test_markdown_renders_a_name_as_it_is(name):
    text = Table("T", ["variant", "AP"], [[name, "-0.1 [-0.3, +0.1]"]]).markdown() + f"\n{markdown_text(name)} wins"
    page = lxml.html.fromstring(MarkdownIt().enable(["table", "strikethrough"]).render(text))
    assert [cell.text for cell in page.xpath("//td")] == [name, "-0.1 [-0.3, +0.1]"]
    assert (page[-1].tag, page[-1].text) == ("p", f"{name} wins")


def test_a_spreadsheet_gets_no_formula_and_unrounded_numbers():
    rows = [["=1+1", -0.123456], [" @x", None], ['a,"b"\n', 2]]
    read = list(csv.reader(io.StringIO(Table("T", ["variant", "AP"], rows).csv())))
    assert read[1:] == [["'=1+1", "-0.123456"], ["' @x", ""], ['a,"b"\\n', "2"]]


def test_a_narrow_terminal_gets_every_figure_unbroken(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "80")
    figures = [f"+{number}.0 [-12.6, +11.6]" for number in range(5)]
    Table("T", ["variant", *"abcde"], [["KL + voting + soft-NMS", *figures]]).print()
    printed = capsys.readouterr().out
    assert "continued" in printed
    assert all(figure in printed for figure in figures)
