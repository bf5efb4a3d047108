"""Build the per-document, per-word and per-token tables of each scored chunk."""

from bisect import bisect_right
from dataclasses import replace
from itertools import pairwise
from operator import itemgetter
from typing import cast

import numpy as np

from lmppl.config.settings import OutputSettings
from lmppl.data.choices import Candidate
from lmppl.data.documents import Document
from lmppl.metrics.scored_chunk import ScoredChunk
from lmppl.metrics.statistics import NATS_PER_UNIT, SufficientStats, divide_or_nan
from lmppl.metrics.tables import ColumnTable, concatenate_tables, take_rows
from lmppl.tokenization.base import Tokenizer
from lmppl.utils.columns import Ints
from lmppl.windowing.chunks import Chunk

_BOUNDARY_COLUMNS = ("boundary", "closing")
_WORD_REDUCERS = {
    "log_likelihood": np.add,
    "surprisal": np.add,
    "kl_divergence": np.add,
    "correct": np.logical_and,
}


class RowBuilder:
    """Convert the scored chunks of one evaluation to tables."""

    def __init__(self, model: str, data: str, tokenizer: Tokenizer, settings: OutputSettings) -> None:
        self.model, self.data, self.tokenizer, self.settings = model, data, tokenizer, settings
        self._pending_tokens: ColumnTable = {}  # of a word that may continue in the next chunk

    def build_document_rows(self, scored: ScoredChunk) -> ColumnTable:
        chunk, stats, row_count = scored.chunk, scored.document_stats, len(scored.document_stats.nats)
        # Each unpredicted word would lower a document's loss, so the loss of such a document is undefined.
        stats = replace(stats, nats=np.where(stats.unpredicted, np.nan, stats.nats))
        table = {"tokens": stats.tokens.astype(np.int64)}
        table |= compute_metric_columns(stats, self.tokenizer, self.settings, per_example=False)
        table |= {"bits": stats.nats / NATS_PER_UNIT["2"]} | stats.get_text_sizes()
        if scored.predictions:
            table |= scored.predictions.build_columns()
        documents = chunk.documents[:row_count]
        table = self._add_label_columns(scored, np.arange(row_count), table, documents)
        if (group_by := self.settings.group_by) and group_by not in self.settings.keep:
            name = f"input_{group_by}" if group_by in table else group_by
            table[name] = [document.get_field(group_by) for document in documents]
        return table

    def build_token_rows(self, scored: ScoredChunk, has_position: bool = True) -> ColumnTable:
        """Build one row per token. An unscored token has a NaN log-likelihood."""
        chunk, stats = scored.chunk, scored.token_stats
        tokens = chunk.tokens[scored.token_indices]
        document_offsets = chunk.document_offsets[tokens.document]
        start, end = np.maximum(tokens.start, document_offsets), np.maximum(tokens.end, document_offsets)
        nats = np.where(stats.tokens > 0, stats.nats, np.nan)
        token_strings = {token: self.tokenizer.id_to_token(token) for token in np.unique(tokens.id).tolist()}
        table = {
            "text": [chunk.text[low:high] for low, high in zip(start.tolist(), end.tolist(), strict=True)],
            "start": start - document_offsets,
            "end": end - document_offsets,
            "token": [token_strings[token] for token in tokens.id.tolist()],
            "token_id": tokens.id.astype(np.int64),
            "log_likelihood": 0.0 - nats,
            "surprisal": nats / NATS_PER_UNIT[self.settings.base],
        }
        if tokens.weight is not None:
            table["count"] = np.where(stats.tokens > 0, stats.tokens, tokens.weight).astype(np.int64)
        if self.settings.accuracy:
            table["correct"] = np.broadcast_to(stats.correct, len(nats)) > 0
        if self.settings.reference is not None:
            table["kl_divergence"] = nats * 0 + stats.kl_nats
        table |= self._build_prediction_columns(scored)
        if isinstance(chunk.documents[0], Candidate):
            candidates = cast(list[Candidate], chunk.documents)
            table["choice"] = np.array([candidate.choice_index for candidate in candidates])[tokens.document]
        if has_position and tokens.weight is None:
            table["position"] = _compute_positions(chunk)[scored.token_indices]
        records = _find_token_records(chunk, tokens.document, table) if self.settings.keep else []
        return self._add_label_columns(scored, tokens.document, table, records)

    def _build_prediction_columns(self, scored: ScoredChunk) -> ColumnTable:
        """Build the `entropy` and `top_k` columns, which describe the predicted distribution at each token."""
        settings, columns, row_count = self.settings, scored.columns, len(scored.token_indices)
        table: ColumnTable = {}
        if settings.entropy:
            table["entropy"] = (
                np.where(scored.is_scored, columns.get("entropy", 0), np.nan) / NATS_PER_UNIT[settings.base]
            )
        if settings.top_k:
            ids = columns.get("top_ids", np.zeros((row_count, 0))).astype(np.int64)
            token_strings = {token: self.tokenizer.id_to_token(token) for token in np.unique(ids).tolist()}
            rows = zip(
                ids.tolist(), columns.get("top_log_probs", ids).tolist(), scored.is_scored, strict=True
            )
            table["top_k"] = [
                [
                    {"token": token_strings[token_id], "log_likelihood": log_prob}
                    for token_id, log_prob in zip(top_ids, log_probs, strict=True)
                ]
                if is_scored
                else None
                for top_ids, log_probs, is_scored in rows
            ]
        return table

    def build_word_rows(self, scored: ScoredChunk) -> ColumnTable:
        """Build one row per word, including its leading whitespace. An EOS token, which has no text, is one word."""
        tokens = {
            name: column
            for name, column in self.build_token_rows(scored, has_position=False).items()
            if name not in ("entropy", "top_k")
        }
        if self.settings.word_boundary == "trailing":
            tokens |= {
                name: scored.columns.get(name, np.zeros(len(scored.token_indices)))
                for name in _BOUNDARY_COLUMNS
            }
        tokens = concatenate_tables(self._pending_tokens, tokens) if self._pending_tokens else tokens
        word_starts, self._pending_tokens = _find_word_starts(tokens, self.tokenizer.eos_id), {}
        complete_token_count = len(tokens["text"])
        if scored.chunk.has_open_document and len(word_starts):
            self._pending_tokens = take_rows(tokens, np.arange(word_starts[-1], complete_token_count))
            complete_token_count, word_starts = word_starts[-1], word_starts[:-1]
        if self.settings.word_boundary == "trailing":
            tokens = _move_boundary_costs(tokens, self.settings.base)
        return _merge_tokens_into_words(
            {name: column[:complete_token_count] for name, column in tokens.items()}, word_starts
        )

    def build_table(self, per: str, scored: ScoredChunk) -> ColumnTable:
        if per == "document":
            return self.build_document_rows(scored)
        all_tokens = scored.candidates or scored
        table = self.build_word_rows(all_tokens) if per == "word" else self.build_token_rows(all_tokens)
        if scored.predictions:  # number the records instead of their candidates
            record_indices = scored.predictions.record_indices[
                table["document"] - all_tokens.chunk.first_document
            ]
            table["document"] = scored.chunk.first_document + record_indices
        return table

    def _add_label_columns(
        self, scored: ScoredChunk, documents: np.ndarray, table: ColumnTable, records: list[Document]
    ) -> ColumnTable:
        """Prepend the model, data, document and `--keep` columns. `records` has the source record of each row."""
        chunk, row_count = scored.chunk, len(documents)
        labels = {
            "model": [self.model] * row_count,
            "data": [self.data] * row_count,
            "document": chunk.first_document + documents,
        }
        for name in self.settings.keep:
            is_reserved = name in table or name in labels
            labels[f"input_{name}" if is_reserved else name] = [record.get_field(name) for record in records]
        return labels | table


