import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets with known answers; see docs/contributing.md."""
    if "DETLIGHT_DATA" not in os.environ:
        pytest.skip("DETLIGHT_DATA is not set")
    return Path(os.environ["DETLIGHT_DATA"]).resolve()
