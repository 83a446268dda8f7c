"""Getting models and their ImageNet weights from timm."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from detlight.errors import UserError, did_you_mean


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
