"""Average precision and its relatives, on NumPy arrays. Nothing here imports torch."""
