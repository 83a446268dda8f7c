"""3x3 convolution with a quarter or a fifth of the multiplications, by Winograd's method (Lavin and Gray, 2016).

A 4x4 tile of output is 36 products per channel pair, and a 6x6 tile 64. `bmm` takes them, between linear transforms.
The backward pass skips tiles whose gradient is zero: in a feature pyramid, those under no sampled RoI or anchor.
In bf16 the transforms magnify rounding errors, which raises the error of a ResNet-50 pyramid by about a tenth.
"""

from typing import Any

import torch
from torch import Tensor

from detlight.ops.arguments import kernel
from detlight.ops.convolution.library import Convolution, Epilogue, Gradients, cells, new_maps
from detlight.ops.matmul import EPILOGUE, add_bmm, bmm

TILES, FILTER = (4, 6), 3  # their sides
FILTER_COST = 48  # preparing the filters takes about as long as so many tiles
CHUNK_VALUES = 2**16  # tiles times channels at a time, so that the transformed values stay in the cache
FEWEST_CHANNELS, FEWEST_PIXELS = 32, 768  # below these the transforms cost more than they save
PIXELS_PER_CHANNEL = 3  # with fewer, so does transforming the filters
HAS_AMX = torch.cpu._is_amx_tile_supported()  # it multiplies bf16 so fast that the transforms would dominate


@kernel("winograd_spread(Tensor maps, int tile, int side, Tensor tiles, ScalarType dtype) -> Tensor")
def _spread(*_: Any) -> None: ...


@kernel(f"winograd_collect(Tensor(a!) maps, int tile, int side, Tensor tiles, Tensor planes, {EPILOGUE}) -> ()")
def _collect(*_: Any) -> None: ...


@kernel("winograd_nonzero_tiles(Tensor maps, int tile) -> Tensor")
def _nonzero_tiles(*_: Any) -> None: ...


def winograd_pays(x: Tensor, weight: Tensor) -> bool:
    images, _, height, width = x.shape
    if x.dtype == torch.bfloat16 and HAS_AMX:
        return False
    return (
        min(weight.shape[:2]) >= FEWEST_CHANNELS
        and min(height, width) >= TILES[0]
        and images * height * width >= max(FEWEST_PIXELS, PIXELS_PER_CHANNEL * len(weight))
    )


def best_tile(x: Tensor) -> int:
    """Larger tiles need fewer products, unless they jut far out of the map. They round too much for bf16."""
    sides = TILES if x.dtype == torch.float32 else TILES[:1]
    return min(sides, key=lambda tile: (tile + 2) ** 2 * (_tile_count(x, tile) + FILTER_COST))


class Winograd(Convolution):
    def forward(self, x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        output, tile = new_maps(x, self.output_shape(x)), best_tile(x)
        inputs, outputs, filters = cells(x), cells(output), _filter_planes(weight, tile, x.dtype).mT
        epilogue = epilogue.for_kernel(outputs.shape)
        for tiles in self._chunks(torch.arange(_tile_count(x, tile)), x):
            products = bmm(_spread(inputs, tile, tile + 2, tiles, x.dtype), filters)
            _collect(outputs, tile, tile, tiles, products, *epilogue)
        return output

    def backward(self, gradient: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> Gradients:
        x_gradient, tile = new_maps(x, x.shape).zero_() if for_x else None, best_tile(x)
        filters = _filter_planes(weight, tile, x.dtype) if for_x else None
        inputs, outputs, filter_gradient = cells(x), cells(gradient), None
        for tiles in self._chunks(_nonzero_tiles(outputs, tile).nonzero().flatten(), x):
            planes = _spread(outputs, tile, tile, tiles, x.dtype)
            if x_gradient is not None and filters is not None:
                _collect(cells(x_gradient), tile, tile + 2, tiles, bmm(planes, filters), addend=cells(x_gradient))
            if for_weight:
                filter_gradient = add_bmm(filter_gradient, planes.mT, _spread(inputs, tile, tile + 2, tiles, x.dtype))
        if filter_gradient is None:
            return x_gradient, None
        weight_gradient = new_maps(weight, weight.shape)
        _collect(cells(weight_gradient), tile, FILTER, torch.arange(len(weight)), filter_gradient)
        return x_gradient, weight_gradient

    def _chunks(self, tiles: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        size = max(256, CHUNK_VALUES // max(self.outputs, x.shape[1]))  # fewer would not pay for reading the filters
        return tiles.tensor_split(max(1, round(len(tiles) / size)))


def _tile_count(x: Tensor, tile: int) -> int:
    return len(x) * -(-x.shape[2] // tile) * -(-x.shape[3] // tile)


def _filter_planes(weight: Tensor, tile: int, dtype: torch.dtype) -> Tensor:
    """[(tile + 2)², outputs, inputs]: each filter is a map of one tile."""
    return _spread(cells(weight), tile, FILTER, torch.arange(len(weight)), dtype)
