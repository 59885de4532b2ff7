"""`--init` matches coefficients by name."""

import numpy as np
import pandas as pd
import pytest


@pytest.mark.parametrize("class_count", [2, 3])
def test_init_matches_coefficients_by_feature_name(cli, class_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"colour": rng.choice(["blue", "green", "red"], 200), "x": rng.normal(size=200)})
    table["y"] = np.digitize(table.x + (table.colour == "red") + rng.normal(size=200), [0, 1][: class_count - 1])
    table[table.colour != "green"].to_csv(cli.work_directory / "earlier.csv", index=False)
    table[["x", "y", "colour"]].to_csv(cli.work_directory / "later.csv", index=False)
    initial_fit = cli.train("earlier.csv", "--l2", 1)
    zero_iteration_fit = cli.train("later.csv", "--l2", 1, "--init", initial_fit.path, "--max-iter", 0, ranks=2)
    blue, red, x = initial_fit.model["coef"].T
    np.testing.assert_allclose(zero_iteration_fit.model["coef"].T, [x, blue, 0 * x, red], atol=1e-12)
    warm_start, cold_start = (
        cli.train("later.csv", "--l2", 1, *options) for options in (["--init", initial_fit.path], [])
    )
    assert warm_start.summary["objective"] == pytest.approx(cold_start.summary["objective"], rel=2e-6)
    table[["y", "x"]].rename(columns={"x": "z"}).to_csv(cli.work_directory / "other.csv", index=False)
    assert "no feature name in common" in cli.run_expecting_error("train", "other.csv", "--init", initial_fit.path)
