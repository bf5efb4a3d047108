"""Sidecar files: the index, metadata and loss mask that a pre-training stack writes next to its token ids."""

import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeGuard

from lmppl.data.sources.filesystem import HTTP_PREFIXES, DataFile, list_files, open_filesystem
from lmppl.data.sources.remote_file import is_transient_error
from lmppl.errors import InputError
from lmppl.utils.file_io import COMPRESSIONS, get_extension, split_chained_url
from lmppl.utils.host import map_in_threads

TokenLayout = Literal["megatron", "datatrove", "olmo"]
TOKEN_EXTENSIONS = (".bin", ".ds", ".npy")

_COMPRESSION = f"(?:{'|'.join(map(re.escape, COMPRESSIONS))})?"
# For each layout: the pattern of a data file's name, and the replacement that gives each sidecar's name.
_LAYOUTS: dict[TokenLayout, tuple[str, dict[str, str]]] = {
    "megatron": (r"\.bin", {"index": ".idx"}),
    "datatrove": (r"\.ds", {"index": ".ds.index", "metadata": ".ds.metadata", "mask": ".ds.loss"}),
    "olmo": (r"token_ids_(part_\d+\.npy)", {"mask": r"labels_mask_\1"}),
}
_SIDECAR = re.compile(rf"(\.ds\.(index|metadata|loss)|\blabels_mask_part_\d+\.npy){_COMPRESSION}$")
# These names are metadata only in a listing that also has token ids.
_METADATA = re.compile(
    rf"\.idx{_COMPRESSION}$|(^|/)(meta\.pkl|index\.json|dataset_statistics\.(json|txt)|tokenizer/[^/]+)$"
)


@dataclass(frozen=True)
class TokenFile(DataFile):
    """A file of token ids with at least one sidecar."""

    layout: TokenLayout = "megatron"
    index: DataFile | None = None  # the document boundaries
    metadata: DataFile | None = None
    mask: DataFile | None = None  # one byte per id, which is 0 for context


def is_token_file(file: DataFile, file_format: str) -> TypeGuard[TokenFile]:
    """Return True if `file` has sidecars, and `--format` does not select another reader."""
    return isinstance(file, TokenFile) and file_format in ("bin", "npy")


def list_with_sidecars(files: Iterable[DataFile]) -> list[DataFile]:
    """Return every file whose content determines the documents of `files`."""
    return [
        source
        for file in files
        for source in ((file, file.index, file.metadata, file.mask) if type(file) is TokenFile else (file,))
        if source
    ]


def exclude_sidecars(files: Sequence[DataFile]) -> list[DataFile]:
    """Return `files` without the indexes, masks and metadata of token files."""
    token_paths = {file.relative_path for file in files if get_extension(file.name) in TOKEN_EXTENSIONS}

    def is_metadata(path: str) -> bool:
        is_dolma_metadata = path.endswith(".csv.gz") and f"{path.removesuffix('.csv.gz')}.npy" in token_paths
        return bool(token_paths and (is_dolma_metadata or _METADATA.search(path)))

    return [
        file for file in files if not (_SIDECAR.search(file.relative_path) or is_metadata(file.relative_path))
    ]


def resolve_megatron_prefix(name: str) -> str:
    """Return `name`, or its `.bin` file if it is the prefix by which Megatron names a local dataset."""
    path = os.path.expanduser(name)
    return f"{name}.bin" if not os.path.exists(path) and os.path.isfile(f"{path}.idx") else name


def attach_sidecars(files: Sequence[DataFile]) -> list[DataFile]:
    """Return the data files among `files`, each with the sidecars that exist next to it."""
    if not (data_files := exclude_sidecars(files)) or (len(files) == 1 and _is_megatron_index(files[0])):
        raise create_sidecar_error(files[0].name)
    candidates = [file for file in data_files if get_extension(file.name) in TOKEN_EXTENSIONS]
    token_files = dict(zip(candidates, map_in_threads(_find_sidecars, candidates), strict=True))
    return [token_files.get(file, file) for file in data_files] if token_files else data_files


def create_sidecar_error(name: str) -> InputError:
    return InputError(
        f"{name} is an index or a metadata file, not data. Name its file of token ids, or their directory."
    )


def _is_megatron_index(file: DataFile) -> bool:
    prefix, extension = os.path.splitext(file.location or "")
    return extension == ".idx" and os.path.isfile(f"{prefix}.bin")


def _find_sidecars(file: DataFile) -> DataFile:
    if not (file.location and file.is_rereadable):
        return file
    path, suffix = split_chained_url(file.location)
    if path.startswith(HTTP_PREFIXES):
        path, separator, query = path.partition("?")
        suffix = separator + query + suffix
    for layout, (pattern, replacements) in _LAYOUTS.items():
        if match := re.search(f"{pattern}(?P<compression>{_COMPRESSION})$", path):
            sidecars: dict[str, Any] = {}
            for role, replacement in replacements.items():
                sidecar_path = path[: match.start()] + match.expand(replacement)
                extensions = dict.fromkeys(["", match["compression"]])
                locations = (sidecar_path + extension + suffix for extension in extensions)
                sidecars[role] = next(filter(None, (_find_file(name, file) for name in locations)), None)
            if any(sidecars.values()):
                return TokenFile(**vars(file), layout=layout, **sidecars)
    return file


def _find_file(location: str, sibling: DataFile) -> DataFile | None:
    """Return the file at `location`, or None if it does not exist. Any other failure is an error."""
    if sibling.is_local:
        if not os.path.lexists(location):
            return None
        name = os.path.join(os.path.dirname(sibling.name), os.path.basename(location))
        if not os.path.isfile(location):
            raise InputError(f"{name} is a broken link or not a regular file. Restore or remove it.")
        file = DataFile(location, name, os.path.basename(location), os.path.getsize(location))
    else:
        with open_filesystem(location) as (filesystem, path):
            try:
                filesystem.info(path)
            except FileNotFoundError as error:  # fsspec raises this for any failed HTTP request
                if is_transient_error(error):
                    raise
                return None
        (file,), _ = list_files(location)
    directory = posixpath.dirname(sibling.relative_path)
    return replace(file, relative_path=posixpath.join(directory, file.relative_path))
