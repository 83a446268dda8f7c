"""`model.compile: cuda_graphs` with accumulation. A CPU has no graphs, so a stand-in reuses memory as they do."""

import torch
from torch._dynamo.utils import counters

from detlight.training import compiled
from tests.training.support import checkpoint, fit


def with_reused_gradients(monkeypatch):
    """Each weight's gradient arrives in the same memory in every pass."""
    memory = {}

    def reuse(weight, gradient):
        return memory.setdefault(weight, torch.empty_like(weight)).copy_(gradient).detach()

    def measure(detector, *inputs):
        for weight in () if memory else filter(lambda each: each.requires_grad, detector.parameters()):
            weight.register_hook(lambda gradient, weight=weight: reuse(weight, gradient))
        return compiled._measure_blocks(detector, *inputs)

    monkeypatch.setattr(compiled, "_compiled", lambda _: measure)


def test_accumulated_gradients_are_those_of_plain_passes(device, tmp_path, monkeypatch):
    if device.type == "cpu":
        with_reused_gradients(monkeypatch)
    # Without a head, since rounding could change which proposals it gets. The weights stay as they are.
    settings = {"model.head": "null", "model.optimization": "{optimizer: sgd, lr: 1e-9}", "data.val": "null"}
    settings |= {"trainer.accelerator": device.type, "trainer.devices": 1, "trainer.accumulate_grad_batches": 2}
    sums = []
    for mode in ("false", "cuda_graphs"):
        assert fit(tmp_path / mode, settings | {"model.compile": mode}) == 0
        state = checkpoint(tmp_path / mode)["optimizer_states"][0]["state"]
        sums.append(torch.cat([each["momentum_buffer"].flatten() for each in state.values()]))
    assert (sums[1] - sums[0]).norm() < 0.02 * sums[0].norm()
    assert not counters["inductor"]["cudagraph_skips"]
