"""One task of a study: training, and testing the checkpoint in other ways."""

import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from lightning.pytorch import seed_everything

from detlight.annotations import Annotations, DetectionTable
from detlight.config.build import build
from detlight.config.files import Config, merge, read_yaml, to_yaml
from detlight.data.batches import evaluation_batches
from detlight.data.dataset import DetectionDataset
from detlight.data.results import write_coco_results
from detlight.data.rotation import rotated_test_set
from detlight.data.splits import fold_source
from detlight.errors import UserError
from detlight.inference.datasets import detect_data_set, join_tables, to_table
from detlight.inference.features import frozen_cut, stored_inputs
from detlight.inference.predictor import Predictor, load
from detlight.metrics.scoring import Scores, score
from detlight.precision import tf32
from detlight.runs import signals
from detlight.runs.folder import RunFolder
from detlight.runs.identity import describe_changes
from detlight.storage import write_json, write_text
from detlight.studies.plan import Task, angle_folder
from detlight.studies.runs import postprocess_keys, stamp_of, was_scored_in_half_precision
from detlight.training import experiment
from detlight.training.fits import Fit, Inputs, prepare, resolve
from detlight.training.stages import join_stages
from detlight.training.stored import stored_features
from detlight.training.trainer import Trainer

STORED_BATCH_SIZE = 16


def prepare_task(task: Task, inputs: Inputs) -> dict[str, Fit]:
    """A run has one device unless it asks for more."""
    stages = resolve([*task.layers, *[{"data.val": None}] * bool(task.fold)], task.like)
    for config, _ in stages.values():
        config["trainer"]["devices"] = devices_of(config)
        if task.fold:
            parts = {part: fold_source(config["data"]["train"], part, *task.fold) for part in ("train", "val")}
            config["data"] |= parts | {"val_images": None}
    fits = prepare(stages, task.folder, inputs, task.like, task.chosen)
    return {name: replace(fit, diagnoses=False) for name, fit in fits.items()}


def carry_out(task: Task) -> int:
    """Train, then test. Returns the exit status."""
    fits, trained = prepare_task(task, Inputs()), RunFolder(task.folder)
    for name, fit in fits.items():
        if changes := task.identities[name].differences(fit.identity):
            raise UserError(f"since the study began, this has changed: {describe_changes(changes)}")
    if task.only_features:
        fit = next(iter(fits.values()))
        trainer, data = build(Trainer, fit.config["trainer"] | {"devices": 1}, "trainer"), fit.build_data()
        trainer.plan(data)
        seed_everything(task.seed, verbose=False)
        experiment.store_features(trainer, fit.build_module(), data)
        return 0
    if _has_other_schedule(task, fits):
        with trained.claimed():
            print(f"The length has changed, so it trains from the start. The earlier run is in {trained.start_over()}")
    if not is_trained(task, fits) and (status := _train(trained, fits)):
        return status
    last = list(fits.values())[-1]
    if needs_rescoring(task):
        scores, earlier = _test(trained, last, {}, 0.0), trained.read_results()
        write_json(trained.path / "results-in-half-precision.json", earlier)
        write_coco_results(trained.detections, scores.detections, scores.matches.annotations)
        write_json(trained.results, earlier | scores.to_json() | {"scored_in": "float32"})
    for folder, switches, angle, stamp in list(open_tests(task)):
        scores, target = _test(trained, last, switches, angle), RunFolder(angle_folder(folder, angle))
        target.results.unlink(missing_ok=True)
        if not angle:
            tested = {"run_dir": str(folder), "model": {"postprocess": postprocess_keys(switches)}}
            write_text(target.config, to_yaml(merge(read_yaml(trained.config), tested)))
        write_coco_results(target.detections, scores.detections, scores.matches.annotations)
        write_json(target.results, scores.to_json() | {"tested": stamp})
    return 0


def is_trained(task: Task, fits: dict[str, Fit]) -> bool:
    for folder in map(RunFolder, task.tests):
        if folder.record():
            raise UserError(f"{folder.path} holds a trained run. Give the test-time variant another name.")
    return not _has_other_schedule(task, fits) and experiment.is_finished(RunFolder(task.folder), fits)


