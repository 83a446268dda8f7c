import json
import shlex
import shutil
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import wandb

from detlight.runs import wandb_run, wandb_upload
from detlight.runs.metrics_file import read_rows
from detlight.runs.wandb_run import WandbRun, WandbSettings
from detlight.training.module import DetectionModule
from tests.runs.wandb_server import Server
from tests.training.support import fit

ROWS = [{"step": step, "train/loss": 1 / step} for step in (2, 4, 6)]
PER_CLASS = {"cat": {"AP": 0.5}, "dog": {"AP": 0.25}}


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """W&B's address is a server of our own, and nobody is logged in."""
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("API_KEY", "MODE", "IDENTITY_TOKEN_FILE", "SWEEP_ID", "RUN_ID", "PROJECT", "ENTITY"):
            monkeypatch.setenv(f"WANDB_{name}", "")  # so that it is restored even if an agent sets it
            monkeypatch.delenv(f"WANDB_{name}")
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_DIR"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_X_SAVE_REQUIREMENTS", "false")  # slow
        yield server
        wandb.teardown()
        server.shutdown()


@pytest.fixture
def logged_in(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)


def start(folder, rows=ROWS[:2], mode="auto", **options):
    folder.mkdir(exist_ok=True)
    return WandbRun(WandbSettings(mode), folder, "id", {"model": {"depth": 50}}, rows, **options)


def complete(run, **options):
    run.log_last(ROWS[2], PER_CLASS, [])
    run.close(finished=True, **options)


def assert_whole(run):
    assert [{name: row[name] for name in ROWS[0]} for row in run.history] == ROWS
    assert json.loads(run.files[run.history[-1]["val/per_class"]["path"]])["data"] == [["cat", 0.5], ["dog", 0.25]]
    assert run.config["model"] == {"depth": 50}
    assert run.exit_code == 0


def obey(message):
    """Run the command at the end of a message."""
    command = shlex.split(message[message.rindex("wandb sync") :])
    subprocess.run([sys.executable, "-m", *command], capture_output=True, check=True)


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
    assert server.requests == []


def test_an_outage_turns_the_run_offline_and_images_go_when_asked(tmp_path, monkeypatch, server, logged_in):
    server.errors = {"/": 503}
    monkeypatch.setattr(wandb_run, "CONNECT_SECONDS", 1)
    monkeypatch.setattr("detlight.runs.pictures.SHOWN_SCORE", 0)
    assert fit(tmp_path / "run", {"wandb.mode": "auto", "wandb.log_images": "true"}) == 0
    assert server.requests != []
    assert [item["_step"] for item in history(tmp_path / "run")] == [2, 3, 4, 6]
    overlays = [json.loads(path.read_text()) for path in tmp_path.glob("run/wandb/offline-*/**/*.boxes2D.json")]
    detections = json.loads((tmp_path / "run/detections.json").read_text())
    assert sum(len(overlay["box_data"]) for overlay in overlays) == len(detections) > 0


