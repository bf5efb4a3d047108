"""The unit of work: consecutive windows over many short documents, or over part of a long one."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from lmppl.data.choices import Candidate
from lmppl.data.documents import BagOfWords, Document, TextSegment
from lmppl.tokenization.token_table import TokenTable
from lmppl.utils.columns import Bools, Ints, compute_offsets
from lmppl.utils.hashing import Fingerprint
from lmppl.windowing.protocols import Protocol
from lmppl.windowing.window_spec import WindowTable

MIN_HISTORY = 64  # preceding tokens that each target has in its chunk, regardless of the window size


@dataclass
class Chunk:
    """A table of tokens and the windows over it.

    Every target belongs to exactly one window of exactly one chunk.
    """

    index: int
    protocol: Protocol
    documents: list[Document]  # `tokens.document` indexes it; the first may have begun in an earlier chunk
    first_document: int  # index of `documents[0]` in its shard
    has_open_document: bool  # whether the last document continues in the next chunk
    text: str  # the tokens' spans point into it
    document_offsets: Ints  # start of each document's text after its context; < 0 if in an earlier chunk
    tokens: TokenTable
    position: Ints  # of each token in its document, counting BOS
    windows: WindowTable
    left_out: Bools  # tokens that would be targets, but that no window of the protocol scores
    progress_range: tuple[float, float] | None  # fraction of the corpus completed before and after this chunk
    fingerprint: Fingerprint  # of the text that is new in this chunk

    @cached_property
    def target_indices(self) -> Ints:
        """The indices in `tokens` of the tokens to score."""
        return np.flatnonzero(self.tokens.target)

    def select_targets(self, target: Bools) -> "Chunk":
        """Return a copy with the target mask `target`, and only the windows that contain a target."""
        cumulative_targets = np.zeros(len(target) + 1, np.int32)
        np.cumsum(target, dtype=np.int32, out=cumulative_targets[1:])
        windows = self.windows[
            cumulative_targets[self.windows.target_end] > cumulative_targets[self.windows.target_begin]
        ]
        return replace(self, tokens=replace(self.tokens, target=target), windows=windows)

    def select_partition(self, index: int, count: int) -> "Chunk":
        """Return partition `index` of `count`, of about equal cost. It is contiguous, to preserve shared prefixes."""
        costs = self.windows.end - self.windows.begin
        partition = self.windows[compute_offsets(costs) * count // max(1, int(costs.sum())) == index]
        return self.select_targets(partition.build_target_mask(len(self.tokens)) & self.tokens.target)

    def iter_causal_windows(self) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Yield, per window: the input ids, the input positions that predict a target, and the targets' indices."""
        ids, target, window_bos_id = self.tokens.id, self.tokens.target, self.protocol.window_bos_id
        windows = self.windows
        for begin, target_begin, end in zip(
            *(c.tolist() for c in (windows.begin, windows.target_begin, windows.end)), strict=True
        ):
            inputs = ids[begin : end - 1]
            if window_bos_id is not None and self.position[begin]:
                inputs = np.concatenate([[window_bos_id], inputs[1:]], dtype=ids.dtype)
            token_indices = target_begin + target[target_begin:end].nonzero()[0]
            yield inputs, token_indices - (begin + 1), token_indices


@dataclass
class SegmentBatch:
    """The segments of one chunk."""

    segments: list[TextSegment]
    progress: float | None  # fraction of the corpus completed after this batch
    is_final: bool

    @cached_property
    def fingerprint(self) -> Fingerprint:
        has_candidates = isinstance(self.segments[0].document, Candidate)
        serialize = _serialize_candidate_segment if has_candidates else _serialize_segment
        return Fingerprint.from_bytes(b"".join(map(serialize, self.segments)))