def open_tests(task: Task) -> Iterator[tuple[Path, Config, float, Config]]:
    """The folder, switches, angle and stamp of each test that is missing, or of other weights or switches."""
    tests: dict[Path, Config] = {task.folder: {}, **task.tests}
    for folder, switches in tests.items():
        stamp = stamp_of(task.folder, switches)
        for angle in task.angles if folder == task.folder else [0.0, *task.angles]:
            target = RunFolder(angle_folder(folder, angle))
            if not target.results.exists() or target.read_results().get("tested") != stamp:
                yield folder, switches, angle, stamp


def devices_of(config: Config) -> int:
    devices = config["trainer"]["devices"]
    if config["trainer"]["num_nodes"] != 1 or not (devices == "auto" or (type(devices) is int and devices > 0)):
        raise UserError("in a study, a run stays on one node and trainer.devices is a count; see CUDA_VISIBLE_DEVICES")
    return 1 if devices == "auto" else devices


def needs_rescoring(task: Task) -> bool:
    folder = RunFolder(task.folder)
    return was_scored_in_half_precision(read_yaml(folder.config), folder.read_results())


def _test(trained: RunFolder, fit: Fit, switches: Config, angle: float) -> Scores:
    print(f"Testing {trained.last} at {angle:g} degrees with {switches or 'its own settings'}", flush=True)
    assert fit.val is not None
    val, model = fit.val.first_images(trained.read_results()["images"]), fit.config["model"]
    annotations = rotated_test_set(val, angle) if angle else val
    device = "cpu" if fit.config["trainer"]["accelerator"] == "cpu" else None
    predictor = load(trained.last, device, trust_code=True, **switches)
    return score(annotations, _detect(predictor, annotations, model["frozen"] if model["cache_features"] else ()))


@tf32(False)
def _detect(predictor: Predictor, annotations: Annotations, frozen: Sequence[str]) -> DetectionTable:
    """From stored features, if the study's runs share a frozen backbone that sees the images as in validation."""
    detector, as_stored = predictor.detector, predictor.options.as_in_validation
    cut = frozen_cut(detector, frozen) if "backbone" in frozen and detector.rpn is not None and as_stored else None
    features = stored_features(detector, cut, DetectionDataset(annotations, predictor.size), for_training=False)
    if features is None:
        return detect_data_set(predictor, annotations)
    plan = evaluation_batches(annotations, predictor.size, STORED_BATCH_SIZE)
    batches = (features.assemble(indices).to(detector.device) for indices in plan)
    return join_tables(
        [to_table(detector.predict(each, **stored_inputs(detector, each)), each.indices) for each in batches]
    )


def _has_other_schedule(task: Task, fits: dict[str, Fit]) -> bool:
    """A run that trains on after its end has had two schedules, and no run that starts now would be its equal."""
    pairs = [(record.identity, fit) for fit in fits.values() if (record := fit.folder.trained())]
    try:
        for identity, fit in pairs:
            fit.folder.refuse(identity.conflicts(fit.identity))
    except UserError as error:
        if task.seed is None:  # all runs start from the trunk, so none of them could stay
            raise
        raise UserError(f"{error}. Or rename the variant, or remove {task.folder.parent} to train it anew.") from None
    return any(identity.extensions or identity.length != fit.identity.length for identity, fit in pairs)


def _train(folder: RunFolder, fits: dict[str, Fit]) -> int:
    config = join_stages({name: fit.portable for name, fit in fits.items()})
    if config["trainer"]["devices"] == 1:
        try:
            experiment.carry_out(folder, fits)
        except signals.Stopped as stop:
            return stop.status
        return 0
    # Lightning starts the other ranks by repeating the command line, so that must be fit's.
    with NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        file.write(to_yaml(config))
        file.flush()
        command = subprocess.Popen([sys.executable, "-m", "detlight.fit", "--config", file.name])
        with signals.handled(lambda *_: command.send_signal(signal.SIGTERM)):
            return command.wait()
