#!/usr/bin/env bash
# Fits a lasso for TRAIT with 5-fold cross-validation, and exports its score file.
# Total memory over all ranks must be 1.5 times the size of the .bed files.
# usage: sbatch jobs/polygenic-score.sbatch TRAIT BED... --labels FILE [options]
#SBATCH --job-name=mpilin
#SBATCH --ntasks=16
#SBATCH --mem-per-cpu=4G
#SBATCH --time=12:00:00
checkout=${MPILIN:-$SLURM_SUBMIT_DIR}  # jobs/install must have been run there
set -e

trait=$1
shift
"$checkout/jobs/launch" python -m mpilin.train "$@" --y "$trait" --cv 5 -o "$trait.model.h5" \
  --checkpoint "$trait.checkpoint.h5"  # after a timeout, resubmit to resume
"$checkout/jobs/launch" python -m mpilin.export "$trait.model.h5" -o "$trait.score"
