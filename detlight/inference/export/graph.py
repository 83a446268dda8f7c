"""A trace of the plain detector, from raw images to detections, with other ops in the place of our kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from detlight.data.settings import ImageSize
from detlight.errors import UserError
from detlight.inference.export.resizing import resize_and_pad
from detlight.models.detector import Detector
from detlight.structures import Batch

Ops = Mapping[str, Callable[..., Any]]


class Standalone(nn.Module):
    def __init__(self, detector: Detector, size: ImageSize, ops: Ops) -> None:
        super().__init__()
        self.detector, self.size, self.ops = detector, size, ops

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        with Translation(self.ops):
            found = self.detector.predict(batch_of(images, self.size))
        return {name: value for name, value in vars(found).items() if value is not None}


class Translation(TorchFunctionMode):
    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.ops = ops

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) == "detlight":
            name = func.name().partition("::")[2]
            if name not in self.ops:
                raise UserError(f"detlight's op {name} cannot be exported")
            func = self.ops[name]
        return (_roll if func is torch.roll else func)(*args, **kwargs or {})


def _roll(input: Tensor, shifts: Any, dims: Any) -> Tensor:
    """Swin's shifted windows. torch's own asks about sizes that depend on the image."""
    for shift, dim in zip(np.ravel(shifts).tolist(), np.ravel(dims).tolist(), strict=True):
        places = torch.arange(input.shape[dim])
        input = input.index_select(dim, (places - shift) % (places.max() + 1))
    return input


def batch_of(images: Tensor, size: ImageSize) -> Batch:
    pixels, resized, original = resize_and_pad(images, size)
    count, blank = images.shape[0], Batch.from_lists([torch.zeros(3, 1, 1)], [{"seed": torch.tensor(0)}])
    batch = blank.map(lambda rows: rows.expand(count, *rows.shape[1:]))
    batch.images, batch.sizes, batch.original_sizes = pixels, resized.expand(count, 2), original.expand(count, 2)
    return batch


def trace(detector: Detector, size: ImageSize, ops: Ops) -> ExportedProgram:
    example = torch.zeros(2, 96, 128, 3, dtype=torch.uint8)
    with torch.no_grad():
        return torch.export.export(
            Standalone(detector, size, ops).eval(),
            (example,),
            dynamic_shapes=[(Dim("batch", max=4096), Dim("height"), Dim("width"), Dim.STATIC)],
        )
