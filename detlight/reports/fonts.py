"""Showing users' names as the text that they are, in whichever script."""

from functools import cache
from pathlib import Path

from matplotlib import font_manager, get_data_path

DEFAULT_FONT = str(Path(get_data_path()) / "fonts/ttf/DejaVuSans.ttf")  # Latin, Greek, Cyrillic, Arabic, Hebrew


@cache
def _characters(font: str) -> frozenset[str]:
    try:
        return frozenset(map(chr, font_manager.get_font(font).get_charmap()))
    except (OSError, RuntimeError):  # removed since Matplotlib listed it
        return frozenset()


@cache
def font_for(text: str) -> tuple[str, str]:
    """The file of the installed font that has most of the characters, and the text with the others as U+XXXX."""
    needed, font = set(text), DEFAULT_FONT
    if not needed <= _characters(font):
        # Matplotlib's own "Last Resort" font claims every character and draws a placeholder.
        entries = [entry for entry in font_manager.fontManager.ttflist if "Last Resort" not in entry.name]
        entries.sort(key=lambda entry: (entry.style != "normal", entry.weight != 400, entry.fname))
        font = max([font, *(entry.fname for entry in entries)], key=lambda file: len(needed & _characters(file)))
    return font, "".join(letter if letter in _characters(font) else f"<U+{ord(letter):04X}>" for letter in text)
