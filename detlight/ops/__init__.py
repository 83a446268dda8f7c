"""C++ and CUDA kernels as torch ops; docs/kernels.md has their conventions and limits.

`nms`, `batched_nms`, `roi_align` and `roi_pool` are drop-ins for torchvision's. The `padded_` and `pyramid_` ops and
`match_boxes` take a whole batch, have fixed output shapes and never make a GPU wait for the host.
"""

from detlight.ops.matching import BoxOverlaps, match_boxes
from detlight.ops.regions import pyramid_roi_align, pyramid_roi_pool, roi_align, roi_pool
from detlight.ops.soft_suppression import padded_soft_nms, soft_nms
from detlight.ops.suppression import batched_nms, nms, padded_nms
from detlight.ops.voting import padded_variance_voting, variance_voting

__all__ = [
    "BoxOverlaps",
    "batched_nms",
    "match_boxes",
    "nms",
    "padded_nms",
    "padded_soft_nms",
    "padded_variance_voting",
    "pyramid_roi_align",
    "pyramid_roi_pool",
    "roi_align",
    "roi_pool",
    "soft_nms",
    "variance_voting",
]
