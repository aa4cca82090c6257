#!/bin/bash
# A one-node job to adapt, if you would rather write the script yourself than have `onsave launch` write it:
#   sbatch configs/slurm/train.sbatch recipes/fsdp2.yaml
# The recipe needs auto_resume and save_on_preemption, which saves and exits with 75 before the time limit.
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

trl sft --config "$@"
status=$?

if ((status == 75 && ${SLURM_RESTART_COUNT:-0} < 10)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
