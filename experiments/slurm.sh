#!/bin/bash
# Trains on a Slurm cluster, one process for each GPU, and requeues itself until the run is finished.
#
#   sbatch experiments/slurm.sh --config=dgslm_base --config.data.path=DIR --workdir=RUN \
#       --config.data.max_tokens=294912 --config.train.update_freq=2
#
# DIR and RUN must be on a shared file system. Options given to sbatch override those below.
#SBATCH --job-name=unitjax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

# JAX picks each task's GPU by its local id, so every task must see all of its node's.
srun --kill-on-bad-exit=0 --wait=300 python -m unitjax.train --distributed "$@"
status=$?
if [ "$status" -eq 143 ]; then # saved after SIGTERM, and not finished
    # scancel also sends SIGTERM, but to this script as well, which then never gets here.
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
