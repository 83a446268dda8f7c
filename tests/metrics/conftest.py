import pytest
import torch

from detlight.data.settings import ImageSize
from detlight.data.sources import read_data
from detlight.losses import KLLoss
from detlight.models.checkpoints import describe
from detlight.models.detector import Detector
from tests.metrics.cases import SCENES


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Untrained, with its classes in another order than the data's."""
    torch.manual_seed(0)
    detector = Detector(
        read_data(SCENES).classes[::-1],
        {"name": "resnet10t", "pretrained": False, "strides": (8,), "fpn_channels": 16},
        {"anchor_sizes": ((24, 36),), "test_proposals": 200},
        {"hidden": (16, 16), "box_loss": KLLoss},
    )
    path = tmp_path_factory.mktemp("run") / "last.ckpt"
    torch.save({"detlight": describe(detector, ImageSize(96, 128)), "config": {"data": {"val": SCENES}}}, path)
    return path
