"""Local and remote files, and the expansion of paths, globs and directories."""

import glob
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from lmppl.data.sources.remote_file import RemoteFile, describe_remote_error
from lmppl.errors import (
    InputError,
    LmpplError,
    create_missing_package_error,
    redact_credentials,
    summarize_error,
)
from lmppl.utils.file_io import BLOCK_BYTES, expand_path, split_chained_url, suggest_file
from lmppl.utils.output_paths import FILTER_MANIFEST_PATH, LOCK_FILENAME, OUTPUT_ENTRIES, URL_SCHEME

_URL = re.compile(f"{URL_SCHEME}://")
HTTP_PREFIXES = ("http://", "https://")
_LITERAL_TEXT_HINT = "Literal text goes after --text, or in Python into a list."
_VERSION_KEYS = ("ETag", "etag", "blob_id", "md5Hash", "LastModified", "Last-Modified", "mtime")
_PACKAGE_BY_SCHEME = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


@dataclass(frozen=True)
class DataFile:
    location: str | None  # an absolute path or a URL; None for stdin
    name: str  # for results and messages, with no password
    relative_path: str  # relative to the requested directory
    size: int | None  # None for a pipe, and for a URL whose server reports no size
    version: str | None = None  # the server's content identifier, such as an ETag

    @property
    def is_local(self) -> bool:
        return self.location is None or not is_url(self.location)

    @property
    def is_rereadable(self) -> bool:
        return self.size is not None or not self.is_local

    @property
    def has_random_access(self) -> bool:
        """Return False for a web server, which may not support ranges, and for a member of an archive."""
        location = self.location or ""
        return not (location.startswith(HTTP_PREFIXES) or split_chained_url(location)[1])

    def open(self) -> BinaryIO:
        if self.location and not self.is_local:
            with open_filesystem(self.location) as (filesystem, path):
                return io.BufferedReader(RemoteFile(filesystem, path, self.name, self.size), BLOCK_BYTES)
        try:
            return open(self.location or sys.stdin.fileno(), "rb", closefd=bool(self.location))
        except OSError as error:
            raise InputError(f"Can't read {self.name}: {error.strerror}.") from None


STDIN = DataFile(None, "stdin", "stdin", None)


def is_url(name: object) -> bool:
    return isinstance(name, str) and bool(_URL.match(name))


