#!/usr/bin/env bash
# Writes a checkpoint 300 seconds before the time limit, requeues the job and resumes.
# usage: sbatch jobs/long-run.sbatch DATA... [options]
#SBATCH --job-name=mpilin
#SBATCH --ntasks=16
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
checkout=${MPILIN:-$SLURM_SUBMIT_DIR}  # jobs/install must have been run there

checkpoint_arguments=(--checkpoint "mpilin-$SLURM_JOB_ID.checkpoint.h5")
for argument; do
  if [[ $argument == --checkpoint || $argument == --checkpoint=* ]]; then checkpoint_arguments=(); fi
done
"$checkout/jobs/launch" python -m mpilin.train "${checkpoint_arguments[@]}" "$@" &
launcher_pid=$!
trap 'kill -USR1 $launcher_pid; was_interrupted=yes' USR1
was_interrupted=yes
while [ $was_interrupted = yes ]; do  # a trapped signal makes wait return before the launcher exits
  was_interrupted=no
  wait $launcher_pid
  exit_status=$?
done
if [ $exit_status -eq 75 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $exit_status
