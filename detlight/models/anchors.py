"""The fixed reference boxes that the RPN scores and moves."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from detlight.errors import UserError


class Anchors(nn.Module):
    """A anchors at each cell of each level, rounded and placed as torchvision does, so that its weights carry over."""

    shapes: Tensor  # [levels, A, 4] around the origin

    def __init__(self, sizes: Sequence[Sequence[float]], aspect_ratios: Sequence[float]) -> None:
        super().__init__()
        if len({len(level) for level in sizes}) != 1:
            raise UserError("model.rpn.anchor_sizes must list equally many sizes for each level")
        sides = torch.tensor(sizes, dtype=torch.float32)[:, None, :]
        stretch = torch.tensor(aspect_ratios, dtype=torch.float32).sqrt()[None, :, None]
        half = torch.stack([(1 / stretch) * sides, stretch * sides], dim=-1).flatten(1, 2) / 2
        self.register_buffer("shapes", torch.cat([-half, half], dim=-1).round(), persistent=False)
        self.levels, self.per_cell = self.shapes.shape[:2]
        self._grids: dict[tuple[object, ...], Tensor] = {}
        self._latest: tuple[object, Tensor] | None = None  # the loss and the proposals both ask for them

    def forward(self, image_shape: Sequence[int], map_shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """For each level, [height * width * A, 4] anchors in that order."""
        if torch.compiler.is_compiling():
            return self._placed(self._grid, image_shape, map_shapes)
        key = tuple(image_shape), tuple(map(tuple, map_shapes)), self.shapes.device, self.shapes.dtype
        latest = self._latest
        if latest is None or latest[0] != key:
            self._latest = latest = key, torch.cat(self._placed(self._cropped_grid, image_shape, map_shapes))
        return list(latest[1].clone().split([height * width * self.per_cell for height, width in map_shapes]))

    def _placed(
        self, grid: Callable[..., Tensor], image_shape: Sequence[int], map_shapes: Sequence[Sequence[int]]
    ) -> list[Tensor]:
        return [
            (grid(height, width, image_shape[0] // height, image_shape[1] // width) + shapes).flatten(0, 2)
            for shapes, (height, width) in zip(self.shapes, map_shapes, strict=True)
        ]

    def _grid(self, height: int, width: int, y_step: int, x_step: int) -> Tensor:
        """[height, width, 1, 4] each cell's x, y, x and y."""
        ys = torch.arange(0, height * y_step, y_step, dtype=torch.float32, device=self.shapes.device)
        xs = torch.arange(0, width * x_step, x_step, dtype=torch.float32, device=self.shapes.device)
        y, x = torch.meshgrid(ys, xs, indexing="ij")
        return torch.stack([x, y, x, y], dim=-1)[:, :, None]

    def _cropped_grid(self, height: int, width: int, *steps: int) -> Tensor:
        """The largest grid so far serves all smaller images, so hundreds of shapes need the memory of one."""
        key = steps, self.shapes.device
        rows, columns = self._grids[key].shape[:2] if key in self._grids else (0, 0)
        if rows < height or columns < width:
            self._grids[key] = self._grid(max(rows, height), max(columns, width), *steps)
        return self._grids[key][:height, :width]
