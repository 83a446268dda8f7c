"""Training on Lightning: the only part of detlight that imports Lightning or W&B."""
