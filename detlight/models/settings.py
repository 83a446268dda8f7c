"""The `model` section of a config. The defaults are ResNet-50-FPN Faster R-CNN as it is trained on COCO."""

from dataclasses import dataclass
from typing import Literal

from detlight.errors import UserError
from detlight.losses import BoxLoss


@dataclass
class BackboneSettings:
    """A timm model, and the feature pyramid on top of it.

    Args:
        name: A timm model, such as resnet50.tv_in1k.
        pretrained: True for timm's weights, false for random ones, or the path of a weights file.
        strides: The feature maps to use, finest first.
        fpn_channels: Width of the pyramid; null for none, with a single stride.
        frozen_stride: Layers up to the feature map of this stride are not trained; 0 trains all.
            Null means 4 when pretrained and 0 otherwise.
        frozen_norm: Whether batch norm keeps its statistics and scale. Null means when pretrained.
    """

    name: str = "resnet50.tv_in1k"
    pretrained: bool | str = True
    strides: tuple[int, ...] = (4, 8, 16, 32)
    fpn_channels: int | None = 256
    frozen_stride: int | None = None
    frozen_norm: bool | None = None

    def __post_init__(self) -> None:
        if not self.strides or list(self.strides) != sorted(set(self.strides)):
            raise UserError(f"model.backbone.strides must rise, as in [4, 8, 16, 32], not {list(self.strides)}")
        if self.fpn_channels is None and len(self.strides) > 1:
            raise UserError("model.backbone.strides must be a single stride, such as [16], without fpn_channels")
        _require_positive("backbone", self, "fpn_channels")


@dataclass
class RPNSettings:
    """The region proposal network.

    Args:
        anchor_sizes: Anchor sides in pixels for each stride. Each further entry adds a level of twice the stride.
        aspect_ratios: Anchor height over width.
        channels: Width of the hidden layers; null for the backbone's.
        depth: Number of 3x3 convolutions.
        box_loss: Smooth L1 if null.
        coder_weights: Scale of the position and size deltas.
        positive_iou: An anchor with this overlap is positive, as is each object's best anchor.
        negative_iou: An anchor below this overlap is negative.
        ignore_cross_boundary: Do not train on anchors that leave the image, as in the 2015 paper.
        samples: Anchors an image that the loss sees.
        positive_fraction: The most of those that are positive.
        train_candidates: Boxes a level that enter NMS in training.
        train_proposals: Proposals an image in training.
        test_candidates: Boxes a level that enter NMS at test time.
        test_proposals: Proposals an image at test time.
        nms_iou: Overlap above which a proposal is suppressed.
        min_side: Smaller proposals are dropped, in pixels.
        min_score: Proposals with less objectness are dropped.
    """

    anchor_sizes: tuple[tuple[float, ...], ...] = ((32,), (64,), (128,), (256,), (512,))
    aspect_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    channels: int | None = None
    depth: int = 1
    box_loss: BoxLoss | None = None
    coder_weights: tuple[float, float] = (1.0, 1.0)
    positive_iou: float = 0.7
    negative_iou: float = 0.3
    ignore_cross_boundary: bool = False
    samples: int = 256
    positive_fraction: float = 0.5
    train_candidates: int = 2000
    train_proposals: int = 2000
    test_candidates: int = 1000
    test_proposals: int = 1000
    nms_iou: float = 0.7
    min_side: float = 1e-3
    min_score: float = 0.0

    def __post_init__(self) -> None:
        if len({len(sizes) for sizes in self.anchor_sizes}) != 1:
            raise UserError("model.rpn.anchor_sizes must list equally many sizes for each level")
        counts = ("train_candidates", "train_proposals", "test_candidates", "test_proposals")
        _require_positive("rpn", self, "channels", "depth", "samples", "positive_fraction", *counts)
        _require_fractions("rpn", self, "positive_iou", "negative_iou", "positive_fraction", "nms_iou")


