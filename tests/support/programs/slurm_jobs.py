"""Submit every batch script to the enclosing private SLURM cluster, and record each job's outcome."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[3]
SLOW_FIT_ARGUMENTS = ["--path", "100000", "--path-over", "l2", "--cv", "9", "--solver", "newton", "--tol", "1e-12"]
SRUN = "srun --mpi=pmi2 --kill-on-bad-exit"
OPEN_MPI = shutil.which("mpirun.openmpi") and "mpirun.openmpi --allow-run-as-root"
DEADLINE = time.monotonic() + 220  # shorter than the test's timeout, so that the cluster shuts down cleanly
job_ids = {}


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def submit_job(name, script, resource_options, *arguments, launcher=SRUN):
    Path(name).mkdir()
    sbatch_options = ["--parsable", f"--chdir={name}", "--output=log", "--open-mode=append", *resource_options.split()]
    os.environ.update(MPILIN=str(ROOT), LAUNCH=launcher)
    if script != "penalties":  # that script sets its own --json paths
        arguments = (*arguments, "--json=run.json")
    job_ids[name] = run_command("sbatch", *sbatch_options, ROOT / "jobs" / f"{script}.sbatch", "../data.h5", *arguments)


def read_job_log(name):
    return path.read_text() if (path := Path(name) / "log").exists() else ""


def query_job_field(name, key):
    return re.findall(rf"\b{key}=(\S+)", run_command("scontrol", "show", "job", job_ids[name]))


def wait_until(condition, name=None):
    while not condition():
        assert time.monotonic() < DEADLINE, {name: read_job_log(name) for name in job_ids}
        assert not name or query_job_field(name, "JobState") != ["FAILED"], (
            query_job_field(name, "Reason"),
            read_job_log(name),
        )
        time.sleep(0.2)


def run_requeued_job(name, launcher):
    submit_job(name, "long-run", "-n2", *SLOW_FIT_ARGUMENTS, launcher=launcher)
    wait_until(lambda: "iteration 3 " in read_job_log(name), name)
    # The signal that the script requests from SLURM before its time limit.
    run_command("scancel", "--batch", "--signal=USR1", job_ids[name])
    wait_until(lambda: query_job_field(name, "JobState") == ["PENDING"] and query_job_field(name, "Restarts") == ["1"])
    time.sleep(3)  # a node rejects a job that starts within about a second of being requeued
    run_command("scontrol", "update", f"JobId={job_ids[name]}", "StartTime=now")
    wait_until(lambda: "iteration" in read_job_log(name).partition("continuing")[2].partition("\n")[2], name)
    run_command("scancel", job_ids[name])


def run_job_with_killed_rank(name):
    """Kill one rank under a plain srun, which by default leaves the other rank waiting."""
    wrapper_path = Path(sys.argv[1]) / "rank"
    wrapper_path.write_text('#!/bin/sh\necho $$ > pid$SLURM_PROCID\nexec "$@"\n')
    wrapper_path.chmod(0o755)
    submit_job(name, "one-node", "-n2", *SLOW_FIT_ARGUMENTS, launcher=f"srun --mpi=pmi2 {wrapper_path}")
    wait_until(lambda: "iteration 3 " in read_job_log(name), name)
    os.kill(int((Path(name) / "pid1").read_text()), signal.SIGKILL)


def run_stopped_job(name, launcher):
    submit_job(name, "one-node", "-n2", *SLOW_FIT_ARGUMENTS, launcher=launcher)
    wait_until(lambda: "iteration 3 " in read_job_log(name), name)
    run_command("scancel", "--batch", "--signal=USR1", job_ids[name])


def run_in_interactive_shell():
    """Run a plain command and an mpirun in the shell of `srun --pty`."""
    train = f"{sys.executable} -m mpilin.train data.h5 --quiet -o typed.h5 --json"
    script = f"{train} alone.json && mpirun -launcher fork -n 2 {train} two.json; true"
    shell = ["bash", "-c", f"test -t 0 || exit 0; {script}"]
    _, terminal = pty.openpty()
    subprocess.run(["srun", "-n2", "--pty", *shell], stdin=terminal, stdout=terminal, timeout=60)


def submit_from_job_step():
    """Submit a job that inherits the launcher variables of rank 2 of 3 and trains serially, by mpirun and by srun."""
    train = f"{sys.executable} -m mpilin.train data.h5 --quiet -o nested.h5 --json"
    script = f"{train} nested-alone.json; mpirun -n 2 {train} nested-mpirun.json; {SRUN} {train} nested-srun.json"
    sbatch = f"test $SLURM_PROCID != 2 || sbatch -n2 --output=nested.log --wrap='{script}'"
    run_command("srun", "--mpi=pmi2", "-n3", "sh", "-c", sbatch)


os.chdir(sys.argv[1])
submit_from_job_step()
submit_job("one-node", "one-node", "-n2", launcher="mpirun")
submit_job("many-nodes", "many-nodes", "-N1 --ntasks-per-node=2 -c1")
submit_job("unconnected", "one-node", "-n2", launcher="srun --mpi=none")
submit_job("penalties", "penalties", "-n1 --array=1-2")
submit_job("scaling", "scaling", "-n2 --mem-per-cpu=1G")
run_requeued_job("long-run-srun", SRUN)
run_requeued_job("long-run-mpirun", "mpirun")
if OPEN_MPI:
    run_requeued_job("long-run-open-mpi", OPEN_MPI)
run_stopped_job("stopped", OPEN_MPI or SRUN)
run_job_with_killed_rank("killed")
run_in_interactive_shell()
wait_until(lambda: not run_command("squeue", "--noheader"))
print(json.dumps({name: {"log": read_job_log(name), "exits": query_job_field(name, "ExitCode")} for name in job_ids}))
