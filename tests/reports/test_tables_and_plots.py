import numpy as np
import pytest

from detlight.metrics.scoring import score
from detlight.reports.plots import plot_confusion, plot_precision_recall, save_plots
from detlight.reports.tables import print_scores
from tests.metrics.cases import detections, truth

BOX = [0, 0, 40, 40]
NAMES = ("[/bold]", "$\\nope$", "_hidden", "a\x1b[2J")


@pytest.fixture
def scores():
    rows = (0, 0, [100, 100, 140, 140], 0.9), (0, 0, BOX, 0.8)
    return score(truth([(label, BOX) for label in range(4)], classes=NAMES), detections(*rows, sigmas=np.ones((2, 4))))


def test_the_table_shows_names_as_text(scores, capsys):
    print_scores(scores)
    out = capsys.readouterr().out
    [row] = [line.split() for line in out.splitlines() if "[/bold]" in line]
    assert row == ["[/bold]", "1", "0.500", "0.500", "0.500", "0.500", "-", "0.500", "-"]
    assert "\x1b" not in out
    assert "within 1 sigma" in out


@pytest.mark.filterwarnings("error")
def test_the_curves_show_each_class_under_its_name(scores):
    figure = plot_precision_recall(scores)
    figure.draw_without_rendering()
    by_class, by_threshold = figure.axes
    labels = [text.get_text() for text in by_class.get_legend().get_texts()]
    assert labels == ["[/bold]  0.500", "$\\nope$  0.000", "_hidden  0.000", "a<U+001B>[2J  0.000"]
    assert set(by_class.lines[0].get_ydata()) == {0.5}
    assert [set(line.get_ydata()) for line in by_threshold.lines] == [{0.125}] * 10


@pytest.mark.filterwarnings("error")
def test_a_large_confusion_matrix_keeps_the_most_frequent_classes():
    classes = [f"${index}\\nope$" for index in range(40)]
    figure = plot_confusion(np.diag([*range(1, 41), 0]), classes, 0.5)
    figure.draw_without_rendering()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [*classes[10:], "background"]
    assert "30 most frequent of 40" in figure.axes[0].get_title()


@pytest.mark.filterwarnings("error")
def test_plots_of_nothing_are_still_written(tmp_path):
    save_plots(tmp_path, score(truth([]), detections()))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["confusion.png", "precision_recall.png"]
