"""Open files as byte streams, with the compression that their names select. Writes are atomic."""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from lmppl.errors import InputError, LmpplError, suggest_name, summarize_error
from lmppl.utils.decompression import open_decompressor
from lmppl.utils.interrupts import call_on_forced_exit

BLOCK_BYTES = 1 << 16
MAX_RECORD_CHARS = 1 << 26
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
# The highest compression levels are many times slower and save little space.
_COMPRESSION_OPTIONS: dict[str, dict[str, Any]] = {
    "gzip": {"compresslevel": 3, "filename": "", "mtime": 0},
    "xz": {"preset": 1},
}
_CHAINED_URL = re.compile(r"((?:\w+::)*\w+://(?:(?!::).)*)(::.+)")


def split_chained_url(name: str) -> tuple[str, str]:
    """Split `zip://a.txt::b.zip` into `zip://a.txt` and its container, `::b.zip`. Other names have no container."""
    match = _CHAINED_URL.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")


def detect_compression(path: str | Path) -> str | None:
    return COMPRESSIONS.get(_get_inner_path(path).suffix.lower())


def get_extension(path: str | Path) -> str:
    """Return the lowercase extension, ignoring compression: `.csv` for `A.CSV.gz`."""
    path = _get_inner_path(path)
    return Path(path.stem if detect_compression(path) else path).suffix.lower()


def _get_inner_path(path: str | Path) -> Path:
    return Path(split_chained_url(str(path))[0])


def expand_path(name: str | os.PathLike[str]) -> Path:
    """Expand a leading `~` or `~user`. If there is no such user, an existing file may have that name."""
    path = Path(expanded := os.path.expanduser(name))
    if expanded.startswith("~") and not os.path.lexists(prefix := path.parts[0]):
        raise InputError(
            f"Can't expand {os.fspath(name)!r}: {prefix!r} is neither a user's home directory nor a file. "
            "Check the path."
        )
    return path


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "lmppl"


def suggest_file(path: Path) -> str:
    return suggest_name(path.name, (sibling.name for sibling in path.parent.glob("*")))


@contextmanager
def open_bytes(path: str | Path, raw: BinaryIO | None = None) -> Iterator[BinaryIO]:
    """Open a file as a decompressed byte stream, using `raw` if it is already open."""
    try:
        with raw or Path(path).open("rb") as stream:
            if codec := detect_compression(path):
                with open_decompressor(stream, codec) as decompressed:
                    yield decompressed
            else:
                yield stream
    except OSError as error:
        if error.errno == errno.ENOSPC:  # raised by the output file, not by this one
            raise
        raise InputError(f"Can't read {path}: {error.strerror or summarize_error(error)}.") from None


def read_bytes(stream: BinaryIO, size: int, name: str | Path) -> bytes:
    try:
        return stream.read(size)
    except (LmpplError, MemoryError):
        raise
    except Exception as error:  # the decompressors share no base exception
        if isinstance(error, OSError) and error.errno:  # a decompressor's OSError has none
            raise InputError(f"Can't read {name}: {error.strerror}.") from None
        raise InputError(f"{name} is corrupt or truncated: {summarize_error(error).rstrip('.')}.") from None


def create_too_large_error(description: str) -> InputError:
    return InputError(
        f"{description} is longer than {MAX_RECORD_CHARS:,} characters. "
        "Save such a document as a plain text file, which is streamed."
    )


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` on success."""
    temporary = path.with_name(f".{secrets.randbits(32)}.{path.name}")  # a PID is not unique across hosts
    try:
        with call_on_forced_exit(temporary.unlink):
            yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for an atomic write, compressed according to its extension."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replace_atomically(path) as temporary,
        temporary.open("wb") as stream,
        open_compressor(stream, path) as compressor,
    ):
        yield compressor


@contextmanager
def open_compressor(stream: BinaryIO, name: str | Path) -> Iterator[BinaryIO]:
    """Wrap `stream` in the compressor that the extension of `name` selects, if any."""
    if not (codec := detect_compression(name)):
        yield stream
        return
    from fsspec.compression import compr

    with compr[codec](stream, mode="wb", **_COMPRESSION_OPTIONS.get(codec, {})) as compressor:
        compressor.write(b"")  # zstd writes no frame without this, and an empty file is invalid
        yield compressor
