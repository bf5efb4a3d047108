"""Open a compressed stream, accepting every file that the format's own command-line tool does."""

import io
import sys
from collections.abc import Callable
from typing import Any, BinaryIO, cast

COMPRESSED_BLOCK_BYTES = 1 << 16


def open_decompressor(stream: BinaryIO, codec: str) -> BinaryIO:
    """Return the decompressed bytes of `stream`. A codec's module is imported only when it is used."""
    if codec == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:  # scripts/check_gpu.sh may run under a GPU host's older Python
            from backports import zstd
        # By default, the decoder rejects a window over 128 MB, as `zstd --long=31` writes.
        parameter = zstd.DecompressionParameter.window_log_max
        return cast(BinaryIO, zstd.ZstdFile(stream, options={parameter: parameter.bounds()[1]}))
    if codec == "xz":
        import lzma

        return io.BufferedReader(_MultiStreamReader(stream, lzma.LZMADecompressor))
    if codec == "bz2":
        import bz2

        return io.BufferedReader(_MultiStreamReader(stream, bz2.BZ2Decompressor))
    from fsspec.compression import compr  # which uses isal for gzip if that is installed

    return compr[codec](stream, mode="rb")


class _MultiStreamReader(io.RawIOBase):
    """Concatenated compressed streams, with any zero padding between them.

    `LZMAFile` and `BZ2File` silently ignore the rest of a file after padding or after a corrupt stream header.
    """

    def __init__(self, stream: BinaryIO, create_decompressor: Callable[[], Any]) -> None:
        self._stream, self._create_decompressor = stream, create_decompressor
        self._decompressor = create_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and len(buffer):
            if self._decompressor.eof:
                if not (compressed := self._skip_padding(self._decompressor.unused_data)):
                    return 0
                self._decompressor = self._create_decompressor()
            elif not self._decompressor.needs_input:
                compressed = b""
            elif not (compressed := self._stream.read(COMPRESSED_BLOCK_BYTES)):
                raise EOFError("the file ends before its end-of-stream marker")
            data = self._decompressor.decompress(compressed, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _skip_padding(self, compressed: bytes) -> bytes:
        """Return the first bytes of the next stream, or none at the end of the file."""
        while not (compressed := compressed.lstrip(b"\0")):
            if not (compressed := self._stream.read(COMPRESSED_BLOCK_BYTES)):
                break
        return compressed
