"""Seeded problems with realistic columns, and a long double verifier. Nothing here imports mpilin."""

from dataclasses import dataclass

import numpy as np

from tests.support.harness import save_dataset

MODELS = ("logistic", "softmax", "ordinal", "svm", "hinge-svm", "least-squares", "huber", "poisson", "gamma", "lars")
TOL = 1e-6
_VOCABULARY_SIZE = 2200
_USED_WORD_COUNT = 400
_LONG_DOUBLE = np.longdouble
_MAX_REFINED_PARAMETERS = 40
_MIN_RELATIVE_DECREASE = 1e-3 * TOL


def _draw_columns(rng, row_count):
    """Draw one random variable, which may span several columns."""
    column_type = rng.choice(["scaled", "scaled", "time", "pair", "levels", "counts", "money"])
    normal = rng.normal(size=row_count)
    if column_type == "scaled":
        return [10 ** rng.uniform(-4, 6) * (normal + rng.choice([0, 3, 100]))]
    if column_type == "time":
        return [np.round((1.7e9 - 10 ** rng.uniform(5, 8.5) * rng.random(row_count)) * 1000 ** rng.integers(4))]
    if column_type == "pair":
        base_column = 10 ** rng.uniform(-2, 4) * (normal + 1)
        return [
            base_column,
            base_column * rng.choice([1, 2.54])
            + base_column.std() * 10 ** rng.uniform(-6, -1) * rng.normal(size=row_count),
        ]
    if column_type == "levels":
        return list(np.eye(5)[rng.choice(5, row_count, p=[0.6, 0.3, 0.085, 0.01, 0.005])].T)
    if column_type == "counts":
        return [np.floor(rng.pareto(1.1, row_count)) * (rng.random(row_count) < 0.4)]
    return [np.round(np.exp(10 + 1.5 * normal), 2)]


def draw_word_counts(rng, row_count, vocabulary_size=_VOCABULARY_SIZE):
    probability = np.minimum(3 / np.arange(2, vocabulary_size + 2), 0.9)
    return np.ceil(rng.pareto(1.3, (row_count, vocabulary_size))) * (
        rng.random((row_count, vocabulary_size)) < probability
    )


