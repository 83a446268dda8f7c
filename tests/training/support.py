"""Tiny runs, in this process or in real ones."""

import json
import multiprocessing
import os
import socket
from pathlib import Path

import torch
from PIL import Image

from detlight import fit as command
from detlight.command import run
from detlight.config.files import read_layers
from detlight.data.images import load_image
from detlight.data.sources import read_data
from detlight.runs.metrics_file import read_rows
from detlight.training.fits import resolve
from detlight.training.stages import join_stages

# Three steps an epoch, and an odd number of validation images.
TINY = {
    "data.train": "scenes:count=12,seed=0,size=64",
    "data.val": "scenes:count=5,seed=1,size=64",
    "data.size": "{short_side: 64, long_side: 64}",
    "trainer.max_epochs": 2,
    "trainer.log_every_n_steps": 2,
    "trainer.accelerator": "cpu",
    "wandb.mode": "disabled",
}
# All the state that a resume could lose.
STATEFUL = {
    "model.optimization.ema_decay": 0.9,
    "model.head.dropout": 0.2,
    "trainer.accumulate_grad_batches": 2,
    "data.augmentation.rotation": "{}",
}


def flags(folder, settings=None):
    pairs = {"config": "configs/instant.yaml", "run_dir": folder} | TINY | (settings or {})
    return [f"--{key}={json.dumps(value) if isinstance(value, dict | list) else value}" for key, value in pairs.items()]


def resolved(sources=("configs/instant.yaml",), overrides=(), **options):
    return join_stages(
        {name: each.config for name, each in resolve(read_layers(sources, overrides), **options).items()}
    )


def fit(folder, settings=None):
    return command.main(flags(folder, settings))


def write_photos(folder, source="scenes:count=12,seed=0,size=64"):
    """Generated scenes as JPEG files with a COCO file, whose path is returned."""
    scenes = read_data(source)
    folder.mkdir(exist_ok=True)
    for index in range(len(scenes)):
        Image.fromarray(load_image(scenes, index)).save(folder / f"{index}.jpg")
    rows = zip(scenes.image_indices.tolist(), scenes.class_indices.tolist(), scenes.boxes.tolist(), strict=True)
    content = {
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(len(scenes))],
        "categories": [{"id": index, "name": name} for index, name in enumerate(scenes.classes)],
        "annotations": [{"image_id": i, "category_id": k, "bbox": [a, b, c - a, d - b]} for i, k, (a, b, c, d) in rows],
    }
    (folder / "labels.json").write_text(json.dumps(content))
    return folder / "labels.json"


def correct_a_box(labels):
    content = json.loads(labels.read_text())
    content["annotations"][0]["bbox"][2] -= 3
    labels.write_text(json.dumps(content))


def checkpoint(folder, name="last"):
    return torch.load(Path(folder) / f"checkpoints/{name}.ckpt", weights_only=True)


def results(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def assert_same_run(folder, other):
    """Bit for bit, but for the times."""
    one, two = checkpoint(folder), checkpoint(other)
    torch.testing.assert_close(one["state_dict"], two["state_dict"], rtol=0, atol=0)
    states = [each["optimizer_states"][0]["state"] for each in (one, two)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert checkpoint(folder, "best")["global_step"] == checkpoint(other, "best")["global_step"]
    untimed = {"images_per_second": 0, "data_wait": 0}
    rows = [[row | untimed for row in read_rows(each / "metrics.csv")] for each in (folder, other)]
    assert rows[0] == rows[1]
    assert (folder / "detections.json").read_bytes() == (other / "detections.json").read_bytes()


def start(arguments, ranks=1, prepare=None, launcher="torchrun"):
    """`fit` in real processes, one a node, each told its place as the launcher would. `prepare` runs first in each."""
    context = multiprocessing.get_context("forkserver")  # imports torch once for all of them
    context.set_forkserver_preload(["detlight.training.experiment"])
    processes = [context.Process(target=_rank, args=(arguments, place, prepare)) for place in places(ranks, launcher)]
    for process in processes:
        process.start()
    return processes


def places(ranks, launcher="torchrun"):
    """Each rank's environment variables."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    found = [meeting | _place(launcher, rank, ranks) for rank in range(ranks)] if ranks > 1 else [{}]
    return [{name: str(value) for name, value in place.items()} for place in found]


def finish(processes):
    """Their exit statuses; a process that hangs is killed, and gives -9."""
    for process in processes:
        process.join(timeout=120)
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def _place(launcher, rank, ranks):
    if launcher == "srun":
        job = {"SLURM_NTASKS": ranks, "SLURM_NNODES": ranks, "SLURM_NTASKS_PER_NODE": 1, "SLURM_JOB_NAME": "test"}
        return job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank, "SLURM_LOCALID": 0}
    job = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": 1}
    return job | {"RANK": rank, "GROUP_RANK": rank, "LOCAL_RANK": 0}


def _rank(arguments, place, prepare):
    os.setpgid(0, 0)  # a group of its own, so that a test can signal it together with its workers
    os.environ.update(place, OMP_NUM_THREADS="1")
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if prepare is not None:
        prepare()
    run(lambda: command.main(arguments))
