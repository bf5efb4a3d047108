"""Write a word-level model as an ARPA file."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmppl.models.ngram.serialization import ARPA_MARK
from lmppl.models.ngram.trie import TrieLevel, get_context_nodes, get_token_ids
from lmppl.utils.arrow import from_numpy, from_texts, to_numpy
from lmppl.utils.columns import Floats
from lmppl.utils.file_io import open_atomic_writer
from lmppl.utils.host import map_in_threads

BLOCK_ROWS = 1 << 16
LOG_ZERO = -99  # the conventional ARPA value for the log-probability of `<s>`


def write_arpa(path: Path, words: Sequence[str], levels: list[TrieLevel]) -> None:
    """Write `levels` as ARPA. `words` has the text of each unigram, in id order."""
    with open_atomic_writer(path) as stream:
        for data in _iter_file_blocks(from_texts(words), levels):
            stream.write(data)


def _iter_file_blocks(words: pa.Array, levels: list[TrieLevel]) -> Iterator[bytes]:
    counts = "".join(f"ngram {order}={len(level.keys)}\n" for order, level in enumerate(levels, 1))
    yield ARPA_MARK + f"\\data\\\n{counts}".encode()
    for order, level in enumerate(levels, 1):
        yield f"\n\\{order}-grams:\n".encode()
        blocks = (slice(start, start + BLOCK_ROWS) for start in range(0, len(level.keys), BLOCK_ROWS))
        yield from map_in_threads(partial(_format_lines, words, levels[:order]), blocks)
    yield b"\n\\end\\\n"


def _format_lines(words: pa.Array, levels: list[TrieLevel], rows: slice) -> bytes:
    space, tab, newline, empty = from_texts([" ", "\t", "\n", ""])
    level, nodes = levels[-1], rows
    columns = [tab, _format_log10(level.backoffs[rows]), newline] if len(level.backoffs) else [newline]
    for lower_level in reversed(levels):
        keys = lower_level.keys[nodes]
        columns[:0] = space, words.take(from_numpy(get_token_ids(keys)))
        nodes = get_context_nodes(keys)  # type: ignore[assignment]
    lines = pc.binary_join_element_wise(_format_log10(level.log_probs[rows]), tab, *columns[1:], empty)
    return lines.buffers()[2][: to_numpy(pc.binary_length(lines)).sum()].to_pybytes()


def _format_log10(nats: Floats) -> pa.Array:
    log10 = np.where(np.isinf(nats), LOG_ZERO, nats / math.log(10))
    return from_numpy(log10.astype(np.float32)).cast(pa.large_string())
