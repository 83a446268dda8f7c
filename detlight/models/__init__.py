"""The detector and its parts. Start reading at `detector.py`; docs/extending.md shows how to add a part."""

from detlight.models.assigners import Assigner, Assignment, ATSSAssigner, IoUAssigner
from detlight.models.backbone import Backbone
from detlight.models.cascade import CascadeHead
from detlight.models.detector import Detector
from detlight.models.heads import BoxHead, Head
from detlight.models.iou_branch import IoUBranchHead
from detlight.models.necks import FeaturePyramid, Neck, PathAggregationNeck, SimpleFeaturePyramid
from detlight.models.postprocess import Postprocessor
from detlight.models.report import LossReport
from detlight.models.rpn import RPN
from detlight.models.samplers import IoUBalancedSampler, RandomSampler, Sampler, Samples
from detlight.models.towers import ConvFCTower, DoubleTower, GroupNormTower, Tower

__all__ = [
    "RPN",
    "ATSSAssigner",
    "Assigner",
    "Assignment",
    "Backbone",
    "BoxHead",
    "CascadeHead",
    "ConvFCTower",
    "Detector",
    "DoubleTower",
    "FeaturePyramid",
    "GroupNormTower",
    "Head",
    "IoUAssigner",
    "IoUBalancedSampler",
    "IoUBranchHead",
    "LossReport",
    "Neck",
    "PathAggregationNeck",
    "Postprocessor",
    "RandomSampler",
    "Sampler",
    "Samples",
    "SimpleFeaturePyramid",
    "Tower",
]
