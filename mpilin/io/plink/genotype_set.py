"""Reading of PLINK filesets with the same samples, such as one per chromosome, as one data set.

Each rank reads a range of variants. For training it keeps them; for scoring they are redistributed by sample.
"""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import chain, repeat

import numpy as np

from mpilin import progress
from mpilin.data.roles import is_target
from mpilin.data.shard import Features, Shard, Variants
from mpilin.errors import InputError
from mpilin.io.formats.plink import PlinkFileset, read_genotypes
from mpilin.io.paths.visibility import VisibilityChecker
from mpilin.io.plink.alleles import Variant, VariantMatch, match_variants
from mpilin.io.plink.cohort import read_cohort
from mpilin.io.plink.covariates import compute_observed_means
from mpilin.io.plink.loci import build_loci
from mpilin.io.plink.match_report import log_call_diagnostics, log_variant_match
from mpilin.io.plink.option_checks import check_options
from mpilin.io.source import DataStatistics, ReadOptions, Source
from mpilin.io.tables.levels import warn_of_near_duplicate_roles
from mpilin.io.validation.usable_rows import add_targets_and_attributes, finalize_shard
from mpilin.jit.two_bits import CODES_PER_STEP, CODES_PER_WORD
from mpilin.linalg.column_statistics import sum_code_weights
from mpilin.linalg.imputed import ImputedCells
from mpilin.linalg.storage.genotype_codes import SampleSelector, count_codes
from mpilin.linalg.storage.genotypes import MISSING_CODE, count_words, make_sample_major
from mpilin.logger import log
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

_DOSAGES = np.array([2.0, 0.0, 1.0, 0.0])  # by 2-bit code: copies of the allele in the .bim's fifth column
_BATCH_BYTES = 1 << 20  # small enough to stay in cache between reading and packing
_EXCHANGE_BYTES = 1 << 22


def _locate_imputed_cells(shard: Shard, is_imputed: np.ndarray, rows: slice) -> ImputedCells | None:
    """Return the imputed cells in this rank's `rows`, or None. `is_imputed` is covariate features x samples."""
    covariate_indices = np.flatnonzero(is_imputed.any(axis=1))
    if not len(covariate_indices):
        return None
    feature_indices = shard.features.count - len(is_imputed) + covariate_indices
    return ImputedCells.from_flags(feature_indices, is_imputed[covariate_indices, rows].T, shard.get_weights())