class WindowPlanner:
    """Plans windows over a token stream, carrying the tail of an incomplete document into the next chunk."""

    def __init__(self, protocol: Protocol, progress: float = 0.0) -> None:
        self.protocol = protocol
        self.chunk_index = self.first_document = 0
        self.progress: float | None = progress
        self.tail: TokenTable | None = None
        self.text = ""  # of the tail
        self.document_offset = 0  # where the tail's document begins in `text`
        self.position = 0  # of the tail's first token in that document
        self.planned_count = 0  # windows already planned for that document

    def plan_chunk(self, batch: SegmentBatch, tokens: TokenTable) -> Chunk:
        window_spec = self.protocol.window_spec
        documents: list[Document] = []
        document_offsets, offset = [], len(self.text)
        for segment in batch.segments:
            if segment.is_first or not documents:
                documents.append(segment.document)
                context = len(segment.document.context or "") if segment.spans else 0
                document_offsets.append(offset + context if segment.is_first else self.document_offset)
            offset += len(segment.text)
        text = "".join([self.text, *(segment.text for segment in batch.segments)])
        if self.tail is not None:
            shifted = replace(tokens, start=tokens.start + len(self.text), end=tokens.end + len(self.text))
            tokens = TokenTable.concatenate([self.tail, shifted])

        token_counts = np.bincount(tokens.document, minlength=len(documents))
        dropped_counts, planned_counts = np.zeros((2, len(documents)), np.int64)
        dropped_counts[0], planned_counts[0] = self.position, self.planned_count
        is_complete = np.ones(len(documents), bool)
        is_complete[-1] = batch.segments[-1].is_last
        counts = window_spec.count_windows(dropped_counts + token_counts, is_complete)
        windows, window_documents = window_spec.plan_windows(
            dropped_counts + token_counts, planned_counts, counts
        )
        shift = compute_offsets(token_counts) - dropped_counts  # document position to token index
        windows = windows.map_columns(lambda positions: positions + shift[window_documents])

        is_pending = tokens.target.copy()
        is_covered = windows.build_target_mask(len(tokens))
        target_end = int(window_spec.compute_target_end(counts)[-1])
        if not is_complete[-1]:
            is_pending[shift[-1] + target_end :] = False
        chunk = Chunk(
            index=self.chunk_index,
            protocol=self.protocol,
            documents=documents,
            first_document=self.first_document,
            has_open_document=not is_complete[-1],
            text=text,
            document_offsets=np.array(document_offsets),
            tokens=tokens,
            position=np.arange(len(tokens)) - np.repeat(shift, token_counts),
            windows=windows,
            left_out=is_pending & ~is_covered,
            fingerprint=batch.fingerprint if self.protocol.measures_text else Fingerprint(),
            progress_range=None
            if self.progress is None or batch.progress is None
            else (self.progress, batch.progress),
        ).select_targets(is_pending & is_covered)

        self.chunk_index, self.progress = self.chunk_index + 1, batch.progress
        self.first_document += int(is_complete.sum())
        self.tail, self.text, self.position, self.planned_count = None, "", 0, 0
        if not is_complete[-1]:
            self.position = max(0, target_end - max(window_spec.span, MIN_HISTORY))
            self.planned_count = int(counts[-1])
            tail = replace(tokens, target=tokens.target & ~is_pending)[shift[-1] + self.position :]
            tail_offset = int(tail.start[0]) if len(tail) else len(text)
            self.tail = replace(
                tail, document=tail.document * 0, start=tail.start - tail_offset, end=tail.end - tail_offset
            )
            self.text, self.document_offset = text[tail_offset:], document_offsets[-1] - tail_offset
        return chunk


def _serialize_candidate_segment(segment: TextSegment) -> bytes:
    """Serialize `segment` and its label, so that results with other labels or records are not compared."""
    candidate = cast(Candidate, segment.document)
    label = b"%d,%d,%d\xfd" % (candidate.choice_index, candidate.label, candidate.char_count)
    return label * segment.is_first + _serialize_segment(segment)


def _serialize_segment(segment: TextSegment) -> bytes:
    """Serialize `segment` for the fingerprint. Bytes that are invalid in UTF-8 terminate contexts and documents."""
    document = segment.document
    if segment.text is document.text and not (document.context or document.messages):  # the common case
        return segment.text.encode() + b"\xff" * segment.is_last
    if isinstance(document.text, BagOfWords):
        return document.text.as_bytes() + b"\xff"
    if document.messages is not None:
        parts = [document.messages, document.tools, *filter(None, [document.template_variables])]
        return json.dumps(parts, default=str).encode() + b"\xff"
    if segment.ids is not None and segment.target_mask is not None:
        ids = segment.ids
        if np.count_nonzero(segment.target_mask) < len(ids):
            ids = np.where(segment.target_mask, ids, ~ids)
        return ids.astype("<i4", copy=False).tobytes() + b"\xff" * segment.is_last
    text, context = segment.text, b""
    if document.context and segment.is_first:
        context = document.context.encode() + b"\xfe"
        text = text[len(document.context) :] if segment.spans else text
    return context + text.encode() + b"\xff" * segment.is_last
