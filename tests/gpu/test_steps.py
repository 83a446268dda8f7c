"""The detector on a GPU. The CPU runs the training test too, which keeps it working where there is no GPU."""

from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

from detlight.losses import KLLoss
from tests.models.tiny import random_batch, tiny_detector

KINDS = {
    "plain": {},
    "uncertain": {"head": {"features": "pool", "box_loss": KLLoss}, "nms": "gaussian", "voting": True},
}


@contextmanager
def waiting_raises(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", KINDS)
def test_bf16_training_and_prediction_never_wait_for_the_host(device, kind):
    detector, batch = tiny_detector(**KINDS[kind], score_threshold=0.0).to(device), random_batch().to(device)
    optimizer = torch.optim.AdamW([p for p in detector.parameters() if p.requires_grad], 2e-3, fused=True)
    losses = []
    with waiting_raises(device):
        for _ in range(20):
            with torch.autocast(device.type, torch.bfloat16):
                loss = sum(detector.loss(batch).values())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        with torch.autocast(device.type, torch.bfloat16):
            detections = detector.eval().predict(batch)
    assert losses[-1] < 0.8 * losses[0]
    assert detections.valid.any()
    assert detections.boxes.dtype == torch.float32
    assert detections.boxes.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("without", ["rpn", "head"])
def test_losses_and_gradients_equal_the_cpu_s(without):
    # One half at a time: between the two, rounding could change which proposals are chosen.
    def step(device):
        detector = tiny_detector(**{without: None}).to(device)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            terms = detector.loss(random_batch(proposals=30).to(device))
            return terms, torch.autograd.grad(
                sum(terms.values()), [p for p in detector.parameters() if p.requires_grad]
            )

    assert_close(step("cuda"), step("cpu"), check_device=False, rtol=1e-3, atol=1e-4)
