#!/bin/bash
# Runs a study as a SLURM array, one job for each training. `study --list` numbers them. From the environment with detlight:
#
#   sbatch --array 0-14 scripts/study.sbatch --config my_study.yaml --run_dir runs/mine
#
#SBATCH --job-name=detlight-study
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# For several GPUs a run, raise --gpus-per-node and trainer.devices alike. The job that finishes last compares.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python -m detlight.study --task "${SLURM_ARRAY_TASK_ID:?submit with --array}" "$@"
status=$?

# 75 means stopped and saved. The bare job id of an array's last job would name the whole array.
if [ "$status" -eq 75 ]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
