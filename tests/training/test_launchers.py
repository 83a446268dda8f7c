"""How the launcher's variables and the config together decide the number of ranks."""

import pytest

from detlight.config.files import read_config
from detlight.errors import UserError
from detlight.training.cli import Parts
from detlight.training.stages import resolve

SRUN = {"SLURM_JOB_NAME": "job", "SLURM_PROCID": 0, "SLURM_NODEID": 0, "SLURM_LOCALID": 0}
TWO_BY_THREE = {
    "srun": SRUN | {"SLURM_NTASKS": 6, "SLURM_NTASKS_PER_NODE": 2},
    "torchrun": {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": 6, "LOCAL_WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0},
}


@pytest.fixture
def trainer_under(monkeypatch):
    def build(variables, **options):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return Parts(
            resolve(read_config(["configs/instant.yaml"], {"trainer": {"accelerator": "cpu"} | options}))
        ).trainer

    return build


@pytest.mark.parametrize("launcher", TWO_BY_THREE)
def test_the_launcher_decides_and_a_contradiction_is_refused(trainer_under, launcher):
    for options in ({}, {"devices": 2}):
        trainer = trainer_under(TWO_BY_THREE[launcher], **options)
        assert (trainer.num_devices, trainer.num_nodes) == (2, 3)
    with pytest.raises(UserError, match=r"started 2 processes on each of 3 nodes.*ask for 4 on 3"):
        trainer_under(TWO_BY_THREE[launcher], devices=4)


def test_a_lone_slurm_task_starts_the_other_ranks_itself(trainer_under):
    environment = trainer_under(SRUN | {"SLURM_NTASKS": 1}, devices=2).strategy.cluster_environment
    assert (environment.world_size(), environment.creates_processes_externally) == (2, False)


def test_slurms_tasks_must_be_given_by_node(trainer_under):
    with pytest.raises(UserError, match="--ntasks-per-node"):
        trainer_under(SRUN | {"SLURM_NTASKS": 4})
