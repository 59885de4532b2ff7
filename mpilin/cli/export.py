"""Export a model as ONNX or as a PLINK score file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mpilin import exit_status
from mpilin.cli import command
from mpilin.cli.predictor_options import PredictorOptions, select_predictor
from mpilin.errors import InputError
from mpilin.export.score_file import to_score_file
from mpilin.files import check_outputs, replace_atomically
from mpilin.logger import log
from mpilin.model.file import load_model
from mpilin.model.model import Model
from mpilin.options.declare import CommandParser, OptionGroup, define_option
from mpilin.parallel.communicator import Communicator

_EXAMPLES = """\
  mpilin export data.model.h5 -o model.onnx
  mpilin export data.model.h5 -o sparser.onnx --step 12 --threshold 0.2
  mpilin export height.model.h5 -o height.score"""


@dataclass(kw_only=True)
class ExportOutputOptions(OptionGroup):
    """Output and verbosity options of `export`."""

    help_title = "output"

    output: str | None = define_option(
        None, "the file to write, as .onnx, or as .score for PLINK", "FILE", flags=("-o", "--output")
    )
    quiet: bool = define_option(False, "print nothing but errors")


@dataclass(kw_only=True)
class ExportOptions(ExportOutputOptions, PredictorOptions):
    """All options of `export`."""


def _encode_onnx(model: Model, options: ExportOptions) -> bytes:
    if find_spec("onnx") is None:
        raise InputError("writing ONNX needs the onnx library: pip install 'mpilin[onnx]'")
    from mpilin.export.onnx_model import to_onnx

    return to_onnx(model, options.threshold)


def _encode_score_file(model: Model, options: ExportOptions) -> bytes:
    if options.threshold is not None:
        raise InputError("--threshold does not apply to a score file, which contains only weights")
    return to_score_file(model)


_ENCODERS_BY_SUFFIX = {".onnx": _encode_onnx, ".score": _encode_score_file}


def main(comm: Communicator, arguments: Sequence[str]) -> int:
    """Run `mpilin export` with `arguments` and return the exit status. Collective."""
    parser = CommandParser(
        "export", "MODEL -o FILE [options]", __doc__, _EXAMPLES, [ExportOutputOptions, PredictorOptions]
    )
    parser.add_argument("model", metavar="MODEL", help="a model or a checkpoint")
    user_options = parser.parse_arguments(arguments)
    model_path = user_options.pop("model")
    options = ExportOptions(**user_options)
    if options.quiet:
        log.setLevel(logging.ERROR)
    output_path = options.output or ""
    if (encode := _ENCODERS_BY_SUFFIX.get(Path(output_path).suffix.lower())) is None:
        raise InputError(
            f"export needs -o with a name that ends in {' or '.join(_ENCODERS_BY_SUFFIX)}; "
            "for a table of coefficients, use report -o FILE.csv"
        )
    with command.on_rank_0(comm, output_name=output_path) as is_root:
        if is_root:
            check_outputs([output_path], [model_path])
            content = encode(select_predictor(load_model(model_path), options), options)
            with replace_atomically(output_path) as temporary_path:
                temporary_path.write_bytes(content)
            log.info(f"wrote {output_path}")
    return exit_status.SUCCESS
