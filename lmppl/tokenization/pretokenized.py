"""Segment pretokenized documents. The ids are scored unchanged, and decoded only for byte counts, words and rows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise, starmap

import numpy as np

from lmppl.data.documents import Document, IdBlock, TextSegment, TokenIds
from lmppl.data.formats.token_ids import BLOCK_IDS
from lmppl.errors import InputError, VocabularyMismatchError
from lmppl.tokenization.base import EncodedBatch, Tokenizer
from lmppl.tokenization.token_bytes import TokenBytes
from lmppl.utils.columns import Bools, Ints, compute_offsets, concatenate_ranges

SEGMENT_IDS = 1 << 14
MAX_CHARACTER_IDS = 4  # maximum number of tokens that one character can span


def decode_in_batches(
    documents: Iterable[Document], tokenizer: Tokenizer
) -> Iterator[Document | TextSegment]:
    """Replace each short document of token ids with its segment. Decoding each alone is several times slower."""
    documents = iter(documents)
    if (first := next(documents, None)) is None:
        return documents
    documents = chain([first], documents)
    if not isinstance(first.text, TokenIds) or any(tokenizer.affix_ids):
        return documents
    return _iter_decoded_documents(documents, tokenizer)


def _iter_decoded_documents(
    documents: Iterator[Document], tokenizer: Tokenizer
) -> Iterator[Document | TextSegment]:
    batch: list[Document] = []
    blocks: list[IdBlock] = []
    id_count = 0
    for document in documents:
        if block := _get_short_block(document):
            batch.append(document)
            blocks.append(block)
            id_count += len(block[0])
        if not block or id_count >= 2 * SEGMENT_IDS:
            yield from _decode_batch(batch, blocks, tokenizer)
            batch, blocks, id_count = [], [], 0
        if not block:
            yield document
    yield from _decode_batch(batch, blocks, tokenizer)


def _get_short_block(document: Document) -> IdBlock | None:
    """Return the ids of `document` if they are in memory and fit in one segment."""
    source = document.text
    if isinstance(source, TokenIds) and isinstance(source.blocks, list) and len(source.blocks) == 1:
        return source.blocks[0] if 0 < len(source.blocks[0][0]) <= SEGMENT_IDS else None
    return None


def _decode_batch(
    documents: list[Document], blocks: list[IdBlock], tokenizer: Tokenizer
) -> list[Document] | list[TextSegment]:
    """Decode the concatenated `blocks`. Return `documents` if an id is invalid or the result could differ."""
    if len(documents) < 2:
        return documents
    token_bytes = tokenizer.token_bytes
    ids = np.concatenate([ids for ids, _ in blocks], dtype=np.int64, casting="unsafe")
    if ids.min() < 0 or ids.max() >= len(token_bytes.sizes):
        return documents
    counts = np.array([len(ids) for ids, _ in blocks])
    starts = compute_offsets(counts)
    if (decoded := _decode_concatenated_ids(ids, starts, token_bytes)) is None:
        return documents
    text, ends = decoded
    char_starts = np.append(0, ends[starts[1:] - 1])
    ids, ends = ids.astype(np.int32), ends - np.repeat(char_starts, counts)
    all_targets = np.ones(len(ids), bool)
    token_slices = map(slice, starts.tolist(), (starts + counts).tolist())
    char_slices = starmap(slice, pairwise([*char_starts.tolist(), len(text)]))
    return [
        TextSegment(
            document,
            text[chars],
            ids=ids[tokens],
            ends=ends[tokens],
            target_mask=all_targets[tokens] if target_mask is None else target_mask,
        )
        for document, (_, target_mask), tokens, chars in zip(
            documents, blocks, token_slices, char_slices, strict=True
        )
    ]


def _decode_concatenated_ids(ids: Ints, starts: Ints, token_bytes: TokenBytes) -> tuple[str, Ints] | None:
    """Decode documents that begin at the indices `starts`. Return None if a character might span two of them."""
    if not token_bytes.adds_space:
        text, ends = token_bytes.decode(ids, is_start=True)
    elif token_bytes.sizes[special_id := token_bytes.sizes.argmin()] == 0:
        # A special token before each document removes its added space, as the start of a text does.
        text, ends = token_bytes.decode(np.insert(ids, starts, special_id), is_start=True)
        ends = np.delete(ends, starts + np.arange(len(starts)))
    else:
        return None
    # The tokens of each document up to the first that adds a character.
    stops = np.minimum(np.searchsorted(ends, ends[starts[1:] - 1], side="right") + 1, len(ids))
    leading_ids = ids[
        concatenate_ranges(starts[1:], np.minimum(stops, np.append(starts[2:], len(ids))) - starts[1:])
    ]
    return None if token_bytes.starts_inside_char[leading_ids].any() else (text, ends)


def segment_token_ids(document: Document, token_ids: TokenIds, tokenizer: Tokenizer) -> Iterator[TextSegment]:
    token_bytes, (prefix, suffix) = tokenizer.token_bytes, tokenizer.affix_ids
    ids, target_mask, left_context = np.zeros(0, np.int32), np.zeros(0, bool), ""

    def create_segment(stop: int, is_last: bool) -> TextSegment:
        start = len(prefix) if not left_context and tuple(ids[: len(prefix)]) == prefix else 0
        if is_last and suffix and tuple(ids[-len(suffix) :]) == suffix:
            stop -= len(suffix)
        text, ends = token_bytes.decode(ids[start:stop], is_start=not left_context)
        return TextSegment(
            document,
            text,
            left_context,
            is_last,
            ids=ids[start:stop],
            ends=ends,
            target_mask=target_mask[start:stop],
        )

    for block_ids, block_mask in _iter_validated_blocks(document, token_ids, tokenizer):
        ids, target_mask = np.concatenate([ids, block_ids]), np.concatenate([target_mask, block_mask])
        while len(ids) > 2 * SEGMENT_IDS:
            next_ids = ids[SEGMENT_IDS : SEGMENT_IDS + MAX_CHARACTER_IDS]
            stop = SEGMENT_IDS + int(token_bytes.starts_inside_char[next_ids].argmin())
            yield (segment := create_segment(stop, is_last=False))
            ids, target_mask, left_context = ids[stop:], target_mask[stop:], segment.text[-1:] or " "
    yield create_segment(len(ids), is_last=True)


def _iter_validated_blocks(
    document: Document, token_ids: TokenIds, tokenizer: Tokenizer
) -> Iterator[tuple[Ints, Bools]]:
    position, vocab_size = token_ids.offset, len(tokenizer.token_bytes.sizes)
    for ids, target_mask in token_ids.iter_blocks(BLOCK_IDS):
        if ids.min() < 0 or ids.max() >= vocab_size:
            invalid_index = int(((ids < 0) | (ids >= vocab_size)).argmax())
            raise VocabularyMismatchError(
                document.location,
                document.number,
                f"the id {ids[invalid_index]} at position {position + invalid_index:,} is outside the "
                f"vocabulary of {tokenizer.name}, 0 to {vocab_size - 1}. Check the model, and any --id-dtype.",
            )
        position += len(ids)
        yield ids.astype(np.int32), np.ones(len(ids), bool) if target_mask is None else target_mask


def encode_segments(
    segments: Sequence[TextSegment], tokenizer: Tokenizer, special_tokens: bool
) -> EncodedBatch:
    """Encode text segments, or concatenate the ids of pretokenized ones."""
    pretokenized = [segment for segment in segments if segment.ids is not None]
    if not pretokenized:
        return tokenizer.encode(segments, special_tokens)
    if any(segment.text and segment.ids is None for segment in segments):
        raise InputError("The data mixes token ids and text. Score them as two corpora.")
    ids, ends, target_mask = (
        np.concatenate([getattr(p, name) for p in pretokenized]) for name in ("ids", "ends", "target_mask")
    )
    counts = np.array([0 if segment.ids is None else len(segment.ids) for segment in segments])
    undecoded_fractions = None if tokenizer.token_bytes.is_exact else np.full(len(segments), np.nan)
    return EncodedBatch(ids, ends, counts, undecoded_fractions=undecoded_fractions, target_mask=target_mask)