class GenotypeSet:
    """One or more PLINK filesets that form a data set. The constructor reads their text files, and is collective.

    `sources` maps an index into `paths` to each fileset that this rank has opened. Rank 0 must have index 0.
    """

    def __init__(
        self, comm: Communicator, paths: Sequence[str], sources: dict[int, Source], read_options: ReadOptions
    ) -> None:
        self._comm = comm
        self._paths = paths
        self._read_options = read_options
        check_options(paths[0], read_options)
        self._gather_variants(sources)
        with comm.synchronize_errors(), read_options.change_detector.check_on_error():
            first_source = sources.get(0)
            count_and_cohort = (
                (len(first_source.sample_ids), read_cohort(first_source, read_options))
                if comm.rank == 0 and isinstance(first_source, PlinkFileset)
                else None
            )
        self._fam_sample_count, self._cohort = comm.broadcast_object(count_and_cohort)
        self._sample_selector = SampleSelector(self._cohort.sample_indices, self._fam_sample_count)
        self._match = self._match_variants(read_options.reference_features) if read_options.reference_features else None

    def _gather_variants(self, sources: dict[int, Source]) -> None:
        comm = self._comm
        local_files = {}
        with comm.synchronize_errors():
            for file_index, source in sources.items():
                if not isinstance(source, PlinkFileset):
                    raise InputError(
                        f"{self._paths[0]} and {self._paths[file_index]} cannot form one data set: "
                        "one is not a .bed file"
                    )
                sample_digest = sha256(repr(source.sample_ids).encode()).digest()
                columns = (
                    source.variant_names,
                    source.counted_alleles,
                    source.other_alleles,
                    source.chromosomes,
                    source.positions,
                )
                local_files[file_index] = sample_digest, source.fam_path, *columns, source.has_id
        files = {
            file_index: file for rank_files in comm.allgather(local_files) for file_index, file in rank_files.items()
        }
        digests, fam_paths, *columns_by_file = zip(
            *(files[file_index] for file_index in range(len(self._paths))), strict=True
        )
        for digest, fam_path in zip(digests, fam_paths, strict=True):
            if digest != digests[0]:
                raise InputError(
                    f"{fam_paths[0]} and {fam_path} must list the same samples in the same order, because multiple "
                    "filesets are read as chromosomes of one cohort. Align them with plink2 --keep and --indiv-sort"
                )
        self._file_bounds = np.cumsum([0, *map(len, columns_by_file[0])])
        self._variant_names, self._counted_alleles, self._other_alleles, chromosomes, positions, self._has_id = (
            list(chain.from_iterable(column)) for column in columns_by_file
        )
        self._loci = build_loci(chromosomes, positions)

    def _match_variants(self, reference_features: Features) -> VariantMatch:
        assert reference_features.names and reference_features.variants
        variants = reference_features.variants
        model = list(
            map(Variant, reference_features.names, variants.counted, variants.other, variants.loci or repeat(""))
        )
        cohort = list(map(Variant, self._variant_names, self._counted_alleles, self._other_alleles, self._loci))
        match = match_variants(model, cohort)
        log_variant_match(match)
        if (match.cohort_indices < 0).all():
            raise InputError(
                f"{self._paths[0]} has none of the model's variants, such as {' '.join(model[0][:3])}; "
                f"its variants include {' '.join(cohort[0][:3])}"
            )
        return match

    @property
    def absent_features(self) -> np.ndarray:
        """A mask of the model's features that the cohort lacks."""
        assert self._match
        return np.append(self._match.cohort_indices < 0, np.zeros(len(self._cohort.covariates), bool))

    @property
    def statistics(self) -> DataStatistics:
        """The dimensions and label statistics of the data set, available before the genotypes are read."""
        cohort = self._cohort
        row_count = len(cohort.sample_indices)
        feature_count = len(self._variant_names) + len(cohort.covariates)
        statistics = DataStatistics(
            row_count, feature_count, row_count * feature_count, True, 0.25, True, is_packed=True
        )
        return statistics.with_labels(cohort.role_vectors.get("y"))._replace(
            target_count=sum(map(is_target, cohort.role_vectors))
        )

    def _iterate_batches(self, variant_indices: np.ndarray) -> Iterator[tuple[str, slice, np.ndarray]]:
        """Yield a path, a slice of the ascending `variant_indices`, and those variants' indices within that file."""
        bounds = np.searchsorted(variant_indices, self._file_bounds).tolist()
        batch_size = max(1, 4 * _BATCH_BYTES // self._fam_sample_count)
        for file_index, path in enumerate(self._paths):
            for start in range(bounds[file_index], bounds[file_index + 1], batch_size):
                batch_slice = slice(start, min(start + batch_size, bounds[file_index + 1]))
                yield path, batch_slice, variant_indices[batch_slice] - self._file_bounds[file_index]

    def _read_words(self, variant_indices: np.ndarray) -> np.ndarray:
        """Return the 2-bit packed genotypes of the selected samples, as variants x uint64 words. Collective."""
        words = np.empty((len(variant_indices), count_words(len(self._cohort.sample_indices))), np.uint64)
        batches = list(self._iterate_batches(variant_indices))

        def read_batches(start: int, stop: int) -> None:
            for batch_number, (path, batch_slice, indices_in_file) in enumerate(batches[start:stop], 1):
                self._sample_selector.copy_codes(
                    read_genotypes(path, self._fam_sample_count, indices_in_file), words[batch_slice]
                )
                if start == 0:
                    progress.report_progress(batch_number / stop)

        with self._comm.synchronize_errors(), self._read_options.change_detector.check_on_error():
            threads.map_even_ranges(len(batches), read_batches, cost=_BATCH_BYTES)
        return words

    def _build_shard(self, block: object, features: Features, rows: slice) -> Shard:
        vectors = {key: values[rows] for key, values in self._cohort.role_vectors.items()}
        return Shard(block, features).with_row_vectors(vectors)  # type: ignore[arg-type]

    def _read_column_shard(self) -> Shard:
        comm = self._comm
        cohort = self._cohort
        variant_count = len(self._variant_names)
        sample_count = len(self._cohort.sample_indices)
        start, stop = threads.compute_even_bounds(variant_count, comm.size)[comm.rank : comm.rank + 2]
        words = self._read_words(np.arange(start, stop))
        source_indices = np.arange(stop - start)
        weight = cohort.role_vectors.get("weight", np.ones(sample_count))
        dosages = np.tile(_DOSAGES, (len(source_indices), 1))
        genotype_counts = count_codes(words, source_indices, np.ones(sample_count, bool))
        code_weights = genotype_counts
        if "weight" in cohort.role_vectors:
            code_weights = sum_code_weights(
                make_sample_major(words, source_indices, dosages, np.zeros((0, sample_count))), weight
            )
        observed_weights = np.delete(code_weights, MISSING_CODE, axis=1).sum(axis=1)
        dosages[:, MISSING_CODE] = code_weights @ _DOSAGES / np.where(observed_weights, observed_weights, 1)
        if missing_count := int(comm.allreduce_sum(genotype_counts[:, MISSING_CODE].sum())):
            log.info(
                f"{missing_count:,} calls ({missing_count / sample_count / variant_count:.2%}) are missing, "
                "and are imputed with their variant's mean"
            )
        is_imputed = np.isnan(cohort.covariates)
        covariate_means = compute_observed_means(cohort.covariates, weight)
        local_covariates = np.where(is_imputed, covariate_means[:, None], cohort.covariates)
        local_covariates = local_covariates[: None if comm.rank == comm.size - 1 else 0]

        variants = Variants(
            counted=self._counted_alleles,
            other=self._other_alleles,
            means=np.append(comm.allgatherv(np.ascontiguousarray(dosages[:, MISSING_CODE])), covariate_means),
            covariates=cohort.encoding.levels,
            case_control=cohort.case_control_keys,
            labels_from_fam=self._read_options.options.labels is None,
            loci=self._loci,
            has_id=np.array(self._has_id),
            covariate_schema=cohort.encoding.schema,
            signed_columns=cohort.signed_columns,
        )
        features = Features(
            len(variants.means), self._variant_names + cohort.encoding.list_feature_names(), variants=variants
        )
        rows = slice(*threads.compute_even_bounds(sample_count, comm.size)[comm.rank : comm.rank + 2])
        shard = self._build_shard(make_sample_major(words, source_indices, dosages, local_covariates), features, rows)
        shard.first_column = start
        shard.imputed_cells = _locate_imputed_cells(shard, is_imputed, rows)
        if len(covariate_means) and not self._read_options.needs_baseline:
            shard.penalty_factor = (np.arange(features.count) < variant_count).astype(np.float64)
        return shard

    def _read_local_sample_words(self, variant_indices: np.ndarray, word_bounds: list[int]) -> np.ndarray:
        """Return this rank's range of `word_bounds` for all `variant_indices`, exchanged in batches. Collective."""
        comm = self._comm
        words = np.empty((len(variant_indices), word_bounds[comm.rank + 1] - word_bounds[comm.rank]), np.uint64)
        batch_size = comm.size * max(1, _EXCHANGE_BYTES // (8 * word_bounds[-1]))
        for start in range(0, len(variant_indices), batch_size):
            local_words = self._read_words(
                np.array_split(variant_indices[start : start + batch_size], comm.size)[comm.rank]
            )
            received_chunks = comm.alltoall(
                [chunk.ravel() for chunk in np.split(local_words, word_bounds[1:-1], axis=1)]
            )
            words[start : start + batch_size].ravel()[:] = np.concatenate(received_chunks)
        return words

    def _read_row_shard(self, reference_features: Features, match: VariantMatch) -> Shard:
        assert reference_features.variants
        comm = self._comm
        cohort = self._cohort
        means = reference_features.variants.means
        step_bounds = threads.compute_even_bounds(-(-len(cohort.sample_indices) // CODES_PER_STEP), comm.size)
        rows = slice(CODES_PER_STEP * step_bounds[comm.rank], CODES_PER_STEP * step_bounds[comm.rank + 1])
        matched_indices = np.unique(match.cohort_indices[match.cohort_indices >= 0])
        variant_count = len(match.cohort_indices)
        words = self._read_local_sample_words(
            matched_indices, [step_index * CODES_PER_STEP // CODES_PER_WORD for step_index in step_bounds]
        )
        dosages = np.where(match.is_swapped[:, None], 2 - _DOSAGES, _DOSAGES)
        dosages[:, MISSING_CODE] = means[:variant_count]
        dosages[match.cohort_indices < 0] = means[:variant_count][match.cohort_indices < 0, None]
        is_imputed = np.isnan(cohort.covariates)
        if incomplete_count := np.count_nonzero(is_imputed.any(axis=0)):
            log.warning(
                f"{incomplete_count:,} samples have a missing covariate or an unseen level; "
                "the training mean is imputed"
            )
        local_covariates = np.where(is_imputed, means[variant_count:, None], cohort.covariates)[:, rows]
        source_indices = np.searchsorted(matched_indices, match.cohort_indices)
        genotype_counts = comm.allreduce_sum_inplace(
            count_codes(words, source_indices, np.ones(local_covariates.shape[1], bool))
        )
        genotype_counts[match.cohort_indices < 0] = 0
        missing_count = int(genotype_counts[:, MISSING_CODE].sum())
        genotype_counts[:, MISSING_CODE] = 0
        log_call_diagnostics(
            reference_features,
            match,
            missing_count,
            genotype_counts.sum(axis=1),
            (genotype_counts * dosages).sum(axis=1),
        )
        shard = self._build_shard(
            make_sample_major(words, source_indices, dosages, local_covariates), reference_features, rows
        )
        if not self._read_options.keeps_all_rows:  # validation data
            shard.imputed_cells = _locate_imputed_cells(shard, is_imputed, rows)
        return shard

    def read(self, visibility: VisibilityChecker) -> Shard:
        """Read the genotypes: a column shard for training, or a row shard with a model's features. Collective."""
        comm = self._comm
        read_options = self._read_options
        for file_index in visibility.find_inaccessible_files(range(len(self._paths))):
            raise InputError(f"not every rank can see {self._paths[file_index]}, and each must read its own variants")
        shard = (
            self._read_row_shard(read_options.reference_features, self._match)
            if read_options.reference_features and self._match
            else self._read_column_shard()
        )
        if not read_options.reference_features:
            warn_of_near_duplicate_roles(comm, shard)
        # For a fit, `read_cohort` has already excluded the samples with missing values.
        finalizer = finalize_shard if read_options.keeps_all_rows else add_targets_and_attributes
        return finalizer(
            comm, shard.assign_row_numbers(comm), read_options, str(read_options.options.labels or self._paths[0])
        )
