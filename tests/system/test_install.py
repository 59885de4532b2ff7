"""Installation from a checkout or a wheel, the first fit, and the kernel cache."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support.harness import ROOT, TIMEOUT_SECONDS, launch_python, read_datasets


def test_demo_compiles_once_and_recovers_from_corrupt_cache(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def run_demo():
        result = launch_python(3, "-m", "mpilin.train", cwd=tmp_path, env=environment)
        assert result.returncode == 0, result.stderr
        return result.stdout, read_datasets(tmp_path / "demo.model.h5")["coef"]

    log, coef = run_demo()
    assert "demo" in log and "python -m mpilin.train data.h5" in log and log.count("compiling") == 1
    assert "compiling" not in run_demo()[0]
    for kernel_path in (tmp_path / "cache" / "mpilin").glob("_compute_gram_matvec-*"):
        kernel_path.write_bytes(kernel_path.read_bytes()[:-9] + b"corrupted")
    assert np.array_equal(run_demo()[1], coef)


def test_kernel_is_recompiled_when_inlined_function_changes(tmp_path):
    header = "from mpilin.jit.compile import inline, kernel\n"
    outer_source = "from inner import get_inner\n@kernel\ndef get_outer():\n    return get_inner()\n"
    (tmp_path / "outer.py").write_text(header + outer_source)
    for return_value in ("1", "22"):
        (tmp_path / "inner.py").write_text(f"{header}@inline\ndef get_inner():\n    return {return_value}\n")
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        assert (
            launch_python(
                2, "-c", "import outer; print(outer.get_outer())", cwd=tmp_path, env=environment
            ).stdout.split()
            == [return_value] * 2
        )


def test_source_change_during_job_does_not_create_stale_cache_entry(tmp_path):
    (tmp_path / "edited.py").write_text(
        "from mpilin.jit.compile import kernel\n@kernel\ndef get_value():\n    return 1\n"
    )
    edit_source = "path = pathlib.Path('edited.py'); path.write_text(path.read_text().replace('n 1', 'n 22'))"
    script = f"import pathlib, edited; {edit_source}; print(edited.get_value())"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert [launch_python(0, "-c", script, cwd=tmp_path, env=environment).stdout for _ in range(2)] == ["1\n", "22\n"]


def test_unwritable_cache_is_reported(tmp_path):
    kernels = "".join(f"@kernel\ndef {name}():\n    return 1\n" for name in "ab")
    (tmp_path / "job.py").write_text(f"from mpilin.jit.compile import kernel\n{kernels}print(a() + b())")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "job.py")}
    result = launch_python(0, tmp_path / "job.py", env=environment)
    assert result.stdout == "2\n" and result.stderr.count(f"cannot cache compiled kernels in {tmp_path}") == 1
    failed_result = launch_python(0, "-m", "mpilin.precompile", env=environment)
    assert failed_result.returncode == 2 and "NUMBA_CACHE_DIR" in failed_result.stderr


def test_precompile_uses_supported_options_of_each_model(cli):
    output = cli.run("precompile", "logistic", "tree", "--storage", "dense-float64").out
    assert (
        "logistic for dense-float64" in output and "tree for dense-float64" in output and "the kernels are in" in output
    )
    assert "--l1" in cli.run_expecting_error("precompile", "logistic", "--", "--l1=-1")


def test_wheel_trains_without_writing_to_install_directory(tmp_path):
    site_directory = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site_directory, ROOT], check=True
    )
    original_files = sorted(site_directory.rglob("*"))
    environment = os.environ | {"PYTHONPATH": str(site_directory), "PYTHONDONTWRITEBYTECODE": "1"}
    assert launch_python(
        1, "-c", "import mpilin; print(mpilin.__file__)", cwd=tmp_path, env=environment
    ).stdout.startswith(str(site_directory))
    assert launch_python(2, site_directory / "bin" / "mpilin", "train", cwd=tmp_path, env=environment).returncode == 0
    assert (tmp_path / "demo.model.h5").exists() and sorted(site_directory.rglob("*")) == original_files


@pytest.fixture
def checkout(tmp_path):
    checkout = tmp_path / "a checkout"
    (checkout / "jobs").mkdir(parents=True)
    shutil.copy(ROOT / "jobs" / "local", checkout / "jobs")
    (checkout / "tiny.py").write_text("")
    (checkout / "pyproject.toml").write_text(
        '[project]\nname = "tiny"\nversion = "1"\n[tool.setuptools]\npy-modules = ["tiny"]\n'
    )
    return checkout


def test_jobs_local_recovers_from_old_python_without_flock(checkout, tmp_path):
    def write_failing_script(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("#!/bin/sh\necho Python 3.9.0\nexit 1\n")
        path.chmod(0o755)

    def run_jobs_local():
        command = [checkout / "jobs" / "local", "python", "-c", "import tiny"]
        environment = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
        return subprocess.run(
            command, cwd="/", env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )

    for path in (tmp_path / "bin" / "python3", tmp_path / "bin" / "flock", checkout / ".venv" / "bin" / "python"):
        write_failing_script(path)
    failed_result = run_jobs_local()
    assert failed_result.returncode == 2 and "3.11 or newer, and python3 is Python 3.9.0" in failed_result.stderr
    (tmp_path / "bin" / "python3").unlink()
    assert run_jobs_local().returncode == 0


def test_jobs_local_installs_once_concurrently_and_execs_command(checkout):
    command = [checkout / "jobs" / "local", "python", "-c", "import os, tiny; print(os.getpid(), flush=True); input()"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    processes = [subprocess.Popen(command, cwd="/", text=True, **pipes) for _ in range(2)]
    for process in processes:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == -signal.SIGTERM
    assert sum("Installing" in process.communicate()[1] for process in processes) == 1
