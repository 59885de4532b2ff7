"""Declaration and validation of options as dataclass fields, and their translation to argparse flags."""

import argparse
import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, NoReturn, get_args, get_origin

from mpilin.errors import InputError, format_suggestion
from mpilin.version import __version__

Converter = Callable[[Any], Any]

# The options that --help lists, in this order, for a command with too many to list; --help-all lists the rest.
_COMMON_OPTIONS = {
    "train": (
        *("model", "y", "output", "cv", "validation", "l1", "l2", "standardize", "standard_errors", "max_depth"),
        *("drop", "categorical", "missing", "weight", "checkpoint", "dry_run", "json"),
    )
}
_FLAG = re.compile(r"-[-A-Za-z]")
_OUTPUT_FLAGS = ("-o", "--output")


def make_number_parser(
    minimum: float, maximum: float = math.inf, number_type: type = float, is_min_exclusive: bool = False
) -> Converter:
    """Return a converter that accepts a finite `number_type` from `minimum` to `maximum`, or raises ValueError."""

    def parse_number(raw_value: Any) -> Any:
        expected = (
            f"{'an integer' if number_type is int else 'a number'} "
            f"{'above' if is_min_exclusive else 'of at least'} {minimum:g}"
        )
        if maximum < math.inf:
            expected += f" and at most {maximum:.10g}"
        try:
            value = float(raw_value)
        except (TypeError, ValueError):
            value = math.nan
        if not (math.isfinite(value) and minimum <= value <= maximum and value == number_type(value)) or (
            is_min_exclusive and value == minimum
        ):
            raise ValueError(f"takes {expected}, not {raw_value!r}")
        return number_type(value)

    return parse_number


def make_integer_parser(minimum: int, maximum: int = 2**53) -> Converter:
    """Return a converter that accepts an integer from `minimum` to `maximum`; 2**53 or more means no maximum."""
    return make_number_parser(minimum, maximum if maximum < 2**53 else math.inf, int)


def parse_names(raw_value: Any) -> tuple[str, ...]:
    """Return the items of a comma-separated string or of an iterable, as stripped strings."""
    items = raw_value.split(",") if isinstance(raw_value, str) else raw_value
    return tuple(str(item).strip() for item in items)


@dataclass(frozen=True)
class OptionDeclaration:
    """The help text, flags and validation rules of one option; see `define_option`."""

    help: str
    metavar: str | None
    convert: Converter
    choices: Sequence[str] | None
    flags: Sequence[str]
    repeat: bool

    def validate_value(self, value: Any) -> Any:
        """Return `value` converted to the option's type, or raise ValueError with a message to follow the flag."""
        if self.choices and value not in self.choices:
            raise ValueError(
                f"takes {', '.join(self.choices)}; not {value!r}.{format_suggestion(str(value), self.choices)}"
            )
        if self.repeat:
            return tuple(map(self.convert, [value] if isinstance(value, str) else value))
        return self.convert(value)


def define_option(
    default: Any,
    help: str,
    metavar: str | None = None,
    convert: Converter = str,
    *,
    choices: Sequence[str] | None = None,
    flags: Sequence[str] = (),
    repeat: bool = False,
) -> Any:
    """Return a dataclass field that is also a command-line flag. A `default` of False makes it a switch.

    `convert=bool` with a `default` of None creates the pair --name and --no-name. A field annotated as a tuple
    accumulates when its flag is repeated; with `repeat`, each occurrence is one item and is not split at commas.
    """
    declaration = OptionDeclaration(help, metavar, bool if default is False else convert, choices, flags, repeat)
    return field(default=default, metadata={"option": declaration})


def format_flag(name: str) -> str:
    """Return the flag for the field `name`, such as --max-iter for max_iter, or -C for C."""
    return f"-{name}" if name.isupper() else "--" + name.replace("_", "-")


@dataclass(kw_only=True)
class OptionGroup:
    """Base class for options that --help lists together under `help_title`.

    Values are validated on construction, whether they come from the command line or from Python.
    """

    help_title: ClassVar[str]

    def __post_init__(self) -> None:
        for option_field in fields(self):
            value = getattr(self, option_field.name)
            if value is not option_field.default:
                try:
                    setattr(self, option_field.name, option_field.metadata["option"].validate_value(value))
                except ValueError as error:
                    raise InputError(f"{format_flag(option_field.name)} {error}") from None

    def list_non_default_options(self, group: type["OptionGroup"] | None = None) -> list[str]:
        """Return the names of the options that differ from their defaults, limited to `group` if it is given."""
        return [
            option_field.name
            for option_field in fields(group or self)
            if getattr(self, option_field.name) != option_field.default
        ]


class _StoreOnce(argparse.Action):
    """An action that stores a scalar and rejects a second, different value."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        if (previous := getattr(namespace, self.dest, value)) != value:
            advice = f"; for many targets, write --y {previous},{value}" if self.dest == "y" else ""
            raise InputError(f"{option_string} takes one value, but was given both {previous!r} and {value!r}{advice}")
        setattr(namespace, self.dest, value)


class _StoreBooleanOnce(argparse.BooleanOptionalAction):
    """An action that rejects --name together with --no-name."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        previous = getattr(namespace, self.dest, None)
        super().__call__(parser, namespace, value, option_string)
        if previous not in (None, getattr(namespace, self.dest)):
            raise InputError(f"{' and '.join(self.option_strings)} contradict each other; give one of them")


