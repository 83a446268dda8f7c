"""ConvNeXt's depthwise 7x7 convolution, whose backward pass is several times slower in oneDNN."""

from typing import Any

from torch import Tensor

from detlight.ops.arguments import kernel
from detlight.ops.convolution.library import Convolution, Epilogue, Gradients, cells, new_maps
from detlight.ops.matmul import EPILOGUE


@kernel(f"depthwise(Tensor(a!) result, Tensor maps, Tensor filters, {EPILOGUE}) -> ()")
def _convolve(*_: Any) -> None: ...


@kernel("depthwise_shares(Tensor maps, Tensor gradient) -> Tensor")
def _shares(*_: Any) -> None: ...


class Depthwise(Convolution):
    def forward(self, x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        result = cells(output := new_maps(x, x.shape))
        _convolve(result, cells(x), weight[:, 0].movedim(0, -1).contiguous(), *epilogue.for_kernel(result.shape))
        return output

    def backward(self, gradient: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> Gradients:
        return (
            self.forward(gradient, weight.flip(2, 3), Epilogue()) if for_x else None,
            _shares(cells(x), cells(gradient)).sum(0).movedim(-1, 0)[:, None] if for_weight else None,
        )