def compute_metric_columns(
    stats: SufficientStats, tokenizer: Tokenizer, settings: OutputSettings, per_example: bool
) -> ColumnTable:
    """Return the metrics of documents, groups or a corpus, including those that `settings` enables."""
    table = stats.compute_metrics(tokenizer.is_lossless, per_example)
    table["cross_entropy"] = stats.compute_loss(per_example) / NATS_PER_UNIT[settings.base]
    if tokenizer.unk_id is None:
        del table["unknown_share"], table["known_perplexity"]
    if settings.accuracy:
        document_accuracy = divide_or_nan(stats.correct_documents, stats.scored_documents)
        table["accuracy"] = document_accuracy if per_example else divide_or_nan(stats.correct, stats.tokens)
    if settings.reference is not None:
        table["kl_divergence"] = divide_or_nan(stats.kl_nats, stats.tokens)
        table["top1_agreement"] = divide_or_nan(stats.agreed, stats.tokens)
    return table


def _compute_positions(chunk: Chunk) -> Ints:
    """Return each token's index in its document, counting its context but not its start token."""
    tokens, bos_id = chunk.tokens, chunk.protocol.bos_id
    has_bos = np.full(len(chunk.documents), bos_id is not None)
    for index in tokens.document[(chunk.position == 0) & (tokens.id != bos_id)].tolist():
        document = chunk.documents[index]
        if document.context or document.messages:  # these may omit the start token
            has_bos[index] = False
    return chunk.position - has_bos[tokens.document]


