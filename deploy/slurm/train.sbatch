#!/usr/bin/env bash
# Trains until the job is done, through as many time limits and pre-emptions as it takes:
#   sbatch deploy/slurm/train.sbatch JOB.json OUT [FLAGS FOR worker launch]
# `worker` must be on PATH. Change the sizes here, or give them to sbatch.
#SBATCH --job-name=regatta
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Every rank gets SIGUSR1 this many seconds before the limit. A step and a checkpoint must fit.
#SBATCH --signal=USR1@120
# For GPUs, add --gpus-per-node=4. Each rank takes the one of its local rank.

# --open-mesh lets the ranks listen beyond loopback for tensors, which NCCL and Gloo do not encrypt.
# To join, a rank must know the secret that rank 0 keeps in OUT, so every node must see that folder.
srun --kill-on-bad-exit worker launch "$1" --out "$2" --open-mesh "${@:3}"
code=$?

# 75: it has checkpointed, and the same command goes on from there.
if ((code == 75)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
