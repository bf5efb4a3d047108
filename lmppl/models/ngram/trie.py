"""A back-off model as sorted arrays, one level for each order."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lmppl.utils.columns import Floats, Ints
from lmppl.windowing.chunks import MIN_HISTORY

MAX_ORDER = MIN_HISTORY
BLOCK_ROWS = 1 << 17
MAX_FLOAT64_ROWS = 1 << 24  # a larger level keeps its logarithms in float32, as ARPA files do


@dataclass
class TrieLevel:
    """The n-grams of one order. A node is a row of a level; a unigram's is its id, and BOS is the last."""

    keys: Ints  # ascending; see `pack_keys`
    log_probs: Floats  # natural logarithms
    backoffs: Floats  # of each n-gram as a context; empty at the highest order

    def is_valid(self, highest: bool) -> bool:
        """Return True if the shapes, dtypes and values are valid for a fitted model."""
        rows = (len(self.keys),)
        shapes = self.keys.shape == self.log_probs.shape == rows and (highest or self.backoffs.shape == rows)
        return bool(
            shapes
            and self.keys.dtype == np.int64
            and all(column.dtype in (np.float32, np.float64) for column in (self.log_probs, self.backoffs))
            and (self.keys[1:] > self.keys[:-1]).all()
            and (self.log_probs <= 1e-6).all()
            and (self.backoffs < np.inf).all()
        )


def pack_keys(contexts: Ints, ids: Ints) -> Ints:
    """Pack n-gram keys: the context's node in the high 32 bits, and the last token's id in the low 32."""
    keys = contexts.astype(np.int64)
    keys <<= 32
    keys |= ids
    return keys


def get_context_nodes(keys: Ints) -> Ints:
    return keys >> 32


def get_token_ids(keys: Ints) -> Ints:
    return keys & 0xFFFFFFFF


def split_at_contexts(keys: Ints) -> list[slice]:
    """Split sorted `keys` into blocks that fit in the CPU cache, without splitting a context."""
    cuts = sorted(set(keys.searchsorted(get_context_nodes(keys[::BLOCK_ROWS]) << 32).tolist()))
    return [slice(low, high) for low, high in pairwise([*cuts, len(keys)])]


def choose_float_dtype(rows: int) -> type[np.floating]:
    return np.float64 if rows <= MAX_FLOAT64_ROWS else np.float32
