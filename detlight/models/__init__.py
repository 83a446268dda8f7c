"""The detector and its parts. Start reading at `detector.py`; docs/extending.md shows how to add a part."""

from detlight.models.assigners import Assigner, Assignment, IoUAssigner
from detlight.models.backbone import Backbone
from detlight.models.detector import Detector
from detlight.models.heads import BoxHead, Head
from detlight.models.necks import FeaturePyramid, Neck
from detlight.models.postprocess import Postprocessor
from detlight.models.report import LossReport
from detlight.models.rpn import RPN
from detlight.models.samplers import RandomSampler, Sampler, Samples
from detlight.models.towers import ConvFCTower, Tower

__all__ = [
    "RPN",
    "Assigner",
    "Assignment",
    "Backbone",
    "BoxHead",
    "ConvFCTower",
    "Detector",
    "FeaturePyramid",
    "Head",
    "IoUAssigner",
    "LossReport",
    "Neck",
    "Postprocessor",
    "RandomSampler",
    "Sampler",
    "Samples",
    "Tower",
]
