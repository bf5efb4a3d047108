"""Split long documents into segments that can be tokenized in parallel, with the same ids as the unsplit text."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from lmppl.data.documents import BagOfWords, Document, TextSegment, TokenIds
from lmppl.errors import BadRecordError
from lmppl.tokenization import chat
from lmppl.tokenization.bag_of_words import BagOfWordsTokenizer
from lmppl.tokenization.base import Tokenizer
from lmppl.tokenization.pretokenized import decode_in_batches, segment_token_ids

SEGMENT_CHARS = 1 << 14
MARGIN_CHARS = 128  # longer than any token, and than WordPiece's limit of 100 characters per word
MAX_UNSPLIT_CHARS = 1 << 22
MAX_BOUNDARY_ATTEMPTS = 8
MIN_SHARED_CHARS = 512  # a shorter shared prefix is tokenized again with each segment

# The end of a word, or of any run of visible characters. No pre-tokenizer looks back across such a change.
_BOUNDARY_CANDIDATE = re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?=\s)")


def segment_documents(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    reject: Callable[[BadRecordError], None],
    special_tokens: bool,
    has_encoder_context: bool = False,
) -> Iterator[TextSegment]:
    """Yield the segments of `documents`. With `has_encoder_context`, a context is not prepended to the text."""
    if isinstance(tokenizer, BagOfWordsTokenizer):
        yield from (TextSegment(tokenizer.to_bag_of_words(document), "") for document in documents)
        return
    previous_context = ""
    for document in decode_in_batches(documents, tokenizer):
        if isinstance(document, TextSegment):
            yield document
            continue
        text = document.text
        if (
            type(text) is str
            and len(text) < 2 * SEGMENT_CHARS
            and not (document.context or document.messages)
        ):
            previous_context = ""
            yield TextSegment(document, text)
            continue
        segments = _segment_document(document, tokenizer, special_tokens, has_encoder_context)
        try:
            first_segment = next(segments)
        except BadRecordError as error:  # a document can be skipped only before its first segment is scored
            if (error.location, error.number) != (document.location, document.number):
                raise
            reject(error)
        else:
            has_context = first_segment.spans and document.messages is None
            context = document.context or "" if has_context and tokenizer.can_share_prefixes else ""
            first_segment.shared_chars = _count_shared_chars(previous_context, context)
            previous_context = context
            yield first_segment
            yield from segments


def _segment_document(
    document: Document, tokenizer: Tokenizer, special_tokens: bool, has_encoder_context: bool
) -> Iterator[TextSegment]:
    if _count_unsplittable_chars(document) > MAX_UNSPLIT_CHARS:
        raise document.create_error(
            f"it has a context or is a conversation, and is over {MAX_UNSPLIT_CHARS:,} characters. "
            "Shorten it, or score it as plain text."
        )
    if isinstance(document.text, TokenIds):
        yield from segment_token_ids(document, document.text, tokenizer)
    elif document.messages is not None:
        yield chat.render_conversation(document, tokenizer)
    elif document.context and not has_encoder_context:
        text = document.context + "".join(document.iter_blocks())
        yield TextSegment(document, text, spans=[(len(document.context), len(text))])
    else:
        yield from _split_text(document, tokenizer, special_tokens)


def batch_segments(
    stream: Iterable[TextSegment], budgets: Iterator[int], shared_budget: int = 0
) -> Iterator[tuple[list[TextSegment], bool]]:
    """Yield `(batch, is_final)` pairs. Each batch has about as many bytes as the next value of `budgets`.

    In each batch, up to `shared_budget` bytes of shared prefixes do not count toward that budget.
    """
    batch: list[TextSegment] = []
    remaining_bytes, remaining_shared_bytes = next(budgets), shared_budget
    for segment in stream:
        if remaining_bytes <= 0:
            yield batch, False
            batch, remaining_bytes, remaining_shared_bytes = [], next(budgets), shared_budget
        batch.append(segment)
        char_bytes = 1 if segment.text.isascii() else 2
        remaining_bytes -= 16 + len(segment.text) * char_bytes
        if segment.shared_chars:
            exempt_bytes = min(remaining_shared_bytes, segment.shared_chars * char_bytes)
            remaining_bytes += exempt_bytes
            remaining_shared_bytes -= exempt_bytes
        elif isinstance(bag := segment.document.text, BagOfWords):
            remaining_bytes -= 8 * len(bag.terms)
        elif segment.ids is not None:
            remaining_bytes -= max(0, len(segment.ids) - len(segment.text))  # special tokens have no text
    if batch:
        yield batch, True


def _count_unsplittable_chars(document: Document) -> int:
    """Return the length of a document with scored spans, which is tokenized in one piece, and 0 for any other."""
    if document.messages is not None:
        return sum(len(str(message.get("content"))) for message in document.messages)
    return len(document.context) + len(str(document.text)) if document.context else 0


def _split_text(document: Document, tokenizer: Tokenizer, special_tokens: bool) -> Iterator[TextSegment]:
    """Split a plain document. The segments depend only on the text, not on the blocks in which it is read."""
    text, left_context, search_start = "", "", SEGMENT_CHARS
    for block in document.iter_blocks():
        for offset in range(0, len(block), SEGMENT_CHARS):
            text += block[offset : offset + SEGMENT_CHARS]
            while len(text) >= search_start + SEGMENT_CHARS + MARGIN_CHARS:
                if boundary := _find_next_boundary(text, search_start, tokenizer, special_tokens):
                    yield TextSegment(document, text[:boundary], left_context, is_last=False)
                    text, left_context = text[boundary:], text[boundary - MARGIN_CHARS : boundary]
                    search_start = SEGMENT_CHARS
                elif (search_start := search_start + SEGMENT_CHARS) > MAX_UNSPLIT_CHARS:
                    raise document.create_error(
                        f"the text runs for over {MAX_UNSPLIT_CHARS:,} characters with "
                        "no word boundary at which to segment it for the tokenizer. Split it into documents."
                    )
    yield TextSegment(document, text, left_context)


def _find_next_boundary(text: str, start: int, tokenizer: Tokenizer, special_tokens: bool) -> int | None:
    """Return a safe boundary within `SEGMENT_CHARS` from `start`, or None."""
    if tokenizer.can_split_anywhere:
        return start
    matches = _BOUNDARY_CANDIDATE.finditer(text, start, start + SEGMENT_CHARS)
    return _choose_boundary(text, (match.start() for match in matches), tokenizer, special_tokens)


def _count_shared_chars(first: str, second: str) -> int:
    """Return the length of the common prefix, or 0 if that is under `MIN_SHARED_CHARS`."""
    if len(first) < MIN_SHARED_CHARS or not second.startswith(first[:MIN_SHARED_CHARS]):
        return 0
    return len(first) if second.startswith(first) else chat.count_common_prefix_chars(first, second)


def split_shared_prefixes(
    batch: Sequence[TextSegment], tokenizer: Tokenizer, special_tokens: bool
) -> tuple[list[TextSegment], list[int]]:
    """Split each item of `batch` near the end of the prefix that it shares with the previous item, and with the next.

    Return the distinct segments, and the indices of those that give `batch` when concatenated.
    """
    segments: list[TextSegment] = []
    indices: list[int] = []
    # The segment prefix_indices[i] is text[boundaries[i] : boundaries[i + 1]].
    boundaries, prefix_indices = [0], list[int]()
    next_shared_chars = [*(segment.shared_chars for segment in batch[1:]), 0]
    for segment, next_chars in zip(batch, next_shared_chars, strict=True):
        # `_is_safe_boundary` read `MARGIN_CHARS` past a boundary, so it is reused only if those are shared too.
        while prefix_indices and boundaries[-1] + MARGIN_CHARS > segment.shared_chars:
            del boundaries[-1], prefix_indices[-1]
        for shared_chars in (segment.shared_chars, next_chars):
            if shared_chars - boundaries[-1] < MIN_SHARED_CHARS:
                continue
            text, stop = segment.text, shared_chars - MARGIN_CHARS
            matches = reversed(list(_BOUNDARY_CANDIDATE.finditer(text, stop - MARGIN_CHARS, stop)))
            # Some decoders strip a leading space, so a left context that starts with one would count as undecoded.
            candidates = (m.start() for m in matches if text[m.start() - MARGIN_CHARS] != " ")
            if boundary := _choose_boundary(text, candidates, tokenizer, special_tokens):
                prefix_indices.append(len(segments))
                segments.append(_slice_segment(segment, boundaries[-1], boundary))
                boundaries.append(boundary)
        indices += [*prefix_indices, len(segments)]
        segments.append(
            _slice_segment(segment, boundaries[-1], len(segment.text)) if prefix_indices else segment
        )
    return segments, indices


def _slice_segment(segment: TextSegment, start: int, stop: int) -> TextSegment:
    """Return the characters [start, stop) of `segment`. Each offset is inside its context or at an end."""
    is_last = stop == len(segment.text)
    return TextSegment(
        segment.document,
        segment.text[start:stop],
        left_context=segment.text[max(0, start - MARGIN_CHARS) : start],
        is_last=is_last,
        spans=[(low - start, high - start) for low, high in segment.spans or () if is_last],
    )


def _choose_boundary(
    text: str, candidates: Iterable[int], tokenizer: Tokenizer, special_tokens: bool
) -> int | None:
    """Return the first safe boundary among the first `MAX_BOUNDARY_ATTEMPTS` candidates."""
    return next(
        (
            c
            for c in islice(candidates, MAX_BOUNDARY_ATTEMPTS)
            if _is_safe_boundary(text, c, tokenizer, special_tokens)
        ),
        None,
    )


def _is_safe_boundary(text: str, boundary: int, tokenizer: Tokenizer, special_tokens: bool) -> bool:
    """Return True if splitting `text` at `boundary` leaves the surrounding tokens unchanged."""
    left, right = text[boundary - MARGIN_CHARS : boundary], text[boundary : boundary + MARGIN_CHARS]
    if not _BOUNDARY_CANDIDATE.search(
        left
    ):  # the tokenization of a longer run may depend on its start offset
        return False
    if tokenizer.is_known_boundary(text, boundary):
        return True
    empty_document = Document("")
    unsplit = TextSegment(empty_document, left + right, is_last=False)
    parts = [
        TextSegment(empty_document, left, is_last=False),
        TextSegment(empty_document, right, left, is_last=False),
    ]
    encoded = tokenizer.encode([unsplit, *parts], special_tokens)
    unsplit_count, left_count, _ = encoded.counts
    ends = encoded.ends + len(left) * (np.arange(len(encoded.ids)) >= unsplit_count + left_count)
    return all(
        np.array_equal(column[:unsplit_count], column[unsplit_count:]) for column in (encoded.ids, ends)
    )