def _draw_labels(rng, model, signal):
    row_count = len(signal)
    if model in ("least-squares", "huber", "lars"):
        noise = rng.standard_t(3, row_count) * 10 ** rng.uniform(-2, 0.5)
        return (signal[:, 0] + noise + rng.choice([0, 50])) * 10 ** rng.choice([-3, 0, 0, 2, 5.0])
    mean = np.exp(np.clip(signal[:, 0], -4, 4)) * 10 ** rng.uniform(-1, 4)
    if model == "poisson":
        return rng.poisson(mean * rng.gamma(2, 0.5, row_count)) + (np.arange(row_count) == 0)
    if model == "gamma":
        return mean * rng.gamma(2, 0.5, row_count)
    if model == "softmax":
        return np.where(
            np.arange(row_count) < 3, np.arange(row_count), (signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
        )
    order = np.argsort(np.argsort(signal[:, 0] + rng.logistic(size=row_count)))
    if model == "ordinal":
        return np.digitize(order, np.array([0.3, 0.7, 0.98]) * row_count)
    return (order >= row_count - max(rng.choice([0.5, 0.5, 0.05, 0.001]) * row_count, 2)).astype(int)


@dataclass(repr=False)
class RealisticProblem:
    model: str
    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    l1: float
    l2: float
    standardize: bool
    intercept: bool
    storage: str

    def __repr__(self):
        return f"{self.X.shape} {self.storage} {self.X.dtype} {' '.join(map(str, self.to_model_options()))}"

    def to_model_options(self):
        arguments = [
            "--model",
            {"softmax": "logistic", "lars": "least-squares"}.get(self.model, self.model),
            "--l1",
            self.l1,
        ]
        arguments += ["--solver", "lars"] if self.model == "lars" else ["--l2", self.l2]
        arguments += ["--standardize"] if self.standardize else []
        return arguments if self.intercept else [*arguments, "--intercept", "none"]

    def write_train_input(self, directory):
        return [
            save_dataset(directory / "realistic.h5", self.X, self.y, self.storage, weight=self.weight),
            *self.to_model_options(),
        ]


def make_problem(seed):
    rng = np.random.default_rng(seed)
    model = MODELS[seed % len(MODELS)]
    is_wide = rng.random() < 0.1
    row_count = 150 if is_wide else int(rng.choice([60, 400, 2000]))
    X = np.column_stack([column for _ in range(rng.integers(1, 7)) for column in _draw_columns(rng, row_count)])
    if is_wide:  # most words are unused, which selects the same solvers at a tenth of the run time
        X = np.column_stack([draw_word_counts(rng, row_count) * (np.arange(_VOCABULARY_SIZE) < _USED_WORD_COUNT), X])
    X = X.astype(np.float32) if rng.random() < 0.15 else X
    std = X.std(axis=0, dtype=float)
    standardized = (X - X.mean(axis=0, dtype=float)) / np.where(std > 0, std, 1)
    signal = np.clip(standardized, -5, 5) @ rng.normal(size=(X.shape[1], 3)) * 1.5 / np.sqrt(X.shape[1])
    weight = 10 ** rng.uniform(-4, 4, row_count) if rng.random() < 0.25 else np.ones(row_count)
    has_l1, has_l2 = [(1, 0), (0, 1), (1, 1)][rng.choice(3, p=[0.4, 0.4, 0.2])]
    has_l1, has_l2 = {"hinge-svm": (0, 1), "lars": (1, 0)}.get(model, (has_l1, has_l2))
    l1, l2 = 10 ** rng.uniform(-6, 8, 2) if rng.random() < 0.5 else 10 ** rng.uniform(-2, 2, 2)
    if model in ("least-squares", "huber", "gamma") and not is_wide and rng.random() < 0.15:
        has_l1 = has_l2 = 0
    has_intercept = model == "ordinal" or rng.random() < 0.85
    storage = "csr" if is_wide else str(rng.choice(["dense", "csr", "csc"]))
    y = _draw_labels(rng, model, signal)
    standardize = bool(rng.random() < 0.25 and (has_l1 or has_l2))
    return RealisticProblem(
        model, X, y, weight, float(has_l1 * l1), float(has_l2 * l2), standardize, bool(has_intercept), storage
    )


def _compute_sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _compute_loss(model, y, u, smoothing):
    """Return the row losses and their derivatives in `u` (rows x variables); `smoothing` applies to the hinge."""
    z = u[:, 0]
    if model == "softmax":
        cross_entropy = np.logaddexp.reduce(u - u[np.arange(len(y)), y, None], axis=1)
        return cross_entropy, np.exp(u - u[np.arange(len(y)), y, None] - cross_entropy[:, None]) - np.eye(u.shape[1])[y]
    if model == "ordinal":  # u holds the upper and lower cutpoints minus the margin
        odds = np.exp(u[:, 1] - z) / -np.expm1(u[:, 1] - z)
        value = np.logaddexp(0, -z) + np.logaddexp(0, u[:, 1]) + np.log1p(odds)
        return value, np.column_stack([-_compute_sigmoid(-z) - odds, _compute_sigmoid(u[:, 1]) + odds])
    sign = 2 * y - 1
    residual = z - y
    if model == "logistic":
        value = np.logaddexp(0, -sign * z)
        loss_derivative = -sign * _compute_sigmoid(-sign * z)
    elif model == "svm":
        value = np.maximum(1 - sign * z, 0) ** 2
        loss_derivative = -2 * sign * np.maximum(1 - sign * z, 0)
    elif model == "hinge-svm":
        hinge_slack = 1 - sign * z
        smoothed_abs = np.hypot(1 - sign * z, smoothing)
        value = (hinge_slack + smoothed_abs) / 2
        loss_derivative = -sign * (1 + hinge_slack / np.maximum(smoothed_abs, 1e-300)) / 2
    elif model == "huber":
        loss_derivative = np.clip(residual, -1, 1)
        value = loss_derivative * (residual - loss_derivative / 2)
    elif model == "poisson":
        value = np.exp(z) - y + y * (np.log(np.maximum(y, 1).astype(_LONG_DOUBLE)) - z)
        loss_derivative = np.exp(z) - y
    elif model == "gamma":
        value = y * np.exp(-z) + z - np.log(y.astype(_LONG_DOUBLE)) - 1
        loss_derivative = 1 - y * np.exp(-z)
    else:
        value = residual**2 / 2
        loss_derivative = residual
    return value, loss_derivative[:, None]


def _solve_linear_system(matrix, rhs):
    """Solve by Gauss-Jordan elimination, since LAPACK has no long double."""
    scale = 1 / np.sqrt(np.maximum(matrix.diagonal(), 1e-300))
    augmented = np.column_stack([matrix * scale * scale[:, None] + 1e-17 * np.eye(len(rhs)), rhs * scale])
    for pivot_index in range(len(rhs)):
        augmented[pivot_index] /= max(augmented[pivot_index, pivot_index], 1e-17)
        augmented -= np.outer(augmented[:, pivot_index] * (np.arange(len(rhs)) != pivot_index), augmented[pivot_index])
    return augmented[:, -1] * scale


class LongDoubleVerifier:
    """A long double evaluator of a stored model's objective, and of the minimum that Newton's method finds from it."""

    def __init__(self, problem, model_datasets):
        self._problem = problem
        weight = problem.weight.astype(_LONG_DOUBLE)
        is_used = problem.X.any(axis=0) | model_datasets["coef"].any(axis=0)
        X = problem.X[:, is_used].astype(_LONG_DOUBLE)
        coef = model_datasets["coef"][:, is_used].astype(_LONG_DOUBLE)
        centre = weight @ X / weight.sum()
        scale = np.ones(X.shape[1])
        if problem.standardize:
            scale = np.where(np.ptp(X, axis=0) > 0, np.sqrt(weight @ (X - centre) ** 2 / weight.sum()), 1)
        centre = centre * problem.intercept
        output_count = len(coef)
        X = X - centre
        if problem.model == "ordinal":  # each variable is linear in the parameters, w first
            cutpoint_indicators = np.eye(5)[:, 1:-1]
            self._design = np.stack([np.hstack([-X, cutpoint_indicators[problem.y + side]]) for side in (1, 0)], axis=1)
            self._variable_offsets = np.column_stack([1e9 * (problem.y == 3), -1e9 * (problem.y == 0)])
            intercepts = model_datasets["cutpoints"] - coef @ centre
        else:
            intercept_design = np.tile(np.eye(output_count) * problem.intercept, (len(X), 1, 1))
            self._design = np.concatenate(
                [np.kron(np.eye(output_count)[None], X[:, None, :]), intercept_design], axis=2
            )
            self._variable_offsets = 0
            intercepts = model_datasets["intercept"] + coef @ centre
        self._initial_parameters = np.append(coef, intercepts)
        self._parameter_l1, self._parameter_l2 = (
            np.append(np.tile(strengths, output_count), 0 * intercepts)
            for strengths in (problem.l1 * scale, problem.l2 * scale**2)
        )
        self._weight = weight
        self._initial_variables = self._design @ self._initial_parameters + self._variable_offsets
        self.stored_model_objective = self._compute_smoothed_objective(
            self._initial_parameters, self._initial_variables, slice(None), 0
        )

    def _compute_smoothed_penalty(self, parameters, parameter_indices, smoothing):
        l1_strengths = self._parameter_l1[parameter_indices]
        l2_strengths = self._parameter_l2[parameter_indices]
        l1_terms = (
            np.hypot(l1_strengths * parameters, self._compute_smoothing_width(smoothing) * (l1_strengths > 0))
            if smoothing
            else l1_strengths * abs(parameters)
        )
        return np.sum(l1_terms + l2_strengths * parameters**2 / 2)

    def _compute_smoothing_width(self, smoothing):
        return smoothing * self.stored_model_objective / len(self._initial_parameters)

    def _compute_smoothed_objective(self, parameters, u, parameter_indices, smoothing):
        """Return the objective, with the penalty restricted to `parameter_indices`."""
        return self._weight @ _compute_loss(self._problem.model, self._problem.y, u, smoothing)[
            0
        ] + self._compute_smoothed_penalty(parameters, parameter_indices, smoothing)

    def _compute_smoothed_derivatives(self, parameters, u, parameter_indices, smoothing):
        """Return the first and second derivatives of the loss per row and of the penalty per parameter."""
        model = self._problem.model
        y = self._problem.y
        l1_strengths = self._parameter_l1[parameter_indices]
        l2_strengths = self._parameter_l2[parameter_indices]
        difference_step = min(1e-6, smoothing / 100) if model == "hinge-svm" else 1e-6
        loss_derivative, *perturbed_derivatives = (
            self._weight[:, None] * _compute_loss(model, y, u + perturbation, smoothing)[1]
            for perturbation in [0, *difference_step * np.eye(u.shape[1])]
        )
        smoothed_abs = np.hypot(l1_strengths * parameters, self._compute_smoothing_width(smoothing))
        penalty_derivatives = (
            l2_strengths * parameters + l1_strengths**2 * parameters / smoothed_abs,
            l2_strengths + l1_strengths**2 * self._compute_smoothing_width(smoothing) ** 2 / smoothed_abs**3,
        )
        return (
            loss_derivative,
            (np.stack(perturbed_derivatives, axis=1) - loss_derivative[:, None]) / difference_step,
            *penalty_derivatives,
        )

    def _select_refined_parameters(self):
        loss_derivative, curvature, penalty_gradient, _ = self._compute_smoothed_derivatives(
            self._initial_parameters, self._initial_variables, slice(None), 1e-9
        )
        gradient = np.einsum("ru,rup->p", loss_derivative, self._design) + penalty_gradient
        kkt_residual = np.where(
            self._initial_parameters == 0, np.maximum(abs(gradient) - self._parameter_l1, 0), gradient
        )
        hessian_diagonal = (
            np.einsum("ruu,rup,rup->p", curvature, self._design, self._design) + self._parameter_l2 + 1e-300
        )
        return np.argsort(
            -np.where(self._parameter_l1 + self._parameter_l2 > 0, kkt_residual**2 / hessian_diagonal, np.inf)
        )[:_MAX_REFINED_PARAMETERS]

    def _compute_refinement_step(self, parameters, u, design, parameter_indices, smoothing):
        """Return a Newton step, or None if the predicted decrease is negligible."""
        loss_derivative, curvature, penalty_gradient, penalty_curvature = self._compute_smoothed_derivatives(
            parameters, u, parameter_indices, smoothing
        )
        flat_design = design.reshape(-1, len(parameter_indices))
        gradient = loss_derivative.ravel() @ flat_design + penalty_gradient
        hessian = (curvature @ design).reshape(flat_design.shape).T @ flat_design
        step = -_solve_linear_system(hessian + np.diag(penalty_curvature), gradient)
        value = self._compute_smoothed_objective(parameters, u, parameter_indices, smoothing)
        if not -gradient @ step > _MIN_RELATIVE_DECREASE * self.stored_model_objective:
            return None
        change = design @ step
        step_lengths = 0.25 ** np.arange(16)
        descent_lengths = (
            length
            for length in step_lengths
            if self._compute_smoothed_objective(
                parameters + length * step, u + length * change, parameter_indices, smoothing
            )
            < value
        )
        return next((length * step for length in descent_lengths), None)

    def find_lowest_objective(self):
        if not 0 < self.stored_model_objective < np.inf:
            return self.stored_model_objective
        parameter_indices = self._select_refined_parameters()
        best_objective = self.stored_model_objective
        design = self._design[:, :, parameter_indices]
        parameters = self._initial_parameters[parameter_indices]
        u = self._initial_variables
        fixed_penalty = self.stored_model_objective - self._compute_smoothed_objective(
            parameters, u, parameter_indices, 0
        )
        for smoothing in (1e-4, 1e-6, 1e-8):
            for _ in range(6):
                if (step := self._compute_refinement_step(parameters, u, design, parameter_indices, smoothing)) is None:
                    break
                parameters = parameters + step
                u = u + design @ step
                best_objective = min(
                    best_objective,
                    fixed_penalty + self._compute_smoothed_objective(parameters, u, parameter_indices, 0),
                )
        return best_objective


def find_summary_error(problem, summary, model_datasets, best_known_objective=np.inf):
    """Return a description of an incorrect claim in the summary, if there is one."""
    with np.errstate(all="ignore"):
        verifier = LongDoubleVerifier(problem, model_datasets)
        lowest_objective = min(verifier.find_lowest_objective(), best_known_objective)
        zero_model = {name: 0 * model_datasets[name] for name in ("coef", "intercept")}
        divisor = max(
            verifier.stored_model_objective,
            1e-9 * LongDoubleVerifier(problem, model_datasets | zero_model).stored_model_objective,
        )
    if not abs(summary["objective"] - verifier.stored_model_objective) <= 0.1 * TOL * divisor:
        return f"objective {summary['objective']}, but the stored model's is {float(verifier.stored_model_objective)}"
    relative_error = (verifier.stored_model_objective - lowest_objective) / divisor
    reported_gap = summary["gap"]
    if reported_gap is None:
        reported_gap = TOL if summary["status"] == "converged" else np.inf
    return (
        f"gap {reported_gap:.2g}, but the error is at least {float(relative_error):.2g}"
        if relative_error > reported_gap + 0.01 * TOL
        else ""
    )
