"""The notebooks run from top to bottom in a real kernel, with the instant config in place of the demo."""

from itertools import product
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

SHORTER = {
    "configs/demo.yaml": "configs/instant.yaml",
    'configs/uncertainty.yaml", {': 'configs/instant.yaml", {"model.head.box_loss": "KLLoss", ',
    "count=200": "count=30",
}


@pytest.mark.parametrize("path", sorted(Path("notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_runs_and_shows_a_picture(path, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    for cell, (old, new) in product(notebook.cells, SHORTER.items()):
        cell.source = cell.source.replace(old, new)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))
