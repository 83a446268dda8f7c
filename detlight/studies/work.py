"""What needs torch in a study: checking its tasks, training, and testing a checkpoint in other ways."""

import json
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch

from detlight.config.files import Config, differing_keys, merge, read_config, to_yaml
from detlight.data.results import write_coco_results
from detlight.data.rotation import rotated_test_set
from detlight.data.sources import align_classes, read_data
from detlight.errors import UserError
from detlight.inference.datasets import detect_data_set
from detlight.inference.predictor import load
from detlight.metrics.scoring import score
from detlight.runs import signals
from detlight.runs.folder import RunFolder, write_json
from detlight.storage import write_text
from detlight.studies.launch import Survey
from detlight.studies.plan import Study, Task, angle_folder
from detlight.studies.runs import LENGTH_KEYS, last_stage, stamp_of, val_source
from detlight.training.cli import Parts
from detlight.training.experiment import run_experiment
from detlight.training.module import DetectionModule
from detlight.training.stages import resolve, stage_configs


def survey(study: Study) -> Survey:
    """Find what is left to do, and raise whatever can be known to fail before any training."""
    configs, done, turned = [], [], set()
    for variant in study.variants:
        with _blamed_on(variant.name):
            configs.append(config := last_stage(resolve(variant.config)))
            _check(config, variant.switches)
            if study.angles and (source := str(config["data"]["val"])) not in turned:
                rotated_test_set(read_data(*val_source(config)), study.angles[0])
                turned.add(source)
    for task in study.tasks():
        with _blamed_on(task.variant):
            done.append(_is_trained(task, resolve(task.config)) and not any(_open_tests(task)))
    on_cpu = all(config["trainer"]["accelerator"] == "cpu" for config in configs)
    return Survey(done, max(map(_devices, configs)), 0 if on_cpu else torch.cuda.device_count())


@contextmanager
def _blamed_on(variant: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"variant {variant!r}: {error}") from None


def _check(config: Config, switches: Config) -> None:
    if config["data"]["val"] is None or config["model"]["head"] is None:
        raise UserError("a study compares detections, so it needs data.val and model.head")
    if switches:  # these would otherwise fail only after a whole training
        _, _, head, postprocess = _model(resolve(_with_switches(config, switches), check_paths=False)).architecture
        if postprocess.voting and not (head and head.box_loss and head.box_loss.needs_variance):
            raise UserError("voting needs `from` to name a variant that learns variances, as with KLLoss")


def _model(config: Config) -> DetectionModule:
    return Parts(merge(config, {"trainer": {"devices": 1}})).model


def carry_out(task: Task) -> int:
    """Train, then test. Returns the exit status."""
    config = resolve(task.config)
    if not _is_trained(task, config) and (status := _train(config)):
        return status
    trained = RunFolder(task.folder)
    truth = None
    for folder, switches, angle, stamp in list(_open_tests(task)):
        print(f"Testing {trained.last} at {angle:g} degrees with {switches or 'its own settings'}", flush=True)
        predictor = load(trained.last, "cpu" if config["trainer"]["accelerator"] == "cpu" else None, **switches)
        if truth is None:
            scored = json.loads(trained.results.read_bytes())["images"]
            truth = align_classes(read_data(*val_source(config)), predictor.classes).first_images(scored)
        annotations = rotated_test_set(truth, angle) if angle else truth
        table = detect_data_set(predictor, annotations)
        target = RunFolder(angle_folder(folder, angle))
        target.results.unlink(missing_ok=True)
        if not angle:
            recorded = read_config([trained.config], {"run_dir": str(folder)})
            write_text(target.config, to_yaml(_with_switches(recorded, switches)))
        write_coco_results(target.detections, table, annotations)
        write_json(target.results, score(annotations, table).to_json() | {"tested": stamp})
    return 0


def _is_trained(task: Task, config: Config) -> bool:
    for folder in map(RunFolder, task.tests):
        if folder.record.exists():
            raise UserError(f"{folder.path} holds a trained run. Give the test-time variant another name.")
    folder = RunFolder(task.folder)
    if not folder.record.exists():
        return False
    try:
        folder.refuse_changes(config)
        for stage in stage_configs(config, folder.path).values() if "stages" in config else [config]:
            if (part := RunFolder(stage["run_dir"])).record.exists():
                part.refuse_changes(stage, _model(stage).fingerprints())
    except UserError as error:
        raise UserError(f"{error}. Or rename the variant, or remove {folder.path.parent} to train it anew.") from None
    changes = differing_keys(folder.recorded_config(), config)
    return folder.results.exists() and not any(key.endswith(LENGTH_KEYS) for key in changes)


def _open_tests(task: Task) -> Iterator[tuple[Path, Config, float, Config]]:
    """The folder, switches, angle and stamp of each test that is missing, or of other weights or switches."""
    tests: dict[Path, Config] = {task.folder: {}, **task.tests}
    for folder, switches in tests.items():
        stamp = stamp_of(task.folder, switches)
        for angle in task.angles if folder == task.folder else [0.0, *task.angles]:
            results = RunFolder(angle_folder(folder, angle)).results
            if not results.exists() or json.loads(results.read_bytes()).get("tested") != stamp:
                yield folder, switches, angle, stamp


def _train(config: Config) -> int:
    if _devices(config) == 1:
        return run_experiment(merge(config, {"trainer": {"devices": 1}}))
    # Lightning starts the other ranks by repeating the command line, so that must be fit's.
    with NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        file.write(to_yaml(config))
        file.flush()
        fit = subprocess.Popen([sys.executable, "-m", "detlight.fit", "--config", file.name])
        with signals.handled(lambda *_: fit.send_signal(signal.SIGTERM)):
            return fit.wait()


def _devices(config: Config) -> int:
    devices = config["trainer"]["devices"]
    if config["trainer"]["num_nodes"] != 1 or not (devices == "auto" or (type(devices) is int and devices > 0)):
        raise UserError("in a study, a run stays on one node and trainer.devices is a count; see CUDA_VISIBLE_DEVICES")
    return 1 if devices == "auto" else devices


def _with_switches(config: Config, switches: Config) -> Config:
    return merge(config, {"model": {"postprocess": {key: value for key, value in switches.items() if key != "svd"}}})
