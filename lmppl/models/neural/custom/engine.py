"""The engine and the objective of a custom model, whose architecture no config describes."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from torch import nn

from lmppl.config.settings import Settings
from lmppl.models.neural.custom.adapter import ModelAdapter
from lmppl.models.neural.engine.abs_errors import compute_abs_errors
from lmppl.models.neural.engine.batches import InputSequence
from lmppl.models.neural.engine.causality import SequencePair
from lmppl.models.neural.engine.devices import PEAK_ACTIVATION_VECTORS, is_out_of_memory
from lmppl.models.neural.engine.engine import Engine
from lmppl.models.neural.engine.precision import PrecisionPolicy
from lmppl.models.neural.engine.probes import SHORT_PROBE_LENGTH, Probe
from lmppl.models.neural.lm_head.base import LMHead
from lmppl.models.neural.objectives import CausalObjective
from lmppl.models.neural.optimizations.separate_lm_head import SeparateLMHead
from lmppl.tokenization.checkpoint import CheckpointTokenizer
from lmppl.windowing.chunks import Chunk

LIVE_LOGIT_COPIES = 2  # the model's output, and its scored positions


class CustomEngine(Engine):
    def __init__(
        self,
        adapter: ModelAdapter,
        tokenizer: CheckpointTokenizer,
        window: int,
        precision: str | None,
    ) -> None:
        """A function can't be cloned, so it computes in its own dtypes, on one thread at a time."""
        self._is_function = not isinstance(adapter.model, nn.Module)
        objective = CustomObjective(tokenizer)
        precision = "exact" if self._is_function else precision
        super().__init__(adapter, objective, adapter.name, window, precision, owns_weights=False)
        objective.engine = self
        self.is_thread_safe &= not self._is_function
        lm_head = self.get_runner(self.exact_policy).lm_head
        if type(lm_head) is LMHead:  # the batch size must leave memory for the logits of every position
            self.hidden_size += LIVE_LOGIT_COPIES * lm_head.vocab_size // PEAK_ACTIVATION_VECTORS

    @property
    def notes(self) -> list[str]:
        """Omit the note about an LM head that can't run separately, which is normal for a custom model."""
        return [note for note in super().notes if not note.startswith(str(SeparateLMHead.fallback_message))]

    def format_precision(self, policy: PrecisionPolicy) -> str:
        return "native" if self._is_function else super().format_precision(policy)


class CustomObjective(CausalObjective):
    """Validates causality and padding at the length that the data needs, which the engine's short probes can't.

    If the logits depend on a sequence's length, as under dynamic RoPE scaling, only equal lengths share a batch.
    """

    engine: Engine

    def __init__(self, tokenizer: CheckpointTokenizer) -> None:
        super().__init__(tokenizer, rope_thresholds=())
        self._validated_length = SHORT_PROBE_LENGTH
        self._depends_on_length = False

    def create_sequences(
        self, chunk: Chunk, settings: Settings, supports_batching: bool
    ) -> Iterable[InputSequence]:
        seq_len = int((chunk.windows.end - chunk.windows.begin).max()) - 1
        if seq_len > self._validated_length and not self.engine.quantization:
            self._depends_on_length = self._depends_on_length or not self._validate_length(seq_len)
            self._validated_length = seq_len
        if self._depends_on_length:
            self.rope_thresholds = range(seq_len)  # each length is a group
        return super().create_sequences(chunk, settings, supports_batching)

    def _validate_length(self, seq_len: int) -> bool:
        """Return True if padding a short sequence to `seq_len` leaves its logits unchanged. Reject a leak."""
        probe_factory = self.engine.probe_factory
        short = probe_factory.create_sequence()
        first_ids, second_ids = (
            np.concatenate(
                [short.input_ids, np.resize(probe_factory.create_random_ids(seq_len, seed), seq_len)]
            )[:seq_len]
            for seed in (1, 2)
        )
        try:
            actual = Probe([replace(short, input_ids=first_ids)]).run(probe_factory.reference_runner)
            abs_errors = compute_abs_errors(actual, probe_factory.get_expected_log_probs(Probe([short])))
            if self.engine.validator.is_rounding_error(float(abs_errors.max())):
                return True
            probe_factory.causality_check.reject_leak(SequencePair(first_ids, second_ids, len(short)))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):  # the scheduler reports that, with its remedy
                raise
        return False
