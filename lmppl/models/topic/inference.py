"""Variational inference for LDA: documents' topic mixtures, and the terms of the evidence lower bound."""

from functools import cached_property

import numpy as np
from scipy.special import digamma, gammaln, logsumexp

from lmppl.models.topic.counts import WordCounts
from lmppl.models.topic.parameters import TopicParameters
from lmppl.utils.columns import Floats, Ints, compute_offsets, concatenate_ranges
from lmppl.utils.host import THREAD_COUNT, map_in_threads

TILE_SIZE = 32  # distinct words per tile of a document
BLOCK_CELLS = 1 << 19  # words x topics, per block of documents that iterate together
SLICE_CELLS = 1 << 16  # cells per slice, in a single pass over a table
LOG_UNDERFLOW_THRESHOLD = -700  # a dot product with a smaller logarithm has lost precision


class VariationalInference:
    """Inference over one batch of documents. Its tables have a row for each word that occurs in the batch."""

    def __init__(self, topics: TopicParameters, ids: Ints, document_count: int) -> None:
        self.topics, self.document_count, self.topic_count = topics, document_count, len(topics.prior)
        is_used = np.bincount(ids) > 0
        self._id_to_row = np.cumsum(is_used) - 1
        self._weights = topics.weights.T[np.flatnonzero(is_used)]

    @cached_property
    def _probabilities(self) -> Floats:
        return self._weights / self.topics.totals

    @cached_property
    def _exp_expected_word_logs(self) -> tuple[Floats, Floats]:
        """exp(E[log p(word | topic)]), scaled as by `_compute_scaled_exp`."""
        if self.topics.word_prior is None:
            return self._probabilities, np.zeros(len(self._weights))
        table, scale = np.empty(self._weights.shape), np.empty(len(self._weights))

        def fill_rows(rows: slice) -> None:
            table[rows], scale[rows] = _compute_scaled_exp(self._compute_expected_word_logs(rows))

        list(map_in_threads(fill_rows, _split_rows(len(table), self.topic_count)))
        return table, scale

    def infer_posteriors(self, counts: WordCounts) -> Floats:
        """Return the Dirichlet posteriors, [documents, topics]. An empty document keeps the prior.

        Documents are split into tiles of `TILE_SIZE` words, so that all lengths share one batched matmul
        and other documents do not affect even the rounding.
        """
        topics, lengths = self.topics, np.bincount(counts.document, counts.count, self.document_count)
        if self.topic_count == 1:
            return topics.prior + lengths[:, None]
        (words, word_scale), rows = self._exp_expected_word_logs, self._id_to_row[counts.id]
        with np.errstate(over="ignore"):  # scaled like the dot products that it is added to
            floors = topics.floor * np.exp(
                digamma(topics.prior.sum() + lengths)[counts.document] - word_scale[rows]
            )
        sizes = np.bincount(counts.document, minlength=self.document_count)
        starts, tile_counts = compute_offsets(sizes), -(-sizes // TILE_SIZE)
        posteriors = np.tile(topics.prior, (self.document_count, 1))

        def infer_block(block: Ints) -> None:
            documents = np.repeat(block, tile_counts[block])[:, None]
            tile_indices = concatenate_ranges(block * 0, tile_counts[block])[:, None]
            position = tile_indices * TILE_SIZE + np.arange(TILE_SIZE)
            is_unpadded = position < sizes[documents]
            entry_indices = starts[documents] + position * is_unpadded
            parts = (
                words.take(rows[entry_indices], 0),
                counts.count[entry_indices] * is_unpadded.astype(float),
                floors[entry_indices],
            )
            posteriors[block] = _iterate_posteriors(topics, tile_counts[block], *parts)

        list(map_in_threads(infer_block, _partition_documents(tile_counts, self.topic_count)))
        return posteriors

    def compute_log_probs(self, mixtures: Floats, counts: WordCounts) -> Floats:
        """Return log sum_z p(z | document) p(word | z) for each row of `counts`. `mixtures` need not sum to 1."""
        return self._compute_log_dots(mixtures / mixtures.sum(1, keepdims=True), self._probabilities, counts)

    def compute_bounds(self, posteriors: Floats, counts: WordCounts) -> Floats:
        """Return the document terms of the bound, per occurrence of each row of `counts`.

        The KL divergence of a document's posterior from the prior is divided evenly among its words.
        """
        logs, rows = compute_dirichlet_expectation(posteriors), self._id_to_row[counts.id]
        mixtures, mixture_scale = _compute_scaled_exp(logs)
        words, word_scale = self._exp_expected_word_logs
        sums = self._compute_log_dots(mixtures, words, counts)
        underflow_indices = np.flatnonzero(sums < LOG_UNDERFLOW_THRESHOLD)  # possible with very small priors
        sums += mixture_scale[counts.document] + word_scale[rows]
        for rows_slice in _split_rows(len(underflow_indices), self.topic_count):
            indices = underflow_indices[rows_slice]
            sums[indices] = logsumexp(
                logs[counts.document[indices]] + self._compute_expected_word_logs(rows[indices]), axis=1
            )
        lengths = np.maximum(np.bincount(counts.document, counts.count, self.document_count), 1)
        return sums - (compute_dirichlet_kl(posteriors, self.topics.prior) / lengths)[counts.document]

    def _compute_expected_word_logs(self, rows: Ints | slice) -> Floats:
        return digamma(self._weights[rows]) - digamma(self.topics.totals)

    def _compute_log_dots(self, mixtures: Floats, words: Floats, counts: WordCounts) -> Floats:
        """Compute `log((mixtures[document] * words[row]).sum(1))` in bounded memory."""
        dots, rows = np.empty(len(counts)), self._id_to_row[counts.id]
        for part in _split_rows(len(counts), self.topic_count):
            dots[part] = np.einsum(
                "ij,ij->i", mixtures.take(counts.document[part], 0), words.take(rows[part], 0)
            )
        with np.errstate(divide="ignore"):
            return np.log(dots)


def _partition_documents(tile_counts: Ints, topic_count: int) -> list[Ints]:
    """Split the nonempty documents into blocks of about equal cost, with the same number for each thread."""
    nonempty_documents, cells = np.flatnonzero(tile_counts), int(tile_counts.sum()) * TILE_SIZE * topic_count
    if not cells:
        return []
    block_count = THREAD_COUNT * -(-cells // (THREAD_COUNT * BLOCK_CELLS)) if cells > BLOCK_CELLS // 2 else 1
    labels = compute_offsets(tile_counts[nonempty_documents]) * block_count // tile_counts.sum()
    return np.split(nonempty_documents, np.flatnonzero(np.diff(labels)) + 1)


def _iterate_posteriors(
    topics: TopicParameters, tile_counts: Ints, words: Floats, counts: Floats, floors: Floats
) -> Floats:
    """Iterate each document's posterior until it converges, and return them as [documents, topics].

    `tile_counts` is [documents], `words` is [tiles, TILE_SIZE, topics], `counts` and `floors` are [tiles, TILE_SIZE].
    """
    current = np.ones((len(tile_counts), len(topics.prior)))
    posteriors, rows, is_active = current.copy(), np.arange(len(tile_counts)), np.ones(len(tile_counts), bool)
    tile_offsets = compute_offsets(tile_counts)
    for _ in range(topics.iterations):
        topic_weights = np.exp(digamma(current))
        ratios = counts / ((words @ topic_weights.repeat(tile_counts, 0)[:, :, None])[:, :, 0] + floors)
        previous = current
        current = topics.prior + topic_weights * np.add.reduceat(
            (ratios[:, None] @ words)[:, 0], tile_offsets
        )
        has_converged = is_active & (np.abs(current - previous).sum(1) < topics.tolerance * len(topics.prior))
        if has_converged.any():
            posteriors[rows[has_converged]], is_active = current[has_converged], is_active & ~has_converged
            if not is_active.any():
                break
            if 4 * np.count_nonzero(is_active) <= 3 * len(is_active):  # compaction now amortizes its copy
                words, counts, floors = (
                    array[is_active.repeat(tile_counts)] for array in (words, counts, floors)
                )
                current, rows, tile_counts, is_active = (
                    array[is_active] for array in (current, rows, tile_counts, is_active)
                )
                tile_offsets = compute_offsets(tile_counts)
    posteriors[rows[is_active]] = current[is_active]
    return posteriors


def compute_dirichlet_kl(posteriors: Floats, prior: Floats) -> Floats:
    """Return KL(Dirichlet(row) || Dirichlet(prior)) for each row, in nats."""
    priors = np.broadcast_to(prior, posteriors.shape)

    def compute_row_terms(rows: slice) -> Floats:
        part = posteriors[rows]
        dots = np.einsum("ij,ij->i", part - priors[rows], compute_dirichlet_expectation(part))
        return dots - _compute_log_beta(part)

    row_terms = list(map_in_threads(compute_row_terms, _split_rows(*posteriors.shape)))
    return np.concatenate(row_terms) + _compute_log_beta(prior)


def _compute_log_beta(dirichlets: Floats) -> Floats:
    return gammaln(dirichlets).sum(-1) - gammaln(dirichlets.sum(-1))


def compute_dirichlet_expectation(dirichlets: Floats) -> Floats:
    return digamma(dirichlets) - digamma(dirichlets.sum(1, keepdims=True))


def _compute_scaled_exp(logs: Floats) -> tuple[Floats, Floats]:
    """Return exp(logs), with each row's maximum scaled to 1 against underflow, and the log of each scale."""
    scale = logs.max(1)
    return np.exp(logs - scale[:, None]), scale


def _split_rows(row_count: int, column_count: int) -> list[slice]:
    step = max(1, SLICE_CELLS // column_count)
    return [slice(start, start + step) for start in range(0, row_count, step)]
