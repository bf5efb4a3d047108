"""Read an ARPA file into a vocabulary and hash tables. Blocks of lines are parsed in parallel."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmppl.errors import ModelError
from lmppl.models.ngram.arpa_fields import ArpaFields, parse_fields
from lmppl.models.ngram.arpa_sections import ArpaBlock, ArpaSections, ArpaSyntaxError
from lmppl.models.ngram.probing import ProbingModel, ProbingTable, compute_ngram_keys
from lmppl.tokenization.word_index import WordIndex
from lmppl.utils import host
from lmppl.utils.columns import Floats, Ints, mark_run_starts
from lmppl.utils.file_io import open_bytes
from lmppl.utils.host import map_in_threads, trim_heap
from lmppl.utils.text_decoding import read_blocks

BLOCK_BYTES = 1 << 18
MIN_NGRAM_BYTES = 4  # even in a compressed file; it limits what a corrupt count in the header allocates
_REPEATED_NGRAM = "an earlier line has this n-gram"


class _NgramBlock(NamedTuple):
    """Some n-grams of one order above 1."""

    order: int
    lines: Ints  # line numbers
    keys: Ints
    prefix_keys: Ints  # of the n-grams without their last word, with consecutive duplicates removed
    suffix_keys: Ints  # and without their first
    log_probs: Floats
    backoffs: Floats


def read_arpa(path: Path, encoding: str) -> tuple[list[str], ProbingModel]:
    """Read an ARPA file. Return its vocabulary without UNK, EOS and BOS, and the model."""
    try:
        with open_bytes(path) as stream:
            sections = ArpaSections(read_blocks(stream, path, encoding, BLOCK_BYTES), path)
            unigrams, blocks = _read_unigrams(iter(sections))
            words = _list_words(unigrams)
            if not words[2:-1]:
                raise ModelError(f"{path} lists no words under \\1-grams:. Write the model again.")
            word_index = WordIndex(words, range(len(words)))
            model = _create_unigram_model(unigrams, word_index, len(words))
            counts = [sum(len(fields.lines) for fields in unigrams)]
            del unigrams
            ngrams = map_in_threads(
                partial(_parse_ngrams, word_index), blocks, prefetch_count=host.THREAD_COUNT
            )
            for order, section in groupby(ngrams, attrgetter("order")):
                capacity = min(sections.declared_counts.get(order, 0), path.stat().st_size // MIN_NGRAM_BYTES)
                table = ProbingTable.create_empty(
                    capacity, has_backoffs=order + 1 in sections.declared_counts
                )
                counts.append(_fill_table(table, section, model.tables[-1] if model.tables else None))
                model.tables.append(table)
                trim_heap()  # blocks of varying sizes fragment it
    except ArpaSyntaxError as error:
        line, reason = error.args
        raise ModelError(f"{path}, line {line}: {reason}. Fix or remove that line.") from None
    sections.validate_counts(counts)
    return list(map(bytes.decode, words[2:-1])), model


def _read_unigrams(blocks: Iterator[ArpaBlock]) -> tuple[list[ArpaFields], Iterator[ArpaBlock]]:
    """Return the parsed blocks of order 1, and an iterator over the others."""
    unigrams: list[ArpaFields] = []
    for block in blocks:
        if block.order > 1:
            return unigrams, chain([block], blocks)
        unigrams.append(parse_fields(block))
    return unigrams, blocks


def _list_words(unigrams: list[ArpaFields]) -> list[bytes]:
    """Return the distinct words in id order: UNK, EOS, the entries, BOS."""
    words = dict.fromkeys(chain.from_iterable(fields.words.get_words() for fields in unigrams))
    unknown = b"<UNK>" if b"<UNK>" in words and b"<unk>" not in words else b"<unk>"
    for reserved_word in (unknown, b"</s>", b"<s>"):
        words.pop(reserved_word, None)
    return [unknown, b"</s>", *words, b"<s>"]


def _create_unigram_model(unigrams: list[ArpaFields], word_index: WordIndex, word_count: int) -> ProbingModel:
    ids = np.concatenate([word_index.find_ids(fields.words, -1) for fields in unigrams])
    if np.bincount(ids).max() > 1:
        is_repeated = np.ones(len(ids), bool)
        is_repeated[np.unique(ids, return_index=True)[1]] = False
        lines = np.concatenate([fields.lines for fields in unigrams])
        raise ArpaSyntaxError(lines[is_repeated.argmax()], _REPEATED_NGRAM)
    log_probs, backoffs = np.full(word_count, np.nan, np.float32), np.zeros(word_count, np.float32)
    log_probs[ids] = np.concatenate([fields.log_probs for fields in unigrams])
    backoffs[ids] = np.concatenate([fields.backoffs for fields in unigrams])
    return ProbingModel(np.arange(word_count, dtype=np.int32), log_probs, backoffs, [])


def _parse_ngrams(word_index: WordIndex, block: ArpaBlock) -> _NgramBlock:
    lines, words, log_probs, backoffs = parse_fields(block)
    ids = word_index.find_ids(words, -1).reshape(block.order, len(lines))
    if ids.min(initial=0) < 0:
        row, column = np.argwhere(ids.T < 0)[0]
        (word,) = words.get_words(np.array([column * len(lines) + row]))
        raise ArpaSyntaxError(lines[row], f"{word.decode()[:40]!r} is not among the 1-grams")
    keys, prefix_keys, suffix_keys = map(compute_ngram_keys, (ids, ids[:-1], ids[1:]))
    prefix_keys, suffix_keys = (part[mark_run_starts(part)] for part in (prefix_keys, suffix_keys))
    return _NgramBlock(block.order, lines, keys, prefix_keys, suffix_keys, log_probs, backoffs)


def _fill_table(table: ProbingTable, blocks: Iterator[_NgramBlock], lower_table: ProbingTable | None) -> int:
    """Insert the n-grams of `blocks` into the empty `table`, and return their count."""
    count = 0
    for block in blocks:
        count += len(block.keys)
        table.ensure_capacity(count, needs_backoffs=bool(block.backoffs.any()))
        if (row := table.insert_ngrams(block.keys, block.log_probs, block.backoffs)) < len(block.keys):
            raise ArpaSyntaxError(block.lines[row], _REPEATED_NGRAM)
        if lower_table:
            table.has_prefixes = table.has_prefixes and lower_table.contains_all(block.prefix_keys)
            table.has_suffixes = table.has_suffixes and lower_table.contains_all(block.suffix_keys)
    return count
