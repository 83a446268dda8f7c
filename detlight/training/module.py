"""The LightningModule: a Detector with its optimiser."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import LayerSync
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from detlight.config.build import build
from detlight.config.classes import Choice
from detlight.config.files import listed
from detlight.config.schema import Schema
from detlight.data.dataset import DetectionDataset
from detlight.data.splits import is_divided
from detlight.errors import UserError, did_you_mean
from detlight.inference.features import StoredFeatures, frozen_cut, stored_inputs
from detlight.losses.checks import check_box_losses
from detlight.losses.state import read_state, write_state
from detlight.models import RPN, Backbone, BoxHead, Detector, Head, Postprocessor
from detlight.models.checkpoints import describe, load_initial_weights, upgrade_weights
from detlight.models.fast import accelerate
from detlight.models.regression import BoxRegressor
from detlight.structures import Batch
from detlight.training import ranks
from detlight.training.compiled import keep_gradients, measure, measure_compiled
from detlight.training.datamodule import DetectionData
from detlight.training.optimization import Optimization, update_average
from detlight.training.step_log import StepLog
from detlight.training.stored import stored_features
from detlight.training.validation import ValidatedBatch, Validation, summarize, validate_batch


class DetectionModule(LightningModule):
    """The `model` section of a config. Without `classes`, `setup` takes them from the DetectionData.

    Args:
        weights: A checkpoint to start from, or a list in which later ones win. Every layer that fits is loaded.
        frozen: Any of `backbone`, `rpn` and `head`. They stay as they are, bit for bit.
        fresh: Parts or layers not to take from `weights`, such as `head` or `head.classifier`.
        fresh_regressors: Do not take the box regressors that are to be trained from `weights`.
        cache_features: Compute what is frozen once for each image and its flips, and keep it on the disk.
        compile: `true` runs the loss through `torch.compile`. `cuda_graphs` also replays it as CUDA graphs.
        fast: False leaves the plain model without its short cuts, which change no result beyond rounding.
    """

    context = ("classes",)
    keeps_arguments = True
    detector: Detector
    average: Detector | None  # the moving average of its weights
    _hparams_initial: dict[str, Any]

    def __init__(
        self,
        backbone: Choice[Backbone] = Backbone,
        rpn: Choice[RPN] | None = RPN,
        head: Choice[Head] | None = BoxHead,
        postprocess: Choice[Postprocessor] = Postprocessor,
        optimization: Choice[Optimization] = Optimization,
        weights: str | list[str] | None = None,
        frozen: tuple[Literal["backbone", "rpn", "head"], ...] = (),
        fresh: tuple[str, ...] = (),
        fresh_regressors: bool = False,
        cache_features: bool = False,
        compile: bool | Literal["cuda_graphs"] = False,
        fast: bool = True,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        parts = {"backbone": backbone, "rpn": rpn, "head": head, "postprocess": postprocess, "weights": weights}
        training = {"optimization": optimization, "frozen": frozen, "compile": compile, "fast": fast}
        reuse = {"fresh": fresh, "fresh_regressors": fresh_regressors, "cache_features": cache_features}
        self.settings = Schema().resolve(DetectionModule, [parts, training, reuse], "model")
        self.optimization = build(Optimization, self.settings["optimization"], "model.optimization")
        self._note_hyperparameters(self.settings)  # as plain data, which a checkpoint can hold
        self.step_log: StepLog | None = None  # `fit` logs means from it, in place of each step's values
        self.validated: list[ValidatedBatch] = []
        self.validation: Validation | None = None  # until it is recorded
        self.last_lr = self.optimization.lr
        self._rates: Callable[[int], float] | None = None
        if classes is not None:
            self.build_detector(classes)

    def build_detector(self, classes: Sequence[str]) -> None:
        """Does nothing if there is one already."""
        if hasattr(self, "detector"):
            return
        detector = Detector(classes, *(self.settings[part] for part in ("backbone", "rpn", "head", "postprocess")))
        check_box_losses(detector)
        for part in filter(None, (getattr(detector, name) for name in self.settings["frozen"])):
            part.requires_grad_(False)
        self._load_weights(detector)
        if self.settings["fast"]:
            accelerate(detector)
        self.detector = detector
        self.average = deepcopy(detector).requires_grad_(False) if self.optimization.ema_decay else None
        self._note_hyperparameters({"classes": list(classes)} if "classes" in self.hparams else {})
        self.train()

    def fresh_parts(self, detector: Detector) -> dict[str, nn.Module]:
        """Those that take nothing from `weights`, by name."""
        parts = dict(detector.named_modules())
        named = {name: parts[name] for name in self.settings["fresh"] if name in parts}
        for name in self.settings["fresh"]:
            # Another variant's part may have layers that this one lacks, so only the first two names must be known.
            if (known := ".".join(name.split(".")[:2])) not in parts:
                raise UserError(f"model.fresh: the detector has no {known}.{did_you_mean(known, parts)}")
            if (owner := name.partition(".")[0]) in self.settings["frozen"]:
                raise UserError(f"model.fresh: {name} would stay untrained in a frozen {owner}")
        regressors = {name: part for name, part in parts.items() if isinstance(part, BoxRegressor)}
        trained = {name: part for name, part in regressors.items() if part.deltas.weight.requires_grad}
        return named | (trained if self.settings["fresh_regressors"] else {})

    def _load_weights(self, detector: Detector) -> None:
        kept = list(self.fresh_parts(detector).values())
        fresh = [deepcopy(part.state_dict()) for part in kept]
        misfits = [load_initial_weights(detector, path) for path in listed(self.settings["weights"])]
        for part, state in zip(kept, fresh, strict=True):
            part.load_state_dict(state)
        for name in misfits[-1] if misfits else ():
            if (owner := name.partition(".")[0]) in self.settings["frozen"]:
                raise UserError(
                    f"model.weights has nothing that fits {name}, which would stay untrained in a frozen {owner}"
                )

    def stored_features(self, dataset: DetectionDataset, for_training: bool) -> StoredFeatures | None:
        """What the DetectionData reads in place of the images, if anything."""
        cut = frozen_cut(self.detector, self.settings["frozen"]) if self.settings["cache_features"] else None
        with self.trainer.precision_plugin.forward_context() if for_training else nullcontext():
            return stored_features(self.detector, cut, dataset, for_training)

    def configure_model(self) -> None:
        """Also called by callbacks that copy the module before its own `setup`."""
        if not hasattr(self, "detector") and self._trainer is not None:
            self.build_detector(self.data.classes)

    def setup(self, stage: str) -> None:
        self.configure_model()
        if self.data.classes != self.detector.classes:
            raise UserError(f"the data has the classes {self.data.classes}, and the detector {self.detector.classes}")
        if getattr(self.trainer.strategy, "_layer_sync", None):
            self.trainer.strategy._layer_sync = _SyncNorms()  # type: ignore[attr-defined]

    @property
    def uses_cuda_graphs(self) -> bool:
        """The DetectionData then pads its training batches to few shapes."""
        return self.settings["compile"] == "cuda_graphs"

    @property
    def data(self) -> DetectionData:
        if not isinstance(data := getattr(self.trainer, "datamodule", None), DetectionData):
            raise UserError("a DetectionModule needs a DetectionData: trainer.fit(module, datamodule=data)")
        return data

    @property
    def predictor(self) -> Detector:
        """The detector that is validated and saved for prediction."""
        if self.average is None:
            return self.detector
        for averaged, current in zip(self.average.buffers(), self.detector.buffers(), strict=True):
            averaged.copy_(current)
        return self.average

    def train(self, mode: bool = True) -> "DetectionModule":
        super().train(mode)
        for part in filter(None, (getattr(self.detector, name) for name in self.settings["frozen"])):
            part.eval()  # or batch norm would still move its statistics
        return self

    def forward(self, batch: Batch) -> Any:
        return self.predictor.predict(batch, **stored_inputs(self.predictor, batch))

    def configure_optimizers(self) -> Any:
        pretrained = set(self.detector.backbone.body.parameters())
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = self.optimization.build_optimizer(
            [p for p in trainable if p not in pretrained], [p for p in trainable if p in pretrained]
        )
        if self.trainer.gradient_clip_val:  # clipping needs the gradients unscaled before the fused step, not in it
            optimizer._step_supports_amp_scaling = False  # type: ignore[union-attr]
        self._rates = self.optimization.rates(optimizer, self._total_steps)
        return optimizer

    def on_train_start(self) -> None:
        self._set_rate(self.global_step)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self._seed_dropout(batch_idx)
        if self.uses_cuda_graphs and batch_idx % self.trainer.accumulate_grad_batches == 1:
            keep_gradients(self)
        if self.settings["compile"]:
            report = measure_compiled(
                self.detector, batch, self._progress, self.uses_cuda_graphs, self.data.extents_vary
            )
        else:
            report = measure(self.detector, batch, self._progress)
        terms = normalize_over_ranks(report.terms, report.counts)
        loss = torch.stack(list(terms.values())).sum()
        if self.step_log is not None:
            self.step_log.add(self.global_step + 1, terms, report.metrics, batch.indices)
        else:
            values = {"loss": loss, **terms, **report.metrics}
            self.log_dict({f"train/{name}": value for name, value in values.items()}, batch_size=len(batch.images))
        return loss

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        step, self.last_lr = self.global_step, float(optimizer.param_groups[0]["lr"])
        optimizer.step(closure=optimizer_closure)
        self._set_rate(step + 1)
        if self.average is not None and self.optimization.ema_decay:
            update_average(self.average, self.detector, self.optimization.ema_decay, step)

    def on_validation_start(self) -> None:
        if ranks.count() > 1:  # batch-norm statistics differ by rank; the first rank's are the ones saved
            for buffer in self.detector.buffers():
                dist.broadcast(buffer, src=0)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if not self.trainer.sanity_checking:
            detector = self.predictor if batch_idx == 0 else self.average or self.detector  # the first call updates it
            self.validated.append(validate_batch(detector, batch, self._progress))

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        shares, self.validated = ranks.gather_on_first(self.validated), []

        def score_once() -> dict[str, float]:
            assert self.data.val is not None
            self.validation = summarize(shares, self.data.val)
            return self.validation.figures

        figures = ranks.on_first(score_once)
        self.validation = self.validation if ranks.rank() == 0 else Validation(figures)
        logged = {f"val/{name}": value for name, value in figures.items()}
        self.log_dict(logged, logger=None if self.step_log is None else False, rank_zero_only=ranks.count() > 1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add all that prediction needs, as plain data. A callback may have put averaged weights into `state_dict`."""
        predictor, prefix = self.predictor, "detector." if self.average is None else "average."
        state = checkpoint["state_dict"]
        weights = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
        data = self.data
        checkpoint["detlight"] = describe(predictor, data.size, data.train.category_ids, data.search, weights)
        checkpoint["detlight"]["pixel_range"] = data.train.pixel_range
        checkpoint["detlight"]["largest_image"] = max(data.train.sizes.tolist(), key=math.prod)
        if data.val is not None and is_divided(data.val_source[0]):  # changed data would be divided anew
            checkpoint["detlight"]["split"] = {"train": data.train.files.tolist(), "val": data.val.files.tolist()}
        checkpoint["loss_state"] = read_state(self.detector)
        # Loading it again needs neither the network nor the files that the run began with.
        fresh = {"weights": None, "backbone": checkpoint["detlight"]["backbone"]}
        checkpoint["hyper_parameters"] = {name: fresh.get(name, value) for name, value in self.hparams.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not hasattr(self, "detector") and not checkpoint.get("hyper_parameters"):
            raise UserError("this checkpoint has no hyperparameters; give it to detlight.load or as model.weights")
        self.build_detector(checkpoint["detlight"]["classes"])
        device = self._trainer.strategy.root_device if self._trainer else None
        write_state(self.detector, checkpoint.get("loss_state", {}), device)
        if checkpoint["detlight"]["version"] == 1:
            checkpoint["state_dict"] = upgrade_weights(checkpoint["state_dict"])

    @property
    def _total_steps(self) -> int:
        if (steps := self.trainer.estimated_stepping_batches) == float("inf"):
            raise UserError("the schedule needs a length: give the Trainer max_epochs or max_steps")
        return int(steps)

    @property
    def _progress(self) -> Tensor:
        """The share of the run that is done; all of it outside `fit`."""
        done = self.global_step / self._total_steps if self.trainer.state.fn == "fit" else 1.0
        return torch.full((), done, device=self.device)

    def _set_rate(self, steps_done: int) -> None:
        """For the coming step, so that callbacks see it. A subclass's own scheduler is left in charge."""
        if self._rates is not None and not self.trainer.lr_scheduler_configs:
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = group.get("lr_factor", 1.0) * self._rates(steps_done)

    def _note_hyperparameters(self, values: dict[str, Any]) -> None:
        for stored in (self.hparams, self._hparams_initial):
            stored.update({name: deepcopy(value) for name, value in values.items() if name in stored})

    def _seed_dropout(self, batch_idx: int) -> None:
        """Make torch's own randomness a function of the position too, so that a checkpoint needs no generator state."""
        seed = hash((self.data.seed, self.global_step, batch_idx, ranks.rank()))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


class _SyncNorms(LayerSync):
    """torch's converter drops the activation that some of timm's norms hold. timm's own keeps it."""

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # outside training it is plain batch norm


def normalize_over_ranks(terms: dict[str, Tensor], counts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rescale each rank's means so that their average, which DDP takes, is the mean over the whole batch."""
    if ranks.count() == 1:
        return terms
    own = torch.stack([counts[name].float() for name in terms])
    total = own.clone()
    dist.all_reduce(total)
    scales = own.clamp(min=1) * ranks.count() / total.clamp(min=1)
    return {name: term * scale for (name, term), scale in zip(terms.items(), scales, strict=True)}
