"""The one place where a config is read, checked and turned into objects. Nothing here imports torch."""
