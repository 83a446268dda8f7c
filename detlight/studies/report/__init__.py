"""A comparison as tables, plots, files and a W&B run."""
