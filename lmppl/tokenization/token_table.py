"""Build a table of tokens from segments, with each token's span in the source text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmppl.data.documents import TextSegment
from lmppl.data.writing_systems import is_unspaced
from lmppl.errors import InputError
from lmppl.tokenization.base import Tokenizer
from lmppl.tokenization.pretokenized import encode_segments
from lmppl.tokenization.segmentation import split_shared_prefixes
from lmppl.utils.columns import Bools, Columns, Floats, Ints, PrefixSums, compute_offsets, concatenate_ranges

# By code point. U+3000 is the last whitespace character.
_IS_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])


@dataclass
class TokenTable(Columns):
    """One row per token, including BOS and EOS. The spans partition each document's text."""

    id: Ints
    document: Ints
    start: Ints  # in characters
    end: Ints
    num_bytes: Ints  # of scored text in the span
    num_words: Ints  # that begin in the span
    target: Bools  # whether the token is to be scored
    word_start: Bools | None = None
    weight: Floats | None = None
    undecoded_bytes: Floats | None = None  # this token's portion of its segment's undecoded bytes


def tokenize_segments(
    segments: Sequence[TextSegment],
    tokenizer: Tokenizer,
    special_tokens: bool,
    bos_id: int | None,
    eos_id: int | None,
    measures_text: bool = True,
) -> TokenTable:
    """Tokenize `segments`, inserting `bos_id` before and `eos_id` after each document unless they are None.

    Documents are numbered from 0, and spans index the concatenated texts of the segments. Without `measures_text`,
    `num_bytes` and `num_words` may be left at zero.
    """
    if any(segment.shared_chars for segment in segments):
        distinct_segments, indices = split_shared_prefixes(segments, tokenizer, special_tokens)
        tokens, counts = _tokenize_batch(distinct_segments, tokenizer, special_tokens, bos_id, eos_id)
        if _are_segments_exact(distinct_segments, tokens, counts):
            return _concatenate_segments(distinct_segments, np.array(indices), tokens, counts)
    return _tokenize_batch(segments, tokenizer, special_tokens, bos_id, eos_id, measures_text)[0]


def _are_segments_exact(segments: Sequence[TextSegment], tokens: TokenTable, counts: Ints) -> bool:
    """Return True if the `tokens` of the split `segments` have the same measurements as before the split.

    `undecoded_bytes` is prorated over an unsplit segment. Also, the first token after a split must not be a target:
    without the split, its span or that of the previous token may cross that offset.
    """
    follows_split = np.array(
        [bool(segment.left_context) and segment.spans is not None for segment in segments]
    )
    return bool(
        tokens.undecoded_bytes is None
        and counts[follows_split].all()
        and not tokens.target[compute_offsets(counts)[follows_split]].any()
    )


def _concatenate_segments(
    segments: Sequence[TextSegment], indices: Ints, tokens: TokenTable, counts: Ints
) -> TokenTable:
    """Return the tokens of the segments at `indices`, given the `tokens` of all `segments` and their `counts`."""
    lengths = np.array([len(segment.text) for segment in segments])
    is_first = np.array([segment.is_first for segment in segments])[indices]
    rows, counts = concatenate_ranges(compute_offsets(counts)[indices], counts[indices]), counts[indices]
    concatenated = tokens.map_columns(lambda column: column.take(rows))
    concatenated.document = np.repeat(np.cumsum(is_first) - is_first[0], counts)
    shifts = np.repeat(compute_offsets(lengths[indices]) - compute_offsets(lengths)[indices], counts)
    concatenated.start += shifts
    concatenated.end += shifts
    return concatenated


