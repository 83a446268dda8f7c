"""Print versions and back ends, and check each op on each device."""

import platform

from detlight.command import command_parser, run
from detlight.native import load_kernels
from detlight.runs.record import PACKAGES, package_version


def show(name: str, value: object) -> None:
    print(f"{name:<20}{value}", flush=True)


def main(argv: list[str] | None = None) -> int:
    command_parser("doctor", __doc__).parse_args(argv)
    show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in (*PACKAGES, "wandb"):
        show(package, package_version(package) or "not installed")

    import torch

    from detlight.ops.selftest import diagnose

    backends = load_kernels()
    gpus = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    show("CUDA kernels", backends.cuda_problem or ("built" if gpus else "built, but not checked: no GPU is visible"))

    failures = 0
    for device, description in {"cpu": f"{backends.cpu} kernels, {torch.get_num_threads()} threads", **gpus}.items():
        print()
        show(device, description)
        for op, problem in diagnose(device):
            show(f"  {op}", f"FAILED: {problem}" if problem else "ok")
            failures += problem is not None
    return 1 if failures else 0


if __name__ == "__main__":
    run(main)
