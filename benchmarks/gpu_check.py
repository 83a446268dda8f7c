"""All that only a GPU can show, in parts that need no network. Each ends within ten minutes, and none stops another.

make gpu-check [PARTS="steps fit"]
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

SECONDS = 570  # for a part, with any build
KEPT_LINES, KEPT_COLUMNS = 70, 200  # of a command's output
ROOT = Path(__file__).parents[1]
PYTHON = shlex.quote(sys.executable)
TEST = f"{PYTHON} -m pytest -q -m gpu -rfEs --tb=short --disable-warnings"
FIT = f"{PYTHON} -m benchmarks.gpu_speed fit"
DOCTOR = f"{PYTHON} -m detlight.doctor"
SANITIZE = (
    "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no"
    " --kernel-name kns=detlight --tool"
)


class Card(NamedTuple):
    name: str
    capability: str
    has_bf16: bool
    cpu_backend: str


class Part(NamedTuple):
    commands: list[str]
    packages: tuple[str, ...] = ()  # beyond torch, torchvision and timm
    obstacle: Callable[[Card], str | None] = lambda _: None


def _without_bf16(card: Card) -> str | None:
    return None if card.has_bf16 else "this GPU has no bf16"


def _without_sanitizer(_: Card) -> str | None:
    if shutil.which("compute-sanitizer") is None:
        return "compute-sanitizer is not on PATH; it comes with the CUDA toolkit"
    trial = execute(f"{SANITIZE} memcheck {PYTHON} -c \"import torch; torch.ones(1, device='cuda').item()\"", 90)
    return None if trial["status"] == "passed" else f"compute-sanitizer cannot run here: {trial['output'][:3]}"


TRAINING = "lightning", "wandb"
PARTS = {
    "steps": Part([f"{PYTHON} -m benchmarks.gpu_speed steps"], TRAINING, _without_bf16),
    "throughput": Part([FIT, f"{FIT} --data.batch_size 2"], TRAINING),
    "ops": Part([f"{PYTHON} -m benchmarks.ops --device cuda"]),
    "compiled": Part([f"{FIT} --model.compile true"], (*TRAINING, "triton")),
    "graphs": Part([f"{FIT} --model.compile cuda_graphs --data.batch_size 2"], (*TRAINING, "triton")),
    "kernels": Part(
        [DOCTOR, f"{TEST} tests/ops tests/gpu/test_kernels.py tests/gpu/test_steps.py"], ("pytest", "hypothesis")
    ),
    "fit": Part([f"{TEST} tests/gpu/test_runs.py"], (*TRAINING, "pytest")),
    "accumulation": Part([f"{TEST} tests/gpu/test_graphs.py"], (*TRAINING, "pytest", "triton")),
    "sanitizer": Part(
        [
            *(f"{SANITIZE} {tool} {DOCTOR}" for tool in ("racecheck", "synccheck")),
            f"{SANITIZE} memcheck {TEST} tests/ops",
        ],
        ("pytest", "hypothesis"),
        _without_sanitizer,
    ),
}


def execute(command: str, seconds: float) -> dict:
    """When its time is up, it is killed together with its loader workers and compilers."""
    shown, start = command.replace(PYTHON, "python"), time.monotonic()
    print(f"$ {shown}", flush=True)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        process = subprocess.Popen(
            shlex.split(command), cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        print(text := log.read(), flush=True)
    output = [line[:KEPT_COLUMNS] for line in text.splitlines() if line.strip()][-KEPT_LINES:]
    return {"command": shown, "status": status, "seconds": round(time.monotonic() - start), "output": output}


def build_command(card: Card) -> str | None:
    """For this card and processor alone. Kernels that are up to date stay, since other nodes may share them."""
    edited = max(file.stat().st_mtime for file in [ROOT / "setup.py", *(ROOT / "csrc").rglob("*.*")])
    library = ROOT / "detlight/_cuda.so"
    if library.exists() and library.stat().st_mtime >= edited:
        return None
    only = f"TORCH_CUDA_ARCH_LIST={card.capability} DETLIGHT_BACKENDS={card.cpu_backend},cuda"
    return f"env {only} {PYTHON} setup.py --quiet build_ext --inplace --force"


def check(part: Part, card: Card) -> dict:
    deadline, missing = time.monotonic() + SECONDS, _missing(part.packages)
    if reason := f"this Python lacks {missing}" if missing else part.obstacle(card):
        return {"status": "skipped", "reason": reason}
    results = [execute(build, deadline - time.monotonic())] if (build := build_command(card)) else []
    if not results or results[0]["status"] == "passed":
        results += [execute(command, deadline - time.monotonic()) for command in part.commands]
    status = next((each["status"] for each in results if each["status"] != "passed"), "passed")
    return {"status": status, "commands": results}


def find_card() -> Card:
    if missing := _missing(("torch", "torchvision", "timm")):
        sys.exit(f"error: {sys.executable} lacks {missing}: run make install, or name another Python in PYTHON")
    import torch

    if not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU, so nothing was checked. make test runs the CUDA kernels in emulation.")
    gpu, cpu = torch.cuda.get_device_properties(0), torch.backends.cpu.get_cpu_capability().lower()
    name = (
        f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"
    )
    return Card(name, f"{gpu.major}.{gpu.minor}", gpu.major >= 8, cpu if cpu.startswith("avx") else "baseline")


def _missing(packages: tuple[str, ...]) -> str:
    return ", ".join(name for name in packages if not find_spec(name))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="other parts' results in it stay")
    arguments = parser.parse_args(argv)
    names, out = arguments.parts or list(PARTS), arguments.out
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    card, results = find_card(), {}
    for name in names:
        results[name] = {"machine": card.name, "time": time.strftime("%Y-%m-%d %H:%M"), **check(PARTS[name], card)}
        earlier = json.loads(out.read_text()) if out.exists() else {}
        out.write_text(json.dumps(earlier | {name: results[name]}, indent=1) + "\n")
    for name, result in results.items():
        print(f"{name:<14}{result['status']}", result.get("reason", ""))
    print(f"The results are in {out}")
    return int(any(result["status"] not in ("passed", "skipped") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