def _tokenize_batch(
    segments: Sequence[TextSegment],
    tokenizer: Tokenizer,
    special_tokens: bool,
    bos_id: int | None,
    eos_id: int | None,
    measures_text: bool = True,
) -> tuple[TokenTable, Ints]:
    """Tokenize each segment without splitting it. Also return each one's token count, including BOS and EOS."""
    is_chat = np.array([segment.document.messages is not None for segment in segments])
    if is_chat.any() and not is_chat.all():
        raise InputError("The data mixes conversations and plain text. Score them as two corpora.")
    special_tokens = special_tokens or bool(is_chat.any())
    encoded = encode_segments(segments, tokenizer, special_tokens)
    counts = encoded.counts
    lengths = np.array([len(segment.text) for segment in segments])
    is_first = np.array([not segment.left_context for segment in segments])
    char_offsets, token_offsets, has_tokens = compute_offsets(lengths), compute_offsets(counts), counts > 0
    documents = np.cumsum(is_first) - is_first[0]

    # Text outside every token, such as whitespace under WordPiece, joins the span of the next token, or the last.
    end = np.maximum.accumulate(encoded.ends + np.repeat(char_offsets, counts))
    end[(token_offsets + counts - 1)[has_tokens]] = (char_offsets + lengths)[has_tokens]
    start = np.roll(end, 1)
    start[token_offsets[has_tokens]] = char_offsets[has_tokens]
    if measures_text or encoded.word_starts is not None or any(s.spans is not None for s in segments):
        code_points = np.frombuffer("".join(s.text for s in segments).encode("utf-32-le"), np.uint32)
        target, num_bytes, num_words = _measure_spans(segments, code_points, char_offsets, start, end)
    else:
        target, (num_bytes, num_words) = np.ones(len(end), bool), np.zeros((2, len(end)), np.int32)
    if encoded.word_starts is not None:  # in a script without spaces, each token is a word
        is_unspaced_char = np.append(False, is_unspaced(code_points))
        encoded.word_starts |= is_unspaced_char[start] | is_unspaced_char[end]
    target = target if encoded.target_mask is None else encoded.target_mask
    for index, segment in enumerate(segments):
        if segment.document.original_size and counts[index]:
            rows = slice(token_offsets[index], token_offsets[index] + counts[index])
            num_bytes[rows] = num_words[rows] = 0
            if segment.is_last:
                num_bytes[rows.stop - 1], num_words[rows.stop - 1] = segment.document.original_size
    tokens = TokenTable(
        encoded.ids,
        np.repeat(documents, counts),
        start,
        end,
        num_bytes,
        num_words,
        target,
        encoded.word_starts,
        encoded.weights,
    )
    if encoded.undecoded_fractions is not None and encoded.undecoded_fractions.any():
        tokens.undecoded_bytes = np.repeat(encoded.undecoded_fractions, counts) * num_bytes

    needs_bos = is_first & ~is_chat & (bos_id is not None)  # a chat template adds its own BOS
    needs_eos = np.array([segment.is_last for segment in segments]) & ~is_chat & (eos_id is not None)
    if special_tokens or encoded.target_mask is not None:  # formatted text and token ids may include BOS too
        bos_ids = {bos_id} | (tokenizer.bos_candidates if encoded.target_mask is not None else set())
        indices_with_bos = np.flatnonzero(needs_bos & has_tokens)
        indices_with_bos = indices_with_bos[
            np.isin(encoded.ids[token_offsets[indices_with_bos]], np.array(list(bos_ids - {None})))
        ]
        needs_bos[indices_with_bos] = target[token_offsets[indices_with_bos]] = False
    if tokenizer.adds_eos_per_line:
        needs_eos &= is_first & ~has_tokens
    elif encoded.target_mask is not None:
        needs_eos[has_tokens] &= encoded.ids[(token_offsets + counts - 1)[has_tokens]] != eos_id
    with_special_tokens = _insert_special_tokens(
        tokens,
        counts,
        documents,
        (needs_bos, bos_id, char_offsets),
        (needs_eos, eos_id, char_offsets + lengths),
    )
    return with_special_tokens, counts + needs_bos + needs_eos


def _measure_spans(
    segments: Sequence[TextSegment], code_points: Ints, char_offsets: Ints, start: Ints, end: Ints
) -> tuple[Bools, Ints, Ints]:
    """Return, per span: whether it contains scored text, its scored byte count, and how many words start in it."""
    is_visible = code_points > ord(" ")
    non_ascii_or_control = np.flatnonzero((code_points < ord(" ")) | (code_points > 0x7F))
    is_visible[non_ascii_or_control] = ~_IS_SPACE.take(code_points.take(non_ascii_or_control), mode="clip")
    sizes = np.ones(len(code_points), np.uint8)
    sizes[non_ascii_or_control] = np.searchsorted(
        [0, 0x80, 0x800, 0x10000], code_points.take(non_ascii_or_control), side="right"
    )

    target = np.ones(len(end), bool)
    if any(segment.spans is not None for segment in segments):
        is_source, is_marker = np.zeros((2, len(code_points)), bool)
        for char_offset, segment in zip(char_offsets, segments, strict=True):
            spans = [(0, len(segment.text))] if segment.spans is None else segment.spans
            for mask, mask_spans in ((is_source, spans), (is_marker, segment.markers)):
                for low, high in mask_spans:
                    mask[char_offset + low : char_offset + high] = True
        # A continuation token of a split character has an empty span, and is a target if that character is.
        scored_sums = PrefixSums(is_source | is_marker)
        target = scored_sums[end] > scored_sums[np.minimum(start, np.maximum(end - 1, 0))]
        is_visible, sizes = is_visible & is_source, sizes * is_source
    in_word = np.append(False, is_visible)
    in_word[char_offsets] = [
        bool(segment.left_context and segment.left_context[-1].strip()) for segment in segments
    ]

    # A span begins where the one before it ends, unless a segment without tokens lies between.
    gap_indices = np.flatnonzero(start != np.append(0, end[:-1]))

    def sum_per_span(values: np.ndarray) -> Ints:
        sums = PrefixSums(values)
        counts = np.diff(sums[end], prepend=0)
        counts[gap_indices] = sums[end[gap_indices]] - sums[start[gap_indices]]
        return counts.astype(np.int32)

    return target, sum_per_span(sizes), sum_per_span(is_visible & ~in_word[:-1])


_Insertion = tuple[Bools, int | None, Ints]  # segment mask, token id, char offsets


def _insert_special_tokens(
    tokens: TokenTable, counts: Ints, documents: Ints, bos: _Insertion, eos: _Insertion
) -> TokenTable:
    """Insert BOS before and EOS after the segments that `bos` and `eos` select."""
    totals = counts + bos[0] + eos[0]
    token_offsets, row_count = compute_offsets(totals), int(totals.sum())
    is_text_token = np.ones(row_count, bool)
    is_text_token[token_offsets[bos[0]]] = is_text_token[(token_offsets + totals - 1)[eos[0]]] = False

    def expand_column(column: np.ndarray) -> np.ndarray:
        expanded = np.zeros(row_count, column.dtype)
        expanded[is_text_token] = column
        return expanded

    result = tokens.map_columns(expand_column)
    for (mask, token_id, offsets), rows in ((bos, token_offsets), (eos, token_offsets + totals - 1)):
        if token_id is not None:
            indices = rows[mask]
            result.id[indices], result.document[indices] = token_id, documents[mask]
            result.start[indices] = result.end[indices] = offsets[mask]
    ends = (token_offsets + totals - 1)[eos[0]]
    result.target[ends] = True
    if result.word_start is not None:
        result.word_start[ends] = True
    return result
