"""Split the n-gram lines of an ARPA file into fields and parse their numbers, without a Python object per field."""

from typing import NamedTuple

import numpy as np
from numba import uint64

from lmppl.models.ngram.arpa_sections import ArpaBlock, ArpaSyntaxError
from lmppl.tokenization.word_index import WordSpans
from lmppl.utils.columns import Floats, Ints
from lmppl.utils.hash_index import PADDING
from lmppl.utils.jit import compile_inline, compile_kernel

LOG_PROB_TOLERANCE = 1e-4  # IRSTLM writes log-probabilities that are a little above zero
MAX_MAGNITUDE = 1e30  # a logarithm below its negative stands for a probability of zero
_TAB, _NEWLINE, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _LOWER_E, _UPPER_E = b"\t\n +-.09eE"
_POWERS_OF_TEN = 10.0 ** np.arange(300)


class ArpaFields(NamedTuple):
    """The fields of the nonblank lines of a block."""

    lines: Ints  # line numbers
    words: WordSpans  # the first word of each line, then the second of each, and so on
    log_probs: Floats
    backoffs: Floats  # 0 where a line has none


def parse_fields(block: ArpaBlock) -> ArpaFields:
    data, order = b"".join([block.data, b"\n", PADDING]), block.order
    codes = np.frombuffer(data, np.uint8)[: -len(PADDING)]
    separators = np.empty(len(codes), np.uint32)
    separators = separators[: _find_separators(codes, separators)]
    max_row_count = len(separators) // (order + 1) + 1
    starts, stops = np.empty((2, order + 2, max_row_count), np.uint32)
    lines = np.empty(max_row_count, np.int64)
    row_count, is_valid = _split_lines(codes, separators, block.line, starts, stops, lines)
    if not is_valid:
        reason = (
            f"expected a log-probability, {order} word{'s' * (order > 1)} and an optional back-off weight"
        )
        raise ArpaSyntaxError(lines[row_count], reason)

    starts, stops, lines = starts[:, :row_count], stops[:, :row_count], lines[:row_count]
    log_probs, backoffs = (_parse_logarithms(WordSpans(data, starts[i], stops[i]), lines) for i in (0, -1))
    if (is_positive := log_probs > LOG_PROB_TOLERANCE).any():
        reason = "the log-probability is positive, so the probability is above 1"
        raise ArpaSyntaxError(lines[is_positive.argmax()], reason)
    words = WordSpans(data, starts[1:-1].ravel(), stops[1:-1].ravel())
    return ArpaFields(lines, words, np.minimum(log_probs, 0), backoffs)


def _parse_logarithms(fields: WordSpans, lines: Ints) -> Floats:
    values = np.empty(len(lines), np.float32)
    _parse_numbers(np.frombuffer(fields.data, np.uint8), fields.starts, fields.stops, values)
    unparsed_rows = np.flatnonzero(np.isnan(values))
    for row, text in zip(unparsed_rows, fields.get_words(unparsed_rows), strict=True):
        if text.lower() not in (b"-inf", b"-infinity"):
            raise ArpaSyntaxError(lines[row], f"{text.decode()[:40]!r} is not a valid logarithm")
    values[unparsed_rows] = -np.inf
    return values


@compile_kernel
def _find_separators(codes: Ints, offsets: Ints) -> int:
    """Write the offsets of the separators, and return their count. As in KenLM, a form feed is not one."""
    count = uint64(0)
    for offset in range(len(codes)):
        offsets[count] = offset
        count += uint64((codes[offset] == _SPACE) | (codes[offset] == _TAB) | (codes[offset] == _NEWLINE))
    return count


@compile_kernel
def _split_lines(
    codes: Ints, separators: Ints, line: int, starts: Ints, stops: Ints, lines: Ints
) -> tuple[int, bool]:
    """Fill `starts` and `stops` [order + 2, rows] and `lines`, up to a line with too few or too many fields.

    Return the number of valid rows, and whether those are all. A missing back-off weight gets an empty span.
    """
    one, field_count = uint64(1), uint64(len(starts))
    row, field, start = uint64(0), uint64(0), 0
    for stop in separators:
        if stop > start:
            lines[row] = line
            if field == field_count:
                return row, False
            starts[field, row], stops[field, row] = start, stop
            field += one
        start = stop + 1
        if codes[stop] == _NEWLINE:
            if field + one == field_count:
                starts[field, row] = stops[field, row] = stop
            elif uint64(0) < field < field_count:
                return row, False
            row, field, line = row + uint64(field > 0), uint64(0), line + 1
    return row, True


@compile_inline
def _parse_sign(codes: Ints, offset: np.uint64) -> tuple[int, np.uint64]:
    """Return the optional sign at `offset` as 1 or -1, and the offset after it."""
    is_negative = codes[offset] == _MINUS
    return 1 - 2 * is_negative, offset + uint64(is_negative | (codes[offset] == _PLUS))


@compile_inline
def _parse_digits(codes: Ints, offset: np.uint64, value: int) -> tuple[int, int, int, np.uint64]:
    """Append the digits at `offset` to `value`, up to 18 in all.

    Return the new value, the numbers of digits that were read and that were dropped, and the offset after them.
    """
    count = dropped_count = 0
    while codes[offset] >= _ZERO and codes[offset] <= _NINE:
        if value < 10**17:
            value = 10 * value + (codes[offset] - _ZERO)
        else:
            dropped_count += 1
        count, offset = count + 1, offset + uint64(1)
    return value, count, dropped_count, offset


@compile_kernel
def _parse_numbers(codes: Ints, starts: Ints, stops: Ints, values: Floats) -> None:
    """Parse decimal numbers, each followed by a separator. An empty span gives 0, and an invalid one NaN."""
    for row in range(len(values)):
        sign, offset = _parse_sign(codes, uint64(starts[row]))
        mantissa, digit_count, exponent, offset = _parse_digits(codes, offset, 0)
        if codes[offset] == _POINT:
            mantissa, count, dropped_count, offset = _parse_digits(codes, offset + uint64(1), mantissa)
            digit_count, exponent = digit_count + count, exponent - count + dropped_count
        is_valid = digit_count > 0 or starts[row] == stops[row]
        if codes[offset] == _LOWER_E or codes[offset] == _UPPER_E:
            exponent_sign, offset = _parse_sign(codes, offset + uint64(1))
            magnitude, count, _, offset = _parse_digits(codes, offset, 0)
            is_valid, exponent = is_valid and count > 0, exponent + exponent_sign * magnitude
        scale = _POWERS_OF_TEN[min(abs(exponent), len(_POWERS_OF_TEN) - 1)]
        value = sign * (mantissa / scale if exponent < 0 else mantissa * scale)
        if not is_valid or offset != stops[row] or value >= MAX_MAGNITUDE:
            value = np.nan
        values[row] = -np.inf if value < -MAX_MAGNITUDE else value
