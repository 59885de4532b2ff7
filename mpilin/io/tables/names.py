"""Lookup of a table's columns by the names or numbers in options."""

from collections.abc import Sequence

from mpilin.data.column_values import normalize_text
from mpilin.errors import InputError, format_suggestion


def make_default_names(column_count: int) -> list[str]:
    """Return the names column1, column2, ... for a table with no header."""
    return [f"column{index + 1}" for index in range(column_count)]


def format_names(names: Sequence[str], max_count: int = 40) -> str:
    """Join `names` with commas, eliding the middle beyond `max_count` and truncating each to 60 characters."""
    displayed_names = [*names[: max_count - 3], "...", *names[-2:]] if len(names) > max_count else names
    return ", ".join(name[:60] for name in displayed_names)


def make_entry_names(name: str, length: int) -> list[str]:
    """Return the names NAME[0], NAME[1], ... of the `length` columns that a vector-valued column expands to."""
    return [f"{name}[{index}]" for index in range(length)]


class ColumnNames:
    """A case-insensitive index of column names. With no header, `names` is None and columns are numbered."""

    def __init__(self, path: str, names: Sequence[str] | None, column_count: int) -> None:
        self._path = path
        self.is_headerless = names is None
        self.names = make_default_names(column_count) if names is None else list(names)
        self._indices_by_name: dict[str, list[int]] = {}
        self._indices_by_folded_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._indices_by_name.setdefault(name, []).append(index)
            self._indices_by_folded_name.setdefault(normalize_text(name).casefold(), []).append(index)

    def find_index(self, name: str) -> int | None:
        """Return the index of the column `name`, or None; raise `InputError` if several columns match.

        With no header, `name` may be a number that counts from 1, or from the end if it is negative.
        """
        indices = self._indices_by_name.get(name) or self._indices_by_folded_name.get(
            normalize_text(name).casefold(), []
        )
        if len(indices) > 1:
            raise InputError(f"{self._path} has {len(indices)} columns named {name}; give each its own name")
        if self.is_headerless and name.removeprefix("-").isdecimal() and 1 <= abs(int(name)) <= len(self.names):
            return int(name) - 1 if int(name) > 0 else len(self.names) + int(name)
        return indices[0] if indices else None

    def describe_columns(self) -> str:
        """Return text for error messages that lists the column names, or explains the column numbers."""
        if self.is_headerless:
            return (
                f"It has no header, so its columns are numbered from 1 to {len(self.names)}; -1 is the last. "
                "If the first row is a header, pass --header yes"
            )
        return f"Its columns are {format_names([name for name in self.names if name])}"

    def require_index(self, name: str, flag: str) -> int:
        """Return the index of the column `name`, or raise an `InputError` that names the option `flag`."""
        if (index := self.find_index(name)) is None:
            suggestion = format_suggestion(name, self.names[:10_000])
            raise InputError(f"{flag}: {self._path} has no column {name}.{suggestion} {self.describe_columns()}")
        return index

    def require_indices(self, name: str, flag: str) -> list[int]:
        """Return the index of the column `name` as a list, or the indices of all entries if it is vector-valued."""
        if self.find_index(name) is None and self.find_index(f"{name}[0]") is not None:
            prefix = f"{normalize_text(name).casefold()}["
            return [
                index
                for folded_name, indices in self._indices_by_folded_name.items()
                if folded_name.startswith(prefix)
                for index in indices
            ]
        return [self.require_index(name, flag)]