@dataclass
class HeadSettings:
    """How a region becomes a feature, and a feature a class and a box.

    Args:
        features: RoIAlign, RoIPool (Fast R-CNN), or a warped crop that goes through the backbone (R-CNN).
        size: Side of a region's feature map. A warped crop is this times the backbone's stride, in pixels.
        sampling_ratio: RoIAlign's samples a bin and axis; 0 adapts to the region.
        aligned: RoIAlign's half-pixel correction. torchvision's detectors go without.
        canonical_side: A region of this side is read from the pyramid at stride 16.
        context: Share of a warped crop's side that lies outside the region, on each edge.
        convs: 3x3 convolutions before the fully connected layers.
        hidden: Widths of the fully connected layers.
        dropout: After each fully connected layer.
        pretrained: Start the fully connected layers from the backbone's classifier (VGG's fc6 and fc7).
        classifier: "svm" reads the outputs as margins that an SVM stage has fitted.
        regressor: "ridge" regresses from the region's map, and leaves the fitting to a ridge stage.
        box_loss: Smooth L1 if null.
        coder_weights: Scale of the position and size deltas.
        positive_iou: A region with this overlap is an object, and one below it background.
        background_floor: Regions below this overlap are not sampled.
        samples: Regions an image that the loss sees.
        positive_fraction: The most of those that are objects.
    """

    features: Literal["align", "pool", "warp"] = "align"
    size: int = 7
    sampling_ratio: int = 2
    aligned: bool = True
    canonical_side: float = 224.0
    context: float = 16 / 227
    convs: int = 0
    hidden: tuple[int, ...] = (1024, 1024)
    dropout: float = 0.0
    pretrained: bool = False
    classifier: Literal["softmax", "svm"] = "softmax"
    regressor: Literal["learned", "ridge"] = "learned"
    box_loss: BoxLoss | None = None
    coder_weights: tuple[float, float] = (10.0, 5.0)
    positive_iou: float = 0.5
    background_floor: float = 0.0
    samples: int = 512
    positive_fraction: float = 0.25

    def __post_init__(self) -> None:
        _require_positive("head", self, "size", "canonical_side", "samples", "positive_iou", "positive_fraction")
        _require_fractions("head", self, "context", "dropout", "positive_iou", "background_floor", "positive_fraction")


@dataclass
class PostprocessSettings:
    """From scored regions to detections. All of it can change without retraining.

    Args:
        score_threshold: Only boxes above this score are candidates.
        nms: Suppress overlapping boxes, or decay their scores (soft-NMS).
        nms_iou: Overlap above which hard and linear NMS act.
        nms_sigma: Width of Gaussian soft-NMS.
        voting: Refine each kept box by variance voting; needs a model trained with KLLoss.
        voting_sigma: How fast a neighbour's vote falls with its overlap.
        box_regression: False reports the proposals as they are.
        max_detections: Most detections an image.
    """

    score_threshold: float = 0.05
    nms: Literal["hard", "linear", "gaussian"] = "hard"
    nms_iou: float = 0.5
    nms_sigma: float = 0.5
    voting: bool = False
    voting_sigma: float = 0.01
    box_regression: bool = True
    max_detections: int = 100

    def __post_init__(self) -> None:
        if self.nms not in ("hard", "linear", "gaussian"):
            raise UserError(f"model.postprocess.nms must be hard, linear or gaussian, not {self.nms!r}")
        _require_positive("postprocess", self, "nms_sigma", "voting_sigma", "max_detections")
        _require_fractions("postprocess", self, "score_threshold", "nms_iou")


def _require_positive(section: str, settings: object, *names: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) is not None and not value > 0:
            raise UserError(f"model.{section}.{name} must be above 0, not {value}")


def _require_fractions(section: str, settings: object, *names: str) -> None:
    for name in names:
        if not 0 <= (value := getattr(settings, name)) <= 1:
            raise UserError(f"model.{section}.{name} must be between 0 and 1, not {value}")
