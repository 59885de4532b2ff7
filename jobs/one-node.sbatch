#!/usr/bin/env bash
# Runs 16 ranks on one node, one per core.
# usage: sbatch jobs/one-node.sbatch DATA... [options]
#SBATCH --job-name=mpilin
#SBATCH --nodes=1
#SBATCH --ntasks=16
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@120
checkout=${MPILIN:-$SLURM_SUBMIT_DIR}  # jobs/install must have been run there

exec "$checkout/jobs/launch" python -m mpilin.train "$@"
