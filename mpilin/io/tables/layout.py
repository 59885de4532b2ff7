"""Assignment of a table's columns to features and roles, and inference of their types."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from mpilin.data.column_values import (
    NUMERIC_MISSING_MARKERS,
    CellDescriber,
    CodedColumn,
    Column,
    ColumnType,
    has_numeric_codes,
    is_mostly_numeric,
    parse_float,
)
from mpilin.data.roles import TARGETS_KEY, get_role, get_role_names, is_target, parse_label_names
from mpilin.data.shard import Features, Shard
from mpilin.data.spelling import build_aliases, normalize_level
from mpilin.errors import InputError
from mpilin.io.source import DataStatistics, ReadOptions, to_float32_if_exact
from mpilin.io.tables.cells import ColumnParser
from mpilin.io.tables.level_count import estimate_level_count
from mpilin.io.tables.markers import AMBIGUOUS_MARKERS, R_MARKER, TextRules, find_missing_markers
from mpilin.io.tables.names import ColumnNames, format_names
from mpilin.io.tables.times import infer_date_order, is_time_column, parse_time_candidates
from mpilin.io.validation.feature_attributes import get_array_names
from mpilin.linalg.reshape import transpose_block
from mpilin.linalg.storage.blocks import make_dense
from mpilin.options.declare import format_flag

TYPE_SAMPLE_SIZE = 200  # distinct cells per column for type inference
MAX_COLUMNS = 2_000_000
_NON_NUMERIC_TYPES = ("groups", "levels", "names")


class TableLayout:
    """The role and type of each column of a table, and the parsing of its batches into shards.

    `names` is None for a file with no header, and `roles` maps role keys to the columns that the file itself declares.
    A bool in `types` says only whether the column holds text. `numeric_markers` are the missing-value markers that
    occur in the file's numeric columns.
    """

    def __init__(
        self,
        path: str,
        read_options: ReadOptions,
        names: Sequence[str] | None,
        types: Sequence[ColumnType | bool],
        roles: Mapping[str, str] | None = None,
        decimal_comma: bool = False,
        numeric_markers: Collection[str] = (),
    ) -> None:
        if len(types) > MAX_COLUMNS:
            raise InputError(f"{path} has {len(types):,} columns; the limit for a table is {MAX_COLUMNS:,}")
        self._path = path
        self._read_options = read_options
        self._decimal_comma = decimal_comma
        self._columns = ColumnNames(path, names, len(types))
        self.names = self._columns.names
        for field, name in get_array_names(read_options.options, has_columns=True).items():
            raise InputError(f"{format_flag(field)} {name} names an array beside X, and {path} is a table")
        reference_features = read_options.reference_features
        feature_names = (
            None
            if reference_features is None
            else reference_features.schema["columns"]
            if reference_features.schema
            else reference_features.names
        )
        self.roles = self._find_roles(roles or {}, feature_names or [])
        column_types = [
            column_type
            if isinstance(column_type, ColumnType)
            else ColumnType("text" if column_type else "numbers", column_type)
            for column_type in types
        ]
        self._types = column_types
        self._declared_categories: set[int] = set()  # by --categorical, now or at conversion
        self.text_columns: set[int] = set()
        self.time_columns: dict[int, str | None] = {}  # the date order of each, if it is known
        self._verbatim_columns: set[int] = set()
        self._maybe_numeric_columns: set[int] = set()  # text columns that may be numeric except for a typo
        # A converted table already stores its times in days.
        self._day_columns = {
            index
            for index, column_type in enumerate(column_types)
            if column_type.value_type == "times" and roles is not None
        }
        if feature_names is None:
            feature_names = self._choose_features(column_types, roles)
        else:
            self._match_features(feature_names, column_types)
        if not self.feature_columns and not read_options.is_label_file:
            raise InputError(f"{path} has no column left for features; its columns are {format_names(self.names)}")
        for role, index in self.roles.items():
            if index not in self.feature_columns:
                self._infer_role_type(role, index, column_types[index])
        self._non_numeric_role_columns = {
            index for key, index in self.roles.items() if get_role(key).value_type in _NON_NUMERIC_TYPES
        }
        non_level_columns = {index for key, index in self.roles.items() if get_role(key).value_type != "levels"}
        # Columns that hold only levels of a role, and so may consist of integers.
        self.integer_level_columns = (
            self._non_numeric_role_columns - non_level_columns - self._verbatim_columns - set(self.feature_columns)
        )
        self._numeric_markers = {*numeric_markers, *self._get_schema_entry("missing_markers")}
        self._literal_columns = self._find_literal_columns()
        self.unquoted_na_columns: set[int] = set()  # in which the source must read an unquoted NA as empty
        self._text_rules = self._choose_text_rules(feature_names)
        self.features = Features(
            len(feature_names), feature_names, schema=self._build_schema(feature_names, column_types)
        )

    def _build_schema(self, feature_names: list[str], column_types: list[ColumnType]) -> dict[str, Any]:
        features = dict(zip(self.feature_columns, feature_names, strict=True))
        names = {index: self.names[index] for index in self.roles.values()} | features
        return {
            "columns": feature_names,
            "levels": {name: [] for index, name in features.items() if index in self.text_columns},
            "roles": {role: self.names[index] for role, index in self.roles.items()},
            "verbatim": [name for index, name in names.items() if index in self._verbatim_columns],
            "literal": [name for index, name in features.items() if index in self._literal_columns],
            "times": {name: self.time_columns[index] for index, name in names.items() if index in self.time_columns},
            "orders": {
                name: [*map(normalize_level, column_types[index].level_order)]
                for index, name in names.items()
                if column_types[index].level_order
            },
            "missing_markers": sorted(self._numeric_markers),
            "declared_categories": [name for index, name in features.items() if index in self._declared_categories],
        }

    def _find_literal_columns(self) -> set[int]:
        """Return the columns that --literal names. With a second file or a model, a name may be another file's."""
        read_options = self._read_options
        names = read_options.options.literal
        if read_options.reference_features or read_options.is_label_file or read_options.options.labels:
            names = tuple(filter(self._has_column, names))
        return {self._columns.require_index(name, "--literal") for name in names}

    def _choose_text_rules(self, feature_names: list[str]) -> dict[int, TextRules]:
        trained_levels = self._get_schema_entry("levels")
        known_levels = {
            index: list(trained_levels.get(name, ()))
            for index, name in zip(self.feature_columns, feature_names, strict=True)
            if index in self.text_columns
        }
        role_keys: dict[int, str] = {}
        for key, index in self.roles.items():
            if index in self.text_columns and get_role(key).value_type != "names":
                role_keys.setdefault(index, key)
                known_levels.setdefault(index, []).extend(self._read_options.get_known_levels(key))
        return {
            index: self._build_text_rules(index, role_keys.get(index), levels) for index, levels in known_levels.items()
        }

    def _build_text_rules(self, index: int, role_key: str | None, known_levels: list[str]) -> TextRules:
        """Return the normalization and missing-value rules for the text column `index`.

        A marker in `known_levels` stays a level, so that prediction is consistent with training.
        """
        read_options = self._read_options
        column_type = self._types[index]
        if read_options.is_label_file and role_key is None:
            return TextRules(should_normalize=False)
        # Class labels appear in predictions, so they keep their spelling.
        is_class = role_key == "y" and index not in self.feature_columns
        rules = TextRules(should_normalize=False) if is_class else TextRules(aliases=build_aliases(known_levels))
        if index in self._literal_columns or column_type.is_literal:
            return rules
        if column_type.value_type == "numbers":
            return rules._replace(missing_markers=frozenset(NUMERIC_MISSING_MARKERS).difference(known_levels))
        if (
            read_options.keeps_all_rows
            and role_key
            and get_role(role_key).value_type != "labels"
            and index not in self.feature_columns
        ):
            return rules  # an unseen level can be predicted, but a missing one cannot
        missing_markers = find_missing_markers(
            self._numeric_markers, self._sample_cells(column_type) if R_MARKER in self._numeric_markers else ()
        )
        ambiguous_markers = AMBIGUOUS_MARKERS - missing_markers
        is_trained = read_options.reference_features and (
            not read_options.reference_features.schema or "baseline" in read_options.reference_features.schema
        )
        if is_trained or (read_options.is_label_file and known_levels):
            missing_markers |= ambiguous_markers
            ambiguous_markers = frozenset()
        predates_markers = read_options.reference_features and "missing_markers" not in (
            read_options.reference_features.schema or {}
        )
        if column_type.is_quoted and not (R_MARKER in known_levels and (role_key or predates_markers)):
            self.unquoted_na_columns.add(index)
            known_levels = [*known_levels, R_MARKER]
        literal_advice = f"--literal {self.names[index]}"
        return rules._replace(
            missing_markers=missing_markers.difference(known_levels),
            ambiguous_markers=ambiguous_markers.difference(known_levels),
            level_advice=f"list every class in --classes (for convert, {literal_advice})"
            if role_key == "y"
            else literal_advice,
        )

    def _has_decimal_comma(self, index: int) -> bool:
        number_format = self._types[index].number_format
        return number_format.decimal_comma if number_format else self._decimal_comma

    def _sample_cells(self, column_type: ColumnType, max_count: int = TYPE_SAMPLE_SIZE) -> list[str]:
        """Return up to `max_count` distinct non-missing cells from the first batch that has any."""
        missing_markers = {*NUMERIC_MISSING_MARKERS, "NaT", *self._read_options.options.na}
        for cells in column_type.iterate_cells() if column_type.iterate_cells else ():
            if sampled_cells := list(
                islice((cell for cell in map(str.strip, cells) if cell not in missing_markers), max_count)
            ):
                return sampled_cells
            if column_type.value_type != "text":
                break
        return []

    def _is_time_column(self, column_type: ColumnType) -> bool:
        # Testing one cell first avoids sampling every numeric column of a wide table.
        if column_type.value_type == "numbers" and not any(
            map(parse_time_candidates, self._sample_cells(column_type, 1))
        ):
            return False
        return column_type.value_type == "times" or is_time_column(self._sample_cells(column_type))

    def _add_time_column(self, index: int, column_type: ColumnType, trained_order: str | None = None) -> None:
        order = self._read_options.options.date_order or trained_order or column_type.date_order
        self.time_columns[index] = order or (
            infer_date_order(column_type.iterate_cells()) if column_type.iterate_cells else None
        )

    def _add_text_column(self, index: int, column_type: ColumnType) -> None:
        self.text_columns.add(index)
        if column_type.is_verbatim or any(
            parse_float(cell, self._has_decimal_comma(index)) is None for cell in self._sample_cells(column_type)
        ):
            self._verbatim_columns.add(index)

    def _choose_features(self, column_types: list[ColumnType], file_roles: Mapping[str, str] | None) -> list[str]:
        options = self._read_options.options
        categorical_columns = {
            index for name in options.categorical for index in self._columns.require_indices(name, "--categorical")
        }
        self._declared_categories = categorical_columns | {
            index for index, column_type in enumerate(column_types) if column_type.is_declared_category
        }
        # A cluster column may also be a feature: per-subject effects with errors clustered by subject are common.
        excluded_columns = {
            index for role, index in self.roles.items() if not (role == "cluster" and index in categorical_columns)
        }
        excluded_columns |= {
            index
            for name in (*options.drop, *(file_roles or {}).values())
            for index in self._columns.require_indices(name, "--drop")
        }
        if self._read_options.is_label_file:  # any text column may hold the row names
            self.feature_columns = [
                index
                for index, column_type in enumerate(column_types)
                if column_type.value_type == "text" and index not in excluded_columns
            ]
            self.text_columns, self._verbatim_columns = set(self.feature_columns), set(self.feature_columns)
            return [str(index) for index in self.feature_columns]
        excluded_columns |= {
            index for index, column_type in enumerate(column_types) if column_type.is_index
        } - categorical_columns
        # A column with no name holds row names, as R and pandas write them.
        self.feature_columns = [
            index for index, name in enumerate(self.names) if name and index not in excluded_columns
        ]
        for index in self.feature_columns:
            if index not in categorical_columns and self._is_time_column(column_types[index]):
                self._add_time_column(index, column_types[index])
            elif index in categorical_columns or column_types[index].value_type != "numbers":
                self._add_text_column(index, column_types[index])
                if index not in categorical_columns and column_types[index].iterate_cells:
                    self._maybe_numeric_columns.add(index)
        return [self.names[self._columns.require_index(self.names[index], "")] for index in self.feature_columns]

    def _get_schema_entry(self, key: str) -> Any:
        """Return `key` from the schema of the model or first file, or {}: the first release stored fewer keys."""
        reference_features = self._read_options.reference_features
        return reference_features.schema.get(key, {}) if reference_features and reference_features.schema else {}

    def _match_features(self, feature_names: list[str], column_types: list[ColumnType]) -> None:
        column_indices = [self._columns.find_index(name) for name in feature_names]
        unassigned_columns = [index for index in range(len(self.names)) if index not in self.roles.values()]
        positional_names = self._get_schema_entry("columns_with_empty") or feature_names
        if (
            self._columns.is_headerless
            and len(unassigned_columns) == len(positional_names)
            and not all(map(self._has_column, positional_names))
        ):
            indices = dict(zip(positional_names, unassigned_columns, strict=True))
            column_indices = [indices[name] for name in feature_names]
        elif self._columns.is_headerless and None in column_indices and len(unassigned_columns) == len(feature_names):
            column_indices = list(unassigned_columns)
        if missing_names := [name for name, index in zip(feature_names, column_indices, strict=True) if index is None]:
            raise InputError(f"{self._path} lacks {format_names(missing_names)}, which the model or the first file has")
        self.feature_columns = [index for index in column_indices if index is not None]
        categories = self._get_schema_entry("levels")
        date_orders = self._get_schema_entry("times")
        verbatim_names = set(self._get_schema_entry("verbatim"))
        for name, index in zip(feature_names, self.feature_columns, strict=True):
            if name in date_orders:
                self._add_time_column(index, column_types[index], date_orders[name])
            elif name in categories:
                self.text_columns.add(index)
                if name in verbatim_names and (column_types[index].is_verbatim or column_types[index].iterate_cells):
                    self._verbatim_columns.add(index)

    def _infer_role_type(self, role: str, index: int, column_type: ColumnType) -> None:
        value_type = get_role(role).value_type
        if value_type in _NON_NUMERIC_TYPES:
            self._add_text_column(index, column_type)
        if value_type not in ("labels", "numbers"):
            return
        is_categorical = index in map(self._columns.find_index, self._read_options.options.categorical)
        if trained_name := self._get_schema_entry("roles").get(role):
            has_times = trained_name in self._get_schema_entry("times")
            has_codes = trained_name in self._get_schema_entry("verbatim")
        else:
            sample = self._sample_cells(column_type)
            has_times = not is_categorical and not any(map(str.isdigit, sample)) and self._is_time_column(column_type)
            has_codes = not self._has_decimal_comma(index) and has_numeric_codes(sample)
        if has_times:
            self._add_time_column(index, column_type, self._get_schema_entry("times").get(trained_name))
        elif value_type == "labels" and (
            column_type.value_type in ("text", "times") or (column_type.iterate_cells and (is_categorical or has_codes))
        ):
            self._add_text_column(index, column_type._replace(is_verbatim=column_type.is_verbatim or has_codes))

    def _has_column(self, name: str | None) -> bool:
        return name is not None and name != "" and self._columns.find_index(name) is not None

    def _find_default_labels(self, file_roles: Mapping[str, str]) -> dict[str, str]:
        """Return the label columns by role key: the file's, else the model's or first file's, else `default_y`."""
        read_options = self._read_options
        trained_roles = self._get_schema_entry("roles")
        targets = read_options.reference_features.targets if read_options.reference_features else None
        trained_roles = (
            {f"{TARGETS_KEY}/{name}": name for name in targets.names or ()} | trained_roles
            if targets
            else trained_roles
        )
        for roles in (file_roles, trained_roles):
            if labels := {key: name for key, name in roles.items() if key == "y" or is_target(key)}:
                return labels
        return parse_label_names(read_options.default_y, self._has_column)

    def _find_roles(self, file_roles: Mapping[str, str], feature_names: list[str]) -> dict[str, int]:
        read_options = self._read_options
        user_roles = get_role_names(read_options.options, read_options.id_column)
        if "y" in user_roles:
            user_roles = parse_label_names(user_roles.pop("y"), self._has_column) | user_roles
        # In a converted table, an option may also name a column by its role.
        user_roles |= {
            key: file_roles[key]
            for key, name in user_roles.items()
            if key in file_roles and name == key.split("/", 1)[-1]
        }
        default_roles = {
            "weight": file_roles.get("weight") or read_options.default_weight,
            "event": read_options.default_event,
        }
        if read_options.default_event and "event" in file_roles:
            default_roles["event"] = file_roles["event"]
        if read_options.default_y and not read_options.options.y:
            default_roles = {**self._find_default_labels(file_roles), **default_roles}
        feature_count = len(self._get_schema_entry("columns_with_empty") or feature_names)
        if self._columns.is_headerless and len(self.names) == feature_count:  # the file has only features
            default_roles = {}
        role_names = {
            key: name
            for key, name in default_roles.items()
            if name and key not in user_roles and self._has_column(name)
        } | user_roles
        roles = {key: self._columns.require_index(name, get_role(key).flag) for key, name in role_names.items()}
        if read_options.is_label_file and len(self.names) == 1:
            roles.setdefault("y", 0)
        if read_options.needs_labels and "y" not in roles and not any(map(is_target, roles)):
            raise InputError(
                f"{self._path} has no column y; name the labels' column with --y. {self._columns.describe_columns()}"
            )
        return roles

    def list_required_columns(self) -> list[int]:
        """Return the sorted indices of the columns that are features or have a role."""
        return sorted({*self.feature_columns, *self.roles.values()})

    def is_numeric(self, index: int) -> bool:
        """Return whether column `index` is parsed as numbers, rather than as text, times or role levels."""
        return (
            index not in self.text_columns
            and index not in self.time_columns
            and index not in self._non_numeric_role_columns
        )

    def needs_exact_integers(self, index: int) -> bool:
        """Return whether a reader must keep the integers of column `index` exact, rather than convert to float."""
        return not self.is_numeric(index) or index == self.roles.get("y")

    def estimate_statistics(self, sample: Shard, row_count: int, is_exact: bool) -> DataStatistics:
        """Estimate the encoded size of a table of `row_count` rows from a parsed `sample` of it."""
        assert sample.X.is_dense
        categories = () if self._read_options.for_tree else sample.features.levels
        level_counts = [estimate_level_count(sample.X.values[:, column], row_count) for column in categories]
        feature_count = len(self.feature_columns) + sum(level_counts) - len(level_counts)
        entry_count = row_count * len(self.feature_columns)
        entry_bytes = sample.X.values.itemsize + 4 * bool(level_counts)
        statistics = DataStatistics(
            row_count, feature_count, entry_count, not level_counts, entry_bytes, is_exact and not level_counts
        )
        return statistics.with_labels(sample.y)._replace(target_count=len(sample.target_columns))

    def parse_row_range(self, get_column: Callable[[int], Column], start: int, stop: int, path: str = "") -> Shard:
        """Return `parse_rows` for rows `start` to `stop` of a file, whose errors give the row number in `path`."""
        path = path or self._path
        return self.parse_rows(get_column, stop - start, lambda row: f"{path}: row {start + row + 1} (counting from 1)")

    def _parse_numbers(
        self, index: int, parser: ColumnParser, advice: str = "", allow_negative: bool = True
    ) -> np.ndarray:
        if index not in self.time_columns:
            return parser.parse_numbers(advice, allow_negative)
        days = parser.column if index in self._day_columns else parser.parse_days(self.time_columns[index])
        return parser._replace(column=days, na=()).parse_numbers(allow_negative=allow_negative)

    def _parse_role_column(self, role: str, index: int, parser: ColumnParser) -> np.ndarray:
        value_type = get_role(role).value_type
        if value_type == "names":
            return parser.to_raw_text()
        if value_type == "events":
            return parser.parse_events()
        if value_type == "levels":
            return parser.parse_levels(index in self._verbatim_columns)
        if value_type == "groups" or (value_type == "labels" and index in self.text_columns):
            return parser.parse_text(index in self._verbatim_columns)
        if role == "y" and index not in self.time_columns:
            return parser.parse_exact_numbers("; correct it, or pass the column to --categorical")
        return self._parse_numbers(index, parser, allow_negative=role != "weight").astype(np.float64)

    def parse_rows(
        self,
        get_column: Callable[[int], Column],
        row_count: int,
        describe_row: CellDescriber,
        weight: np.ndarray | None = None,
    ) -> Shard:
        """Parse a batch of `row_count` rows into a shard whose X holds numbers, batch-local level codes and NaN.

        `get_column` returns the batch's column at an index. Pass `weight` if the weights are not a column of the table.
        """

        def make_parser(index: int, has_zero_weight: np.ndarray | bool) -> ColumnParser:
            name = self.names[index].removeprefix("column") if self._columns.is_headerless else self.names[index]
            values = get_column(index)
            if index not in self.time_columns and not isinstance(values, CodedColumn) and values.dtype.kind in "mM":
                values = values.view(np.int64)  # the stored integers
            return ColumnParser(
                values,
                lambda row: f"{describe_row(row)}, column {name}",
                () if index in self._literal_columns and index in self.text_columns else self._read_options.options.na,
                self._has_decimal_comma(index),
                has_zero_weight,
                self._types[index].number_format,
                self._text_rules.get(index, TextRules()),
            )

        if (index := self.roles.get("weight")) is not None:
            weight = self._parse_role_column("weight", index, make_parser(index, has_zero_weight=False))
        has_zero_weight = False if weight is None else weight == 0
        values = np.empty((len(self.feature_columns), row_count))
        levels = {}
        advice = "; correct it, or pass the column to --categorical or --drop, or the value to --na"
        for feature_index, index in enumerate(self.feature_columns):
            parser = make_parser(index, has_zero_weight)
            if index in self.text_columns:
                codes, levels[feature_index] = parser.encode_levels(index in self._verbatim_columns)
                if index in self._maybe_numeric_columns and is_mostly_numeric(levels[feature_index]):
                    parser._replace(number_format=None).parse_numbers(advice)
                values[feature_index] = np.where(codes < 0, np.nan, codes)
            else:
                values[feature_index] = self._parse_numbers(index, parser, advice)
        features = Features(len(self.feature_columns), self.features.names, levels, self.features.schema)
        shard = Shard(
            transpose_block(make_dense(to_float32_if_exact(values.reshape(-1)).reshape(values.shape))),
            features,
            weight=weight,
        )
        other_roles = {role: index for role, index in self.roles.items() if role != "weight"}
        return shard.with_row_vectors(
            {
                role: self._parse_role_column(role, index, make_parser(index, has_zero_weight))
                for role, index in other_roles.items()
            }
        )
