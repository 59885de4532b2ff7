#!/usr/bin/env bash
# Trains a classifier on obs/COLUMN of REFERENCE, and predicts the two most probable types of each cell in QUERY.
# usage: sbatch jobs/cell-typing.sbatch COLUMN REFERENCE QUERY [train options]
#SBATCH --job-name=mpilin
#SBATCH --ntasks=16
#SBATCH --time=2:00:00
checkout=${MPILIN:-$SLURM_SUBMIT_DIR}  # jobs/install must have been run there
set -e

column=$1 reference=$2 query=$3
shift 3
"$checkout/jobs/launch" python -m mpilin.train "$reference" "$@" --y "obs/$column" --missing drop --cv 5 \
  -o "$column.model.h5" --checkpoint "$column.checkpoint.h5"  # after a timeout, resubmit to resume
"$checkout/jobs/launch" python -m mpilin.predict "$column.model.h5" "$query" --top 2 -o "$column.csv"
