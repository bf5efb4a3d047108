"""Bags of words, for topic models: lists of tokens, (word, count) pairs, count matrices and LDA-C files."""

import re
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np

from lmppl.data.documents import BadValueError, BagOfWords
from lmppl.data.formats.base import InputFile, Records

LDAC_LINE = re.compile(
    r"[ \t]*+[0-9]++(?:[ \t]++[0-9]++:[0-9]++(?:\.[0-9]*+)?+(?:e[-+]?[0-9]++)?+)*+[ \t\n]*+"
)


def parse_bag_of_words(value: Any, location: str) -> BagOfWords | None:
    """Parse a list of words, or of (word or id, count) pairs. Return None for any other value."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return value if isinstance(value, BagOfWords) else None
    try:
        if not value or isinstance(value[0], str):
            "".join(value).encode()  # raises unless every item is valid text
            return BagOfWords(value, None, location)
        if set(map(len, value)) != {2}:
            return None
        if isinstance(value[0][0], str):
            words, counts = zip(*value, strict=True)
            "".join(words).encode()
            return BagOfWords(words, np.fromiter(counts, float), location)
        numbers = np.fromiter(chain.from_iterable(value), float, 2 * len(value))
    except (TypeError, ValueError, LookupError, OverflowError):
        return None
    return BagOfWords(numbers[::2], numbers[1::2], location)


def is_count_matrix(data: Any) -> bool:
    """Return True for a sparse or non-integer matrix. Dense integers are token ids, except to a topic model."""
    numeric = isinstance(data, np.ndarray) and data.dtype.kind in "bf"
    return (numeric or hasattr(data, "tocsr")) and data.ndim == 2


class CountMatrixRows:
    """The rows of a [document_count, vocab_size] count matrix as `BagOfWords`. A sparse matrix stays sparse."""

    def __init__(self, matrix: Any) -> None:
        from scipy.sparse import csr_array

        self.matrix = csr_array(matrix)

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __iter__(self) -> Iterator[BagOfWords]:
        ids, counts, column_count = self.matrix.indices, self.matrix.data, self.matrix.shape[1]
        for row, (start, end) in enumerate(pairwise(self.matrix.indptr)):
            yield BagOfWords(ids[start:end], counts[start:end], f"Row {row} of the counts", column_count)


def read_ldac_records(file: InputFile) -> Records:
    """Parse each line as the number of pairs, followed by `id:count` for each pair."""
    for number, line in enumerate(file.iter_lines(), 1):
        if not line.isspace():
            yield number, _parse_ldac_line(line, f"{file.name}, line {number}")


def _parse_ldac_line(line: str, location: str) -> BagOfWords | BadValueError:
    if not LDAC_LINE.fullmatch(line):
        return BadValueError(
            f"{line.strip()[:40]!r} is not LDA-C. Expected the number of pairs, "
            "then each as id:count, such as '2 0:3 17:1'."
        )
    numbers = np.fromstring(line.replace(":", " "), sep=" ")
    if numbers[0] != len(numbers) // 2:
        return BadValueError(
            f"the line declares {numbers[0]:.0f} pairs, but has {len(numbers) // 2}. Fix or remove it."
        )
    return BagOfWords(numbers[1::2], numbers[2::2], location)
