"""Convert n-gram counts to smoothed probabilities.

Every smoothing here gives p(w | h) = (c(h, w) - discount) / total(h) + backoff(h) p(w | shorter h), with the
uniform distribution below the unigrams. They differ in the counts, the discounts, and the back-off mass.
"""

from dataclasses import replace

import numpy as np

from lmppl.models.ngram.counts import NgramCounts
from lmppl.models.ngram.trie import TrieLevel, choose_float_dtype, get_context_nodes, split_at_contexts
from lmppl.utils.columns import Floats, Ints
from lmppl.utils.host import map_in_threads

STANDARD_DISCOUNTS = np.array([0, 0.5, 1, 1.5])  # of the counts 0, 1, 2, and 3 or more


def estimate_levels(tables: list[NgramCounts], add_k: float | None) -> tuple[list[TrieLevel], list[int]]:
    """Return the smoothed levels, and the orders that fell back to `STANDARD_DISCOUNTS`. This empties `tables`.

    Use add-k smoothing, or interpolated modified Kneser-Ney if `add_k` is None.
    """
    vocab_size, levels, fallback_orders = tables[0].bos_row_start, list[TrieLevel](), []
    probs: Floats = np.array([1 / vocab_size])
    while tables:
        table = tables.pop(0)
        if tables:
            # A lower-order n-gram is a complete history only after BOS. Elsewhere it is only a back-off target:
            # Kneser-Ney counts the tokens that precede it, and add-k gives it nothing, so it stays uniform.
            non_bos_rows, counts = slice(table.bos_row_start), table.counts.copy()
            counts[non_bos_rows] = (
                np.bincount(tables[0].suffixes, minlength=non_bos_rows.stop) if add_k is None else 0
            )
            table = replace(table, counts=counts)
        discounts = estimate_discounts(table.counts) if add_k is None else np.zeros(1)
        if discounts is STANDARD_DISCOUNTS and len(table.keys):
            fallback_orders.append(len(levels) + 1)
        probs, backoffs = _interpolate_level(table, discounts, (add_k or 0) * vocab_size, probs)
        if levels:
            levels[-1].backoffs = backoffs
        levels.append(TrieLevel(table.keys, probs, np.zeros(0)))
    levels[0].log_probs[vocab_size] = 0  # BOS is never predicted
    with np.errstate(divide="ignore"):
        for level in levels:
            np.log(level.log_probs, out=level.log_probs)
    return levels, fallback_orders


def _interpolate_level(
    table: NgramCounts, discounts: Floats, pseudocount: float, lower_order_probs: Floats
) -> tuple[Floats, Floats]:
    """Return the probabilities of one order, and the log back-off weights of its contexts."""
    probs, backoffs = (
        np.empty(len(table.keys), choose_float_dtype(len(table.keys))),
        np.zeros_like(lower_order_probs),
    )

    def fill_rows(rows: slice) -> None:
        contexts, counts = get_context_nodes(table.keys[rows]), table.counts[rows]
        first_context = contexts[0]
        contexts -= first_context
        row_discounts = discounts.take(counts, mode="clip")
        totals, backoff_mass = (
            np.bincount(contexts, counts) + pseudocount,
            np.bincount(contexts, row_discounts) + pseudocount,
        )
        is_unseen = totals == 0
        totals[is_unseen] = backoff_mass[is_unseen] = 1
        probs[rows] = (
            counts - row_discounts + backoff_mass[contexts] * lower_order_probs.take(table.suffixes[rows])
        ) / totals[contexts]
        with np.errstate(divide="ignore"):
            backoffs[first_context : first_context + len(totals)] = np.log(backoff_mass / totals)

    list(map_in_threads(fill_rows, split_at_contexts(table.keys)))
    return probs, backoffs


def estimate_discounts(counts: Ints) -> Floats:
    """Return Chen and Goodman's estimates from the counts of counts, or `STANDARD_DISCOUNTS` if those are invalid."""
    n = np.array([np.count_nonzero(counts == count) for count in (1, 2, 3, 4)])
    if not n[:3].all():
        return STANDARD_DISCOUNTS
    k = np.arange(1, 4)
    discounts = k - (k + 1) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:3]
    return np.append(0, discounts) if (discounts > 0).all() else STANDARD_DISCOUNTS
