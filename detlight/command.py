"""What all commands share: how they start, and how they end when something is wrong."""

import argparse
import ctypes
import gc
import io
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from detlight.errors import UserError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h

is_tuned = False  # whether `tune_process` has run, so that settings of the whole process are ours to change


def command_parser(name: str, description: str | None, **options: Any) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"python -m detlight.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **options,
    )


def tune_process() -> None:
    """Change the settings of the whole process that make detlight faster, and let it open very large images.

    Commands and loader workers call this. Importing detlight never does, and this imports nothing heavy.
    """
    global is_tuned
    is_tuned = True  # data/images.py then raises Pillow's pixel limit to ours, past which it refuses instead of warning
    warnings.filterwarnings("ignore", message=r"Image size \(\d+ pixels\) exceeds limit")
    # OpenCV's threads would compete with torch's, and do not survive a fork.
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)  # after a fork, 1 would wait forever for the parent's threads
    else:
        os.environ["OPENCV_FOR_THREADS_NUM"] = "1"
    # glibc hands a step's freed tensors back to the system, and the next step pays a page fault for every 4 KB of them.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for megabytes in (32, 256):  # older versions refuse the second
            mallopt(M_MMAP_THRESHOLD, megabytes << 20)
        mallopt(M_TRIM_THRESHOLD, 1 << 30)


def print_error(error: Exception) -> None:
    # A loader's worker puts its traceback in front of the message.
    print(f"error: {str(error).strip().rpartition('UserError: ')[2]}", file=sys.stderr)


def run(main: Callable[[], int | None]) -> None:
    """Exit with `main`'s status, or with status 2 and one line if the user's input or files are at fault."""
    # Importing torch makes a million objects that never die, and each full collection would walk them all again.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal gets escapes for the characters that it lacks. A file or a pipe gets UTF-8, as detlight reads it.
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        print_error(error)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.excepthook = lambda *_: (
            None
        )  # no traceback, but Python still ends by the signal, which stops a shell's loop
        raise
    finally:
        gc.freeze()  # so would those at exit
