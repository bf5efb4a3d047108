"""Validate and memory-map KenLM's binary format, version 5.

A file has a header, a hash table of the words, the unigrams, the higher orders, and the words in id order.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmppl.errors import ModelError
from lmppl.models.ngram.probing import BUCKET_WITHOUT_BACKOFF, ProbingTable
from lmppl.models.ngram.trie import MAX_ORDER

# The magic string, and test values that show the byte order and the sizes of the types.
_SIGNATURE = struct.pack(
    "<56s3f3IQ", b"mmap lm http://kheafield.com/code format version 5\n", 0, 1, -0.5, 1, 2**32 - 1, 0, 1
)
_INCOMPLETE_SIGNATURE = b"mmap lm http://kheafield.com/code incomplete\n"
# The order, the buckets per n-gram, the model type, whether the file has its words, and the layout's version.
_PARAMETERS = struct.Struct("<B3xfI?3xI")
_WEIGHT_BYTES = {0: 8, 1: 12}  # of an n-gram, by probing model type; type 1 adds a rest cost, which is unused
_TRIE_TYPES = range(2, 6)
_FIRST_WORD = b"<unk>\0"
_SCAN_BUCKETS = 1 << 12


@dataclass(frozen=True)
class KenlmHeader:
    counts: tuple[int, ...]  # of the n-grams of each order
    buckets_per_ngram: float
    model_type: int

    @property
    def is_trie(self) -> bool:
        return self.model_type in _TRIE_TYPES

    @property
    def byte_count(self) -> int:
        return -(-(len(_SIGNATURE) + _PARAMETERS.size + 8 * len(self.counts)) // 8) * 8

    def count_buckets(self, order: int) -> int:
        """Return the size of a hash table. KenLM computes it in float32."""
        count = self.counts[order - 1]
        return max(count + 1, int(np.float32(self.buckets_per_ngram) * np.float32(count)))


def read_kenlm_header(path: Path) -> KenlmHeader:
    with path.open("rb") as file:
        data = file.read(1024)
    if data.startswith(_INCOMPLETE_SIGNATURE):
        raise create_corrupt_binary_error(path, "`build_binary` did not finish writing it")
    if not _SIGNATURE.startswith(data[: len(_SIGNATURE)]):
        raise ModelError(
            f"{path} is a KenLM binary of another format version or byte order. Build it again from its ARPA file."
        )
    try:
        order, buckets_per_ngram, model_type, has_words, version = _PARAMETERS.unpack_from(
            data, len(_SIGNATURE)
        )
        counts = struct.unpack_from(f"<{order}Q", data, len(_SIGNATURE) + _PARAMETERS.size)
    except struct.error:
        raise create_corrupt_binary_error(path, "it ends inside its header") from None
    header = KenlmHeader(counts, buckets_per_ngram, model_type)
    is_probing = model_type in _WEIGHT_BYTES and version == 0 and 1 <= buckets_per_ngram < 1e6
    if not (2 <= order <= MAX_ORDER and (is_probing or header.is_trie)):
        raise create_corrupt_binary_error(path, "its header is invalid")
    if not has_words:
        raise ModelError(f"{path} does not contain its vocabulary. Build it again without `build_binary -v`.")
    return header


def map_probing_file(path: Path, header: KenlmHeader) -> tuple[list[bytes], np.ndarray, list[ProbingTable]]:
    """Return the words, the unigrams and the tables of a probing binary. The arrays are views of the file."""
    order, weight_bytes = len(header.counts), _WEIGHT_BYTES[header.model_type]
    dtypes = [
        _create_dtype(weight_bytes, log_prob=0, backoff=4),
        *[_create_dtype(8 + weight_bytes, key=0, log_prob=8, backoff=12)] * (order - 2),
        BUCKET_WITHOUT_BACKOFF,
    ]
    counts = [header.counts[0] + 1, *map(header.count_buckets, range(2, order + 1))]
    offsets = [header.byte_count + 8 + 12 * header.count_buckets(1)]
    for dtype, count in zip(dtypes, counts, strict=True):
        offsets.append(offsets[-1] + dtype.itemsize * count)

    data = _map_file(path)
    if len(data) < offsets[-1]:
        reason = f"it has {len(data):,} bytes, and its header declares at least {offsets[-1]:,}"
        raise create_corrupt_binary_error(path, reason)
    (word_count,) = struct.unpack_from("<I", data, header.byte_count + 4)
    has_words = data[offsets[-1] : offsets[-1] + len(_FIRST_WORD)] == _FIRST_WORD
    words = data[offsets[-1] :].split(b"\0")[:-1] if has_words else []
    if not 0 < len(words) == word_count <= counts[0]:
        raise create_corrupt_binary_error(path, f"it has {len(words):,} of its {word_count:,} words")
    unigrams, *tables = (
        np.frombuffer(data, *layout) for layout in zip(dtypes, counts, offsets, strict=False)
    )
    if not all(map(_has_empty_bucket, tables)):
        raise create_corrupt_binary_error(path, "a hash table has no empty bucket")
    return words, unigrams, list(map(ProbingTable, tables))


def read_trie_words(path: Path, header: KenlmHeader) -> list[bytes]:
    """Return the words of a trie binary, by searching backward for the first. Another may also end in `<unk>`."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        offset, word_count = len(data), 0
        while word_count < header.counts[0] and (start := data.rfind(_FIRST_WORD, 0, offset)) >= 0:
            offset, word_count = start, word_count + data[start:offset].count(0)
        if not 0 <= word_count - header.counts[0] <= 1:  # the header omits an `<unk>` that KenLM has added
            raise create_corrupt_binary_error(
                path, f"it has {word_count:,} of its {header.counts[0]:,} words"
            )
        return data[offset:].split(b"\0")[:-1]


def create_corrupt_binary_error(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is a truncated or corrupt KenLM binary: {reason}. Copy or build it again.")


def _create_dtype(itemsize: int, **offsets: int) -> np.dtype:
    formats = ["<u8" if name == "key" else "<f4" for name in offsets]
    return np.dtype(
        {"names": list(offsets), "formats": formats, "offsets": list(offsets.values()), "itemsize": itemsize}
    )


def _map_file(path: Path) -> mmap.mmap:
    """Map `path` for reading. Where possible, read it ahead, because lookups would fault it in at random."""
    with path.open("rb") as file:
        if hasattr(mmap, "MAP_POPULATE"):
            return mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _has_empty_bucket(buckets: np.ndarray) -> bool:
    """Return True if a search for a missing key terminates."""
    blocks = (
        buckets["key"][start : start + _SCAN_BUCKETS] for start in range(0, len(buckets), _SCAN_BUCKETS)
    )
    return any(not keys.all() for keys in blocks)
