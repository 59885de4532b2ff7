"""Least squares by the normal equations, for many targets and folds.

Each fold's rows are summed once. The other folds' sums then give its models, and its own sums their held-out error.
"""

import operator
from collections.abc import Iterator
from functools import cached_property, reduce
from typing import NamedTuple, TypeVar

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.linalg.column_statistics import merge_statistics
from mpilin.linalg.gram import compute_gram
from mpilin.linalg.imputed import compute_imputed_statistics
from mpilin.linalg.lapack import load_scipy_linalg
from mpilin.linalg.products import sum_scaled_majors, transpose_matvec
from mpilin.linalg.reshape import take_major
from mpilin.linalg.storage.blocks import Block, count_bytes, get_major_size
from mpilin.linalg.storage.streamed import iterate_chunks
from mpilin.linalg.vectors import compute_column_dots
from mpilin.problem.duality import combine_gap_terms
from mpilin.problem.penalties.elastic_net import ElasticNet, apply_soft_threshold, list_batch_gap_terms
from mpilin.problem.penalty_scale import compute_auto_variance
from mpilin.problem.problem import Problem
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.proximal.quadratic_model import QuadraticModel

_EPSILON = np.finfo(float).eps
_RELATIVE_ROUNDING_ERROR = 16 * _EPSILON  # of a dot product of two columns, relative to their norms
_MIN_CENTRED_FRACTION = 1e-6  # of a column's sum of squares; if centring leaves less, precision is too low
_MAX_SUBTRACTED_FRACTION = 0.9  # of a sum of squares; subtracting more would lose over one digit
_MAX_RELATIVE_ERROR = 1e-7  # of a solution computed from an eigendecomposition
_MAX_FEATURES = 3000  # above this, one eigendecomposition per fold is slower than passes over X
_MAX_FEATURES_PER_ROW = 20  # above this, products with X cost less per target
_MAX_FOLDS = 200  # each fold adds Python overhead at every step
_COPIED_BYTES = 1 << 22  # of X at a time, to multiply a fold's rows by several models' labels
_DAMPING = 1e-13
_MAX_SWEEPS = 100  # before falling back to a QuadraticModel
# The relative distance of two eigenvalues at which cancellation error equals Taylor truncation error.
_CLOSE_EIGENVALUE_TOLERANCE = 1e-5


def supports_gram(spec: ProblemSpec) -> bool:
    """Return whether `spec` is least squares with an elastic net, whose Gram matrices are small enough to pay."""
    options = spec.options
    statistics = spec.statistics
    return (
        spec.family.is_quadratic
        and spec.is_pointwise_elastic_net
        and (options.intercept == "free" or not options.standardize)
        and statistics.feature_count <= min(_MAX_FEATURES, _MAX_FEATURES_PER_ROW * statistics.row_count)
        and (statistics.is_dense or statistics.feature_count**2 <= statistics.entry_count)
        and (options.cv or 0) <= _MAX_FOLDS
    )


class ColumnSums(NamedTuple):
    """Weighted sums over a set of rows of `X - centre`: the total weight, column sums and Gram matrix."""

    weight_sum: float
    sums: np.ndarray
    gram: np.ndarray

    @property
    def squares(self) -> np.ndarray:
        """The weighted sum of squares of each column."""
        return self.gram.diagonal()


class LabelSums(NamedTuple):
    """Weighted sums over a set of rows of each model's `y - centre`."""

    sums: np.ndarray
    squares: np.ndarray
    cross: np.ndarray  # features x models: products with the columns


class HeldOutSums(NamedTuple):
    """Weighted first and second moments of labels `y` and predictions `p` on held-out rows, about one centre."""

    weight_sum: np.ndarray | float
    y: np.ndarray
    yy: np.ndarray
    p: np.ndarray
    pp: np.ndarray
    yp: np.ndarray

    @property
    def mean_squared_error(self) -> np.ndarray:
        """The weighted mean of (y - p)^2."""
        return np.maximum(self.yy - 2 * self.yp + self.pp, 0) / self.weight_sum

    @property
    def comoments(self) -> list[np.ndarray]:
        """The sums of y^2, p^2 and y p, about the held-out means."""
        terms = ((self.yy, self.y**2), (self.pp, self.p**2), (self.yp, self.y * self.p))
        return [total - product / self.weight_sum for total, product in terms]


