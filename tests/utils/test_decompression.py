"""Valid compressed files are read completely, and only invalid ones are reported as corrupt."""

import bz2
import errno
import gzip
import io
import lzma
import struct
from unittest import mock

import pytest
from compression import zstd
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.utils import decompression
from lmppl.utils.file_io import open_bytes, read_bytes

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": zstd.compress,
}
# What each format allows after a stream: zero padding, or in zstd a skippable frame.
PADDING = {"gz": bytes(8), "bz2": bytes(8), "xz": bytes(8), "zst": struct.pack("<II", 0x184D2A50, 2) + b"ab"}


def decompress_file(extension, content):
    with open_bytes(name := f"a.{extension}", io.BytesIO(content)) as stream:
        return b"".join(iter(lambda: read_bytes(stream, 7, name), b""))


@given(
    st.sampled_from(list(COMPRESSORS)),
    st.lists(st.tuples(st.binary(max_size=40), st.integers(0, 3)), min_size=1, max_size=3),
    st.integers(1, 100),
)
def test_concatenated_streams_with_padding_are_read_completely(extension, streams, block_bytes):
    content = b"".join(COMPRESSORS[extension](data) + PADDING[extension] * count for data, count in streams)
    with mock.patch.object(decompression, "COMPRESSED_BLOCK_BYTES", block_bytes):
        assert decompress_file(extension, content) == b"".join(data for data, _ in streams)


def test_zstd_with_a_long_window_is_read():
    # A frame header with a 2 GB window, as `zstd --long=31` writes for a pipe, and then one raw block.
    content = b"\x28\xb5\x2f\xfd" + bytes([0, (31 - 10) << 3, 4 << 3 | 1, 0, 0]) + b"Rain"
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(content)
    assert decompress_file("zst", content) == b"Rain"


@pytest.mark.parametrize("extension", COMPRESSORS)
@pytest.mark.parametrize("corrupt_stream", [lambda data: data[:-3], lambda data: b"?" + data[1:]])
def test_a_corrupt_later_stream_is_reported(extension, corrupt_stream):
    stream = COMPRESSORS[extension](b"Rain")
    with pytest.raises(lmppl.InputError, match="corrupt or truncated"):
        decompress_file(extension, stream + corrupt_stream(stream))


@pytest.mark.parametrize("extension", ["txt", *COMPRESSORS])
def test_an_io_error_is_not_reported_as_corruption(extension):
    class FailingStream(io.RawIOBase):
        def readinto(self, buffer):
            raise OSError(errno.EIO, "Input/output error")

    with (
        pytest.raises(lmppl.InputError, match=r"^Can't read a\.\w+: Input/output error"),
        open_bytes(name := f"a.{extension}", FailingStream()) as stream,
    ):
        read_bytes(stream, 1, name)
