"""Group lasso, Cox lasso and Tweedie regression against adelie, Coxnet and glum.

mpilin runs at --tol 1e-4, which it certifies. Each peer runs at its loosest setting that reaches the same accuracy at
every penalty, with the data already in its preferred format.
"""

import h5py
import numpy as np
import scipy.sparse

from bench import datasets, timing
from bench.environments import call_in_subprocess, install_environment
from bench.options import add_name_selection, add_shared_options
from bench.peers import find_loosest_setting
from bench.timing import ACCURACY, CORE_COUNT

PATH_ARGUMENTS = ("--path", 50, "--path-ratio", 0.05)


def draw_autocorrelated(rng, row_count, column_count):
    X = rng.standard_normal((row_count, column_count), np.float32)
    X[:, 1:] += 0.3 * X[:, :-1]
    return X


def compute_margins(X, coef):
    support = np.flatnonzero(coef.any(axis=0))
    return X[:, support] @ coef[:, support].T


class GroupLassoStudy:
    peer = "adelie"
    environment = "adelie"
    arguments = ("--model", "least-squares", "--feature-groups", "group", *PATH_ARGUMENTS)
    group_size = 10

    def make_data(self, rng, scale):
        X = draw_autocorrelated(rng, int(1000 * scale**0.5), self.group_size * int(5000 * scale**0.5))
        z = X[:, :200] @ rng.normal(size=200)
        y = z + z.std() / 2 * rng.normal(size=len(z))
        return {"X": X, "y": y, "group": np.arange(X.shape[1]) // self.group_size}

    def compute_objectives(self, data, l1, coef, intercepts):
        residuals = compute_margins(data["X"], coef) + intercepts - data["y"][:, None]
        norms = np.linalg.norm(coef.reshape(len(coef), -1, self.group_size), axis=2).sum(axis=1)
        return (residuals**2).sum(axis=0) / 2 + l1 * np.sqrt(self.group_size) * norms

    def prepare_peer(self, data, l1):
        import adelie

        X = adelie.matrix.dense(np.asfortranarray(data["X"], float), n_threads=CORE_COUNT)  # it fails in float32
        y = adelie.glm.gaussian(data["y"].astype(float))
        options = {"groups": np.arange(0, X.shape[1], self.group_size), "lmda_path": l1 / len(data["y"])}

        def fit(tol):
            state = adelie.grpnet(X, y, tol=tol, n_threads=CORE_COUNT, early_exit=False, progress_bar=False, **options)
            assert state.betas.shape[0] == len(l1), f"adelie solved {state.betas.shape[0]} of {len(l1)} penalties"
            return state.betas, state.intercepts

        return fit, [1e-5, 1e-6, 1e-7, 1e-8]


class CoxLassoStudy:
    peer = "Coxnet"
    environment = "models"
    arguments = ("--model", "cox", "--event", "event", *PATH_ARGUMENTS)

    def make_data(self, rng, scale):
        """Times have no ties, so Breslow's and Efron's likelihoods are equal."""
        X = draw_autocorrelated(rng, int(20_000 * scale**0.5), int(2000 * scale**0.5))
        event_time = rng.exponential(np.exp(-X[:, :50] @ rng.normal(size=50) / 7))
        censoring_time = rng.exponential(2, len(X))
        return {"X": X, "y": np.minimum(event_time, censoring_time), "event": event_time <= censoring_time}

    def compute_objectives(self, data, l1, coef, intercepts):
        order = np.argsort(-data["y"])
        z = compute_margins(data["X"], coef)[order]
        return data["event"][order] @ (np.log(np.exp(z).cumsum(axis=0)) - z) + l1 * abs(coef).sum(axis=1)

    def prepare_peer(self, data, l1):
        from sksurv.linear_model import CoxnetSurvivalAnalysis
        from sksurv.util import Surv

        X = np.asfortranarray(data["X"], float)
        y = Surv.from_arrays(data["event"], data["y"])

        def fit(tol):
            return CoxnetSurvivalAnalysis(alphas=l1 / len(y), l1_ratio=1.0, tol=tol).fit(X, y).coef_.T, 0

        return fit, [1e-4, 1e-5, 1e-6, 1e-7]


class TweedieStudy:
    peer = "glum"
    environment = "models"
    arguments = ("--model", "tweedie", "--power", 1.5, "--l2", 10)
    level_counts = (4, 12, 50, 300, 2000)

    def make_data(self, rng, scale):
        row_count = int(1e6 * scale)
        numbers = rng.standard_normal((row_count, 8), np.float32)
        codes = np.column_stack([(count * rng.random(row_count) ** 2).astype(np.int32) for count in self.level_counts])
        indices = np.hstack([np.tile(np.arange(8), (row_count, 1)), codes + np.cumsum([8, *self.level_counts[:-1]])])
        values = np.hstack([numbers, np.ones(codes.shape, np.float32)])
        arrays = values.ravel(), indices.ravel().astype(np.int32), np.arange(row_count + 1) * values.shape[1]
        X = scipy.sparse.csr_matrix(arrays, (row_count, 8 + sum(self.level_counts)))
        mean = np.exp(X @ rng.normal(size=X.shape[1]) / 5)
        return {"X": X, "y": rng.gamma(rng.poisson(mean**0.5 / 4), 4 * mean**0.5), "numbers": numbers, "codes": codes}

    def compute_objectives(self, data, l1, coef, intercepts):
        sqrt_mean = np.exp((data["X"] @ coef[0] + intercepts) / 2)
        return np.array([2 * np.sum((sqrt_mean - np.sqrt(data["y"])) ** 2 / sqrt_mean) + 5 * coef[0] @ coef[0]])

    def prepare_peer(self, data, l1):
        import glum
        import tabmat

        blocks = [tabmat.DenseMatrix(np.asfortranarray(data["numbers"], float))]
        for codes, count in zip(data["codes"].T, self.level_counts, strict=True):
            blocks.append(tabmat.CategoricalMatrix(np.ascontiguousarray(codes), categories=np.arange(count)))
        X = tabmat.SplitMatrix(blocks)
        family = glum.TweedieDistribution(1.5)

        def fit(tol):
            model = glum.GeneralizedLinearRegressor(family=family, alpha=10 / X.shape[0], l1_ratio=0, gradient_tol=tol)
            return model.fit(X, data["y"]).coef_[None], model.intercept_

        return fit, [1e-2, 1e-3, 1e-4, 1e-5]


STUDIES = {"group-lasso": GroupLassoStudy(), "cox-lasso": CoxLassoStudy(), "tweedie": TweedieStudy()}


def add_arguments(parser):
    add_name_selection(parser, STUDIES)
    add_shared_options(parser, "--scale", "--seed", "--ranks", "--peer-python")


def measure_peer(name, seed, scale, l1, optimum):
    """Run in the peer's environment. `optimum` holds the optimal objective at each of the penalties `l1`."""
    study = STUDIES[name]
    data = study.make_data(np.random.default_rng(seed), scale)
    l1 = np.array(l1)
    step_counts = []

    def compute_error(solution):
        coef = np.asarray(datasets.to_dense(solution[0]), float)
        step_counts.append(len(coef))  # Coxnet may end a path early, which counts in its favour
        return (study.compute_objectives(data, l1[: len(coef)], coef, solution[1]) / optimum[: len(coef)] - 1).max()

    return find_loosest_setting(*study.prepare_peer(data, l1), compute_error) | {"steps": step_counts[-1]}


def read_solution():
    """Return the l1 penalties, dense coefficients and intercepts of each step of model.h5."""
    with h5py.File("model.h5") as file:
        if "path" not in file:
            return np.zeros(1), file["coef"][:], file["intercept"][:]
    return map(datasets.to_dense, datasets.read_path_steps("model.h5"))


def run(arguments):
    for name in arguments.names:
        study = STUDIES[name]
        data = study.make_data(np.random.default_rng(arguments.seed), arguments.scale)
        arrays = {key: data[key] for key in ("X", "y", "group", "event") if key in data}
        job = [datasets.save_dataset("data.h5", **arrays), *study.arguments]
        timing.run_train(*job, "--tol", ACCURACY / 100)
        l1, coef, intercepts = read_solution()
        reference = l1.tolist(), study.compute_objectives(data, l1, coef, intercepts).tolist()
        seconds = timing.measure_best_solve(*job, "--tol", ACCURACY)
        scaling = timing.predict_speedup(*timing.simulate_scaling(*job, "--tol", ACCURACY, ranks=arguments.ranks))
        python = arguments.peer_python or install_environment(study.environment)
        peer = call_in_subprocess(python, measure_peer, name, arguments.seed, arguments.scale, *reference)
        comparison = timing.compare_times(seconds, study.peer, peer["seconds"])
        yield {"study": name, **comparison, "peer_steps": peer["steps"], "peer_error": peer["error"], **scaling}
