"""Ending a W&B run without losing its upload unnoticed.

W&B itself waits either for ever or for a fixed time, and reports refused uploads only in a log file. Watching an
upload and cancelling it take its private interface; the tests cover that against a mock server.
"""

import re
import shlex
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

GRACE_SECONDS = 30  # within the time that a scheduler allows after its warning
STALL_SECONDS = 180  # as long as W&B waits for one request, during which it shows no progress
NOTICE_SECONDS = 10
POLL_SECONDS = 0.1
UPLOAD_ERROR = re.compile(
    r'"level":"ERROR[^"]*","msg":"(filestream: fatal|file ?transfer|runfiles|runupserter: fail).*'
)
DELETED = "previously created and deleted"  # in the server's refusal of a deleted run's id


def sync_command(run: Any) -> str:
    return f"wandb sync {'' if run.offline else '--include-online '}{shlex.quote(run.settings.sync_dir)}"


def finish(run: Any, exit_code: int, stopping: Callable[[], bool]) -> str | None:
    """Wait while the upload progresses, but only briefly once `stopping()`. Returns the cause if it is incomplete."""
    watch = _Watch(run, stopping)
    try:
        with patch.object(run._interface, "deliver_exit", watch.deliver_exit):
            run.finish(exit_code)
    except Exception as error:
        release(run.id)
        return watch.gave_up or first_line(error)
    except BaseException:
        print(f"The upload to W&B was interrupted. Upload the rest with: {watch.command}", file=sys.stderr)
        raise
    finally:
        watch.done.set()
    return _logged_error(Path(run.settings.log_internal))


def release(run_id: str) -> None:
    """Make W&B's service process drop a run that failed, or it would keep the id and wait for the run at exit."""
    import wandb

    try:
        wandb.setup().assert_service().inform_finish(run_id)
    except Exception:  # the service has died
        with suppress(Exception, SystemExit):
            wandb.teardown()


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


class _Watch:
    """Sends a run's exit request, and cancels it from a thread when the upload is not worth waiting for."""

    def __init__(self, run: Any, stopping: Callable[[], bool]) -> None:
        self.command, self.stopping = sync_command(run), stopping
        self.send_exit, self.poll = run._interface.deliver_exit, run._interface.deliver_poll_exit
        self.done = threading.Event()
        self.gave_up: str | None = None

    def deliver_exit(self, exit_code: int) -> Any:
        request = self.send_exit(exit_code)
        threading.Thread(target=self._watch, args=(request,), daemon=True).start()
        return request

    def _watch(self, request: Any) -> None:
        started = progressed = unhurried = time.monotonic()
        seen, noticed = set(), False
        while not self.gave_up:
            if self.done.wait(POLL_SECONDS):
                return
            now = time.monotonic()
            operations = self._operations()
            state = frozenset((each.desc, each.progress) for each in operations)
            if state not in seen:  # a retry only repeats earlier states
                seen.add(state)
                progressed = now
            if not self.stopping():
                unhurried = now
            if any(DELETED in each.error_status for each in operations):
                self.gave_up = DELETED
            elif now - unhurried > GRACE_SECONDS:
                self.gave_up = "the run is being stopped"
            elif now - progressed > STALL_SECONDS:
                self.gave_up = f"no progress for {STALL_SECONDS} seconds"
            elif now - started > NOTICE_SECONDS and not noticed:  # a SIGKILL would leave no time to say it
                print(f"W&B is still uploading. If it is cut short, run: {self.command}", file=sys.stderr)
                noticed = True
        request.cancel()

    def _operations(self) -> list[Any]:
        try:
            return list(self.poll().wait_or(timeout=1).response.poll_exit_response.operation_stats.operations)
        except Exception:  # the run has just ended, or the service is busy
            return []


def _logged_error(log: Path) -> str | None:
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    if DELETED in text:
        return DELETED
    if error := UPLOAD_ERROR.search(text):
        status = re.search(r"\b[45]\d\d( [A-Z][a-z]+)+", error[0])
        return f"the server answered {status[0]}" if status else f"see {log}"
    return None
