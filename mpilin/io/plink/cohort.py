"""Selection of a job's samples, and reading of their phenotypes and covariates. It runs on one rank."""

from typing import NamedTuple

import numpy as np

from mpilin.data import roles
from mpilin.data.labels import format_list
from mpilin.errors import InputError
from mpilin.io.formats.plink import PlinkFileset
from mpilin.io.plink.covariates import CovariateEncoding, CovariateReader
from mpilin.io.plink.missing_number import MissingNumberResolver
from mpilin.io.plink.sample_table import FamTable, SampleTable
from mpilin.io.source import ReadOptions
from mpilin.io.validation.missing_values import is_missing
from mpilin.logger import log
from mpilin.options import rules


class Cohort(NamedTuple):
    """The selected samples of a fileset, with their role vectors and encoded covariates."""

    sample_indices: np.ndarray  # ascending indices into the .fam
    role_vectors: dict[str, np.ndarray]  # by role key
    covariates: np.ndarray  # features x samples, with NaN where the mean is to be imputed
    encoding: CovariateEncoding
    case_control_keys: list[str]  # role keys of the labels in which 1 is a control, 2 a case, and 0 missing
    signed_columns: list[str]  # see `MissingNumberResolver`


def _is_label(key: str) -> bool:
    return key == "y" or roles.is_target(key)


