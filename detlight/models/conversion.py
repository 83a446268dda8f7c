"""Taking over a torchvision Faster R-CNN, weights and all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from detlight.errors import UserError
from detlight.models.detector import Detector
from detlight.models.fast import accelerate
from detlight.models.norms import FrozenNorm

# Blocks in each stage, the channels of the first block's second convolution, and whether blocks are bottlenecks.
_RESNETS: dict[tuple[tuple[int, ...], tuple[int, ...], bool], str] = {
    ((2, 2, 2, 2), (64, 64), False): "resnet18",
    ((3, 4, 6, 3), (64, 64), False): "resnet34",
    ((3, 4, 6, 3), (64, 64), True): "resnet50",
    ((3, 4, 23, 3), (64, 64), True): "resnet101",
    ((3, 8, 36, 3), (64, 64), True): "resnet152",
    ((3, 4, 6, 3), (128, 4), True): "resnext50_32x4d",
    ((3, 4, 23, 3), (256, 8), True): "resnext101_32x8d",
    ((3, 4, 6, 3), (128, 128), True): "wide_resnet50_2",
    ((3, 4, 23, 3), (128, 128), True): "wide_resnet101_2",
}


def from_torchvision(model: Any, classes: Sequence[str] | None = None, fast: bool = True) -> Detector:
    """The `Detector` that gives the same detections and losses as a ResNet-FPN `FasterRCNN`, v1 or v2.

    It does not resize images as `model` does: that is left to the data, or to `detlight.load` after `detlight.save`.
    `classes` names the labels from 1 on. Batch norm in v2's pyramid and head is folded into their convolutions.
    `fast=False` gives the plain model, without short cuts.
    """
    try:
        count = model.roi_heads.box_predictor.cls_score.out_features - 1
        settings = _backbone(model.backbone), _rpn(model.rpn), _head(model.roi_heads), _postprocess(model.roi_heads)
    except (AttributeError, KeyError) as error:
        raise UserError("from_torchvision converts a FasterRCNN with a ResNet-FPN backbone") from error
    if classes is not None and len(classes) != count:
        raise UserError(f"the model has {count} classes besides the background, but {len(classes)} names were given")
    detector = Detector(classes or [str(label) for label in range(1, count + 1)], *settings)
    with torch.no_grad():
        _copy_body(model, detector)
        _copy_layers(model, detector)
    if fast:
        accelerate(detector)
    return detector.to(next(model.parameters()).device).train(model.training)


def _backbone(backbone: Any) -> dict[str, Any]:
    body = backbone.body
    stages = [body[f"layer{number}"] for number in (1, 2, 3, 4)]
    first = stages[0][0]
    name = _RESNETS[tuple(map(len, stages)), tuple(first.conv2.weight.shape[:2]), hasattr(first, "conv3")]
    strides = tuple(2 ** (int(layer[-1]) + 1) for layer in body.return_layers)
    frozen = [2 << i for i, part in enumerate([body.conv1, *stages]) if not next(part.parameters()).requires_grad]
    freezing = {"frozen_stride": max(frozen, default=0), "frozen_norm": not isinstance(body.bn1, nn.BatchNorm2d)}
    return {"name": name, "pretrained": False, "strides": strides, "fpn_channels": backbone.out_channels} | freezing


def _rpn(rpn: Any) -> dict[str, Any]:
    if len(ratios := set(map(tuple, rpn.anchor_generator.aspect_ratios))) > 1:
        raise UserError("from_torchvision needs the same anchor aspect ratios on every level")
    return {
        "anchor_sizes": tuple(map(tuple, rpn.anchor_generator.sizes)),
        "aspect_ratios": ratios.pop(),
        "depth": len(rpn.head.conv),
        "positive_iou": rpn.proposal_matcher.high_threshold,
        "negative_iou": rpn.proposal_matcher.low_threshold,
        "samples": rpn.fg_bg_sampler.batch_size_per_image,
        "positive_fraction": rpn.fg_bg_sampler.positive_fraction,
        "train_candidates": rpn._pre_nms_top_n["training"],
        "train_proposals": rpn._post_nms_top_n["training"],
        "test_candidates": rpn._pre_nms_top_n["testing"],
        "test_proposals": rpn._post_nms_top_n["testing"],
        "nms_iou": rpn.nms_thresh,
        "min_score": rpn.score_thresh,
    }


def _head(heads: Any) -> dict[str, Any]:
    return {
        "size": heads.box_roi_pool.output_size[0],
        "sampling_ratio": heads.box_roi_pool.sampling_ratio,
        "aligned": False,
        "canonical_side": heads.box_roi_pool.canonical_scale * 2.0 ** (4 - heads.box_roi_pool.canonical_level),
        "convs": sum(isinstance(module, nn.Conv2d) for module in heads.box_head.modules()),
        "hidden": tuple(module.out_features for module in heads.box_head.modules() if isinstance(module, nn.Linear)),
        "coder_weights": tuple(heads.box_coder.weights[::2]),
        "positive_iou": heads.proposal_matcher.high_threshold,
        "samples": heads.fg_bg_sampler.batch_size_per_image,
        "positive_fraction": heads.fg_bg_sampler.positive_fraction,
    }


def _postprocess(heads: Any) -> dict[str, Any]:
    return {
        "score_threshold": heads.score_thresh,
        "nms_iou": heads.nms_thresh,
        "max_detections": heads.detections_per_img,
    }


def _copy_body(model: Any, detector: Detector) -> None:
    """timm's ResNets name their layers as torchvision's do."""
    body = detector.backbone.body
    body.load_state_dict({**body.state_dict(), **model.backbone.body.state_dict()})
    for name, norm in body.named_modules():
        if isinstance(norm, FrozenNorm | nn.BatchNorm2d) and norm.running_var is not None:
            # The COCO weights use eps 0. Moved into the variance instead, our eps would swallow variances of 1e-13.
            variance, their_eps = norm.running_var.double(), model.backbone.body.get_submodule(name).eps
            norm.weight.mul_(((variance + norm.eps) / (variance + their_eps)).sqrt())
    detector.backbone.mean.copy_(torch.tensor(model.transform.image_mean).view(3, 1, 1))
    detector.backbone.std.copy_(torch.tensor(model.transform.image_std).view(3, 1, 1))


def _copy_layers(model: Any, detector: Any) -> None:
    fpn, rpn, head = detector.backbone.neck, detector.rpn, detector.head
    predictor = model.roi_heads.box_predictor
    head_layers = _weights(model.roi_heads.box_head)
    weight, bias = head_layers[len(head.tower.convs)]
    side = head.pooler.size
    head_layers[len(head.tower.convs)] = (
        weight.unflatten(1, (-1, side, side)).permute(0, 2, 3, 1),
        bias,
    )  # channels last
    pairs = [
        ([*fpn.lateral, *fpn.output], _weights(model.backbone.fpn)),
        ([*rpn.convs[::2], rpn.objectness, rpn.regressor.deltas], _weights(model.rpn.head)),
        ([*head.tower.convs, *head.tower.hidden, head.classifier], head_layers + _weights(predictor.cls_score)),
        ([head.regressor.deltas], [(predictor.bbox_pred.weight[4:], predictor.bbox_pred.bias[4:])]),  # no background
    ]
    for layers, weights in pairs:
        for layer, (weight, bias) in zip(layers, weights, strict=True):
            layer.load_state_dict({"weight": weight.reshape(layer.weight.shape), "bias": bias})


def _weights(module: nn.Module) -> list[tuple[Tensor, Any]]:
    """The weight and bias of each layer in order, with any batch norm after it folded in."""
    found: list[tuple[Tensor, Any]] = []
    layer: Any
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            found.append((layer.weight, layer.bias))
        elif hasattr(layer, "running_var"):
            norm = layer.running_mean, layer.running_var, layer.eps, layer.weight, layer.bias
            found.append(fuse_conv_bn_weights(*found.pop(), *norm))
        elif list(layer.parameters(recurse=False)):
            raise UserError(f"from_torchvision cannot convert a {type(layer).__name__} layer")
    return found