class _ExtendList(argparse.Action):
    """An action that concatenates the comma-separated lists of a repeated option."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        previous = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, value if previous is None else f"{previous},{value}")


def _is_list_option(option_field: Field[Any]) -> bool:
    return any(get_origin(annotation) is tuple for annotation in (option_field.type, *get_args(option_field.type)))


def override_options(arguments: Sequence[str], overrides: Sequence[str]) -> list[str]:
    """Return `arguments` without the options that `overrides` sets, followed by `overrides`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, conflict_handler="resolve")
    tokens = _join_negative_values(overrides)
    for token, next_token in zip(tokens, [*tokens[1:], "--"], strict=False):
        if _FLAG.match(token):
            name = token.partition("=")[0]
            takes_value = "=" in token or not _FLAG.match(next_token)
            flags = _OUTPUT_FLAGS if name in _OUTPUT_FLAGS else (name,)
            parser.add_argument(*flags, action="store" if takes_value else "store_true")
    return [*parser.parse_known_args(_join_negative_values(arguments))[1], *overrides]


def _add_option(section: Any, option_field: Field[Any]) -> argparse.Action:
    declaration: OptionDeclaration = option_field.metadata["option"]
    keywords: dict[str, Any] = {"dest": option_field.name, "default": argparse.SUPPRESS, "help": declaration.help}
    if option_field.default is False:
        keywords["action"] = "store_true"
    elif declaration.convert is bool:
        keywords["action"] = _StoreBooleanOnce
    else:
        keywords["metavar"] = declaration.metavar or "|".join(declaration.choices or ())
        keywords["action"] = (
            "append" if declaration.repeat else _ExtendList if _is_list_option(option_field) else _StoreOnce
        )
    return section.add_argument(*(declaration.flags or [format_flag(option_field.name)]), **keywords)


def _join_negative_values(arguments: Sequence[str]) -> list[str]:
    """Join values such as -inf and -1e-3 to the preceding flag with "=", since argparse would parse them as flags."""
    tokens: list[str] = []
    for token in arguments:
        if tokens and re.fullmatch(r"--[\w-]+", tokens[-1]) and re.fullmatch(r"-(inf\w*|[\d.]+e[-+]?\d+)", token, re.I):
            tokens[-1] += f"={token}"
        else:
            tokens.append(token)
    return tokens


class _HelpFormatter(argparse.HelpFormatter):
    """A formatter that wraps at the terminal width, and continues a long example command with a backslash."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=28)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        def wrap_line(line: str) -> str:
            if not line.startswith(" "):
                return textwrap.fill(line, width, break_on_hyphens=False)
            wrapped_lines = textwrap.wrap(
                line, width - 2, subsequent_indent=" " * 6, break_on_hyphens=False, break_long_words=False
            )
            return " \\\n".join(wrapped_lines)

        return "\n".join(map(wrap_line, text.splitlines()))


class CommandParser(argparse.ArgumentParser):
    """An argument parser for one command that raises `InputError`, so that only one rank prints a usage error."""

    def __init__(
        self, command: str, usage: str, description: str, examples: str, groups: Sequence[type[OptionGroup]] = ()
    ):
        super().__init__(
            prog=f"mpilin {command}",
            usage=f"%(prog)s {usage}",
            description=description,
            epilog=f"examples:\n{examples}",
            allow_abbrev=False,
            formatter_class=_HelpFormatter,
        )
        self.add_argument("--version", action="version", version=f"mpilin {__version__}")
        self._advanced_actions: list[argparse.Action] = []
        if common_names := _COMMON_OPTIONS.get(command, ()):
            self.add_argument("--help-all", action="help", help="show every option")
            common_section = self.add_argument_group("common options")
            field_by_name = {option_field.name: option_field for group in groups for option_field in fields(group)}
            for name in filter(field_by_name.__contains__, common_names):
                _add_option(common_section, field_by_name[name])
        for group in groups:
            section = self.add_argument_group(group.help_title)
            actions = [
                _add_option(section, option_field)
                for option_field in fields(group)
                if option_field.name not in common_names
            ]
            if common_names:
                self._advanced_actions += actions

    def error(self, message: str) -> NoReturn:
        """Raise `InputError` instead of printing `message` and exiting."""
        raise InputError(f"{message} (see {self.prog} --help)")

    def parse_arguments(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Return the parsed `arguments` by destination name. Options of the groups appear only if they were given."""
        if self._advanced_actions and "--help-all" not in arguments:
            for action in self._advanced_actions:
                action.help = argparse.SUPPRESS
            self.epilog = f"{self.epilog}\n\n--help-all shows {len(self._advanced_actions)} more options."
        namespace, unknown_arguments = self.parse_known_intermixed_args(_join_negative_values(arguments))
        if unknown_arguments:
            unknown_flag = unknown_arguments[0].split("=")[0]
            raise InputError(
                f"{self.prog} has no option {unknown_flag}."
                f"{format_suggestion(unknown_flag, self._option_string_actions)}"
            )
        return vars(namespace)
