"""Sequential reading of a data set in bounded batches, for `convert`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mpilin.data.shard import Shard, take_rows
from mpilin.errors import InputError
from mpilin.io.formats.detect import open_source
from mpilin.io.reading.concatenation import align_features, check_compatible
from mpilin.io.reading.label_file import LabelFile, attach_labels
from mpilin.io.reading.scan import get_input_type, make_source_options, open_subsequent_source, reject_unused_options
from mpilin.io.source import ReadOptions, Source
from mpilin.io.tables.codebook import Codebook
from mpilin.linalg.storage.blocks import get_major_size


def stream_dataset(paths: Sequence[str], read_options: ReadOptions, free_bytes: float = math.inf) -> Iterator[Shard]:
    """Yield all rows of `paths` in bounded batches, on one rank.

    A table's categories stay as codes, and the last batch has the complete levels. Missing values and exposures are
    preserved. Raises `InputError` before the first batch if the declared shapes alone need more than `free_bytes`.
    """
    read_options = replace(read_options, keeps_missing=True)
    source_options = make_source_options(read_options)
    with source_options.change_detector.check_on_error():
        if read_options.options.labels:
            source_options.change_detector.add_path(read_options.options.labels)
        first_source = open_source(paths[0], source_options)
        subsequent_options = replace(
            source_options, reference_features=source_options.reference_features or first_source.columns
        )
        sources = [
            first_source,
            *(
                open_subsequent_source(path, subsequent_options, paths[0], first_source.columns is not None)
                for path in paths[1:]
            ),
        ]
        reject_unused_options(
            paths[0], [get_input_type(source) for source in sources], read_options, first_source.columns
        )
        if (required_bytes := sum(source.declared_bytes for source in sources)) > free_bytes:
            raise InputError(
                f"no space left for {paths[0]}: the data takes at least {required_bytes:,} bytes, "
                f"and the disk has {free_bytes:,} free"
            )
        yield from _iterate_shards(
            paths, sources, replace(read_options, change_detector=source_options.change_detector)
        )
    source_options.change_detector.check_unchanged()


def _iterate_shards(paths: Sequence[str], sources: list[Source], read_options: ReadOptions) -> Iterator[Shard]:
    label_file = LabelFile(read_options) if read_options.options.labels else None
    first_shard = None
    codebook = None
    row_count = 0
    for path, source in zip(paths, sources, strict=True):
        for shard, _ in source.iterate_batches(0, source.size):
            if first_shard is None:
                first_shard = take_rows(shard, np.arange(0))
                codebook = Codebook(shard.features) if shard.features.schema else None
            check_compatible(paths[0], first_shard, path, shard)
            if codebook:
                shard.X = codebook.remap_batch(shard)
                shard.features = codebook.build_features()
            elif shard.X.is_dense or first_shard.features.names:
                shard.X = align_features(shard, path, first_shard.features)
                shard.features = first_shard.features
            shard.first_row, row_count = row_count, row_count + get_major_size(shard.X)
            if label_file:
                if shard.first_row == 0:
                    label_file.choose_join_key(shard.ids)
                attach_labels(
                    shard,
                    label_file.lookup_labels(shard.ids, shard.first_row, shard.local_row_count),
                    label_file.label_order,
                    read_options,
                )
            yield shard
    if label_file:
        label_file.check_row_count(row_count)
    if not row_count:
        raise InputError(f"{', '.join(paths)}: there are no rows")
