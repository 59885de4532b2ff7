"""Calls into other interpreters: the virtual environments of the peers, and MPI ranks."""

import json
import os
import sys
from pathlib import Path

from bench.datasets import CACHE_DIRECTORY
from bench.timing import run_process

ENVIRONMENTS = {
    "main": "scikit-learn liblinear-multicore snapml cyanure skglm lightgbm xgboost-cpu scikit-learn-intelex",
    "adelie": "adelie",  # needs an older numpy
    "models": "glum scikit-survival",
    "pyfixest": "pyfixest",
}
_CALL_PROGRAM = """
import json, sys
from {module} import {function}
if (result := {function}(*json.loads(sys.argv[1]))) is not None:
    print("\\n" + json.dumps(result, default=lambda value: value.tolist()))
"""


def install_environment(name):
    """Return the interpreter of the peer environment `name`, which is created on first use."""
    directory = CACHE_DIRECTORY / "peers" / name
    if not (directory / "installed").exists():
        run_process(sys.executable, "-m", "venv", directory)
        run_process(directory / "bin/pip", "install", "--quiet", "h5py", *ENVIRONMENTS[name].split())
        (directory / "installed").touch()
    return directory / "bin/python"


def call_in_subprocess(python, function, *arguments, launcher=(), **options):
    """Return `function(*arguments)` as computed by the interpreter `python`. Values are passed as JSON.

    The module of `function` must be importable there. Under `launcher`, all ranks but one must return None.
    """
    program = _CALL_PROGRAM.format(module=function.__module__, function=function.__name__)
    search_path = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    command = [*launcher, python, "-W", "ignore", "-c", program, json.dumps(arguments)]
    return json.loads(run_process(*command, env=environment, **options).splitlines()[-1])
