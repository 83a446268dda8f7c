"""How the launcher's variables and the config together decide the number of ranks."""

import pytest

from detlight.config.build import build
from detlight.errors import UserError
from detlight.training import ranks
from detlight.training.trainer import Trainer

SRUN = {"SLURM_JOB_NAME": "job", "SLURM_PROCID": 0, "SLURM_NODEID": 0, "SLURM_LOCALID": 0}
TWO_BY_THREE = {
    "srun": SRUN | {"SLURM_NTASKS": 6, "SLURM_NTASKS_PER_NODE": 2},
    "torchrun": {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": 6, "LOCAL_WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0},
}


@pytest.fixture
def trainer_under(monkeypatch):
    def trainer(variables, **options):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return build(Trainer, {"accelerator": "cpu"} | options, "trainer")

    return trainer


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


def test_cores_that_srun_has_bound_to_a_task_are_not_divided_again(trainer_under, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    assert ranks.own_cores(ranks_on_node=4) == 2
    trainer_under(TWO_BY_THREE["srun"] | {"SLURM_CPUS_PER_TASK": 8})
    assert ranks.own_cores(ranks_on_node=4) == 8
