"""The LightningModule: a Detector with its optimiser."""

from copy import deepcopy
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor

from detlight.config.files import Config
from detlight.data.selective_search import SelectiveSearch
from detlight.errors import UserError
from detlight.losses import BoxLoss
from detlight.losses.vetting import code_checksums, vet
from detlight.models.checkpoints import describe, load_initial_weights
from detlight.models.detector import Detector
from detlight.models.settings import BackboneSettings, HeadSettings, PostprocessSettings, RPNSettings
from detlight.structures import Batch
from detlight.training import ranks
from detlight.training.datamodule import DetectionData
from detlight.training.optimization import Optimization, update_average
from detlight.training.step_log import StepLog
from detlight.training.trainer import Trainer
from detlight.training.validation import ValidatedBatch, Validation, summarize, validate_batch


class DetectionModule(LightningModule):
    """The `model` section of a config; docs/configs.md explains each key."""

    trainer: Trainer  # type: ignore[override]

    def __init__(
        self,
        backbone: BackboneSettings = BackboneSettings(),
        rpn: RPNSettings | None = RPNSettings(),
        head: HeadSettings | None = HeadSettings(),
        postprocess: PostprocessSettings = PostprocessSettings(),
        optimization: Optimization = Optimization(),
        weights: str | list[str] | None = None,
        frozen: tuple[Literal["backbone", "rpn", "head"], ...] = (),
        compile: bool | Literal["cuda_graphs"] = False,
    ) -> None:
        super().__init__()
        self.architecture = backbone, rpn, head, postprocess
        self.optimization = optimization
        self.initial_weights = [weights] if isinstance(weights, str) else weights or []
        self.frozen = frozen
        self.compiles = compile
        self.step_log = StepLog()
        self.validated: list[ValidatedBatch] = []
        self.validation: Validation | None = None  # until it is recorded

    @property
    def given_losses(self) -> list[BoxLoss]:
        return [part.box_loss for part in self.architecture[1:3] if part and part.box_loss is not None]

    def fingerprints(self) -> dict[str, int]:
        """Checksums that change when the user's own loss is edited."""
        return {name: checksum for loss in self.given_losses for name, checksum in code_checksums(loss).items()}

    def build(self, data: DetectionData, config: Config) -> None:
        """Make the detector, whose classes come from the data."""
        self.data, self.config = data, config
        for loss in self.given_losses:
            vet(loss, data.trainer.strategy.root_device)
        self.detector = Detector(data.train.classes, *self.architecture)
        for path in self.initial_weights:
            load_initial_weights(self.detector, path)
        for part in self.frozen:
            if (module := getattr(self.detector, part)) is not None:
                module.requires_grad_(False).eval()  # eval, or batch norm would still move its statistics
        self.average = deepcopy(self.detector).requires_grad_(False) if self.optimization.ema_decay else None
        mode = "reduce-overhead" if self.compiles == "cuda_graphs" else None
        if mode and data.trainer.accumulate_grad_batches > 1:
            raise UserError("model.compile: cuda_graphs cannot accumulate gradients, which each replay overwrites")
        self.measure = torch.compile(self.detector.measure, mode=mode) if self.compiles else self.detector.measure

    @property
    def predictor(self) -> Detector:
        """The detector that is validated and saved for prediction."""
        if self.average is None:
            return self.detector
        for averaged, current in zip(self.average.buffers(), self.detector.buffers(), strict=True):
            averaged.copy_(current)
        return self.average

    def configure_optimizers(self) -> torch.optim.Optimizer:
        pretrained = set(self.detector.backbone.body.parameters())
        trainable = [parameter for parameter in self.detector.parameters() if parameter.requires_grad]
        optimizer = self.optimization.build(
            [p for p in trainable if p not in pretrained], [p for p in trainable if p in pretrained]
        )
        if self.trainer.gradient_clip_val:  # clipping needs the gradients unscaled before the fused step, not in it
            optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        return optimizer

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self._seed_dropout(batch_idx)
        report = self.measure(batch)
        terms = normalize_over_ranks(report.terms, report.counts)
        self.step_log.add(self.global_step + 1, terms, report.metrics, batch.indices)
        return torch.stack(list(terms.values())).sum()

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        step = self.global_step
        for group in optimizer.param_groups:
            group["lr"] = group["lr_factor"] * self.optimization.lr_at(step, self.trainer.total_steps)
        optimizer.step(closure=optimizer_closure)
        if self.average is not None and self.optimization.ema_decay:
            update_average(self.average, self.detector, self.optimization.ema_decay, step)

    def on_validation_start(self) -> None:
        if ranks.count() > 1:  # batch-norm statistics differ by rank; the first rank's are the ones saved
            for buffer in self.detector.buffers():
                dist.broadcast(buffer, src=0)
        self.validate_batch = partial(validate_batch, self.predictor)

    def validation_step(self, batch: Batch) -> None:
        if self.data.has_val_share and not self.trainer.sanity_checking:
            self.validated.append(self.validate_batch(batch))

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
        self.log_dict({f"val/{name}": value for name, value in figures.items()}, logger=False)  # for users' callbacks

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add all that prediction needs, and the config, as plain data."""
        search = self.data.proposals if isinstance(self.data.proposals, SelectiveSearch) else None
        checkpoint["detlight"] = describe(self.predictor, self.data.size, self.data.train.category_ids, search=search)
        checkpoint["config"] = self.config

    def _seed_dropout(self, batch_idx: int) -> None:
        """Make torch's own randomness a function of the position too, so that a checkpoint needs no generator state."""
        seed = hash((self.data.seed, self.global_step, batch_idx, ranks.rank()))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def normalize_over_ranks(terms: dict[str, Tensor], counts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rescale each rank's means so that their average, which DDP takes, is the mean over the whole batch."""
    if ranks.count() == 1:
        return terms
    own = torch.stack([counts[name].float() for name in terms])
    total = own.clone()
    dist.all_reduce(total)
    scales = own.clamp(min=1) * ranks.count() / total.clamp(min=1)
    return {name: term * scale for (name, term), scale in zip(terms.items(), scales, strict=True)}
