"""Every mpilin command in the manual runs, on small files with the names that it uses."""

import gzip
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from tests.support.harness import ROOT, launch_python, save_dataset
from tests.support.reference import make_dataset
from tests.support.worked_examples import write_cells, write_genotypes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND_PATTERN = re.compile(r"(?:jobs/local )?(?:mpirun -n (\d+) )?(?:mpilin |python -m mpilin\.)(.*)")


def iterate_commands(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.splitlines():
            if match := COMMAND_PATTERN.fullmatch(line):
                yield min(int(match[1] or 1), 2), shlex.split(match[2], comments=True)


def write_examples(directory):
    X, y = make_dataset("logistic", 200)
    for name in ("data", "test", "words", "sample", "clicks"):
        save_dataset(directory / f"{name}.h5", X, y)
    for name in ("words", "clicks"):
        with gzip.open(directory / f"{name}.svm.gz", "wb") as stream:
            dump_svmlight_file(X, y, stream)
    save_dataset(directory / "scans.h5", X[:, 3:], X[:, :3])
    dump_svmlight_file(X[:, 3:], X[:, :3] > 0, str(directory / "topics.svm"), multilabel=True)
    pd.DataFrame(X[:, :4], columns=["height", "weight", "pulse", "age"]).to_csv(directory / "traits.csv", index=False)
    rows = np.arange(len(y))
    table = pd.DataFrame({"age": X[:, 0], "dose": X[:, 1]})
    table.assign(chd=y).to_csv(directory / "heart.csv", index=False)
    table = table.assign(id=rows, notes="none", zip=10_000 + rows % 3)
    for name, labels in [("patients", {"outcome": y}), ("people", {"income": y}), ("new", {})]:
        table.assign(**labels).to_csv(directory / f"{name}.csv", index=False)
    (directory / "flights").mkdir()
    table.assign(delay=X[:, 2], tailnum="N1").to_parquet(directory / "flights" / "january.parquet")
    write_genotypes(directory)
    write_cells(directory)


@pytest.mark.parametrize("page", [page for page in PAGES if any(iterate_commands(page))], ids=lambda page: page.name)
def test_documented_commands_run(cli, page):
    write_examples(cli.work_directory)
    for rank_count, (name, *arguments) in iterate_commands(page):
        if "--scratch" in arguments:
            arguments[arguments.index("--scratch") + 1] = "."
        if name == "scale":  # it launches its own jobs; two small ones suffice to validate the command
            arguments[arguments.index("--ranks") + 1] = "1,2"
            assert launch_python(0, "-m", "mpilin.scale", *arguments, cwd=cli.work_directory).returncode == 0
        elif "--max-seconds" in arguments:
            arguments[arguments.index("--max-seconds") + 1] = "0"
            cli.run(name, *arguments, ranks=rank_count, status=75)
        else:
            cli.run(name, *arguments, ranks=rank_count)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
