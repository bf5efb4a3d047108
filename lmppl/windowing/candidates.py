"""Segment the candidates of multiple-choice records, and keep each record's candidates in one chunk."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import cast

from lmppl.data.choices import Candidate, ChoiceRecord
from lmppl.data.documents import Document, TextSegment
from lmppl.errors import BadRecordError

Reject = Callable[[BadRecordError], None]
Batches = Iterator[tuple[list[TextSegment], bool]]  # each batch, and whether it is the last


def segment_candidates(
    records: Iterable[Document],
    segment: Callable[[Iterable[Document], Reject], Iterator[TextSegment]],
    reject: Reject,
) -> Iterator[TextSegment]:
    """Yield the segments of each record's candidates. If `segment` rejects one, reject its record once."""
    record_index, rejected_indices = -1, set[int]()

    def iter_candidates() -> Iterator[Document]:
        nonlocal record_index
        for record in records:
            record_index += 1
            yield from cast(ChoiceRecord, record).candidates

    def reject_record(error: BadRecordError) -> None:
        if record_index not in rejected_indices:
            rejected_indices.add(record_index)
            reject(error)

    # `segment` does not read ahead, so `record_index` is that of the segment that it has just yielded.
    for index, group in groupby(segment(iter_candidates(), reject_record), lambda _: record_index):
        segments = list(group)
        if index - 1 in rejected_indices:  # the prefix was shared with a segment that is not yielded
            segments[0] = replace(segments[0], shared_chars=0)
        if index not in rejected_indices:
            yield from segments


def align_batches_to_records(batches: Batches) -> Batches:
    """Move the segments of an incomplete record from the end of each batch to the start of the next."""
    pending: list[TextSegment] = []
    for batch, is_final in batches:
        pending += batch
        stop = next((index for index in range(len(pending), 0, -1) if _ends_record(pending[index - 1])), 0)
        if stop:
            yield pending[:stop], is_final
            del pending[:stop]


def _ends_record(segment: TextSegment) -> bool:
    candidate = cast(Candidate, segment.document)
    return segment.is_last and candidate.choice_index == candidate.choice_count - 1
