"""What a run leaves behind and is known by: its folder, identity, metrics file and W&B run."""