@contextmanager
def open_filesystem(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the fsspec file system and path of `url`, and translate their errors to `InputError`."""
    import fsspec

    try:
        filesystem, path = fsspec.url_to_fs(url)
        filesystem.invalidate_cache()  # a cached listing would hide that a file has changed
        yield filesystem, path
    except LmpplError:
        raise
    except ImportError as error:
        if package := _PACKAGE_BY_SCHEME.get(url.partition(":")[0]):
            raise create_missing_package_error(f"Reaching {url}", package) from None
        raise InputError(f"Can't reach {url}: {summarize_error(error)}.") from None
    except Exception as error:  # the file systems share no base exception
        cause = describe_remote_error(error)
        raise InputError(f"Can't reach {url} ({cause}). Check the address and your credentials.") from None


def list_files(name: str) -> tuple[list[DataFile], bool]:
    """Return the files of a path, glob or directory, and whether it is a directory.

    The only hidden files that are listed are the manifests of `lmppl filter` in subdirectories.
    """
    files, is_directory = _list_remote(name) if is_url(name) else _list_local(name)
    if not files:
        raise InputError(
            f"The directory {name} contains no files." if is_directory else _format_no_match_message(name)
        )
    return sorted(files, key=lambda file: file.relative_path.split("/")), is_directory


def _list_local(name: str) -> tuple[list[DataFile], bool]:
    path = Path(os.path.expanduser(name))
    if not name or "\n" in name or "\0" in name or any(len(os.fsencode(part)) > 255 for part in path.parts):
        raise InputError(f"{name[:40]!r} is not a file name. {_LITERAL_TEXT_HINT}")
    if path.is_dir():
        root, paths = path, list(_walk_directory(path, ()))
    elif path.exists():
        root, paths = path.parent, [path]
    else:
        root = Path(_get_glob_root(path.as_posix()))
        paths = [Path(match) for match in glob.glob(str(path), recursive=True) if os.path.isfile(match)]
    files = [
        DataFile(
            str(p.absolute()),
            str(p),
            p.relative_to(root).as_posix(),
            p.stat().st_size if p.is_file() else None,
        )
        for p in paths
    ]
    return files, path.is_dir()


def _walk_directory(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yield files recursively. Follow symlinks except cycles, and skip stored results."""
    if (resolved := directory.resolve()) in ancestors:
        return
    if ancestors and (directory / FILTER_MANIFEST_PATH).is_file():
        yield directory / FILTER_MANIFEST_PATH
    is_output = (directory / LOCK_FILENAME).is_file()
    for path in directory.iterdir():
        if path.name.startswith(".") or (is_output and path.name in OUTPUT_ENTRIES):
            continue
        if path.is_dir():
            yield from _walk_directory(path, (*ancestors, resolved))
        elif path.is_file():
            yield path


def _list_remote(url: str) -> tuple[list[DataFile], bool]:
    inner_url, container = split_chained_url(url)
    with open_filesystem(url) as (filesystem, path):
        # HTTP has no directory listing, and a query string is not a glob.
        is_http = "http" in filesystem.protocol
        is_glob = not is_http and glob.has_magic(path)
        if not is_glob and (is_http or not filesystem.isdir(path)):
            file_name = redact_credentials(inner_url).rpartition("/")[2]
            return [_create_remote_file(url, file_name, filesystem.info(path))], False
        root = _get_glob_root(path) if is_glob else _add_trailing_slash(path)
        listing = filesystem.glob(path, detail=True) if is_glob else filesystem.find(path, detail=True)
    base = _get_glob_root(inner_url) if is_glob else _add_trailing_slash(inner_url)
    file_infos = {
        full_path.removeprefix(root): info for full_path, info in listing.items() if info["type"] == "file"
    }
    visible = (
        name
        for name in file_infos
        if not re.search(r"(^|/)\.", name.removesuffix(f"/{FILTER_MANIFEST_PATH}"))
    )
    return [
        _create_remote_file(base + name + container, name, file_infos[name]) for name in visible
    ], not is_glob


def fetch_remote_version(file: DataFile) -> str | None:
    """Return the current value of `file.version`, from its server."""
    with open_filesystem(file.location or "") as (filesystem, path):
        return _create_remote_file(file.name, file.relative_path, filesystem.info(path)).version


def _create_remote_file(url: str, relative: str, info: dict[str, Any]) -> DataFile:
    # An archive member's time does not identify its content: reproducible archives give every member the same one.
    keys = ("CRC",) if split_chained_url(url)[1] else _VERSION_KEYS
    version = next((f"{info.get('size')} {info[key]}" for key in keys if info.get(key)), None)
    return DataFile(url, redact_credentials(url), relative, info.get("size"), version)


def _add_trailing_slash(path: str) -> str:
    """End `path` with one slash, unless it is the root of an archive, which is empty or `zip://`."""
    return path if not path or path.endswith("://") else path.rstrip("/") + "/"


def _get_glob_root(pattern: str) -> str:
    """Return the directories before the first wildcard, with a trailing slash."""
    prefix = re.split(r"[*?[]", pattern, maxsplit=1)[0]
    return prefix[: prefix.rfind("/") + 1]


def expand_checkpoint_glob(name: str, root: Path = Path()) -> list[str] | None:
    """Return the matches of `name` relative to `root` in natural order, or None if it is not a glob."""
    pattern = os.path.expanduser(name)
    if not glob.has_magic(name) or is_url(name) or os.path.exists(root / pattern):
        return None
    return sorted(glob.glob(pattern, root_dir=root), key=_get_natural_sort_key)


def _get_natural_sort_key(name: str) -> list[Any]:
    """Return a key that sorts checkpoint-500 before checkpoint-1000."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _format_no_match_message(name: str) -> str:
    hint = "" if is_url(name) else suggest_file(expand_path(name))
    if not hint and re.fullmatch(r"[\w-]+", name):
        hint = f" A Hub dataset is named with its owner, as in Salesforce/wikitext. {_LITERAL_TEXT_HINT}"
    return f"No file matches {redact_credentials(name)[:200]!r}.{hint or f' Check the path. {_LITERAL_TEXT_HINT}'}"
