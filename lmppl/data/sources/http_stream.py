"""Read a file over HTTP from start to end, in one request unless the connection drops."""

import zlib
from typing import Any

import aiohttp

from lmppl.errors import InputError
from lmppl.utils.file_io import BLOCK_BYTES, detect_compression

# aiohttp's default limits a whole response to five minutes, but a response is read only as fast as it is scored.
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120)


class HttpStream:
    """After an error, the next `read` reconnects and continues at the same offset.

    It requests a byte range if the server has a validator (ETag or Last-Modified) to show that the file is unchanged.
    Otherwise, or if the server ignores ranges, it reads the file from the start and compares a checksum.
    """

    def __init__(self, filesystem: Any, url: str, name: str, size: int | None) -> None:
        self._filesystem, self._url, self._name, self._size = filesystem, url, name, size
        self._stream: Any = None
        self._offset = self._checksum = 0  # of the bytes returned so far
        self._validator: str | None = None
        self._can_request_range = False

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, or none at the end of the file."""
        try:
            if self._stream is None:
                self._connect()
            data: bytes = self._stream.read(size)
            if not data and self._offset < (self._size or 0):
                raise ConnectionError(f"the response ended after {self._offset:,} of {self._size:,} bytes")
        except BaseException:
            self.close()
            raise
        self._offset, self._checksum = self._offset + len(data), zlib.crc32(data, self._checksum)
        return data

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _connect(self) -> None:
        # Byte ranges refer to the encoded content, so ask for no encoding.
        headers = {**self._filesystem.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if self._can_request_range and self._offset < (self._size or 0):
            headers["Range"] = f"bytes={self._offset}-"
        self._stream = self._filesystem.open(
            self._url,
            "rb",
            block_size=0,
            size=self._size or 1,  # without a size, fsspec sends another request to find it
            headers=headers,
            timeout=TIMEOUT,
            # Some servers label a .gz file with `Content-Encoding: gzip`. It must be decompressed only once.
            auto_decompress=detect_compression(self._name) != "gzip",
        )
        response = self._stream.r
        validator = response.headers.get("ETag") or response.headers.get("Last-Modified")
        if not self._offset:
            is_encoded = response.headers.get("Content-Encoding", "identity") != "identity"
            self._size = None if is_encoded else response.content_length or self._size
            self._validator, self._can_request_range = validator, bool(validator and self._size)
        elif validator != self._validator or not self._skip_to_offset(response):
            raise InputError(
                f"{self._name} changed on its server while it was being read. Run the command again."
            )

    def _skip_to_offset(self, response: Any) -> bool:
        """Advance a new response to the current offset. Return False if it belongs to other content."""
        if response.status == 206:
            return bool(
                response.headers.get("Content-Range")
                == f"bytes {self._offset}-{(self._size or 0) - 1}/{self._size}"
            )
        checksum, remaining = 0, self._offset
        while remaining:
            if not (data := self._stream.read(min(remaining, 16 * BLOCK_BYTES))):
                raise ConnectionError(f"the response ended before byte {self._offset:,}")
            checksum, remaining = zlib.crc32(data, checksum), remaining - len(data)
        return checksum == self._checksum
