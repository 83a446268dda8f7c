"""One progress bar for the whole run on a terminal; in a log file, a plain line now and then."""

import sys
import time

from tqdm import tqdm

from detlight.runs.metrics_file import Row

QUIET_SECONDS = 30  # between two lines in a log file
SHOWN = ("train/loss", "val/loss", "val/AP", "val/AP50", "val/proposal_recall", "images_per_second")


class Progress:
    def __init__(self, step: int, total_steps: int, show_bar: bool) -> None:
        self.total_steps = total_steps
        self.bar = tqdm(
            total=total_steps,
            initial=step,
            unit="step",
            leave=False,
            dynamic_ncols=True,
            disable=None if show_bar else True,
        )
        self.printed_at = -float("inf")

    def move_to(self, step: int, epoch: int) -> None:
        self.bar.set_description(f"epoch {epoch + 1}", refresh=False)
        self.bar.update(step - self.bar.n)

    def show(self, row: Row) -> None:
        if "train/loss" in row:
            self.bar.set_postfix_str(f"loss {row['train/loss']:.3f}", refresh=False)
        if "val/loss" in row or (self.bar.disable and time.monotonic() - self.printed_at > QUIET_SECONDS):
            self.printed_at = time.monotonic()
            figures = "  ".join(f"{name} {row[name]:.3f}" for name in SHOWN if name in row)
            tqdm.write(f"epoch {row['epoch']}  step {row['step']}/{self.total_steps}  {figures}")
            sys.stdout.flush()

    def close(self) -> None:
        self.bar.close()
