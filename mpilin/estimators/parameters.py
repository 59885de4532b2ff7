"""Estimator parameters, whose names, defaults and help texts are generated from the options of `train`."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from inspect import Parameter, Signature, cleandoc, currentframe
from itertools import takewhile
from traceback import walk_stack
from typing import Any, TypeVar

from mpilin import progress
from mpilin.errors import InputError, format_suggestion
from mpilin.options.declare import OptionGroup
from mpilin.options.training import Options

C = TypeVar("C", bound=type)

_OPTION_FIELDS = {field.name: field for field in fields(Options)}
TABLE_OPTIONS = ("categorical", "drop", "missing", "baseline", "date_order")
_COMMON_PARAMETERS = ("folds", "choose", "threads", "seed")

# scikit-learn reserves `cv` for a splitter and `score` for a method.
OPTION_BY_PARAMETER = {"folds": "cv", "choose_by": "score"}
_PARAMETER_BY_OPTION = {option: parameter for parameter, option in OPTION_BY_PARAMETER.items()} | {
    "weight": "sample_weight"
}
_FLAG_PATTERN = re.compile(r"(?<![\w'-])(?:--(?P<long>[a-z][\w-]*)|-C\b)(?: (?P<word>\w(?:[\w.-]*\w)?))?")
_PHRASE_REPLACEMENTS = {
    "--model least-squares or regression-tree": "LinearRegressor or TreeRegressor",
    "--missing mean or --missing drop": "--missing mean",  # estimators never drop rows
}

_COMMON_ATTRIBUTES_DOC = """
n_features_in_ : int
    Number of features in the input to `fit`.
feature_names_in_ : ndarray of shape (n_features_in_,)
    Column names. Defined only if the training data had string column names.
n_iter_ : int
    Number of iterations.
summary_ : dict
    The fit summary that `mpilin train --json` writes."""
_NOTES_DOC = """

Notes
-----
With `comm`, `fit` is collective and every rank gets the same model. All other methods are local to the caller."""


def list_option_names(*groups: type[OptionGroup], exclude: Iterable[str] = ()) -> list[str]:
    """Return the field names of the option `groups` in declaration order, except those in `exclude`."""
    return [field.name for group in groups for field in fields(group) if field.name not in exclude]


def _translate_flag(match: re.Match[str]) -> str:
    name = (match["long"] or "C").replace("-", "_")
    value = match["word"] or ""
    suffix = f" {value}" if value else ""
    if name not in _OPTION_FIELDS:
        return f"{name[3:]}=False{suffix}" if name.startswith("no_") and name[3:] in _OPTION_FIELDS else match[0]
    parameter = _PARAMETER_BY_OPTION.get(name, name)
    choices = _OPTION_FIELDS[name].metadata["option"].choices
    if value in (choices or ()):
        return f"{parameter}={value!r}"
    return f"{parameter}={value}" if value[:1].isdigit() else parameter + suffix


def _translate_flags(text: str) -> str:
    """Rewrite the flags in `text`: `--max-depth 3` as `max_depth=3`, and `--missing mean` as `missing='mean'`."""
    for phrase, replacement in _PHRASE_REPLACEMENTS.items():
        text = text.replace(phrase, replacement)
    return _FLAG_PATTERN.sub(_translate_flag, text)


@contextmanager
def translate_messages() -> Iterator[None]:
    """Translate flags in `InputError` messages to parameter names, and reissue logged warnings as Python warnings."""
    try:
        with progress.capture_warnings(should_log=False) as warning_messages:
            yield
    except InputError as error:
        raise InputError(_translate_flags(str(error))) from None
    for message in warning_messages:
        warnings.warn(_translate_flags(message), stacklevel=_find_caller_stacklevel())


def _find_caller_stacklevel() -> int:
    """Return the `warnings.warn` stack level of the first frame outside mpilin and contextlib."""
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_stack(currentframe()))
    return len(list(takewhile({"mpilin", "contextlib"}.__contains__, packages)))


def define_parameters(*names: str, **extra_parameters: tuple[Any, str]) -> Callable[[C], C]:
    """Return a class decorator that generates `__init__` and the shared parts of the class docstring.

    The parameters are the options `names`, those common to all estimators, and `extra_parameters`, each of which is a
    pair (default, help text). The docstring gains Parameters, Notes and the attributes common to all estimators, which
    are inserted before its `model_` entry.
    """
    options = {name: _OPTION_FIELDS[OPTION_BY_PARAMETER.get(name, name)] for name in (*names, *_COMMON_PARAMETERS)}
    declarations = extra_parameters | {
        name: (field.default, field.metadata["option"].help) for name, field in options.items()
    }
    declarations["comm"] = (None, "an mpi4py communicator; `fit` is then collective, with each rank's own rows")

    def __init__(self: Any, **arguments: Any) -> None:  # noqa: N807
        for name in arguments.keys() - declarations.keys():
            suggestion = format_suggestion(_PARAMETER_BY_OPTION.get(name, name), declarations)
            raise TypeError(f"{type(self).__name__} has no parameter {name}.{suggestion}")
        vars(self).update({name: arguments.get(name, default) for name, (default, _) in declarations.items()})

    parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default) for name, (default, _) in declarations.items()
    ]
    __init__.__signature__ = Signature([Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *parameters])  # type: ignore[attr-defined]
    parameter_docs = (
        f"{name} : default={default!r}\n    {_translate_flags(help_text)}"
        for name, (default, help_text) in declarations.items()
    )
    documentation = "\n\nParameters\n----------\n" + "\n".join(parameter_docs)

    def decorator(cls: C) -> C:
        cls.__init__ = __init__  # type: ignore[misc]
        # numpydoc orders Parameters before Attributes.
        description, heading, attributes = cleandoc(cls.__doc__ or "").partition("\n\nAttributes\n")
        attributes = attributes.replace("\nmodel_ :", _COMMON_ATTRIBUTES_DOC + "\nmodel_ :")
        cls.__doc__ = description + documentation + heading + attributes + _NOTES_DOC
        return cls

    return decorator
