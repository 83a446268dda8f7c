"""Reading data sets, and turning them into batches."""
