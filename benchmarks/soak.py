"""Memory and file descriptors of `fit` and its loader workers, over a long run on annotations of COCO train's size."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.data import IMAGES, OBJECTS, write_annotations

LINKS = 50_000  # to one photo; ext4 allows 65,000
VALIDATION_IMAGES = 1200  # more than there may be descriptors
DESCRIPTORS = 1024
ROWS = 10


def write_photos(folder: Path, count: int) -> None:
    for index in range(count):
        path = folder / f"{index:012}.jpg"
        if index % LINKS == 0:
            Image.linear_gradient("L").resize((640, 480)).save(original := path)
        else:
            path.hardlink_to(original)


def start_fit(folder: Path, images: int, steps: int) -> psutil.Popen:
    write_photos(folder, max(images, VALIDATION_IMAGES))
    settings = {
        "config": "configs/instant.yaml",
        "run_dir": folder / "run",
        "data.train": write_annotations(folder / "train.json", images, images * OBJECTS // IMAGES),
        "data.val": write_annotations(folder / "val.json", VALIDATION_IMAGES, VALIDATION_IMAGES),
        "data.size": "{short_side: 48, long_side: 64}",
        "data.augmentation.rotation": "{}",
        "data.batch_size": 1,
        "data.val_batch_size": 1,
        "data.num_workers": 2,
        "trainer.max_epochs": steps,
        "trainer.max_steps": steps,
        "trainer.log_every_n_steps": steps // ROWS,
        "wandb.mode": "disabled",
    }
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    flags = [f"--{key}={value}" for key, value in settings.items()]
    return psutil.Popen([sys.executable, "-m", "detlight.fit", *flags], stdout=subprocess.DEVNULL)


def megabytes(process: psutil.Process, *fields: str) -> float:
    """From the kernel's totals. Pages of files are left out, since their share depends on what else is running."""
    lines = map(str.split, Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0].rstrip(":") in fields) * 1024 / 1e6


def usage(fit: psutil.Process) -> str:
    """A worker's private memory is where a copy of the annotations would show."""
    everyone = [fit, *fit.children()]
    total = sum(megabytes(each, "Pss_Anon", "Pss_Shmem") for each in everyone)
    private = max((megabytes(worker, "Private_Dirty") for worker in everyone[1:]), default=0)
    return f"{total:,.0f} MB | {private:,.0f} MB | {sum(each.num_fds() for each in everyone)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--images", type=int, default=IMAGES)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fit, reported = start_fit(Path(folder), arguments.images, arguments.steps), "step"
        print("| Step | All processes (PSS) | Private to a worker | Open descriptors |\n|--:|--:|--:|--:|")
        while fit.poll() is None:
            time.sleep(0.5)
            with suppress(OSError, psutil.Error):  # the run has not begun, or is ending
                step = Path(folder, "run/metrics.csv").read_text().splitlines()[-1].partition(",")[0]
                if step != reported:
                    print(f"| {(reported := step)} | {usage(fit)} |", flush=True)
        return fit.returncode


if __name__ == "__main__":
    sys.exit(main())
