"""The rules of lm-eval's `loglikelihood` for a text that has a context: which tokens are read, and in which window."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lmppl.data.documents import Document, TextSegment
from lmppl.tokenization.base import Tokenizer
from lmppl.tokenization.token_table import TokenTable, tokenize_segments
from lmppl.utils.columns import Ints, compute_offsets, concatenate_ranges
from lmppl.windowing.chunks import Chunk
from lmppl.windowing.protocols import Protocol


def retokenize_contexts(
    segments: Sequence[TextSegment], tokens: TokenTable, tokenizer: Tokenizer, protocol: Protocol
) -> TokenTable:
    """Return `tokens`, the table of `segments`, with each context split from its text as lm-eval splits it.

    The context is tokenized alone, without its trailing whitespace and after `protocol.context_bos_id`. If that
    gives n tokens of text, the targets are the tokens of the whole document from index n on. A document that this
    would leave without a context token or without a target, which lm-eval rejects, is unchanged.
    """
    segment_offsets = compute_offsets(np.array([len(segment.text) for segment in segments]))
    # The index of the first segment of each document. A document with a context has only one segment.
    first_indices = [index for index, segment in enumerate(segments) if segment.is_first or not index]
    documents = [segments[index].document for index in first_indices]
    has_context = np.array(list(map(_has_context, documents)))
    if not has_context.any():
        return tokens
    char_offsets = segment_offsets[first_indices]
    contexts = [(document.context or "").rstrip() for document in documents]
    context_tokens = _tokenize_contexts(contexts, tokenizer, protocol)
    context_tokens.start += char_offsets[context_tokens.document]
    context_tokens.end += char_offsets[context_tokens.document]

    def count_rows(table: TokenTable) -> tuple[Ints, Ints]:
        """Count each document's rows, and among them the inserted BOS, whose span is empty."""
        bos_documents = table.document[table.end == char_offsets[table.document]]
        row_counts = np.bincount(table.document, minlength=len(documents))
        return row_counts, np.bincount(bos_documents, minlength=len(documents))

    counts, bos_counts = count_rows(tokens)
    context_counts, context_bos_counts = count_rows(context_tokens)
    skipped_counts = bos_counts + context_counts - context_bos_counts
    is_split = has_context & (context_counts > 0) & (skipped_counts < counts - (protocol.eos_id is not None))
    skipped_counts *= is_split
    first_targets = compute_offsets(counts) + skipped_counts

    tokens = tokens.map_columns(np.copy)
    tokens.target |= is_split[tokens.document]
    # The first target also covers the text of any skipped token that extends past the context.
    context_ends = char_offsets + list(map(len, contexts))
    rows = first_targets[is_split]
    tokens.start[rows] = np.minimum(context_ends[is_split], tokens.end[rows])
    for column in (tokens.num_bytes, tokens.num_words):
        sums = np.append(0, np.cumsum(column))
        column[rows] = sums[rows + 1] - sums[rows - skipped_counts[is_split]]

    starts = np.stack([len(tokens) + compute_offsets(context_counts), first_targets], axis=1)
    lengths = np.stack([context_counts * is_split, counts - skipped_counts], axis=1)
    return TokenTable.concatenate([tokens, context_tokens])[
        concatenate_ranges(starts.ravel(), lengths.ravel())
    ]


def truncate_contexts(chunk: Chunk) -> Chunk:
    """Score each text that has a context in its document's last window, if it fits, as left truncation does."""
    windows, targets = chunk.windows, chunk.target_indices
    window_documents = chunk.tokens.document[windows.begin]
    first_targets = targets[np.searchsorted(chunk.tokens.document[targets], window_documents)]
    last_indices = np.searchsorted(window_documents, window_documents, side="right") - 1
    has_context = np.array(list(map(_has_context, chunk.documents)))[window_documents]
    is_merged = has_context & (first_targets > windows.begin[last_indices])
    windows = replace(windows, target_begin=np.where(is_merged, first_targets, windows.target_begin))
    return replace(chunk, windows=windows[~is_merged | (last_indices == np.arange(len(windows)))])


def _has_context(document: Document) -> bool:
    return bool(document.context) and document.messages is None


def _tokenize_contexts(contexts: list[str], tokenizer: Tokenizer, protocol: Protocol) -> TokenTable:
    """Return a table without targets that has one document per context, with spans relative to that context."""
    # The candidates of a question share one context, which is tokenized once.
    indices_by_context = {context: index for index, context in enumerate(dict.fromkeys(contexts))}
    segments = [TextSegment(Document(""), context, spans=[]) for context in indices_by_context]
    table = tokenize_segments(segments, tokenizer, protocol.special_tokens, protocol.context_bos_id, None)
    char_offsets = compute_offsets(np.array(list(map(len, indices_by_context))))[table.document]
    table = replace(table, start=table.start - char_offsets, end=table.end - char_offsets)
    counts = np.bincount(table.document, minlength=len(segments))
    indices = np.array([indices_by_context[context] for context in contexts])
    table = table[concatenate_ranges(compute_offsets(counts)[indices], counts[indices])]
    return replace(table, document=np.repeat(np.arange(len(contexts)), counts[indices]))
