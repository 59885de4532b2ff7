#!/usr/bin/env bash
# Runs 2 ranks of 16 threads per node; fewer ranks reduce communication.
# usage: sbatch jobs/many-nodes.sbatch DATA... [options]
#SBATCH --job-name=mpilin
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=16
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@120
checkout=${MPILIN:-$SLURM_SUBMIT_DIR}  # jobs/install must have been run there

exec "$checkout/jobs/launch" python -m mpilin.train "$@"