Sums = TypeVar("Sums", ColumnSums, LabelSums)


def _add_sums(fold_sums: list[Sums]) -> Sums:
    return type(fold_sums[0])(*(reduce(np.add, field) for field in zip(*fold_sums, strict=True)))


def _subtract_fold(total_sums: Sums, fold_sums: list[Sums], fold: int | None) -> Sums:
    """Return the sums over all rows outside `fold`, or `total_sums` if `fold` is None.

    If the fold holds nearly all of some sum of squares, the other folds are added instead, to avoid cancellation.
    """
    if fold is None:
        return total_sums
    if (fold_sums[fold].squares > _MAX_SUBTRACTED_FRACTION * total_sums.squares).any():
        return _add_sums(fold_sums[:fold] + fold_sums[fold + 1 :])
    return type(total_sums)(*map(operator.sub, total_sums, fold_sums[fold]))


def _iterate_chunk_rows(block: Block, rows: np.ndarray) -> Iterator[tuple[Block, np.ndarray, slice]]:
    """Yield each chunk of `block`, its indices of the ascending `rows`, and their positions in `rows`."""
    for row_slice, chunk in iterate_chunks(block):
        positions = slice(*np.searchsorted(rows, [row_slice.start, row_slice.stop]))
        yield chunk, rows[positions] - row_slice.start, positions


