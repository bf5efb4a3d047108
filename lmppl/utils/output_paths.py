"""The layout of an output directory, and overwrite protection.

An input is never replaced. Another file is replaced only if lmppl wrote it, or with `--overwrite`.
"""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from lmppl.errors import InputError
from lmppl.utils.file_io import expand_path

PathName = str | os.PathLike[str]
URL_SCHEME = r"(?:\w+::)*[a-z][a-z0-9+]+"  # with fsspec's chaining, as in simplecache::s3

SUMMARY_FILENAME = "results.json"
LOCK_FILENAME = ".lock"
EARLIER_DIRECTORY = "earlier"
ROW_DIRECTORIES = ("documents", "words", "tokens")
SKIPPED_DIRECTORY = "skipped"
LOG_PROBS_DIRECTORY = "log_probs"
DETAILS_DIRECTORY = "details"
SHARDS_DIRECTORY = "shards"
JOURNALS_DIRECTORY = "work"
RESULT_DIRECTORIES = (*ROW_DIRECTORIES, SKIPPED_DIRECTORY, LOG_PROBS_DIRECTORY, DETAILS_DIRECTORY)
# The visible entries of an output directory, which are never read as data.
OUTPUT_ENTRIES = (
    SUMMARY_FILENAME,
    *RESULT_DIRECTORIES,
    EARLIER_DIRECTORY,
    SHARDS_DIRECTORY,
    JOURNALS_DIRECTORY,
)
FILTER_METADATA_DIRECTORY = ".lmppl"  # in the output of `lmppl filter`
FILTER_MANIFEST_PATH = f"{FILTER_METADATA_DIRECTORY}/outputs.json"


def to_local_path(name: PathName) -> Path:
    """Reject a URL, which `Path` would treat as a directory named `s3:`. One slash matches: `Path` collapses `//`."""
    if scheme := re.match(f"({URL_SCHEME}):/", os.fspath(name)):
        raise InputError(
            f"Only `lmppl filter` writes to {scheme[1]}://. Name a local path, and copy it there."
        )
    return expand_path(name)


def check_output(
    path: Path, inputs: Iterable[PathName], is_lmppl_output: Callable[[Path], bool], overwrite: bool
) -> None:
    """Raise unless `path` may be written. `is_lmppl_output` recognizes a previous output of the same type."""
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"Can't write {path}: it is a directory or a device. Name a file.")
    if any(os.path.exists(name) and path.samefile(name) for name in inputs):
        raise create_input_overwrite_error(path)
    if not (overwrite or is_lmppl_output(path)):
        raise create_file_exists_error(path)


def create_input_overwrite_error(name: PathName) -> InputError:
    return InputError(f"{name} is an input of this run, and is never replaced. Choose another output.")


def create_file_exists_error(name: PathName) -> InputError:
    return InputError(
        f"{name} exists, and is not an lmppl output of this type. Choose another name, or add --overwrite."
    )
