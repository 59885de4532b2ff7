"""Write small fixture files with the importable mpilin release: python tests/stored/make.py DIRECTORY [NAME...].

v1 was written by release 0.1.0, and v2 by 0.2.0 (commit f4b313b), so this script uses those releases' identifiers.
NAME.expected.h5 holds that release's `predict` output for NAME.h5. If NAMEs are given, only those are written.
"""

import json
import os
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.datasets import dump_svmlight_file

TABLE = ["table.csv", "--drop"]
MODELS = {
    "logistic-path": ["words.svm", "--path", "6", "--cv", "3"],
    "softmax": [*TABLE, "amount,day", "--y", "grade"],
    "ordinal": [*TABLE, "amount,day", "--y", "grade", "--model", "ordinal", "--classes", "low,mid,high"],
    "errors": [*TABLE, "grade,day", "--y", "amount", "--model", "least-squares", "--standard-errors"],
    "dates": [*TABLE, "grade", "--y", "amount", "--model", "least-squares", "--l2", "1", "--categorical", "day"],
    "lars": [*TABLE, "grade,day", "--y", "amount", "--model", "least-squares", "--solver", "lars"],
    "tree": [*TABLE, "amount,day", "--y", "grade", "--model", "tree", "--max-depth", "3"],
}
# The iteration count and the `train` arguments of each checkpoint.
CHECKPOINTS = {
    "newton": (2, ["words.svm", "--l2", "0.1", "--solver", "newton"]),
    "dual-cd": (1, ["words.svm", "--model", "hinge-svm", "--solver", "dual-cd"]),
    "folds": (30, MODELS["logistic-path"]),
    "classes": (9, [*TABLE, "amount,day", "--y", "grade", "--model", "svm", "--path", "4"]),
    "knots": (8, [*MODELS["lars"], "--cv", "3"]),
    "pruning": (5, [*MODELS["tree"], "--cv", "3", "--local-rows", "0"]),
}
# Models added in file format version 2. Its checkpoint layout changed, so CHECKPOINTS are stored again.
TRIAL = ["trial.csv", "--y", "days", "--drop"]
MODELS_2 = {
    "targets": [*TABLE, "grade,day", "--y", "amount,c", "--model", "least-squares", "--cv", "3"],
    "absorbed": [*TABLE, "grade,day", "--y", "amount", "--model", "least-squares", "--absorb", "colour"],
    "resamples": ["words.svm", "--l1", "0.5", "--resample", "5"],
    "tweedie": [*TRIAL, "died", "--model", "tweedie", "--power", "1.3"],
    "cox": [*TRIAL, "c", "--model", "cox", "--event", "died", "--strata", "colour"],
}
# Checkpoints of the procedures that version 2 added: the iteration count, and the command.
IMPUTED = ["--y", "amount", "--model", "least-squares", "--missing", "mean"]
CHECKPOINTS_2 = {
    "lanes": (9, [*TABLE, "grade,day", "--y", "amount", "--model", "least-squares", "--path", "6", "--cv", "3"]),
    "targets-stopped": (1, MODELS_2["targets"]),
    "targets-shared": (2, [*MODELS_2["targets"], "--shared-penalty"]),
    "resamples-stopped": (6, ["words.svm", "--l1", "0.5", "--resample", "80"]),
    "absorbed-stopped": (2, [*TRIAL, "died", "--model", "poisson", "--absorb", "colour"]),
    "imputed": (3, ["missing.csv", *IMPUTED, "--path", "6", "--solver", "prox-newton"]),
    "imputed-centred": (3, ["centred.csv", *IMPUTED, "--path", "6", "--solver", "prox-newton"]),
}
# Its folds share imputed means, so later releases restart it. It has no entry in commands.json.
LEAKING_FOLDS = (8, ["missing.csv", *IMPUTED, "--path", "4", "--cv", "3", "--solver", "prox-newton"])


def run_command(name, *arguments):
    command = import_module("mpilin.__main__").command
    return command.run(import_module(f"mpilin.{name}").main, [*arguments, "--quiet"])


def write_inputs():
    rng = np.random.default_rng(0)
    X = np.round(rng.random((60, 12)), 2) * (rng.random((60, 12)) < 0.4)
    dump_svmlight_file(X, X @ rng.normal(size=12) + rng.normal(size=60) / 3 > 0, "words.svm", zero_based=False)
    table = pd.DataFrame(np.round(rng.normal(size=(60, 3)), 2), columns=["a", "b", "c"])
    table["colour"] = rng.choice(["red", "green", "blue"], 60)
    table["day"] = rng.choice(["2024-03-01", "2024-03-02", "2024-03-09"], 60)
    table["amount"] = np.round(table.a - 2 * table.b + (table.colour == "red") + rng.normal(size=60), 2)
    table["grade"] = pd.qcut(table.amount, 3, ["low", "mid", "high"])
    table.to_csv("table.csv", index=False)
    trial = table[["a", "b", "c", "colour"]].assign(days=np.exp(table.amount / 3).round(2), died=1 * (table.c < 0.5))
    trial.to_csv("trial.csv", index=False)
    numbers = table[["a", "b", "c"]].mask(rng.random((60, 3)) < 0.15)
    numbers.assign(colour=table.colour, amount=table.amount).to_csv("missing.csv", index=False)
    # Each mean is rounding error, which varies with the rank count.
    centred = (numbers - numbers.mean()) / numbers.std()
    centred.assign(colour=table.colour, amount=table.amount).to_csv("centred.csv", index=False)


def write_model(name, arguments):
    assert run_command("train", *arguments, "-o", f"{name}.h5") == 0
    assert run_command("predict", f"{name}.h5", arguments[0], "-o", f"{name}.expected.h5") == 0


def write_checkpoint(name, iteration_count, arguments):
    # Force batched folds on a small input. The module is imported only here, since release 0.1.0 lacks it.
    with patch("mpilin.fit.driver._LEAST_FOR_A_STUDY", 0) if name == "lanes" else nullcontext():
        assert run_command("train", *arguments, "-o", f"{name}.finished.h5") == 0
        for _ in range(iteration_count):
            assert (
                run_command("train", *arguments, "--checkpoint", f"{name}.h5", "--max-seconds", "0", "-o", "unused.h5")
                == 75
            )
    if "--y amount,c" not in " ".join(arguments):  # a checkpoint of many targets has no coefficients to predict with
        assert run_command("predict", f"{name}.h5", arguments[0], "-o", f"{name}.expected.h5") == 0


def main():
    os.chdir(sys.argv[1])
    write_inputs()
    is_v1 = Path.cwd().name == "v1"
    models = MODELS if is_v1 else MODELS_2
    checkpoints = CHECKPOINTS if is_v1 else CHECKPOINTS | CHECKPOINTS_2
    commands = models | {name: arguments for name, (_, arguments) in checkpoints.items()}
    for name in sys.argv[2:] or commands:
        if name in models:
            write_model(name, models[name])
        else:
            write_checkpoint(name, *checkpoints[name])
    if not (is_v1 or sys.argv[2:]):
        write_checkpoint("leaking-folds", *LEAKING_FOLDS)
    if not sys.argv[2:]:
        assert run_command("convert", "words.svm", "-o", "words.converted.h5") == 0
        assert (
            run_command("convert", "table.csv", "--y", "amount", "--drop", "grade,day", "-o", "table.converted.h5") == 0
        )
    Path("commands.json").write_text(json.dumps(commands) + "\n")


if __name__ == "__main__":
    main()
