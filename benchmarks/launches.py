"""What a training step asks of the host, beside torchvision's.

python -m benchmarks.launches
"""

import re
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.model import Case, Work


class OpCount(TorchDispatchMode):
    """Counts ops, and those whose value or shape a GPU would have to hand back to the host."""

    WAITING = re.compile(r"_local_scalar_dense|nonzero|masked_select|unique|torchvision\.nms|equal")

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        with self:
            work()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        indices = args[1] if op is torch.ops.aten.index.Tensor else ()
        masked = any(index is not None and index.dtype == torch.bool for index in indices)
        self.counts.update(ops=1, waits=int(masked or bool(self.WAITING.search(str(op)))))
        return op(*args, **kwargs or {})


def main() -> None:
    print("| Step | Ops | torchvision | Waits | torchvision |\n|---|--:|--:|--:|--:|")
    for case in (Case(name, 320, 427, 3, "cpu") for name in ("resnet18", "resnet50")):
        counts = [OpCount(step).counts for step in case.steps()]
        print(f"| {case} |", *(f"{count[key]:,} |" for key in ("ops", "waits") for count in counts))


if __name__ == "__main__":
    main()
