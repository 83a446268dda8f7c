"""What all commands share: how they end when something is wrong."""

import sys
from collections.abc import Callable

from detlight.errors import UserError


def run(main: Callable[[], int | None]) -> None:
    """Exit with `main`'s status, or with status 2 and one line if the user's input or files are at fault."""
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        # A loader's worker puts its traceback in front of the message.
        message = str(error).strip().rpartition("UserError: ")[2]
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)
