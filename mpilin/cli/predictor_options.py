"""Options that select one predictor from a model file, for `predict` and `export`."""

from dataclasses import dataclass

from mpilin import registry
from mpilin.errors import InputError
from mpilin.model.linear import LinearModel
from mpilin.model.model import Model
from mpilin.model.targets import MultiTargetModel
from mpilin.options.declare import OptionGroup, define_option, make_integer_parser, make_number_parser


@dataclass(kw_only=True)
class PredictorOptions(OptionGroup):
    """The decision threshold, and the step or penalty at which to use a regularisation path."""

    help_title = "model"

    threshold: float | None = define_option(
        None,
        "predict the second class above this probability (default 0.5) or, for an SVM, margin (default 0)",
        "X",
        make_number_parser(-1e300),
    )
    step: int | None = define_option(
        None, "use this step of the model's path, counting from 0", "N", make_integer_parser(-100_000)
    )
    l1: float | None = define_option(None, "interpolate the path at this l1 penalty", "X", make_number_parser(0))
    l2: float | None = define_option(None, "interpolate the path at this l2 penalty", "X", make_number_parser(0))


def select_predictor(model: Model, options: PredictorOptions) -> Model:
    """Validate `options`, and return `model` at the path step or penalty that they select, if any."""
    if options.threshold is not None:
        classes = model.target_classes if isinstance(model, MultiTargetModel) else model.classes
        if classes is None or classes.shape[-1] != 2:
            raise InputError("--threshold needs a model of two classes")
        is_margin_threshold = (
            model.name in registry.LOSSES and not registry.get_family(model.name).compute_probabilities
        )
        if not (is_margin_threshold or 0 <= options.threshold <= 1):
            raise InputError(f"--threshold is a probability, from 0 to 1, not {options.threshold:g}")
    path_options = [name for name in ("step", "l1", "l2") if getattr(options, name) is not None]
    if not path_options:
        return model
    if isinstance(model, MultiTargetModel):
        raise InputError(
            f"--{path_options[0]} needs a path, but a multi-target model stores only each target's selected step"
        )
    if len(path_options) > 1 or not isinstance(model, LinearModel):
        raise InputError("give one of --step, --l1 and --l2, for a linear model with a path")
    value = getattr(options, path_options[0])
    return (
        model.select_step(value) if path_options[0] == "step" else model.interpolate_at_penalty(path_options[0], value)
    )
