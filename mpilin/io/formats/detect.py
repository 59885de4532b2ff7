"""Selection of an input's reader from its contents."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from mpilin.errors import InputError
from mpilin.io.formats import FORMATS, FileFormat
from mpilin.io.formats.text import TextFile
from mpilin.io.source import ReadOptions, Source

_MAX_SIGNATURE_BYTES = max(len(signature) for file_format in FORMATS for signature in file_format.signatures)


def _find_candidate_formats(path: Path) -> list[FileFormat]:
    if path.is_dir():
        return [
            file_format
            for file_format in FORMATS
            if any(any(path.glob(pattern)) for pattern in file_format.directory_patterns)
        ]
    with path.open("rb") as stream:
        first_bytes = stream.read(_MAX_SIGNATURE_BYTES)
    return [file_format for file_format in FORMATS if first_bytes.startswith(file_format.signatures)]


def _import_reader(candidate: FileFormat) -> Any:
    module, name = candidate.reader.split(":")
    return getattr(import_module(f"mpilin.io.formats.{module}"), name)


def _try_readers(path: str, read_options: ReadOptions) -> Source:
    open_text = cache(lambda: TextFile(path, read_options.options.encoding))
    for candidate in _find_candidate_formats(Path(path)):
        try:
            reader = _import_reader(candidate)
            if source := reader(open_text() if candidate.is_text else path, read_options):
                return source
        except ModuleNotFoundError as error:
            package = f"mpilin[{candidate.extra}]" if candidate.extra else error.name
            raise InputError(f"reading {path} needs {error.name}: install {package}") from None
    raise InputError(f"{path} is an empty directory")


def open_source(path: str, read_options: ReadOptions) -> Source:
    """Detect the format of the file or directory `path` and return its `Source`, tracking `path` for changes."""
    try:
        read_options.change_detector.add_path(path)
        if not Path(path).exists():
            raise InputError(f"{path} does not exist")
        if not (Path(path).is_file() or Path(path).is_dir()):
            raise InputError(f"{path} is a pipe or a device, but ranks need a seekable file; save it to disk first")
        return _try_readers(path, read_options)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except BadZipFile as error:
        raise InputError(f"cannot read {path}: {error}") from None
