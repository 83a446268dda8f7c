"""Getting models and their ImageNet weights from timm."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import build_model_with_cfg
from torch import nn

from detlight.errors import UserError, did_you_mean

# Arguments of timm's loader, not of a model. Some name files or addresses, which a checkpoint must not be able to do.
RESERVED = {"features_only", "out_indices", "feature_cls", "in_chans", "device", "pruned"}.union(
    *(inspect.signature(function).parameters for function in (timm.create_model, build_model_with_cfg))
)
# A transformer with one of these attributes takes images of any size, if it is given the option.
ANY_SIZE = {"dynamic_img_size": {"dynamic_img_size": True}, "dynamic_mask": {"strict_img_size": False}}


def create_body(name: str, pretrained: bool | str, strides: tuple[int, ...], options: Mapping[str, Any]) -> Any:
    """The model up to the coarsest of `strides`. A plain vision transformer gives only its last map."""
    if reserved := sorted(RESERVED & options.keys()):
        raise UserError(f"model.backbone.options.{reserved[0]} cannot be set: options are the model's own arguments")
    with torch.device("meta"):
        outline = create_model(name, False, features_only=True, out_indices=(0,), **options)
    for attribute, option in ANY_SIZE.items():
        if any(hasattr(module, attribute) for module in outline.modules()):
            options = {**option, **options}
    available = [stage["reduction"] for stage in outline.feature_info.info]
    if is_flat(outline):
        return create_model(name, pretrained, features_only=True, out_indices=(len(available) - 1,), **options)
    if not set(strides) <= set(available):
        raise UserError(f"model.backbone.strides: {name} has maps at strides {available}")
    stages = tuple(range(available.index(strides[-1]) + 1))
    return create_model(name, pretrained, features_only=True, out_indices=stages, **options)


def is_flat(body: Any) -> bool:
    """Whether all its blocks work at one stride, as in a plain vision transformer."""
    return len({stage["reduction"] for stage in body.feature_info.info}) == 1


def create_model(name: str, pretrained: bool | str, /, **options: Any) -> Any:
    # Only timm's own models: a name from a checkpoint must not point at a repository or a folder.
    if ":" in name or not timm.is_model(name):
        hint = did_you_mean(name.partition(".")[0], timm.list_models())
        raise UserError(f"model.backbone.name: timm has no model {name!r}.{hint}")
    if isinstance(pretrained, str):
        file = Path(pretrained).expanduser()
        if not file.is_file():
            raise UserError(f"model.backbone.pretrained: {file} does not exist")
        options["pretrained_cfg_overlay"] = {"file": str(file), "custom_load": False}
    try:
        return timm.create_model(name, pretrained=bool(pretrained), **options)
    except Exception as error:  # timm, the hub and the file readers share no narrower type
        reason = " ".join(str(error).split())[:200]
        advice = " Without a network, set model.backbone.pretrained to a file." if pretrained is True else ""
        raise UserError(f"model.backbone: cannot load {name} ({reason}).{advice}") from error


def copy_classifier_layers(name: str, pretrained: bool | str, tower: nn.Module) -> None:
    """Start the fully connected layers of `tower` from VGG's fc6 and fc7, which timm keeps as convolutions."""
    classifier = getattr(create_model(name, pretrained), "pre_logits", nn.Identity())
    sources = [module for module in classifier.modules() if isinstance(module, nn.Conv2d)]
    layers = [module for module in tower.modules() if isinstance(module, nn.Linear)]
    weights = [source.weight.permute(0, 2, 3, 1).flatten(1) for source in sources]
    if [weight.shape for weight in weights] != [layer.weight.shape for layer in layers]:
        raise UserError("model.head.pretrained needs a VGG backbone without FPN, size 7 and hidden [4096, 4096]")
    with torch.no_grad():
        for layer, weight, source in zip(layers, weights, sources, strict=True):
            layer.load_state_dict({"weight": weight, "bias": source.bias})
