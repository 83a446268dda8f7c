#!/bin/bash
# Trains under SLURM, and goes on by itself after a time limit or a pre-emption. From the environment with detlight:
#
#   sbatch --nodes 2 scripts/fit.sbatch --config configs/coco/faster_rcnn.yaml --run_dir runs/baseline
#
#SBATCH --job-name=detlight
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# One task for each GPU. The warning signal must leave time for a validation and a checkpoint.
# A requeued job keeps its id, so it finds the same folder; a --run_dir among the arguments wins.
# --wait ends tasks that hang on a failed one, yet leaves the first the time to close its logs.
# Some clusters kill all tasks once one exits with 75, which would hide that status; --kill-on-bad-exit=0 prevents it.
srun --kill-on-bad-exit=0 --wait=120 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    python -m detlight.fit --run_dir "runs/slurm-$SLURM_JOB_ID" "$@"
status=$?

# 75 means stopped and saved. After scancel this script is ended too, and never gets here.
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
