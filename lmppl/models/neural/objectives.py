"""The inputs and targets of each type of model. The scheduler is independent of them."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import SettingError, Settings, get_setting_names
from lmppl.data.documents import TextSegment
from lmppl.errors import InputError
from lmppl.models.neural.engine.batches import Batch, InputSequence
from lmppl.models.neural.engine.padding import merge_prefixes, pad_sequences
from lmppl.models.neural.kernels.transfer import copy_to_device
from lmppl.tokenization.checkpoint import CheckpointTokenizer
from lmppl.windowing.chunks import Chunk
from lmppl.windowing.protocols import Protocol
from lmppl.windowing.window_spec import WindowSpec


class ScoringObjective:
    measure: str
    supported_settings: frozenset[str]

    def __init__(self, tokenizer: CheckpointTokenizer) -> None:
        self.tokenizer = tokenizer

    def adapt_protocol(self, protocol: Protocol, settings: Settings) -> Protocol:
        return protocol

    def count_input_tokens(self, chunk: Chunk) -> int:
        """Estimate the total length of the chunk's sequences."""
        return int((chunk.windows.end - chunk.windows.begin).sum())

    def create_sequences(
        self, chunk: Chunk, settings: Settings, supports_batching: bool
    ) -> Iterable[InputSequence]:
        """Create the sequences that score the chunk's targets, longest first, so that any OOM error occurs early."""
        raise NotImplementedError

    def build_model_inputs(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        """Return the keyword arguments of the model's forward pass."""
        return {"input_ids": copy_to_device(batch.input_ids, device)}

    def create_probe_sequence(self, ids: np.ndarray) -> InputSequence:
        """Create a sequence for validation that reads `ids` and scores every position."""
        positions = np.arange(len(ids))
        return InputSequence(ids, positions, np.roll(ids, -1), positions)

    def create_sample_sequence(self, ids: np.ndarray) -> InputSequence:
        """Create a sequence of `len(ids) - 1` positions that applies the model's objective to real text."""
        bos_id = self.tokenizer.start
        input_ids = ids[:-1] if bos_id is None else np.array([bos_id, *ids[1:-1]])
        return replace(self.create_probe_sequence(input_ids), targets=ids[1:])


class CausalObjective(ScoringObjective):
    """Next-token prediction. Right padding needs no attention mask, since no position attends to later ones."""

    measure = "likelihood"
    supported_settings = get_setting_names(SettingFlag.SEQUENCE) | {"word_boundary"}

    def __init__(self, tokenizer: CheckpointTokenizer, rope_thresholds: Sequence[int]) -> None:
        super().__init__(tokenizer)
        self.rope_thresholds = rope_thresholds

    def adapt_protocol(self, protocol: Protocol, settings: Settings) -> Protocol:
        if settings.word_boundary == "leading":
            return protocol
        if self.tokenizer.eos_id is None or np.count_nonzero(self.tokenizer.begins_word) < 2:
            raise SettingError(
                "word_boundary",
                f"The tokens of {self.tokenizer.name} do not carry a leading space. Drop --word-boundary.",
            )
        return replace(protocol, eos_id=self.tokenizer.eos_id, scores_eos=settings.eos)

    def create_sequences(
        self, chunk: Chunk, settings: Settings, supports_batching: bool
    ) -> Iterable[InputSequence]:
        ids = chunk.tokens.id
        sequences = [
            InputSequence(
                input_ids,
                logit_indices,
                ids[token_indices],
                token_indices,
                bisect_left(self.rope_thresholds, len(input_ids)),
            )
            for input_ids, logit_indices, token_indices in chunk.iter_causal_windows()
        ]
        merged = merge_prefixes(sequences) if supports_batching else sequences
        return sorted(merged, key=lambda sequence: (sequence.group, len(sequence)), reverse=True)

    def build_model_inputs(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        return super().build_model_inputs(batch, device) | {"use_cache": False}


class MaskedObjective(ScoringObjective):
    """One sequence per target, with that target masked. Only equal lengths share a batch, so there is no padding."""

    measure = "pseudo-likelihood"
    supported_settings = frozenset({"masking"})

    def __init__(self, tokenizer: CheckpointTokenizer, mask_token_id: int | None) -> None:
        super().__init__(tokenizer)
        if mask_token_id is None:
            raise InputError(
                f"{tokenizer.name} has no mask token. Name the model's tokenizer with --tokenizer."
            )
        self.mask_token_id = mask_token_id
        tokenizer.returns_word_starts = True
        tokenizer.affix_ids = (tokenizer.special_ids.prefix_ids, tokenizer.special_ids.suffix_ids)

    def adapt_protocol(self, protocol: Protocol, settings: Settings) -> Protocol:
        specials = self.tokenizer.special_ids
        special_token_count = len(specials.prefix_ids) + len(specials.suffix_ids)
        span = protocol.window - special_token_count
        if span < 1:
            raise SettingError(
                "window",
                f"--window must be over {special_token_count}, the special tokens that the model reads.",
            )
        stride = min(protocol.window_spec.stride, span)
        window_spec = WindowSpec(span, stride, min_left_context=0, right_context=(span - stride) // 2)
        return replace(protocol, window_spec=window_spec, bos_id=None, window_bos_id=None)

    def count_input_tokens(self, chunk: Chunk) -> int:
        windows = chunk.windows
        return int((windows.end - windows.begin) @ (windows.target_end - windows.target_begin))

    def create_sequences(
        self, chunk: Chunk, settings: Settings, supports_batching: bool
    ) -> Iterator[InputSequence]:
        tokens, windows, specials = chunk.tokens, chunk.windows, self.tokenizer.special_ids
        if tokens.word_start is None and settings.masking == "within-word":
            raise InputError("Token ids do not show where words begin. Add --masking original, or give text.")
        is_word_start = np.ones(len(tokens), bool) if tokens.word_start is None else tokens.word_start
        word_starts = np.append(np.flatnonzero(is_word_start), len(tokens))
        for index in np.argsort(windows.begin - windows.end, kind="stable"):
            begin, first, last, end = (int(column[index]) for column in vars(windows).values())
            unmasked_ids = np.array([*specials.prefix_ids, *tokens.id[begin:end], *specials.suffix_ids])
            token_indices = first + np.flatnonzero(tokens.target[first:last])
            stops = word_starts[np.searchsorted(word_starts, token_indices, side="right")]
            stops = np.minimum(stops, end) if settings.masking == "within-word" else token_indices + 1
            shift = len(specials.prefix_ids) - begin
            for token_index, stop in zip(token_indices[:, None], stops, strict=True):
                input_ids = unmasked_ids.copy()
                input_ids[token_index[0] + shift : stop + shift] = self.mask_token_id
                yield InputSequence(
                    input_ids, token_index + shift, tokens.id[token_index], token_index, group=len(input_ids)
                )

    def create_probe_sequence(self, ids: np.ndarray) -> InputSequence:
        return replace(super().create_probe_sequence(ids), group=len(ids))

    def create_sample_sequence(self, ids: np.ndarray) -> InputSequence:
        specials = self.tokenizer.special_ids
        first, last = len(specials.prefix_ids), len(ids) - 1 - len(specials.suffix_ids)
        input_ids = np.array([*specials.prefix_ids, *ids[first:last], *specials.suffix_ids])
        logit_indices = np.arange(first, last, 3)
        input_ids[logit_indices] = self.mask_token_id
        return InputSequence(input_ids, logit_indices, ids[logit_indices], logit_indices)


class Seq2SeqObjective(ScoringObjective):
    """The encoder reads the context, and the decoder is scored on the text."""

    measure = "conditional likelihood"
    supported_settings = frozenset({"eos"})

    def __init__(self, tokenizer: CheckpointTokenizer, decoder_start_id: int | None) -> None:
        super().__init__(tokenizer)
        if decoder_start_id is None:
            raise InputError("The model's config has no decoder_start_token_id. Set it.")
        # The decoder's input before the text.
        self.decoder_prefix_ids = [decoder_start_id, *tokenizer.special_ids.prefix_ids]

    def adapt_protocol(self, protocol: Protocol, settings: Settings) -> Protocol:
        if not settings.has_context:
            raise InputError(
                "An encoder-decoder model scores a text given its context. Name that field with --context-column."
            )
        span = protocol.window_spec.span - len(self.decoder_prefix_ids) + 1
        window_spec = WindowSpec(span, min(protocol.window_spec.stride, span - 1))
        bos_id = self.decoder_prefix_ids[-1]
        return replace(
            protocol, window_spec=window_spec, bos_id=bos_id, window_bos_id=bos_id, has_encoder_context=True
        )

    def create_sequences(
        self, chunk: Chunk, settings: Settings, supports_batching: bool
    ) -> Iterable[InputSequence]:
        contexts = [TextSegment(document, document.context or "") for document in chunk.documents]
        encoded = self.tokenizer.source_tokenizer.encode(contexts, settings.special_tokens)
        specials = self.tokenizer.source_tokenizer.special_ids
        sources = np.split(encoded.ids, np.cumsum(encoded.counts)[:-1])
        sequences = []
        for input_ids, logit_indices, token_indices in chunk.iter_causal_windows():
            document = chunk.tokens.document[token_indices[0]]
            source_ids = np.array([*specials.prefix_ids, *sources[document], *specials.suffix_ids])
            if len(source_ids) > chunk.protocol.window:
                raise chunk.documents[document].create_error(
                    f"the context has {len(source_ids):,} tokens, over the window of {chunk.protocol.window}. "
                    "Shorten it, or raise --window."
                )
            input_ids = np.array([*self.decoder_prefix_ids[:-1], *input_ids])
            logit_indices = logit_indices + len(self.decoder_prefix_ids) - 1
            # Padding is bounded only among sequences with similar source and target lengths.
            sequences.append(
                InputSequence(
                    input_ids,
                    logit_indices,
                    chunk.tokens.id[token_indices],
                    token_indices,
                    int(2 * np.log2(len(input_ids))),
                    source_ids,
                )
            )
        return sorted(sequences, key=lambda sequence: (sequence.group, len(sequence)), reverse=True)

    def build_model_inputs(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        sources = batch.source_ids
        return {
            "input_ids": copy_to_device(pad_sequences(sources), device),
            "attention_mask": copy_to_device(
                pad_sequences([np.ones_like(source_ids) for source_ids in sources]), device
            ),
            "decoder_input_ids": copy_to_device(batch.input_ids, device),
            "use_cache": False,
        }

    def create_probe_sequence(self, ids: np.ndarray) -> InputSequence:
        return replace(super().create_probe_sequence(ids), source_ids=ids[::-1].copy())

    def create_sample_sequence(self, ids: np.ndarray) -> InputSequence:
        return replace(
            self.create_probe_sequence(np.array([self.decoder_prefix_ids[0], *ids[1:-1]])),
            targets=ids[1:],
            source_ids=ids[:16],
        )
