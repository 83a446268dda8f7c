"""What all commands share: how they start, and how they end when something is wrong."""

import argparse
import gc
import sys
from collections.abc import Callable
from typing import Any

from detlight.errors import UserError


def command_parser(name: str, description: str | None, **options: Any) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"python -m detlight.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **options,
    )


def run(main: Callable[[], int | None]) -> None:
    """Exit with `main`'s status, or with status 2 and one line if the user's input or files are at fault."""
    # Importing torch makes a million objects that never die, and each full collection would walk them all again.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        # A loader's worker puts its traceback in front of the message.
        message = str(error).strip().rpartition("UserError: ")[2]
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # so would those at exit
