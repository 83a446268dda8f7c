"""No command replaces a user's file, and each replaces what the first release wrote."""

import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detlight import check, propose
from detlight.errors import UserError
from detlight.studies.reporting import claim_folder

SCENES = "scenes:count=2,seed=0,size=64"


def released(folder, name):
    with tarfile.open(Path(__file__).parent / "released/version_1.tar.xz") as archive:
        archive.extractall(folder, [member for member in archive if member.name.startswith(name)], filter="data")
    return folder / name


def test_propose_replaces_only_proposals(tmp_path):
    np.savez(tmp_path / "features.npz", boxes=np.ones(3))
    with pytest.raises(UserError, match="would overwrite"):
        propose.main(["never read", "--out", str(tmp_path / "features.npz")])
    path = released(tmp_path, "proposals.npz")
    for count in (3, 2):
        propose.main([SCENES, "--out", str(path), "--max_proposals", str(count)])
        assert len(np.load(path)["boxes"]) == 2 * count


def test_check_replaces_only_a_contact_sheet(tmp_path):
    arguments = [SCENES, "--out", str(tmp_path)]
    assert check.main(arguments) == check.main(arguments) == 0
    (tmp_path / ".detlight-check").unlink()  # the first release wrote none
    assert check.main(arguments) == 0
    Image.new("RGB", (40, 40)).save(tmp_path / "contact_sheet.png")
    for reason in ("changed after", "did not write"):
        with pytest.raises(UserError, match=reason):
            check.main(arguments)
        (tmp_path / ".detlight-check").unlink(missing_ok=True)


def test_a_comparison_of_the_first_release_is_replaced_but_not_a_file_added_later(tmp_path):
    folder = released(tmp_path, "study/comparison")
    (folder / "calibration.png").write_text("mine")
    os.utime(folder / "calibration.png", (0, (folder / "runs.csv").stat().st_mtime + 3600))
    with pytest.raises(UserError, match=r"would overwrite .*calibration\.png"):
        claim_folder(folder)
    (folder / "calibration.png").rename(folder / "mine.png")
    with claim_folder(folder).writing(clear=True):
        assert [path.name for path in folder.iterdir()] == ["mine.png"]
