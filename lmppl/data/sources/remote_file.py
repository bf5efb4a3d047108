"""Read a file of an fsspec file system. Connection errors are retried, and none is reported as corrupt data."""

import io
import time
from typing import Any

from lmppl.errors import InputError, LmpplError, summarize_error
from lmppl.utils import retries
from lmppl.utils.interrupts import iter_error_chain


class RemoteFile(io.RawIOBase):
    """An HTTP file is streamed until the first seek, because not every server supports range requests."""

    def __init__(self, filesystem: Any, path: str, name: str, size: int | None) -> None:
        # This reference keeps an archive open: its file system closes it when garbage-collected.
        self._filesystem = filesystem
        self._path, self._name, self._size = path, name, size
        self._is_http = "http" in filesystem.protocol
        self._is_streamed = self._is_http
        self._source: Any = None
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._size is None:
            raise self._create_no_ranges_error()
        offset += {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._size or 0}[whence]
        if offset != self._offset and self._is_streamed:
            self._close_source()
            self._is_streamed = False
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        data = self._read_with_retries(len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def close(self) -> None:
        self._close_source()
        super().close()

    def _read_with_retries(self, size: int) -> bytes:
        delays = iter(retries.RETRY_SECONDS)
        while True:
            try:
                return self._read_source(size)
            except (LmpplError, MemoryError):
                raise
            except Exception as error:  # the file systems share no base exception
                if isinstance(error, ValueError) and self._is_http and not self._is_streamed:
                    raise self._create_no_ranges_error() from None
                if not is_transient_error(error) or (delay_seconds := next(delays, None)) is None:
                    raise InputError(
                        f"Can't read {self._name} at byte {self._offset:,} ({describe_remote_error(error)}). "
                        "Check the source and the connection; with -o, a new run resumes."
                    ) from None
            time.sleep(delay_seconds)

    def _read_source(self, size: int) -> bytes:
        if self._source is None:
            self._source = self._open_source()
        if not self._is_streamed and self._source.tell() != self._offset:
            self._source.seek(self._offset)
        return self._source.read(size)

    def _open_source(self) -> Any:
        if not self._is_http:
            return self._filesystem.open(self._path, "rb")
        from lmppl.data.sources.http_stream import TIMEOUT, HttpStream  # aiohttp is slow to import

        if self._is_streamed:
            return HttpStream(self._filesystem, self._path, self._name, self._size)
        return self._filesystem.open(self._path, "rb", size=self._size, timeout=TIMEOUT)

    def _close_source(self) -> None:
        if self._source is not None:
            self._source.close()
            self._source = None

    def _create_no_ranges_error(self) -> InputError:
        return InputError(
            f"The server of {self._name} does not support range requests, which this file format needs. "
            "Download the file first."
        )


def describe_remote_error(error: BaseException) -> str:
    """Return the cause of `error`. fsspec reports any failed HTTP lookup as a FileNotFoundError with a cause."""
    status = next(filter(None, (getattr(cause, "status", None) for cause in iter_error_chain(error))), None)
    if status:
        return "not found" if status == 404 else f"HTTP status {status}"
    if not isinstance(error, FileNotFoundError):
        return summarize_error(error)
    return (
        summarize_error(error.__cause__)
        if error.__cause__ and is_transient_error(error.__cause__)
        else "not found"
    )


def is_transient_error(error: BaseException) -> bool:
    import aiohttp

    connection_errors = (
        ConnectionError,
        TimeoutError,
        aiohttp.ClientConnectionError,
        aiohttp.ClientPayloadError,
    )
    return any(
        isinstance(cause, connection_errors)
        or getattr(cause, "status", None) in retries.RETRYABLE_STATUS_CODES
        for cause in iter_error_chain(error)
    )
