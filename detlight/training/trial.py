"""Trying a fit for a few steps, to see that it runs and about how long it will take."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from detlight.config.build import build
from detlight.errors import UserError
from detlight.inference.features import frozen_cut, is_repeatable
from detlight.training.capacity import shortage_explained
from detlight.training.fits import Fit
from detlight.training.trainer import Trainer
from detlight.training.validation import validate_batch


class Estimate(NamedTuple):
    run: float  # seconds for each run
    once: float  # for storing frozen features, which runs share


def try_fit(fit: Fit) -> Estimate:
    """With random weights, and on one device."""
    data, model = fit.build_data(), fit.build_blank_module()
    trainer = build(Trainer, fit.config["trainer"] | {"devices": 1, "callbacks": None, "logger": False}, "trainer")
    trainer.plan(data)
    detector, optimization = model.detector.to(trainer.strategy.root_device), model.optimization
    if detector.rpn is None:  # its proposals may take longer to make than its training
        return Estimate(float("nan"), 0.0)
    data.proposals, data.num_workers = [None, None], 0
    optimizer = optimization.build_optimizer([weight for weight in model.parameters() if weight.requires_grad], [])
    cut = frozen_cut(detector, model.settings["frozen"]) if model.settings["cache_features"] else None

    def now() -> float:
        torch.get_device_module(detector.device).synchronize(detector.device)
        return time.perf_counter()

    def timed(loader: Any, work: Callable[[Any, dict[str, Any]], None], is_stored: bool) -> tuple[float, float]:
        """Seconds per image: of each pass, and of what is computed only once."""
        for _ in range(2):  # the first warms up
            start = now()
            batch, stored = next(iter(loader)).to(detector.device), dict[str, Any]()
            with torch.no_grad():
                if is_stored and cut == "body":
                    stored["maps"] = detector.backbone.body_maps(detector.backbone.normalize(batch.images, batch.sizes))
                elif is_stored:
                    stored["features"] = features = detector.features(batch)
                    stored |= {"proposals": detector.proposals(features, batch, model.training)} if cut == "rpn" else {}
            middle = now() if is_stored else start
            if maps := stored.pop("maps", None):
                stored["features"] = detector.backbone.neck(maps) if detector.backbone.neck else maps
            work(batch, stored)
        return (now() - middle) / len(batch.sizes), (middle - start) / len(batch.sizes)

    def step(batch: Any, stored: dict[str, Any]) -> None:
        with trainer.precision_plugin.forward_context():
            terms = detector.measure(batch, **stored).terms
        for name in (name for name, term in terms.items() if not term.isfinite()):
            raise UserError(f"the loss {name} is {float(terms[name].detach())} in the first step")
        torch.stack(list(terms.values())).sum().backward()
        optimizer.zero_grad()

    @torch.no_grad()
    def validate(batch: Any, stored: dict[str, Any]) -> None:
        validate_batch(detector, batch, torch.ones(()), stored)

    is_stored = cut is not None and is_repeatable(data.training_set(data.train))
    with shortage_explained(data):
        per_image, once = timed(data.train_dataloader(), step, is_stored)
    flips = (1 + (0 < data.augmentation.horizontal_flip < 1)) * (1 + (0 < data.augmentation.vertical_flip < 1))
    estimate = Estimate(per_image * trainer.total_steps * data.batch_size, once * len(data.train) * flips)
    if data.val is None:
        return estimate
    model.eval()
    per_image, once = timed(data.val_dataloader(), validate, cut is not None)
    validations = -(-trainer.total_steps // (trainer.steps_per_epoch * (trainer.check_val_every_n_epoch or 1)))
    return Estimate(estimate.run + per_image * len(data.val) * validations, estimate.once + once * len(data.val))
