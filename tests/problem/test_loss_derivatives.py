"""Every registered loss, against finite differences and the definition of the convex conjugate."""

import numpy as np
import pytest
from scipy.optimize import minimize

from mpilin import registry
from mpilin.data.labels import Labels
from mpilin.parallel.communicator import Communicator

ROW_COUNT = 12
STEP = 1e-6
CASES = [(model, 2) for model in registry.LOSSES]
CASES += [(model, 4) for model in registry.LOSSES if registry.get_family(model).joint_loss]


def make_loss(model, class_count, rng):
    family = registry.get_family(model)
    weight = rng.uniform(0.5, 2, ROW_COUNT)
    if family.is_classifier:
        y = np.arange(ROW_COUNT) % class_count
        if joint_loss := family.get_joint_loss(class_count):
            return joint_loss.make_loss(y, weight, np.bincount(y, weight))
    else:
        y = np.arange(ROW_COUNT) % 5 + float(family.is_min_exclusive)  # with ties, and 0 where it is allowed
    if family.is_survival:
        labels = Labels(y, weight, None, event=(np.arange(ROW_COUNT) % 3 > 0).astype(float))
        return family.make_coupled_loss(Communicator(), labels, weight)
    return family.build_margin_losses(y, weight, class_count)[0]


@pytest.mark.parametrize(("model", "class_count"), CASES)
def test_derivatives_and_conjugate_match_numerical_values(model, class_count):
    rng = np.random.default_rng(0)
    loss = make_loss(model, class_count, rng)
    shape = (ROW_COUNT,) if loss.output_count == 1 else (ROW_COUNT, loss.output_count)
    margin_count = np.prod(shape)

    def split_point(point):
        return point[:margin_count].reshape(shape), point[margin_count:]

    def evaluate_loss(point):
        derivatives = loss.compute_derivatives(*split_point(point))
        return derivatives.value, np.append(derivatives.loss_derivative, derivatives.auxiliary_gradient)

    point = np.append(rng.normal(size=margin_count), loss.initial_auxiliary)
    derivatives = loss.compute_derivatives(*split_point(point))
    value, gradient = evaluate_loss(point)
    curvature_tolerance = 0.02 if model == "huber" else 1e-6  # Huber reports up to 1% of the weight on its linear tails
    for index, direction in enumerate(np.eye(len(point))):
        upper_value, upper_gradient = evaluate_loss(point + STEP * direction)
        lower_value, lower_gradient = evaluate_loss(point - STEP * direction)
        assert gradient[index] == pytest.approx((upper_value - lower_value) / (2 * STEP), abs=1e-6)
        hessian_column = (upper_gradient - lower_gradient) / (2 * STEP)
        product = np.append(*loss.hessian_matvec(derivatives, *split_point(direction)))
        assert product == pytest.approx(hessian_column, abs=curvature_tolerance)
        if index < margin_count and not loss.couples_rows:
            assert derivatives.curvature.flat[index] == pytest.approx(hessian_column[index], abs=curvature_tolerance)

    # The dual value at a slope s is the minimum of L(z) - s . z. The point itself attains it at its own gradient.
    assert loss.compute_dual_value(derivatives, 1.0) == pytest.approx(value - gradient @ point, abs=1e-9)
    scale = 0.6

    def evaluate_tilted_loss(point):
        value, loss_gradient = evaluate_loss(point)
        return value - scale * gradient @ point, loss_gradient - scale * gradient

    if registry.get_family(model).is_smooth:
        bounds = [(None, None)] * (margin_count + 1) + [(1e-6, None)] * len(point)  # ordinal widths are positive
        options = {"ftol": 1e-15, "gtol": 1e-10}
        minimum = minimize(evaluate_tilted_loss, point, jac=True, bounds=bounds[: len(point)], options=options).fun
    else:
        minimum = evaluate_tilted_loss(loss.y)[0]  # a hinge has its breakpoint where the margin equals the label
    dual_value = loss.compute_dual_value(derivatives, scale)
    if loss.couples_rows or len(loss.initial_auxiliary) > 1:  # these return a lower bound
        assert dual_value <= minimum + 1e-9
    else:
        assert dual_value == pytest.approx(minimum, abs=1e-6)
