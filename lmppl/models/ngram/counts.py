"""Count the n-grams of a training corpus."""

from dataclasses import dataclass

import numpy as np

from lmppl.models.ngram.sorting import iter_distinct_ngrams
from lmppl.models.training import TrainingText
from lmppl.tokenization.basic import BOS_ID
from lmppl.utils.columns import Ints


@dataclass
class NgramCounts:
    """The n-grams of one order, in the rows that their `TrieLevel` will have."""

    keys: Ints
    counts: Ints
    suffixes: Ints  # the node of all but the first token
    bos_row_start: int  # first row whose n-gram starts with BOS


class NgramCounter:
    """Counts a training text once for all the models that are fitted on it."""

    def __init__(self, training: TrainingText) -> None:
        self.training = training
        self._pending_orders: list[int] = []
        self._tables: list[NgramCounts] = []

    def register_order(self, order: int) -> None:
        self._pending_orders.append(order)
        self.training.should_keep_ids = True

    def take_counts(self, order: int) -> list[NgramCounts]:
        """Return the counts up to `order`, and retain only those that pending models need."""
        if order in self._pending_orders:
            self._pending_orders.remove(order)
        max_pending_order, tables = max(self._pending_orders, default=0), self._tables
        if len(tables) < order:
            tables = count_ngrams(
                self.training.take_ids(), self.training.tokenizer.vocab_size, max(order, max_pending_order)
            )
        self._tables = tables[:max_pending_order]
        return tables[:order]


def count_ngrams(ids: Ints, vocab_size: int, order: int) -> list[NgramCounts]:
    """Count the n-grams of each order. `ids` start and end with `BOS_ID`, which can only start an n-gram."""
    nodes = np.where(ids == BOS_ID, vocab_size, ids)
    unigrams = np.bincount(nodes, minlength=vocab_size + 1)
    unigrams[vocab_size] = 0
    tables = [
        NgramCounts(np.arange(vocab_size + 1), unigrams, np.zeros(vocab_size + 1, np.int32), vocab_size)
    ]
    for keys, counts, suffixes in iter_distinct_ngrams(
        ids, nodes, np.arange(len(ids) - 1, dtype=np.int32), order
    ):
        tables.append(
            NgramCounts(keys, counts, suffixes, int(keys.searchsorted(tables[-1].bos_row_start << 32)))
        )
    return tables
