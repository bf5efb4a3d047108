"""The `.lmppl` model format: a zip archive of NumPy arrays and one JSON header, without pickle."""

import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lmppl.data.formats.token_ids import read_npy_header
from lmppl.errors import InputError, summarize_error
from lmppl.utils.file_io import replace_atomically

FORMAT_VERSION = 1
HEADER_FILENAME = "lmppl.json"
MAX_COMPRESSION_RATIO = 1032  # the upper bound of DEFLATE


def write_archive(
    path: Path, family: str, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    with replace_atomically(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        text = json.dumps({"format_version": FORMAT_VERSION, "family": family, **header})
        # `ZipInfo` has a fixed timestamp, so equal models have equal hashes.
        archive.writestr(zipfile.ZipInfo(HEADER_FILENAME), text)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def is_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def read_header(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read(HEADER_FILENAME))
        if header["format_version"] <= FORMAT_VERSION and header["family"]:
            return header
    except Exception as error:  # a corrupt zip file raises many exception types
        raise create_corrupt_archive_error(path, error) from None
    raise InputError(f"{path} was saved by a later version of lmppl. Upgrade to read it.")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = (member for member in archive.infolist() if member.filename != HEADER_FILENAME)
            return {m.filename.removesuffix(".npy"): _read_array(archive, m, path) for m in members}
    except MemoryError:
        raise
    except Exception as error:
        raise create_corrupt_archive_error(path, error) from None


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> np.ndarray:
    with archive.open(member) as stream:
        shape, _, dtype = read_npy_header(stream)
        size = stream.tell() + math.prod(shape) * dtype.itemsize
    if size != member.file_size or size > MAX_COMPRESSION_RATIO * path.stat().st_size:
        raise ValueError(
            f"{member.filename} has {member.file_size:,} bytes, inconsistent with its shape {shape}"
        )
    with archive.open(member) as stream:
        return np.lib.format.read_array(stream, allow_pickle=False)


def create_corrupt_archive_error(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is corrupt, or not a model from `lmppl train` ({summarize_error(error)}). "
        "For a neural checkpoint, pass its directory."
    )
