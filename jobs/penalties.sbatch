#!/usr/bin/env bash
# Runs a job array with one l2 penalty per task.
# usage: sbatch jobs/penalties.sbatch DATA... [options]
#SBATCH --job-name=mpilin
#SBATCH --array=0-4
#SBATCH --ntasks=4
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@120
checkout=${MPILIN:-$SLURM_SUBMIT_DIR}  # jobs/install must have been run there

penalties=(0.01 0.1 1 10 100)
l2=${penalties[$SLURM_ARRAY_TASK_ID]}
exec "$checkout/jobs/launch" python -m mpilin.train "$@" --l2 "$l2" -o "l2-$l2.model.h5" --json "l2-$l2.json"
