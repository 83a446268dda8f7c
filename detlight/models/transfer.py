"""Which weights of one described detector can start another."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from detlight.config.schema import plain

_LATER_STAGE = re.compile(r"later_stages\.\d+\.")


def transfer_weights(
    source: Mapping[str, Any], own: Mapping[str, Any]
) -> tuple[dict[str, Tensor], list[str], list[str]]:
    """The weights to load, the layers that get none, and those that only `source` has, in the parts that both have."""
    parts = [part for part in ("backbone", "rpn", "head", "postprocess") if source[part] and own[part]]
    theirs, ours = _layers(source["weights"], parts), _layers(own["weights"], parts)
    old, new = _meanings(source), _meanings(own)
    weights: dict[str, Tensor] = {}
    fresh = []
    for layer, tensors in ours.items():
        first_stage = _LATER_STAGE.sub("", f"{layer}.")
        shared = first_stage.startswith(("head.tower.", "head.classifier."))  # a cascade's stages all start from these
        found = theirs.get(layer) or theirs.get(first_stage[:-1] if shared else layer, {})
        key = max((key for key in new if first_stage.startswith(f"{key}.")), key=len)
        if old[key] == new[key] and all(name in found and found[name].shape == tensors[name].shape for name in tensors):
            weights |= {f"{layer}.{name}": found[name] for name in tensors}
        else:
            fresh.append(layer)
    return weights, shortened(fresh, ours), shortened([layer for layer in theirs if layer not in ours], theirs | ours)


def _layers(weights: Mapping[str, Tensor], parts: Collection[str]) -> dict[str, dict[str, Tensor]]:
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, value in weights.items():
        layer, _, leaf = name.rpartition(".")
        if name.partition(".")[0] in parts:
            layers[layer][leaf] = value
    return dict(layers)


def _meanings(description: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide what the outputs of the layers under each name mean. The longest name applies."""
    backbone, rpn, head = (plain(description[part] or {}) for part in ("backbone", "rpn", "head"))
    classes, strides = list(description["classes"]), backbone.get("strides", [])
    anchors = rpn.get("aspect_ratios"), list(zip(strides, rpn.get("anchor_sizes", []), strict=False))
    scoring = head.get("class_loss", {}).get("class_path", "CrossEntropyLoss")

    def coding(part: Mapping[str, Any]) -> Any:
        return part.get("box_loss", {}).get("coder"), part.get("coder_weights"), part.get("regressor")

    return {
        "backbone": backbone.get("name", "").partition(".")[0],  # the architecture, without the tag of its weights
        "backbone.neck": strides[:1],
        "rpn": anchors,
        "rpn.convs": None,
        "rpn.regressor": (anchors, coding(rpn)),
        "head": classes,
        "head.tower": None,
        "head.classifier": (classes, head.get("classifier"), scoring),
        "head.regressor": (None if head.get("class_agnostic") else classes, coding(head)),
        "postprocess": classes,
    }


def shortened(chosen: Collection[str], layers: Collection[str]) -> list[str]:
    """`chosen`, with one name for each module of which all layers are among them."""
    others = [f"{layer}." for layer in layers if layer not in chosen]

    def shortest(layer: str) -> str:
        prefixes = (f"{layer}."[: dot.end()] for dot in re.finditer(r"\.", f"{layer}."))
        return next((each[:-1] for each in prefixes if not any(other.startswith(each) for other in others)), layer)

    return list(dict.fromkeys(map(shortest, chosen)))