class _CohortReader:
    def __init__(self, fileset: PlinkFileset, read_options: ReadOptions) -> None:
        self._fileset = fileset
        self._read_options = read_options
        self._options = read_options.options
        self._model_variants = read_options.reference_features.variants if read_options.reference_features else None
        options = read_options.options
        for path in filter(None, (options.labels, options.covariates, options.keep)):
            read_options.change_detector.add_path(path)
        self._label_table = self._open_table(options.labels, "PHENO") if options.labels else None
        self._covariate_table = self._open_table(options.covariates, "COVAR") if options.covariates else None
        if options.covariates == options.labels:  # one table, so that even with no header a trait is not a covariate
            self._covariate_table = self._label_table
        self._role_columns = self._resolve_role_columns()
        if not self._model_variants:
            self._check_declared_columns()
        self._resolver = MissingNumberResolver(
            options.na, self._model_variants.signed_columns if self._model_variants else None
        )

    def _check_declared_columns(self) -> None:
        """Raise `InputError` unless each name in --categorical and --literal is a column of one of the tables."""
        tables = [table for table in (self._covariate_table, self._label_table) if table]
        for flag, names in {"--categorical": self._options.categorical, "--literal": self._options.literal}.items():
            for name in names:
                if not tables:
                    raise InputError(f"with genotypes, {flag} names columns of --labels or --covariates")
                if not any(table.find_column(name) for table in tables):
                    tables[0].require_column(name, flag)

    def _open_table(self, path: str, prefix: str | None) -> SampleTable:
        return SampleTable(path, self._options, self._fileset.sample_ids, prefix)

    def _resolve_role_columns(self) -> dict[str, str]:
        read_options = self._read_options
        options = self._options
        label_table = self._label_table
        role_names = roles.get_role_names(options) | ({"offset": options.exposure} if options.exposure else {})
        if label_table is None:
            if options.y:
                raise InputError(
                    f"--y names a column of --labels FILE; with neither, {self._fileset.fam_path} has the labels"
                )
            return role_names
        if read_options.default_weight and label_table.find_column(read_options.default_weight):
            role_names.setdefault("weight", read_options.default_weight)
        if not (y := role_names.pop("y", None)):
            role_columns = set(map(label_table.find_column, role_names.values()))
            unassigned_names = [name for name in label_table.names if name not in role_columns]
            if all(label_table.find_column(name) in unassigned_names for name in read_options.default_y.split(",")):
                y = read_options.default_y
            elif len(unassigned_names) == 1:
                y = unassigned_names[0]
            else:
                raise InputError(
                    f"name the trait with --y: the columns of {label_table.path} are "
                    f"{format_list(unassigned_names or ['none'], 20)}"
                )
        return roles.parse_label_names(y, lambda name: label_table.find_column(name) is not None) | role_names

    def _read_role_columns(self, table: SampleTable, names: dict[str, str]) -> dict[str, np.ndarray]:
        vectors = table.read_roles(names, {key: self._read_options.get_known_levels(key) for key in names})
        numeric_vectors = {
            key: values.astype(np.float64) for key, values in vectors.items() if values.dtype.kind == "f"
        }
        self._resolver.resolve_columns(table, {key: (names[key], values) for key, values in numeric_vectors.items()})
        vectors |= numeric_vectors
        if "offset" in vectors and self._options.exposure:
            if (vectors["offset"] <= 0).any():
                raise InputError(
                    f"the column {names['offset']} holds {np.nanmin(vectors['offset']):g}, "
                    "but an exposure must be positive"
                )
            vectors["offset"] = np.log(vectors["offset"])
        return vectors

    def _find_role_table(self, key: str, name: str) -> SampleTable:
        """Return the table that has the column `name`. A role other than a label may be among the covariates."""
        flag = "--exposure" if name == self._options.exposure else roles.get_role(key).flag
        tables = [table for table in (self._label_table, None if _is_label(key) else self._covariate_table) if table]
        if not tables:
            raise InputError(f"{flag} {name} needs --labels FILE, to find that column in")
        table = next((table for table in tables if table.find_column(name)), tables[0])
        table.require_column(name, flag)
        return table

    def _read_roles(self) -> dict[str, np.ndarray]:
        """Return a vector for each role, by its key, with an entry for each sample of the .fam."""
        names_by_table: dict[SampleTable, dict[str, str]] = {}
        for key, name in self._role_columns.items():
            names_by_table.setdefault(self._find_role_table(key, name), {})[key] = name
        if self._label_table is None and (self._model_variants is None or self._model_variants.labels_from_fam):
            names_by_table[FamTable(self._fileset.fam_path, self._options, self._fileset.sample_ids)] = {
                "y": FamTable.PHENOTYPE
            }
        vectors: dict[str, np.ndarray] = {}
        for table, names in names_by_table.items():
            vectors |= self._read_role_columns(table, names)
        return vectors

    def _read_covariates(self, encoding: CovariateEncoding | None) -> CovariateReader | None:
        """Return a reader for --covariates, or None if it is unset. `encoding` is the model's, or None in training."""
        table = self._covariate_table
        options = self._options
        trained_names = list(encoding.levels) if encoding else []
        if table is None:
            if trained_names:
                raise InputError(
                    f"the model has covariates ({format_list(trained_names)}), so give --covariates FILE. "
                    "To score the variants alone, use export -o FILE.score"
                )
            if options.drop or options.baseline:
                raise InputError("with genotypes, --drop and --baseline name columns of --covariates FILE")
            return None
        if encoding and not trained_names:
            raise InputError("the model has no covariates; omit --covariates")
        excluded_names = {table.require_column(name, "--drop") for name in options.drop}
        excluded_names.update(filter(None, map(table.find_column, self._role_columns.values())))
        names = [table.require_column(name, "the model") for name in trained_names]
        if encoding is None:
            names = [name for name in table.names if name not in excluded_names]
            if not names:
                raise InputError(f"{table.path} has no column left to be a covariate")
            log.info(f"covariates: {format_list(names, 20)}")
        return CovariateReader(table, names, options, encoding, self._resolver)

    def _select_samples(self) -> np.ndarray:
        """Return the mask of samples in --keep, inverted for validation data so that one fileset can serve as both."""
        if not self._options.keep:
            return np.ones(len(self._fileset.sample_ids), bool)
        is_held_out = self._model_variants is not None and not self._read_options.keeps_all_rows
        is_listed = self._open_table(self._options.keep, None).find_listed_samples(allow_none=is_held_out)
        return ~is_listed if is_held_out else is_listed

    def _is_case_control(self, key: str, values: np.ndarray) -> bool:
        if self._model_variants:
            return key in self._model_variants.case_control and values.dtype.kind == "f"
        if not _is_label(key) or values.dtype.kind != "f":
            return False
        options = vars(self._options)
        observed_values = set(values[~np.isnan(values)].tolist())
        if observed_values == {0}:  # as in a .fam that has no phenotype
            return key == "y" and self._label_table is None
        if not (observed_values <= {0, 1, 2} and 2 in observed_values):
            return False
        if options["model"] == "least-squares" and 0 in observed_values:
            log.warning(
                f"{self._get_column_name(key)} holds only 0, 1 and 2, and least-squares takes 0 as a value; "
                "if it is PLINK's code for a missing case/control status, replace it by NA"
            )
        has_unordered_classes = rules.is_classifier(options["model"]) and options["model"] != "ordinal"
        return has_unordered_classes and "0" not in (options["classes"] or ())

    def _get_column_name(self, key: str) -> str:
        return self._role_columns.get(key, "the .fam's phenotype")

    def _exclude_incomplete_samples(
        self, is_selected: np.ndarray, vectors: dict[str, np.ndarray], covariates: CovariateReader | None
    ) -> np.ndarray:
        """Return `is_selected` without the samples that have a missing value, which a fit excludes as in PLINK."""
        missing_masks = {
            "a phenotype": np.logical_and.reduce([is_missing(vectors[key]) for key in filter(_is_label, vectors)])
        }
        missing_masks |= {
            self._role_columns[key]: is_missing(values) for key, values in vectors.items() if not _is_label(key)
        }
        if covariates and self._options.missing != "mean":
            missing_masks["a covariate"] = covariates.find_incomplete_samples()
        reasons = [f"{np.count_nonzero(~is_selected):,} by --keep"] if not is_selected.all() else []
        for description, missing_mask in missing_masks.items():
            if excluded_count := np.count_nonzero(is_selected & missing_mask):
                reasons.append(f"{excluded_count:,} without {description}")
            is_selected = is_selected & ~missing_mask
        if not is_selected.any():
            hint = "" if self._label_table else "; give the phenotypes with --labels FILE"
            raise InputError(
                f"no samples in {self._fileset.fam_path} remain after excluding {' and '.join(reasons)}{hint}"
            )
        if reasons:
            log.info(f"excluded from {len(is_selected):,} samples: {', '.join(reasons)}")
        return is_selected

    def _check_predictable(self, is_selected: np.ndarray, vectors: dict[str, np.ndarray]) -> None:
        """Set missing weights to 0, and raise `InputError` if a selected sample lacks another non-label role."""
        for key, values in vectors.items():
            if key == "weight":
                vectors[key] = np.nan_to_num(values)
            elif not _is_label(key) and (missing_mask := is_selected & is_missing(values)).any():
                sample_id = " ".join(self._fileset.sample_ids[int(missing_mask.argmax())])
                raise InputError(f"{sample_id} has no {self._role_columns[key]}; exclude such samples with --keep")

    def read_cohort(self) -> Cohort:
        """Read the role columns and covariates, and return them for the selected samples."""
        vectors = self._read_roles()
        case_control_keys = [key for key, values in vectors.items() if self._is_case_control(key, values)]
        for key in case_control_keys:
            if zero_count := np.count_nonzero(vectors[key] == 0):
                name = self._get_column_name(key)
                log.warning(
                    f"{name} is in PLINK's coding, 1 for a control and 2 for a case, "
                    f"so {zero_count:,} zeros are missing; "
                    "if 0 is a class, pass --classes 0,1,2"
                )
            vectors[key] = np.where(vectors[key] == 0, np.nan, vectors[key])
        is_selected = self._select_samples()
        encoding = CovariateEncoding.from_model(self._model_variants) if self._model_variants else None
        covariates = self._read_covariates(encoding)
        if self._read_options.keeps_all_rows:
            self._check_predictable(is_selected, vectors)
            if self._label_table is None and "y" in vectors and is_missing(vectors["y"][is_selected]).all():
                del vectors["y"]
            vectors["ids"] = np.array(self._fileset.sample_ids)
        else:
            is_selected = self._exclude_incomplete_samples(is_selected, vectors, covariates)
        sample_indices = np.flatnonzero(is_selected)
        vectors = {key: values[sample_indices] for key, values in vectors.items()}
        if covariates is None:
            encoding = CovariateEncoding({}, {})
            features = np.zeros((0, len(sample_indices)))
        else:
            encoding = encoding or covariates.fit_encoding(sample_indices, vectors.get("weight"))
            features = covariates.encode_samples(sample_indices, encoding)
        return Cohort(sample_indices, vectors, features, encoding, case_control_keys, self._resolver.signed_columns)


def read_cohort(fileset: PlinkFileset, read_options: ReadOptions) -> Cohort:
    """Return the samples of `fileset` that `read_options` selects, with their role vectors and covariates."""
    return _CohortReader(fileset, read_options).read_cohort()