def _find_token_records(chunk: Chunk, documents: Ints, tokens: ColumnTable) -> list[Document]:
    """Return each token's source record: in a joined document, the one with its last visible character."""
    records = [chunk.documents[index] for index in documents.tolist()]
    if not any(document.members for document in chunk.documents):
        return records
    starts = tokens["start"].tolist()
    for row, (joined, start, text) in enumerate(zip(records, starts, tokens["text"], strict=True)):
        if joined.members:
            offset = start + max(len(text.rstrip()), bool(text)) - 1
            records[row] = joined.members[_find_member_index(joined.members, offset)][1]
    if records and (members := chunk.documents[documents[0]].members):  # release consumed records
        del members[: _find_member_index(members, starts[0] - 1)]
    return records


def _find_member_index(members: list[tuple[int, Document]], offset: int) -> int:
    return max(0, bisect_right(members, offset, key=itemgetter(0)) - 1)


def _find_word_starts(tokens: ColumnTable, eos_id: int | None) -> Ints:
    texts = tokens["text"]
    if "count" in tokens or not texts:  # in a bag of words, each token is a word
        return np.arange(len(texts))
    # Bit 1: leading whitespace. Bit 2: trailing whitespace. Bit 4: a visible character.
    flags_by_text = {
        text: text[:1].isspace() + 2 * text[-1:].isspace() + 4 * bool(text.strip()) for text in set(texts)
    }
    flags, is_eos = np.fromiter(map(flags_by_text.__getitem__, texts), np.int8), tokens["token_id"] == eos_id
    is_discontinuous = (np.diff(tokens["document"]) != 0) | (tokens["start"][1:] != tokens["end"][:-1])
    is_forced_start = np.append(True, is_discontinuous | is_eos[1:] | is_eos[:-1])
    word_starts = np.flatnonzero(
        is_forced_start | np.append(False, flags[1:] & 1 | flags[:-1] & 2).astype(bool)
    )
    # Whitespace-only tokens join the next word.
    has_visible_text = np.logical_or.reduceat(flags & 4, word_starts)
    return word_starts[is_forced_start[word_starts] | np.roll(has_visible_text, 1)]


def _move_boundary_costs(tokens: ColumnTable, base: str) -> ColumnTable:
    """Move the log-probability of each word boundary from the following token to the preceding one."""
    boundary, closing = (tokens.pop(name) for name in _BOUNDARY_COLUMNS)
    is_adjacent = (np.diff(tokens["document"]) == 0) & (tokens["start"][1:] == tokens["end"][:-1])
    adjustment = closing - boundary
    adjustment[:-1] += boundary[1:] * is_adjacent
    log_likelihood = tokens["log_likelihood"] + adjustment
    return tokens | {"log_likelihood": log_likelihood, "surprisal": -log_likelihood / NATS_PER_UNIT[base]}


def _merge_tokens_into_words(tokens: ColumnTable, word_starts: Ints) -> ColumnTable:
    words = take_rows(tokens, word_starts)
    token_strings, bounds = words.pop("token"), [*word_starts.tolist(), len(tokens["text"])]
    del words["token_id"]
    unstripped_texts = ["".join(tokens["text"][low:high]) for low, high in pairwise(bounds)]
    texts = [text.strip() or text for text in unstripped_texts]
    words["start"] += np.fromiter(map(str.find, unstripped_texts, texts), np.int64)
    words["end"] = words["start"] + np.fromiter(map(len, texts), np.int64)
    words["text"] = [text or token_string for text, token_string in zip(texts, token_strings, strict=True)]
    for name, reducer in _WORD_REDUCERS.items():
        if name in words:
            words[name] = reducer.reduceat(tokens[name], word_starts)
    return words | {"tokens": np.diff(bounds)}
