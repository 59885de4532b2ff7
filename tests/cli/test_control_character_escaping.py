"""Control characters in names from the data are escaped in terminal output."""

import re

import numpy as np
import pandas as pd
import pytest

ESCAPE_SEQUENCE = "\x1b]0;t\x07\x9b2J\u202e"
CONTROL_PATTERN = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.mark.parametrize("options", [["--model", "tree", "--max-depth", 3], ["--l2", 0, "--standard-errors"]])
def test_control_characters_in_names_are_escaped(cli, options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    level = rng.integers(2, size=200)
    y = (x + 2 * level + rng.logistic(size=200) > 1).astype(int)
    columns = {
        f"x{ESCAPE_SEQUENCE}\nforged": x,
        f"c{ESCAPE_SEQUENCE}": np.array([f"a{ESCAPE_SEQUENCE}", f"b{ESCAPE_SEQUENCE}"])[level],
    }
    data = f"data{ESCAPE_SEQUENCE}.parquet"
    model = f"model{ESCAPE_SEQUENCE}.h5"
    pd.DataFrame({**columns, "y": np.array([f"no{ESCAPE_SEQUENCE}", f"yes{ESCAPE_SEQUENCE}"])[y]}).to_parquet(
        cli.work_directory / data
    )
    results = [
        cli.run("train", data, *options, "-o", model, ranks=2),
        cli.run("predict", model, data, "-o", f"out{ESCAPE_SEQUENCE}.csv"),
        cli.run("report", model, "--data", data),
        cli.run("train", data, "--y", "absent", status=2, ranks=2),
    ]
    for result in results:
        output = result.out + result.err
        assert "\\x1b]0;t\\x07" in output and not CONTROL_PATTERN.search(output), output
    assert "\nforged" not in results[0].out + results[2].out
