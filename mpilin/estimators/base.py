"""The base class of the four estimators: input validation, fitting, prediction and saving."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike, fspath
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from mpilin.clock import CLOCK
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.estimators import inputs, row_arguments, shards
from mpilin.estimators.parameters import OPTION_BY_PARAMETER, translate_messages
from mpilin.estimators.row_arguments import RowArguments, parse_row_arguments
from mpilin.files import check_outputs
from mpilin.fit import job
from mpilin.fit.run import Run
from mpilin.io.validation.feature_attributes import FEATURE_ATTRIBUTES, fill_feature_attributes, get_array_names
from mpilin.metrics.scoring import Prediction
from mpilin.model import file
from mpilin.model.model import Model
from mpilin.model.reading import build_read_options
from mpilin.model.targets import MultiTargetModel
from mpilin.options import rules
from mpilin.options.data import DataOptions
from mpilin.options.training import Options
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator
from mpilin.registry import TREES

_VALIDATION_ROLES = ("offset", "event", "strata", "absorb")  # also required for validation rows
_COLUMN_ROLES = (*_VALIDATION_ROLES, "groups", "cluster")


def _to_name_list(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


class Estimator(BaseEstimator):
    """Base class that maps scikit-learn parameters to `Options` and runs the same fit as `train`."""

    model_: Model
    _supported_models: tuple[str, ...]  # the values of `Options.model` that the class accepts
    comm: Any
    threads: int | None

    def _collect_user_options(self) -> dict[str, Any]:
        """Return the estimator's parameters as keyword arguments for `Options`."""
        parameters = self.get_params(deep=False)
        user_options = {
            OPTION_BY_PARAMETER.get(name, name): value for name, value in parameters.items() if name != "comm"
        }
        # An array parameter is replaced by its name, because these options name an array in `train`.
        return user_options | {field: field for field in self._get_feature_arrays()}

    def _get_categorical_columns(self) -> tuple[str, ...]:
        return DataOptions(categorical=self._collect_user_options()["categorical"]).categorical

    def _get_feature_arrays(self) -> dict[str, Any]:
        """Return the per-feature parameters that were given as arrays, by name."""
        parameters: dict[str, Any] = {field: getattr(self, field, None) for field in FEATURE_ATTRIBUTES}
        return {field: values for field, values in parameters.items() if np.ndim(values) > 0}

    def _adjust_options(self, comm: Communicator, options: Options, shard: Shard, y: Any) -> Options:
        """Return `options` with data-dependent defaults resolved; `y` is the user's argument. Collective."""
        return options

    def _fit(self, X: Any, y: Any, weight: Any, validation: Any, **arrays: Any) -> Self:
        self.__dict__.pop("model_", None)
        CLOCK.restart_timing()
        with translate_messages(), Communicator.duplicate_from(self.comm) as comm:
            with inputs.synchronize_errors(comm):
                rows = parse_row_arguments(X, y, weight, categorical=self._get_categorical_columns(), **arrays)
                validation_rows = None if validation is None else self._parse_validation(validation, rows, arrays)
            options = self._build_options(
                comm, rows.options | ({"validation": "validation"} if validation_rows else {})
            )
            thread_count, cores = comm.allocate_cores(options.threads)
            # A single process gets no cores to bind to, because other work may share them.
            with threads.use_threads(thread_count, cores if comm.size > 1 else ()):
                with CLOCK.time_phase("read"):
                    read_options = replace(job.build_read_options(options), keeps_all_rows=True)
                    shard = shards.build_labelled_shard(self, comm, read_options, rows)
                    self._set_feature_attributes(comm, shard, options)
                    options = self._adjust_options(comm, options, shard, rows.y)
                    validation_shard = None
                    if validation_rows:
                        validation_shard = shards.build_labelled_shard(
                            self, comm, replace(read_options, reference_features=shard.features), validation_rows
                        )
                        validation_shard = row_arguments.match_absorbed_names(validation_shard, options.absorb)
                result = job.fit(Run(comm, options), shard, validation_shard)
            if result.status == "stalled":
                warnings.warn(f"not converged: {result.reason}", ConvergenceWarning, stacklevel=3)
            model = (
                result.model.gather_global_model(comm) if isinstance(result.model, MultiTargetModel) else result.model
            )
        self._set_fitted_attributes(model)
        return self

    def _parse_validation(self, validation: Any, rows: RowArguments, arrays: dict[str, Any]) -> RowArguments:
        """Parse the `validation` argument; a role that named a column in training names the same column here."""
        positional_arguments = list(validation) if isinstance(validation, tuple | list) else []
        validation_arrays = (
            dict(positional_arguments.pop())
            if positional_arguments and isinstance(positional_arguments[-1], Mapping)
            else {}
        )
        if len(positional_arguments) not in (2, 3):
            raise InputError("validation takes (X, y) or (X, y, sample_weight), optionally followed by a dictionary")
        role_columns = {role: rows.options.get(role) for role in _COLUMN_ROLES}
        named_columns = {
            role: names
            for role, names in role_columns.items()
            if row_arguments.has_columns(positional_arguments[0], _to_name_list(names))
        }
        named_columns = {
            role: names for role, names in named_columns.items() if row_arguments.is_column_reference(arrays.get(role))
        }
        validation_rows = parse_row_arguments(
            *positional_arguments, categorical=self._get_categorical_columns(), **named_columns | validation_arrays
        )
        for role in _VALIDATION_ROLES:
            if role in rows.options and role not in validation_rows.options:
                raise InputError(
                    f"the validation rows need their {role} too: give validation=(X, y, {{{role!r}: ...}})"
                )
        if unused_roles := sorted(validation_arrays.keys() - (rows.options.keys() & set(_VALIDATION_ROLES))):
            raise InputError(f"validation's dictionary holds {unused_roles[0]}, which this fit does not use")
        return validation_rows

    def _build_options(self, comm: Communicator, array_options: dict[str, Any]) -> Options:
        """Return the resolved options, after checking that they are equal on all ranks. Collective.

        `array_options` are the options by which `train` locates per-row arrays. Here they only mark an array as given.
        """
        with inputs.synchronize_errors(comm):
            user_options = self._collect_user_options()
            options = rules.resolve_options(Options(**user_options | array_options))
            if options.model not in self._supported_models:
                raise InputError(f"{type(self).__name__} fits {', '.join(self._supported_models)}; not {options.model}")
            if options.missing == "drop":
                raise InputError("missing='drop' is for files; drop the rows from X and y, or give missing='mean'")
            for field in get_array_names(options, has_columns=True).keys() - self._get_feature_arrays().keys():
                raise InputError(f"{field} takes an array with an entry for each feature, not {user_options[field]!r}")
        inputs.check_equal_across_ranks(
            comm, **{name: getattr(options, name) for name in vars(options) if name != "threads"}
        )
        return options

    def _set_feature_attributes(self, comm: Communicator, shard: Shard, options: Options) -> None:
        with inputs.synchronize_errors(comm):
            for field, values in self._get_feature_arrays().items():
                setattr(shard, field, inputs.validate_feature_array(values, field, shard.features.count))
        if comm.size > 1:
            inputs.check_equal_across_ranks(
                comm, **{field: getattr(shard, field).tolist() for field in self._get_feature_arrays()}
            )
        fill_feature_attributes(shard, options)

    def _set_fitted_attributes(self, model: Model) -> None:
        self.model_ = model
        self.summary_ = model.summary
        self.n_iter_ = model.summary.get("iterations", 0)

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return a fitted estimator for `model`, with the parameters that it was trained with."""
        return cls()._restore_model(model)

    def _restore_model(self, model: Model) -> Self:
        training_options = model.origin.get("options", {}) | {"model": model.name}
        for field in get_array_names(
            DataOptions(**{key: training_options.get(key) for key in FEATURE_ATTRIBUTES}), has_columns=True
        ):
            del training_options[field]  # the model does not store the array
        training_options |= {
            bound: float(training_options[bound]) for bound in ("lower", "upper") if bound in training_options
        }
        option_names = {name: OPTION_BY_PARAMETER.get(name, name) for name in self.get_params(deep=False)}
        self.set_params(
            **{name: training_options[option] for name, option in option_names.items() if option in training_options}
        )
        self.n_features_in_ = model.features.count
        if model.features.names and not model.features.schema:
            self.feature_names_in_ = np.array(model.features.names, object)
        self._set_fitted_attributes(model.gather_global_model() if isinstance(model, MultiTargetModel) else model)
        return self

    def _apply_training_roles(self, X: Any, weight: Any, y: Any, arrays: dict[str, Any]) -> RowArguments:
        """Return the row arguments, with a frame's columns in their training roles unless `arrays` overrides them."""
        model = self.model_
        schema = self.model_.features.schema
        feature_names = set(schema["columns"] if schema else model.features.names or ())
        training_columns = {role: _to_name_list(model.get_option(role)) for role in _COLUMN_ROLES}
        role_columns = {
            role: names
            for role, names in training_columns.items()
            if row_arguments.has_columns(X, names) and not feature_names & {*names}
        }
        named_columns = {
            role: model.get_option(role) for role in role_columns if role in arrays and arrays[role] is None
        }
        rows = parse_row_arguments(X, y, weight, **arrays | named_columns)
        remaining_columns = {name for names in role_columns.values() for name in names if name in rows.X.columns}
        return rows._replace(X=row_arguments.drop_columns(rows.X, list(remaining_columns)))

    @contextmanager
    def _open_prediction_shard(self, X: Any, y: Any = None, weight: Any = None, **arrays: Any) -> Iterator[Shard]:
        """Validate the arguments and yield them as a shard, for prediction on this process only. Not collective."""
        check_is_fitted(self)
        comm = Communicator()
        model = self.model_
        with translate_messages(), ExitStack() as stack:
            # For small inputs, detecting the cores would dominate the time.
            if getattr(X, "size", 0) >= threads.GRAIN_SIZE:
                thread_count = (
                    comm.allocate_cores(self.threads)[0] if self.comm is None else model.summary.get("threads", 1)
                )
                stack.enter_context(threads.use_threads(thread_count))
            read_options = build_read_options(model, DataOptions())
            rows = self._apply_training_roles(X, weight, y, arrays)
            if (read_options.options.offset or read_options.options.exposure) and "offset" not in rows.arrays:
                offset_description = (
                    "the logarithms of the new rows' exposures" if read_options.options.exposure else "the new rows'"
                )
                raise InputError(f"this model was fitted with an offset; pass {offset_description} as offset=")
            if "offset" in rows.arrays and model.name in TREES:
                raise InputError("offset= does not apply to a tree model")
            shard = shards.build_unlabelled_shard(self, comm, read_options, rows.X, weight)
            shard = shard if y is None else shards.with_labels(self, comm, read_options, shard, rows.y)
            yield row_arguments.match_absorbed_names(
                row_arguments.with_row_arrays(comm, shard, rows.arrays), read_options.options.absorb
            )

    def _compute_prediction(self, X: Any, **arrays: Any) -> Prediction:
        with self._open_prediction_shard(X, **arrays) as shard:
            self.model_.warn_of_unseen_values(Communicator(), shard)
            return self.model_.predict(shard)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to a file that `mpilin predict`, `mpilin report` and `load` can read.

        Not collective: any single rank may call it.

        Parameters
        ----------
        path : str or path-like
            The HDF5 file to write.
        """
        check_is_fitted(self)
        check_outputs([fspath(path)], [])
        file.save_model(self.model_, fspath(path))

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted clone that shares `comm`, because a communicator cannot be deep-copied."""
        template = copy.copy(self)
        template.comm = None
        clone: Self = super(Estimator, template).__sklearn_clone__()
        clone.comm = self.comm
        return clone

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
