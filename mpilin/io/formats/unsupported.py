"""Rejection of recognised but unsupported formats, with advice on converting each."""

from mpilin.errors import InputError
from mpilin.io.formats.text import ZIP_SIGNATURE, list_zip_members
from mpilin.io.source import ReadOptions

_DESCRIPTION_BY_SIGNATURE = {
    b"MATLAB 5.0": "a MATLAB file older than 7.3; save it with -v7.3",
    b"\x80\x04\x95": "a pickle, which could run any code and is never loaded; save it as Parquet, .npz or HDF5",
    b"\x80\x05\x95": "a pickle, which could run any code and is never loaded; save it as Parquet, .npz or HDF5",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip, bzip2 or xz",
    b"ARROW1": "in Feather format; save it as Parquet",
    b"<stata_dta>": "a Stata file; export it as CSV",
    b"%%MatrixMarket": "in Matrix Market format; store it with scipy.sparse.save_npz",
    b"##fileformat=VCF": "a VCF; convert it with plink2 --vcf FILE --make-bed",
}


def reject_unsupported_format(path: str, read_options: ReadOptions) -> None:
    """Raise `InputError` if `path` has a known unsupported format; otherwise return None so detection continues."""
    if path.endswith((".bim", ".fam")) and not read_options.is_label_file:
        raise InputError(f"{path} is part of a PLINK fileset; give its .bed alone")
    with open(path, "rb") as stream:
        first_bytes = stream.read(max(map(len, _DESCRIPTION_BY_SIGNATURE)))
    for signature, description in _DESCRIPTION_BY_SIGNATURE.items():
        if first_bytes.startswith(signature):
            raise InputError(f"{path} is {description}")
    if first_bytes.startswith(ZIP_SIGNATURE) and (member_count := len(list_zip_members(path))) != 1:
        raise InputError(
            f"{path} is a workbook, or a zip archive of {member_count} files; save it as CSV, or unpack it"
        )
