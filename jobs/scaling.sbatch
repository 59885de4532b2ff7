#!/usr/bin/env bash
# Runs a strong-scaling study, doubling the rank count up to SLURM_NTASKS.
# usage: sbatch jobs/scaling.sbatch DATA... [options]
#SBATCH --job-name=mpilin
#SBATCH --ntasks=16
#SBATCH --time=1:00:00
checkout=${MPILIN:-$SLURM_SUBMIT_DIR}  # jobs/install must have been run there

rank_counts=$SLURM_NTASKS
for ((rank_count = 1; rank_count < SLURM_NTASKS; rank_count *= 2)); do rank_counts+=,$rank_count; done
launcher="'$checkout/jobs/launch' -n {ranks}"
python=$(PATH=$checkout/.venv/bin:$PATH command -v python)
"$python" -m mpilin.scale --ranks "$rank_counts" --launcher "$launcher" --json "scale-$SLURM_JOB_ID.json" -- "$@"