def _multiply_rows_transposed(block: Block, rows: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return `block[rows].T @ scales`, with a copy of about `_COPIED_BYTES` of the rows at a time."""
    product = np.zeros((block.minor_size, scales.shape[1]))
    for chunk, chunk_rows, positions in _iterate_chunk_rows(block, rows):
        batch_size = 1 + _COPIED_BYTES * get_major_size(chunk) // max(count_bytes(chunk), 1)
        for start in range(0, len(chunk_rows), batch_size):
            batch = slice(start, start + batch_size)
            product += transpose_matvec(take_major(chunk, chunk_rows[batch]), scales[positions][batch])
    return product


class FoldColumnSums:
    """The `ColumnSums` of each fold. Without folds, all rows are in fold 0. The constructor is collective."""

    def __init__(self, problem: Problem, fold_indices: np.ndarray, fold_count: int) -> None:
        matrix = problem.matrix
        weight = problem.labels.weight
        self.problem = problem
        self.fold_count = fold_count
        self.centre = np.zeros(matrix.feature_count)
        self.by_fold = list[ColumnSums]()
        fold_weights = [np.where(fold_indices == fold, weight, 0) for fold in range(fold_count)]
        sums = [matrix.transpose_matvec(fold_weight) for fold_weight in fold_weights]
        weight_sums = matrix.comm.allreduce_sums(*map(np.sum, fold_weights))
        # A mostly zero column is not centred, so its sums are exactly 0 in a fold where it has no entries.
        if problem.has_free_intercept:
            _, means, squares = matrix.compute_moments(weight, weight) / sum(weight_sums)
            self.centre = matrix.comm.broadcast_if_heterogeneous(np.where(2 * means**2 > squares, means, 0))
        for fold_weight, column_sum, weight_sum in zip(fold_weights, sums, weight_sums, strict=True):
            rows = np.flatnonzero(fold_weight)
            products = np.zeros((matrix.feature_count, matrix.feature_count))
            for chunk, chunk_rows, positions in _iterate_chunk_rows(matrix.get_row_major_block(), rows):
                products += compute_gram(chunk, chunk_rows, fold_weight[rows[positions]], None, self.centre)
            matrix.comm.allreduce_sum_inplace(products)
            self.by_fold.append(ColumnSums(weight_sum, column_sum - weight_sum * self.centre, products))
        self._total_sums = _add_sums(self.by_fold)
        scaled_fold_weights = fold_weights if problem.options.auto_scale else []
        self._statistics = [
            compute_imputed_statistics(matrix, fold_weight, problem.imputed_cells)
            for fold_weight in scaled_fold_weights
        ]

    def release_gram(self, fold: int | None) -> None:
        """Free the Gram matrix of `fold`, or of all rows if it is None. No system can be built afterwards."""
        if fold is None:
            self._total_sums = self._total_sums._replace(gram=np.zeros((0, 0)))
        else:
            self.by_fold[fold] = self.by_fold[fold]._replace(gram=np.zeros((0, 0)))

    def build_system(self, fold: int | None) -> "NormalEquations":
        """Return the normal equations of the rows outside `fold`, or of all rows if `fold` is None."""
        subsets = [statistics for index, statistics in enumerate(self._statistics) if index != fold]
        auto_variance = compute_auto_variance(merge_statistics(subsets)) if subsets else None
        return NormalEquations(self.problem, _subtract_fold(self._total_sums, self.by_fold, fold), auto_variance)


class FoldLabelSums:
    """The `LabelSums` of each fold, for models that use the problem's row weights. The constructor is collective."""

    def __init__(self, column_sums: FoldColumnSums, problem: Problem, fold_indices: np.ndarray, y: np.ndarray) -> None:
        matrix = problem.matrix
        weight = problem.labels.weight
        self._column_sums = column_sums
        y = y if problem.offset is None else y - problem.offset[:, None]
        label_sum, weight_sum = matrix.comm.allreduce_sums(weight @ y, weight.sum())
        self.centre = label_sum / weight_sum if problem.has_free_intercept else np.zeros(len(label_sum))
        self.by_fold = list[LabelSums]()
        for fold in range(column_sums.fold_count):
            rows = np.flatnonzero((fold_indices == fold) & (weight > 0))
            centred_y = y[rows] - self.centre
            weighted_y = weight[rows, None] * centred_y
            if len(label_sum) == 1:
                cross = sum_scaled_majors(matrix.get_row_major_block(), rows, weighted_y[:, 0])[:, None]
            elif len(rows) == len(y):
                cross = transpose_matvec(matrix.get_row_major_block(), weighted_y)
            else:
                cross = _multiply_rows_transposed(matrix.get_row_major_block(), rows, weighted_y)
            sums, squares, cross = matrix.comm.allreduce_sums(
                weight[rows] @ centred_y, compute_column_dots(weighted_y, centred_y), cross
            )
            self.by_fold.append(LabelSums(sums, squares, cross - np.outer(column_sums.centre, sums)))
        self._total_sums = _add_sums(self.by_fold)

    def compute_train_sums(self, fold: int | None) -> LabelSums:
        """Return the sums over the rows outside `fold`, or over all rows if `fold` is None."""
        return _subtract_fold(self._total_sums, self.by_fold, fold)

    def compute_intercepts(self, w: np.ndarray, centred_intercept: np.ndarray) -> np.ndarray:
        """Convert `centred_intercept` to the intercepts for the uncentred columns and labels."""
        return centred_intercept + self.centre - self._column_sums.centre @ w

    def assemble_held_out_sums(
        self, fold: int, squares: np.ndarray, cross: np.ndarray, prediction_sum: np.ndarray, intercept: np.ndarray
    ) -> HeldOutSums:
        """Return the `HeldOutSums` of `fold`, from products with `w` and the centred `intercept`.

        With the fold's sums, `squares` is `w' gram w`, `cross` is `w' cross`, and `prediction_sum` is `w' sums`.
        """
        weight_sum = self._column_sums.by_fold[fold].weight_sum
        label_sums = self.by_fold[fold]
        squares = squares + intercept * (2 * prediction_sum + weight_sum * intercept)
        return HeldOutSums(
            weight_sum,
            label_sums.sums,
            label_sums.squares,
            prediction_sum + weight_sum * intercept,
            squares,
            cross + intercept * label_sums.sums,
        )

    def compute_held_out_sums(self, fold: int, w: np.ndarray, centred_intercept: np.ndarray) -> HeldOutSums:
        """Return the `HeldOutSums` on the rows of `fold` for `w` (features x models) and `centred_intercept`."""
        column_sums = self._column_sums.by_fold[fold]
        return self.assemble_held_out_sums(
            fold,
            compute_column_dots(w, column_sums.gram @ w),
            compute_column_dots(w, self.by_fold[fold].cross),
            column_sums.sums @ w,
            centred_intercept,
        )


@kernel
def _run_coordinate_descent(
    gram: np.ndarray,
    gradients: np.ndarray,
    w_by_model: np.ndarray,
    lassos: np.ndarray,
    ridges: np.ndarray,
    tolerance: np.ndarray,
) -> None:
    """Update each row of `w_by_model` in place until no KKT violation, relative to `lassos`, exceeds `tolerance`."""
    for model_index in range(len(w_by_model)):
        gradient = gradients[model_index]
        w = w_by_model[model_index]
        lasso = lassos[model_index]
        ridge = ridges[model_index]
        for _ in range(_MAX_SWEEPS):
            max_violation = 0.0
            for k in range(len(w)):
                if gram[k, k] > 0:
                    new_w = apply_soft_threshold(gram[k, k] * w[k] - gradient[k], lasso[k]) / (gram[k, k] + ridge[k])
                    change = new_w - w[k]
                    w[k] = new_w
                    if change != 0:
                        max_violation = max(max_violation, abs(change) * (gram[k, k] + ridge[k]) / lasso[k])
                        for j in range(len(w)):
                            gradient[j] += change * gram[k, j]
            if max_violation <= tolerance[model_index]:
                break


class Spectrum(NamedTuple):
    """The generalised eigendecomposition of a Gram matrix G.

    With V = `eigenvectors`, V' G V = diag(`eigenvalues`) and V' diag(ridge_scale) V = I.
    """

    eigenvalues: np.ndarray
    eigenvectors: np.ndarray

    def is_accurate(self, l2: np.ndarray) -> np.ndarray:
        """Return whether the system at each `l2` is well enough conditioned for `_MAX_RELATIVE_ERROR`."""
        return _EPSILON * self.eigenvalues[-1] <= _MAX_RELATIVE_ERROR * (max(self.eigenvalues[0], 0) + l2)

    def solve(self, cross: np.ndarray, l2: np.ndarray) -> np.ndarray:
        """Solve `(G + l2 * diag(ridge_scale)) w = cross`, with one `l2` per column of `cross`."""
        return self.eigenvectors @ (self.eigenvectors.T @ cross / (self.eigenvalues[:, None] + l2))


class GramSolution(NamedTuple):
    """The coefficients, intercept, objective value and absolute duality gap of each model."""

    w: np.ndarray
    intercept: np.ndarray  # for the centred columns and labels
    value: np.ndarray
    gap: np.ndarray


class NormalEquations:
    """The normal equations of one set of rows, with any free intercept eliminated by centring."""

    def __init__(self, problem: Problem, column_sums: ColumnSums, auto_variance: np.ndarray | None) -> None:
        self._weight_sum = column_sums.weight_sum
        self._has_intercept = problem.has_free_intercept
        uncentred_squares = column_sums.gram.diagonal()
        self.means = (
            column_sums.sums / column_sums.weight_sum
            if problem.has_free_intercept
            else np.zeros(len(uncentred_squares))
        )
        self.gram = column_sums.gram - np.outer(self.means, column_sums.weight_sum * self.means)
        self.is_accurate = bool((self.gram.diagonal() >= _MIN_CENTRED_FRACTION * uncentred_squares).all())
        self._column_norms = np.sqrt(uncentred_squares)
        self._is_penalised = problem.options.has_l1 or problem.options.has_l2
        self.lasso_scale, self.ridge_scale = np.ones((2, len(uncentred_squares))) * (
            1 if problem.penalty_factors is None else problem.penalty_factors
        )
        if problem.options.standardize or not self._is_penalised:
            variance = self.gram.diagonal() / column_sums.weight_sum if auto_variance is None else auto_variance
            variance = np.where(variance > 0, variance, 1)
            self.lasso_scale = self.lasso_scale * np.sqrt(variance)
            self.ridge_scale = self.ridge_scale * variance

    def center_label_sums(self, label_sums: LabelSums) -> LabelSums:
        """Return `label_sums` centred on these rows, with the subtracted label means in the `sums` field."""
        means = label_sums.sums / self._weight_sum if self._has_intercept else np.zeros(len(label_sums.sums))
        return LabelSums(
            means,
            label_sums.squares - means * label_sums.sums,
            label_sums.cross - np.outer(self.means, label_sums.sums),
        )

    @cached_property
    def spectrum(self) -> Spectrum:
        """The eigendecomposition of the Gram matrix, relative to the ridge scale."""
        scale = np.sqrt(self.ridge_scale)
        scaled_gram = self.gram / scale / scale[:, None]
        empty_columns = np.flatnonzero(self._column_norms == 0)
        # Empty columns must not make the system appear ill-conditioned.
        scaled_gram[empty_columns, empty_columns] = scaled_gram.diagonal().max() or 1
        eigenvalues, eigenvectors = load_scipy_linalg().eigh(
            scaled_gram, driver="evd", overwrite_a=True, check_finite=False
        )
        eigenvectors[empty_columns] = 0
        return Spectrum(eigenvalues, np.ascontiguousarray(eigenvectors / scale[:, None]))

    def compute_value_and_gap(
        self, w: np.ndarray, gradient: np.ndarray, loss: np.ndarray, l1: np.ndarray, l2: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each model's objective and absolute duality gap, given its `loss` and its `gradient` at `w`."""
        penalty_value, terms = list_batch_gap_terms(w.T, gradient.T, self.lasso_scale, self.ridge_scale, l1, l2)
        return loss + penalty_value, combine_gap_terms(
            loss + penalty_value, terms, lambda scale: (1 - scale) ** 2 * loss
        )

    def build_quadratic_model(self) -> QuadraticModel:
        """Return a `QuadraticModel` with a copy of the Gram matrix."""
        return QuadraticModel(self.gram.copy(), _DAMPING)

    def minimise_exactly(
        self, quadratic: QuadraticModel, cross: np.ndarray, w: np.ndarray, l1: float, l2: float
    ) -> np.ndarray:
        """Return the elastic net solution of one model, whose centred label sums are `cross`, starting from `w`."""
        table = ElasticNet(l1, l2, self.lasso_scale, self.ridge_scale).entry_table
        return quadratic.minimise(table, w, self.gram @ w - cross)

    def evaluate_solution(self, label_sums: LabelSums, w: np.ndarray, l1: np.ndarray, l2: np.ndarray) -> GramSolution:
        """Return the solution at `w`, with a duality gap that includes the worst-case rounding error."""
        gradient = self.gram @ w - label_sums.cross
        loss = np.maximum(label_sums.squares + compute_column_dots(w, gradient - label_sums.cross), 0) / 2
        residual_bound = np.sqrt(np.abs(label_sums.squares)) + (prediction_bound := self._column_norms @ np.abs(w))
        gradient += np.copysign(_RELATIVE_ROUNDING_ERROR * np.outer(self._column_norms, residual_bound), gradient)
        value, gap = self.compute_value_and_gap(w, gradient, loss, l1, l2)
        return GramSolution(
            w,
            label_sums.sums - self.means @ w,
            value,
            gap + 2 * _RELATIVE_ROUNDING_ERROR * residual_bound * prediction_bound,
        )

    def solve(
        self, label_sums: LabelSums, initial_w: np.ndarray, l1: np.ndarray, l2: np.ndarray, tol: float
    ) -> GramSolution:
        """Solve each model's elastic net from `initial_w`, aiming for a relative duality gap of `tol`.

        `label_sums` must come from `center_label_sums`.
        """
        if not l1.any():
            return self.evaluate_solution(label_sums, self.spectrum.solve(label_sums.cross, l2), l1, l2)
        w_by_model = initial_w.T.copy()
        lassos = np.outer(l1, self.lasso_scale)
        gradients = w_by_model @ self.gram - label_sums.cross.T
        # A relative KKT violation v gives a duality gap of about v * l1_term.
        l1_term = compute_column_dots(lassos.T, np.abs(initial_w))
        value = (
            np.maximum(label_sums.squares + compute_column_dots(initial_w, gradients.T - label_sums.cross), 0) / 2
            + l1_term
        )
        tolerance = np.minimum(0.3 * tol * value / (l1_term + np.finfo(float).tiny), 0.3 * tol**0.5)
        _run_coordinate_descent(
            self.gram, np.ascontiguousarray(gradients), w_by_model, lassos, np.outer(l2, self.ridge_scale), tolerance
        )
        solution = self.evaluate_solution(label_sums, w_by_model.T, l1, l2)
        if len(unconverged_indices := np.flatnonzero(~(solution.gap <= tol * solution.value))):
            quadratic = self.build_quadratic_model()
            for index in unconverged_indices:
                quadratic.reset_face()
                w_by_model[index] = self.minimise_exactly(
                    quadratic, label_sums.cross[:, index], w_by_model[index], l1[index], l2[index]
                )
            solution = self.evaluate_solution(label_sums, w_by_model.T, l1, l2)
        return solution


def compute_held_out_forms(spectrum: Spectrum, held_out_sums: ColumnSums) -> tuple[np.ndarray, np.ndarray]:
    """Return two matrices that give the held-out w' G w at every ridge penalty, from one product with each.

    With a = u / (eigenvalues + l2), the quadratic form is a' M a, where M is G in the eigenvector basis. For
    eigenvalues e and f, 1 / ((e + l2) (f + l2)) = (1 / (e + l2) - 1 / (f + l2)) / (f - e), which moves l2 out of the
    sum over pairs; this gives the first matrix. If e is close to f, the mean of 1 / (e + l2)^2 and 1 / (f + l2)^2 is
    used instead; this gives the second.
    """
    eigenvalues = spectrum.eigenvalues
    rotated_gram = spectrum.eigenvectors.T @ held_out_sums.gram @ spectrum.eigenvectors
    differences = eigenvalues - eigenvalues[:, None]
    is_close = (
        np.abs(differences)
        <= _CLOSE_EIGENVALUE_TOLERANCE * np.abs(eigenvalues + eigenvalues[:, None])
        + len(eigenvalues) * _EPSILON * eigenvalues[-1]
    )
    return np.where(is_close, 0, 2 * rotated_gram / np.where(is_close, 1, differences)), np.where(
        is_close, rotated_gram, 0
    )


@kernel
def compute_ridge_sums(
    eigenvalues: np.ndarray,
    u: np.ndarray,
    separated_product: np.ndarray,
    close_product: np.ndarray,
    cross: np.ndarray,
    means: np.ndarray,
    l2: np.ndarray,
) -> np.ndarray:
    """Return 4 x steps x models: w' G w, w . `cross`, and the products of w with the two rows of `means`.

    w is the ridge solution `u / (eigenvalues + l2)`, and all vectors are in the eigenvector basis.
    `separated_product` and `close_product` are the two matrices of `compute_held_out_forms` times `u`.
    """
    out = np.zeros((4, *l2.shape))
    for step in range(len(l2)):
        squares = np.zeros(u.shape[1])
        cross_product = np.zeros(u.shape[1])
        first_product = np.zeros(u.shape[1])
        second_product = np.zeros(u.shape[1])
        for eigen_index in range(len(eigenvalues)):
            eigenvalue = eigenvalues[eigen_index]
            first_mean = means[0, eigen_index]
            second_mean = means[1, eigen_index]
            for model_index in range(u.shape[1]):
                inverse = 1 / (eigenvalue + l2[step, model_index])
                a = u[eigen_index, model_index] * inverse
                squares[model_index] += a * (
                    separated_product[eigen_index, model_index] + close_product[eigen_index, model_index] * inverse
                )
                cross_product[model_index] += a * cross[eigen_index, model_index]
                first_product[model_index] += a * first_mean
                second_product[model_index] += a * second_mean
        for model_index in range(u.shape[1]):
            out[0, step, model_index] = squares[model_index]
            out[1, step, model_index] = cross_product[model_index]
            out[2, step, model_index] = first_product[model_index]
            out[3, step, model_index] = second_product[model_index]
    return out
