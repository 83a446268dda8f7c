import pytest
import torch

from detlight import doctor, ops
from detlight.errors import UserError
from detlight.ops import selftest


def test_self_test_passes_without_drawing_random_numbers(device):
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert [problem for _, problem in selftest.diagnose(device)] == [None] * 6
    assert torch.equal(torch.get_rng_state(), state)


def test_a_device_that_disagrees_with_the_cpu_is_refused(monkeypatch):
    twins, real = selftest._twins, ops.pyramid_roi_pool
    monkeypatch.setattr(selftest, "_twins", lambda _: twins(torch.device("cpu")))
    selftest.check_ops("cuda")

    drift = iter(range(100))
    monkeypatch.setattr(ops, "pyramid_roi_pool", lambda *arguments: real(*arguments) + 1e-3 * next(drift))
    with pytest.raises(UserError, match="RoIPool fails its self-test on cuda: its result is wrong"):
        selftest.check_ops("cuda")


def test_doctor_reports_versions_and_every_op(capsys):
    assert doctor.main([]) == 0
    report = capsys.readouterr().out
    assert torch.__version__.split("+")[0] in report
    assert report.count(" ok\n") == 6 * (1 + torch.cuda.device_count())


def test_doctor_names_a_broken_op_and_fails(monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("no kernel image is available\nlong advice")

    monkeypatch.setattr(ops, "nms", broken)
    assert doctor.main([]) == 1
    report = capsys.readouterr().out
    assert "FAILED: no kernel image is available\n" in report
    assert "long advice" not in report
