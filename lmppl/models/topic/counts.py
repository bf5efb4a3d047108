"""Sparse word counts of documents, and their seeded split for document completion."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
import xxhash

from lmppl.data.documents import BagOfWords
from lmppl.errors import InputError
from lmppl.utils.columns import Columns, Ints

MAX_ID = 2**31 - 1
MAX_DOCUMENT_WORDS = 10**9 - 1  # the limit of NumPy's multivariate hypergeometric sampler


@dataclass
class WordCounts(Columns):
    """One row per (document, word) pair, sorted by document."""

    document: Ints
    id: Ints
    count: Ints

    def merge_duplicates(self) -> "WordCounts":
        """Return the canonical form: one row per document and word, sorted by id."""
        keys = (self.document << 32) + self.id
        if (keys[1:] > keys[:-1]).all():
            return self
        order = keys.argsort()
        keys = keys[order]
        run_starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        first = order[run_starts]
        return WordCounts(
            self.document[first], self.id[first], np.add.reduceat(self.count[order], run_starts)
        )

    def sample_observed_counts(self, seed: int) -> Ints:
        """Sample half of each document's tokens, rounded down, and return the sampled count of each row.

        The sample depends only on `seed` and the document's counts, not on its index in the corpus.
        """
        bit_generator = np.random.PCG64(0)
        generator, state = np.random.Generator(bit_generator), dict(bit_generator.state)
        pairs, observed_counts = np.column_stack([self.id, self.count]), np.zeros_like(self.count)
        edges = np.flatnonzero(np.diff(self.document, prepend=-1, append=-1))
        halves = np.add.reduceat(self.count, edges[:-1]) // 2
        for (start, end), half in zip(pairwise(edges.tolist()), halves.tolist(), strict=True):
            state["state"]["state"] = xxhash.xxh3_128_intdigest(pairs[start:end].data, seed)  # type: ignore[index]
            bit_generator.state = state  # type: ignore[assignment]
            observed_counts[start:end] = generator.multivariate_hypergeometric(self.count[start:end], half)
        return observed_counts


def has_ids(bags: Sequence[BagOfWords]) -> bool:
    """Return True if `bags` contain ids instead of words. Raise `InputError` if they mix both."""
    examples = {isinstance(bag.terms, np.ndarray): bag for bag in bags if len(bag.terms)}
    if len(examples) > 1:
        raise InputError(
            f"{examples[True].location} has ids, and {examples[False].location} has words. "
            "Use only ids or only words."
        )
    return True in examples


def count_terms(
    bags: Sequence[BagOfWords], look_up_ids: Callable[[Iterable[str]], Iterable[int]]
) -> WordCounts:
    """Return the validated, unmerged counts of `bags`. Words are converted by `look_up_ids`; ids are unchanged."""
    document = np.repeat(np.arange(len(bags)), [len(bag.terms) for bag in bags])

    def validate_integers(parts: list, maximum: int, label: str) -> Ints:
        values = np.concatenate(parts).real.astype(float)
        if not (is_valid := (values >= 0) & (values <= maximum) & (np.floor(values) == values)).all():
            index = is_valid.argmin()
            raise InputError(
                f"{bags[document[index]].location} has the {label} {values[index]:.12g}. "
                f"Each {label} must be an integer from 0 to {maximum:,}."
            )
        return values.astype(np.int64)

    if has_ids(bags):
        ids = validate_integers([bag.terms for bag in bags], MAX_ID, "word id")
    else:
        ids = np.fromiter(
            look_up_ids(chain.from_iterable(bag.terms for bag in bags)), np.int64, len(document)
        )
    if all(bag.counts is None for bag in bags):
        return WordCounts(document, ids, np.ones_like(ids))
    bag_counts = [np.ones(len(bag.terms)) if bag.counts is None else bag.counts for bag in bags]
    counts = validate_integers(bag_counts, MAX_DOCUMENT_WORDS, "count")
    if (lengths := np.bincount(document, counts, len(bags))).max() > MAX_DOCUMENT_WORDS:
        raise InputError(
            f"{bags[int(lengths.argmax())].location} has over {MAX_DOCUMENT_WORDS:,} words. Split it."
        )
    return WordCounts(document, ids, counts)[counts > 0]
