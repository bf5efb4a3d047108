"""Convert a corpus to chunks: read, segment, tokenize and plan windows."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count

from lmppl.data.documents import Document, TextSegment
from lmppl.data.reader import CorpusReader
from lmppl.tokenization.base import Tokenizer
from lmppl.tokenization.segmentation import batch_segments, segment_documents
from lmppl.tokenization.token_table import TokenTable, tokenize_segments
from lmppl.utils.host import map_in_threads
from lmppl.windowing.candidates import Reject, align_batches_to_records, segment_candidates
from lmppl.windowing.chunks import Chunk, SegmentBatch, WindowPlanner
from lmppl.windowing.lm_eval_contexts import retokenize_contexts, truncate_contexts
from lmppl.windowing.protocols import Protocol
from lmppl.windowing.truncation import CorpusTruncator, DocumentTruncator, segment_document_prefixes

FIRST_CHUNK_BYTES = 1 << 17  # small, so that the device starts early
MAX_CHUNK_BYTES = 1 << 20
# A chunk may also contain this multiple of `MAX_CHUNK_BYTES` in shared prefixes, which are computed once per chunk.
SHARED_PREFIX_FACTOR = 4


class ChunkStream:
    """Iterates over the chunks of a corpus, tokenizing the next ones while the caller scores the current one."""

    def __init__(self, reader: CorpusReader, tokenizer: Tokenizer, protocol: Protocol) -> None:
        self.reader, self.tokenizer, self.protocol = reader, tokenizer, protocol

    def __iter__(self) -> Iterator[Chunk]:
        planner = WindowPlanner(self.protocol, self.reader.shard.progress[0])
        truncators = self._create_truncators()
        # The caller's iterable is read on the caller's thread; only tokenization runs in the background.
        for batch, tokens in map_in_threads(self._tokenize_batch, self._iter_batches(), prefetch_count=1):
            for truncator in truncators:
                batch, tokens = truncator.truncate_batch(batch, tokens)
            chunk = planner.plan_chunk(batch, tokens)
            yield truncate_contexts(chunk) if self.protocol.uses_lm_eval_contexts else chunk
            if batch.is_final:
                return

    def _create_truncators(self) -> list[DocumentTruncator | CorpusTruncator]:
        settings, truncators = self.reader.settings, list[DocumentTruncator | CorpusTruncator]()
        if settings.max_document_tokens:
            unscored_eos_id = None if self.protocol.scores_eos else self.protocol.eos_id
            truncators.append(DocumentTruncator(settings.max_document_tokens, unscored_eos_id))
        if settings.max_tokens:
            truncators.append(CorpusTruncator(settings.max_tokens))
        return truncators

    def _tokenize_batch(self, batch: SegmentBatch) -> tuple[SegmentBatch, TokenTable]:
        if self.protocol.measures_text:
            _ = batch.fingerprint  # computed on this thread, because the checksums release the GIL
        return batch, self._tokenize_segments(batch.segments)

    def _tokenize_segments(self, segments: list[TextSegment]) -> TokenTable:
        protocol = self.protocol
        tokens = tokenize_segments(
            segments,
            self.tokenizer,
            protocol.special_tokens,
            protocol.bos_id,
            protocol.eos_id,
            protocol.measures_text,
        )
        if protocol.uses_lm_eval_contexts:
            tokens = retokenize_contexts(segments, tokens, self.tokenizer, protocol)
        return tokens

    def _segment_documents(self, documents: Iterable[Document], reject: Reject) -> Iterator[TextSegment]:
        segment = partial(
            segment_documents,
            tokenizer=self.tokenizer,
            reject=reject,
            special_tokens=self.protocol.special_tokens,
            has_encoder_context=self.protocol.has_encoder_context,
        )
        if limit := self.reader.settings.max_document_tokens:
            return segment_document_prefixes(documents, segment, limit, self._count_targets)
        return segment(documents)

    def _count_targets(self, segment: TextSegment) -> int:
        return int(self._tokenize_segments([segment]).target.sum())

    def _iter_batches(self) -> Iterator[SegmentBatch]:
        reader, documents = self.reader, self.protocol.iter_documents(self.reader)
        # A mixture's weights are fitted on the correct choices alone.
        has_candidates = reader.settings.choices and not reader.corpus.is_training
        segments = (
            segment_candidates(documents, self._segment_documents, reader.reject_record)
            if has_candidates
            else self._segment_documents(documents, reader.reject_record)
        )
        budgets = (min(FIRST_CHUNK_BYTES << min(index, 32), MAX_CHUNK_BYTES) for index in count())
        batches = batch_segments(segments, budgets, SHARED_PREFIX_FACTOR * MAX_CHUNK_BYTES)
        char_count = 0
        for batch, is_final in align_batches_to_records(batches) if has_candidates else batches:
            char_count += sum(len(segment.text) for segment in batch)
            # Truncated text is not in `char_count`, which would understate the progress.
            consumed_chars = sys.maxsize if reader.settings.max_document_tokens else char_count
            progress = reader.shard.progress[1] if is_final else reader.estimate_progress(consumed_chars)
            yield SegmentBatch(batch, progress, is_final)
