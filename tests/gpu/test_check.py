"""`make gpu-check` without a GPU, so that its first real run does not die of a typo."""

import importlib
import json
import shlex
import sys
from functools import partial

import pytest
import torch

from benchmarks import gpu_check, gpu_speed, ops
from benchmarks.gpu_check import PARTS, PYTHON, ROOT, Card, Part
from detlight.training import compiled

T4 = Card("T4", "7.5", has_bf16=False, cpu_backend="avx2")
COMMANDS = [shlex.split(command) for part in PARTS.values() for command in part.commands]
SMALL = [
    "--data.size={short_side: 64, long_side: 96, train_short_sides: [32, 64]}",
    "--model.backbone={name: test_resnet, fpn_channels: 4}",
    "--model.head={hidden: [8], size: 2, samples: 4}",
]


def python(code):
    return f"{PYTHON} -S -c {shlex.quote(code)}"


def test_no_part_stops_another_and_all_share_one_file(tmp_path, monkeypatch):
    parts = {
        "steps": PARTS["steps"],
        "sanitizer": PARTS["sanitizer"],
        "bare": Part([], ("no_such_package",)),
        "broken": Part([python("1 / 0"), python("print('still run')")]),
        "endless": Part([python("import time; time.sleep(60)")]),
        "fine": Part([python("print(*range(1000), sep='\\n')")]),
    }
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text("#!/bin/sh\necho not in a sandbox; exit 1")
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    for name, value in {"PARTS": parts, "find_card": lambda: T4, "build_command": lambda _: None}.items():
        monkeypatch.setattr(gpu_check, name, value)
    out = ["--out", str(tmp_path / "results.json")]
    assert gpu_check.main(["steps", "sanitizer", "bare", "fine", *out]) == 0
    assert gpu_check.main(["broken", *out]) == 1
    monkeypatch.setattr(gpu_check, "SECONDS", 0.05)
    assert gpu_check.main(["endless", *out]) == 1
    found = json.loads((tmp_path / "results.json").read_text())
    assert [found[name]["status"] for name in parts] == ["skipped"] * 3 + ["failed", "timed out", "passed"]
    assert "not in a sandbox" in found["sanitizer"]["reason"]
    assert [each["output"][-1][:9] for each in found["broken"]["commands"]] == ["ZeroDivis", "still run"]
    assert found["fine"]["commands"][0]["output"] == [str(number) for number in range(930, 1000)]


def test_it_builds_for_the_card_at_hand_unless_the_kernels_are_up_to_date(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    (tmp_path / "detlight").mkdir()
    (tmp_path / "setup.py").write_text(
        "import os; print(*map(os.getenv, ['TORCH_CUDA_ARCH_LIST', 'DETLIGHT_BACKENDS']))"
    )
    assert gpu_check.check(Part([]), T4)["commands"][0]["output"] == ["7.5 avx2,cuda"]
    (tmp_path / "detlight/_cuda.so").touch()
    assert gpu_check.build_command(T4) is None


def test_the_parts_name_every_file_of_gpu_tests_and_only_what_exists():
    named = {ROOT / word for words in COMMANDS for word in words if word.startswith("tests/")}
    assert {path.name for path in set(ROOT.glob("tests/gpu/test_*")) - named} == {"test_check.py"}
    assert all(path.exists() for path in named)
    assert all(importlib.util.find_spec(words[words.index(sys.executable) + 2]) for words in COMMANDS)


@pytest.mark.parametrize("words", [words[2:] for words in COMMANDS if "benchmarks" in words[2]], ids=" ".join)
def test_the_timings_run_at_a_tiny_size(words, monkeypatch, capsys):
    sizes = {"MODEL": ("resnet18", 32, 32, 1), "TARGETS": {1: 3}, "ROUNDS": 1, "IMAGES": 8, "STEPS": 2}
    for name, value in sizes.items():
        monkeypatch.setattr(gpu_speed, name, value)
    monkeypatch.setattr(ops, "GROUPS", {"nms": lambda: iter([next(ops.nms_cases())])})
    monkeypatch.setattr(torch, "compile", partial(torch.compile, disable=True))
    monkeypatch.setattr(compiled, "_compiled", compiled._compiled.__wrapped__)
    importlib.import_module(words[0]).main([*words[1:], "--device=cpu", *SMALL * ("fit" in words)])
    assert ("images per second" if "fit" in words else "x | ") in capsys.readouterr().out
