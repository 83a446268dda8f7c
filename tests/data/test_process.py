"""Settings of the whole process belong to commands and loader workers. Each test needs a process of its own."""

import subprocess
import sys
from pathlib import Path

from PIL import Image

IMPORT_EVERYTHING = """
import ctypes, importlib, os, pkgutil, sys, warnings
import cv2, lightning, PIL.Image, sklearn, timm, torch  # what these change is not ours to prevent

seen = []

def watch(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] in ("mallopt", "keep_freed_memory"):
        seen.append(arguments[1])
    if event in ("urllib.Request", "socket.connect", "socket.getaddrinfo"):
        seen.append(event)
        raise RuntimeError("stopped before it reached the network")

def settings():
    bombs = [entry for entry in warnings.filters if "Bomb" in repr(entry) or "pixels" in repr(entry)]
    return dict(os.environ), cv2.getNumThreads(), torch.get_num_threads(), PIL.Image.MAX_IMAGE_PIXELS, bombs

os.environ.pop("NO_ALBUMENTATIONS_UPDATE", None)
cv2.setNumThreads(3)
before = settings()
sys.addaudithook(watch)
import detlight
for module in pkgutil.walk_packages(detlight.__path__, "detlight."):
    if "._" not in module.name:
        importlib.import_module(module.name)
detlight.ops.nms(torch.tensor([[0.0, 0, 1, 1]]), torch.ones(1), 0.5)
assert "albumentations" in sys.modules
assert (settings(), seen) == (before, []), (seen, set(os.environ.items()) ^ set(before[0].items()))

from detlight.data.dataset import DetectionDataset
from detlight.data.settings import ImageSize
from detlight.data.sources import read_data

data = DetectionDataset(read_data("scenes:count=1,size=640"), ImageSize(1000, 1000))
data[0, 0]  # starts OpenCV's threads, which a forked worker lacks
in_worker = lambda _: cv2.getNumThreads()
loader = torch.utils.data.DataLoader(
    data, sampler=[(0, 0)], num_workers=1, collate_fn=in_worker, multiprocessing_context="fork", timeout=100
)
assert (list(loader), settings()) == ([1], before)
"""

COMMAND = """
import sys
from detlight.command import run

def main():
    assert not {"torch", "cv2", "PIL", "numpy"} & sys.modules.keys()
    import cv2
    from detlight.data.images import read_header

    assert cv2.getNumThreads() == 1
    assert read_header(sys.argv[1])[:2] == (12_000, 16_000)

run(main)
"""


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    return done


def test_importing_changes_nothing_and_a_worker_changes_only_itself():
    run_python("-c", IMPORT_EVERYTHING)


def test_a_command_tunes_libraries_that_it_imports_later(tmp_path):
    Image.new("1", (16_000, 12_000)).save(tmp_path / "large.png")
    assert run_python("-c", COMMAND, tmp_path / "large.png").stderr == ""
