#!/bin/bash
#SBATCH --job-name=sft-1
#SBATCH --chdir='/home/it'"'"'s me'
#SBATCH --output='/runs/100%% a/sft-1/log.txt'
#SBATCH --open-mode=append
#SBATCH --partition=gpu
#SBATCH --account=lab
#SBATCH --qos=long
#SBATCH --time=24:00:00
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=64
#SBATCH --mem=954M
#SBATCH --gres=gpu:8
#SBATCH --dependency='afterany:11?afterany:12'
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --exclusive

# The command and its environment are in job.json, beside this script.
runner=('/opt/my env/bin/python' -P -m onsave.jobs.runner '/runs/100% a/sft-1')
export PATH='/opt/my env/bin':"$PATH"

# A set-up line that fails is recorded as the job's failure. Being ended by Slurm is not.
trap '"${runner[@]}" --set-up-failed $?' EXIT
trap 'trap - EXIT; exit 143' TERM
trap '' USR1
set -e
module load cuda

exec "${runner[@]}"
