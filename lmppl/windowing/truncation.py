"""Apply `max_tokens` and `max_document_tokens`. Tokens are dropped after tokenization, so none changes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from lmppl.data.documents import Document, TextSegment, TokenIds
from lmppl.tokenization.token_table import TokenTable
from lmppl.utils.columns import compute_offsets
from lmppl.windowing.chunks import SegmentBatch


class CorpusTruncator:
    """Takes the batches of a corpus in order, and ends it after `max_targets` targets."""

    def __init__(self, max_targets: int) -> None:
        self._remaining_count = max_targets

    def truncate_batch(self, batch: SegmentBatch, tokens: TokenTable) -> tuple[SegmentBatch, TokenTable]:
        cumulative_counts = np.cumsum(tokens.target if tokens.weight is None else tokens.weight)
        if len(cumulative_counts) and cumulative_counts[-1] >= self._remaining_count:
            tokens = tokens[: np.searchsorted(cumulative_counts, self._remaining_count) + 1]
            if tokens.weight is not None:
                tokens.weight[-1] -= cumulative_counts[len(tokens) - 1] - self._remaining_count
            batch = SegmentBatch(_truncate_segments(batch.segments, tokens), 1.0, is_final=True)
        self._remaining_count -= int(cumulative_counts[-1:].sum())
        return batch, tokens


class DocumentTruncator:
    """Takes a shard's batches in order, and keeps each document's tokens up to its first `max_targets` targets."""

    def __init__(self, max_targets: int, unscored_eos_id: int | None) -> None:
        """`unscored_eos_id` is an EOS that only ends the last word. It does not count toward `max_targets`."""
        self._max_targets, self._unscored_eos_id = max_targets, unscored_eos_id
        self._open_count = 0  # targets so far of the document that continues in the next batch

    def truncate_batch(self, batch: SegmentBatch, tokens: TokenTable) -> tuple[SegmentBatch, TokenTable]:
        document_count = 1 + sum(segment.is_first for segment in batch.segments[1:])
        target_counts = np.bincount(tokens.document[tokens.target], minlength=document_count)
        starts = compute_offsets(target_counts)
        starts[0] -= self._open_count
        preceding_counts = compute_offsets(tokens.target.astype(np.int64)) - starts[tokens.document]
        self._open_count = 0 if batch.segments[-1].is_last else int(target_counts.sum() - starts[-1])
        is_kept = preceding_counts < self._max_targets
        if self._unscored_eos_id is not None:
            is_kept |= (preceding_counts == self._max_targets) & (tokens.id == self._unscored_eos_id)
        return batch, tokens[is_kept]


def segment_document_prefixes(
    documents: Iterable[Document],
    segment_documents: Callable[[Iterable[Document]], Iterator[TextSegment]],
    max_targets: int,
    count_targets: Callable[[TextSegment], int],
) -> Iterator[TextSegment]:
    """End each document at the segment that exceeds `max_targets` targets, so that the rest is not tokenized."""
    for has_context, run in groupby(documents, lambda document: bool(document.context)):
        if has_context:  # these are segmented together, so that they share prefixes
            yield from segment_documents(run)
            continue
        for document in run:
            segments, target_count = segment_documents([document]), 0
            for segment in segments:
                target_count += 0 if segment.is_last else count_targets(segment)
                if target_count > max_targets:
                    yield replace(segment, is_last=True)
                    break
                yield segment
            if isinstance(document.text, TokenIds):  # the next document may come from the same stream of ids
                deque(segments, 0)


def _truncate_segments(batch: list[TextSegment], tokens: TokenTable) -> list[TextSegment]:
    """Truncate `batch` at the end of the last of `tokens`."""
    kept: list[TextSegment] = []
    remaining, document = int(tokens.end[-1]), -1
    for segment in batch:
        document += segment.is_first or not kept
        is_complete = document < tokens.document[-1] or len(segment.text) < remaining
        kept.append(segment if is_complete else _truncate_segment(segment, remaining))
        remaining -= len(segment.text)
        if not is_complete:
            break
    return kept


def _truncate_segment(segment: TextSegment, char_count: int) -> TextSegment:
    truncated = replace(segment, text=segment.text[:char_count], is_last=True)
    if segment.ids is not None and segment.ends is not None and segment.target_mask is not None:
        is_kept = segment.ends <= char_count
        truncated.ids, truncated.target_mask = segment.ids[is_kept], segment.target_mask[is_kept]
    return truncated
