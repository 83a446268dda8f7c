"""The detector and its parts. Start reading at `detector.py`."""
