import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb

from detlight.runs import wandb_run
from detlight.runs.metrics_file import read_rows
from detlight.training.module import DetectionModule
from tests.training.support import fit


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Nobody is logged in, and W&B's address is a server that is out of order. Yields the requests that it got."""
    requests = []

    class Outage(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.path)
            self.send_error(503)

    with ThreadingHTTPServer(("127.0.0.1", 0), Outage) as outage:
        threading.Thread(target=outage.serve_forever, daemon=True).start()
        for name in ("WANDB_API_KEY", "WANDB_MODE", "WANDB_IDENTITY_TOKEN_FILE"):
            monkeypatch.delenv(name, raising=False)
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{outage.server_port}")
        yield requests
        wandb.teardown()
        outage.shutdown()


def records(folder):
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
    return list(map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines()))


def history(folder):
    return [record["history"]["item"] for record in records(folder) if record["type"] == "history"]


def test_a_resumed_offline_run_is_one_run_with_each_step_once_and_no_images(tmp_path, monkeypatch, server):
    def stop(self, *_):
        if self.global_step == 4:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(DetectionModule, "on_train_batch_end", stop)
    assert [fit(tmp_path / "run", {"wandb.mode": "auto"}) for _ in range(2)] == [75, 0]
    logged, rows = history(tmp_path / "run"), read_rows(tmp_path / "run/metrics.csv")
    assert [item["_step"] for item in logged] == [2, 3, 4, 6]
    assert [{name: item[name] for name in row} for item, row in zip(logged, rows, strict=True)] == rows
    (table,) = tmp_path.glob("run/wandb/offline-run-*/files/media/table/**/*.json")
    assert len(json.loads(table.read_text())["data"]) == 5
    assert not list(tmp_path.glob("run/wandb/offline-run-*/files/media/images"))
    assert server == []


def test_an_outage_turns_the_run_offline_and_images_go_when_asked(tmp_path, monkeypatch, server):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr(wandb_run, "CONNECT_SECONDS", 1)
    monkeypatch.setattr("detlight.runs.pictures.SHOWN_SCORE", 0)
    assert fit(tmp_path / "run", {"wandb.mode": "auto", "wandb.log_images": "true"}) == 0
    assert server != []
    assert [item["_step"] for item in history(tmp_path / "run")] == [2, 3, 4, 6]
    overlays = [json.loads(path.read_text()) for path in tmp_path.glob("run/wandb/offline-*/**/*.boxes2D.json")]
    detections = json.loads((tmp_path / "run/detections.json").read_text())
    assert sum(len(overlay["box_data"]) for overlay in overlays) == len(detections) > 0