def test_an_upload_gets_the_time_that_it_needs_while_it_progresses(tmp_path, monkeypatch, server, logged_in, capsys):
    monkeypatch.setattr(wandb_upload, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(wandb_upload, "STALL_SECONDS", 2)
    monkeypatch.setattr(wandb_upload, "NOTICE_SECONDS", 1)
    run = start(tmp_path)
    server.seconds_per_file = 0.15
    run.log_with_media({"step": 5}, lambda: {f"table{number}": wandb.Table(["x"], [[number]]) for number in range(16)})
    run.close(finished=True)
    assert sum("table" in name for name in server.runs["id"].files) == 16
    assert server.runs["id"].exit_code == 0
    said = capsys.readouterr().err
    assert "still uploading" in said and "wandb sync" in said and "warning" not in said


@pytest.mark.parametrize(
    ("errors", "limit", "cause"),
    [
        ({"/": 503}, "STALL_SECONDS", "no progress"),
        ({"/": 503}, "GRACE_SECONDS", "being stopped"),
        ({"/upload/": 403}, None, "403"),
        ({"/file_stream": 400}, None, "400"),
    ],
)
def test_an_upload_that_fails_gives_the_command_that_completes_it(
    tmp_path, monkeypatch, server, logged_in, capsys, errors, limit, cause
):
    start(tmp_path / "my run", ROWS[:1]).close(finished=False)
    run = start(tmp_path / "my run")
    if limit:
        monkeypatch.setattr(wandb_upload, limit, 0.3)
    server.errors = errors
    complete(run, stopping=lambda: limit == "GRACE_SECONDS")
    (said,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert cause in said
    wandb.teardown()  # as at exit, which must not take up the wait again
    server.errors = {}
    obey(said)
    assert_whole(server.runs["id"])


def test_a_stopped_run_keeps_to_the_grace_time_and_its_next_start_sends_the_rest(
    tmp_path, monkeypatch, server, logged_in, capsys
):
    monkeypatch.setattr(wandb_upload, "GRACE_SECONDS", 0.3)
    server.errors = {"/file_stream": 503}
    start(tmp_path).close(finished=False)
    assert "being stopped" in capsys.readouterr().err
    server.errors = {}
    monkeypatch.setattr(wandb_upload, "GRACE_SECONDS", 30)
    complete(start(tmp_path))
    assert not list(tmp_path.glob("wandb/offline-*"))  # a later sync would put its older state back
    assert_whole(server.runs["id"])


def test_a_deleted_run_goes_on_under_a_new_id_that_is_remembered(tmp_path, monkeypatch, server, logged_in):
    monkeypatch.setattr(wandb_run, "CONNECT_SECONDS", 2)
    start(tmp_path, ROWS[:1]).close(finished=False)
    server.delete("id")
    start(tmp_path).close(finished=False)
    complete(start(tmp_path))
    (run,) = server.runs.values()
    assert_whole(run)


def test_a_run_that_is_deleted_while_it_trains_is_whole_at_its_end(tmp_path, server, logged_in, capsys):
    run = start(tmp_path)
    server.delete("id")
    complete(run)
    (name,) = server.runs.keys() - {"id"}
    assert_whole(server.runs[name])
    assert "wandb sync" not in capsys.readouterr().err


def test_the_stop_button_calls_back_and_raises_no_signal(tmp_path, monkeypatch, server, logged_in):
    monkeypatch.setitem(wandb.sdk.lib.run_stopping.RunStopChecker.__init__.__kwdefaults__, "poll_interval", 0.05)
    server.stopped, pressed = True, threading.Event()
    run = start(tmp_path, on_stop=pressed.set)
    assert pressed.wait(timeout=60)
    run.close(finished=False)


def test_a_moved_offline_run_uploads_whole(tmp_path, server, logged_in):
    run = start(tmp_path / "here", mode="offline")
    run.log_with_media({"step": 5}, lambda: {"chart": wandb.plot.bar(wandb.Table(["x", "y"], [["a", 1]]), "x", "y")})
    complete(run)
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    assert not [record for record in records(moved) if record["type"] == "artifact"]  # they hold absolute paths
    obey(run.where.replace("/here/", "/there/"))
    uploaded = server.runs["id"]
    chart = json.loads(uploaded.lines.pop(2))["chart_table"]
    assert json.loads(uploaded.files[chart["path"]])["data"] == [["a", 1]]
    assert_whole(uploaded)


@pytest.fixture
def agent(tmp_path, monkeypatch, logged_in):
    """The variables that `wandb agent` gives to the command that it starts."""
    (tmp_path / "values.yaml").write_text("wandb_version: 1\nmodel.optimization.lr: {value: 0.001}")
    variables = {"SWEEP_ID": "sweep", "RUN_ID": "trial", "PROJECT": "swept", "ENTITY": "team"}
    variables["SWEEP_PARAM_PATH"] = str(tmp_path / "values.yaml")
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    return [f"WANDB_{name}" for name in variables]


def test_all_stages_of_a_fit_reach_the_run_of_a_sweep_agent(tmp_path, server, agent):
    stages = [{"name": "one"}, {"name": "two"}]
    settings = {"wandb.mode": "auto", "wandb.project": "mine", "trainer.max_epochs": 1, "stages": stages}
    assert fit(tmp_path / "run", settings | {"model.optimization.lr": 0.001}) == 0
    ((name, run),) = server.runs.items()
    assert (name, run.fields["sweep"], run.fields["project"]) == ("trial", "sweep", "swept")
    assert run.config["model.optimization.lr"] == run.config["model"]["optimization"]["lr"] == 0.001
    losses = [
        row["train/loss"] for stage in stages for row in read_rows(tmp_path / "run" / stage["name"] / "metrics.csv")
    ]
    assert [row["train/loss"] for row in run.history] == losses


def test_a_sweeps_run_resumes_without_its_agent(tmp_path, monkeypatch, server, agent):
    start(tmp_path).close(finished=False)
    wandb.teardown()
    for name in agent:
        monkeypatch.delenv(name)
    complete(start(tmp_path))
    assert (list(server.runs), server.runs["trial"].fields["project"]) == (["trial"], "swept")
    assert_whole(server.runs["trial"])


def test_a_sweep_function_keeps_the_run_that_it_opened(tmp_path, server, logged_in):
    def trial():
        with wandb.init(config={"mine": 1}) as run:
            for _ in range(3):
                run.log({"before": 1})
            complete(start(tmp_path / "run"))
            run.log({"after": 1})

    server.sweep_jobs = [{"type": "run", "run_id": "trial", "args": {"lr": {"value": 0.001}}}]
    wandb.agent("team/swept/sweep", trial, count=1)
    ((name, run),) = server.runs.items()
    assert (name, run.fields["sweep"], run.config["mine"], run.config["lr"]) == ("trial", "sweep", 1, 0.001)
    assert [json.loads(run.lines.pop(line)).get("after") for line in (0, 1, 2, 6)] == [None, None, None, 1]
    assert_whole(run)


def test_our_failure_leaves_the_users_own_run_alone(tmp_path, monkeypatch, server, logged_in):
    with wandb.init(id="own") as own:
        server.errors = {"/graphql": 400}
        run = start(tmp_path)
        server.errors = {}
        assert run.where.startswith("offline")
        complete(run)
        own.log({"after": 1})
    assert [row["after"] for row in server.runs["own"].history] == [1]


def test_training_outlives_the_process_that_uploads(tmp_path, server, logged_in, capsys):
    before = psutil.Process().children()
    run = start(tmp_path / "first")
    (service,) = [child for child in psutil.Process().children() if child not in before]
    service.kill()
    complete(run)
    obey(capsys.readouterr().err)
    assert_whole(server.runs["id"])
    second = start(tmp_path / "second")
    assert second.where.startswith("http")
    second.close(finished=True)
