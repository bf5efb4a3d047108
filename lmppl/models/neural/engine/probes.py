"""Small batches that validate an optimization, and the unmodified model's outputs for them."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from lmppl.errors import ModelError
from lmppl.models.neural.engine.abs_errors import compute_abs_errors
from lmppl.models.neural.engine.batches import InputSequence
from lmppl.models.neural.engine.causality import CausalityCheck
from lmppl.models.neural.engine.model_config import set_sliding_window
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.packing import PackedPlan
from lmppl.models.neural.engine.padding import PaddedPlan
from lmppl.models.neural.engine.precision import PrecisionPolicy
from lmppl.models.neural.engine.trace import Trace, trace_modules
from lmppl.models.neural.lm_head.base import LMHead
from lmppl.models.neural.objectives import ScoringObjective
from lmppl.utils.columns import Floats, Ints
from lmppl.utils.memoization import Memo

SHORT_PROBE_LENGTH = 8  # tokens: enough to detect a wrong formula
MEDIUM_PROBE_LENGTH = 37  # enough to measure 16-bit rounding error
MAX_SCORED_POSITIONS = 48  # per sequence, spread over its length
TARGETS_PER_POSITION = 6  # drawn from the whole vocabulary
RELATIVE_TOLERANCE = 2e-5  # relative to the largest logit: about 100 float32 roundings


@dataclass(frozen=True)
class Probe:
    sequences: list[InputSequence]  # one batch
    is_packed: bool = False
    sliding_window: int | None = None  # overrides the model's

    @property
    def cache_key(self) -> Hashable:
        arrays = ((item.input_ids.tobytes(), item.logit_indices.tobytes()) for item in self.sequences)
        return *arrays, self.is_packed, self.sliding_window

    def run(self, runner: ModelRunner) -> Floats:
        """Return the log-probability of each target, in the order of `sequences`."""
        plan = PackedPlan.from_sequences(self.sequences) if self.is_packed else PaddedPlan(self.sequences)
        batch = plan.build_batch()
        if self.sliding_window:
            runner = runner.clone()
            set_sliding_window(runner.model, self.sliding_window)
        with runner.acquire_clone() as clone:
            return clone.score(batch)["log_probs"].cpu().numpy()[batch.inverse_indices]


class ProbeFactory:
    """Create probes and their expected outputs.

    The constructor runs the model's first forward pass, and rejects a model that returns NaN or is not causal.
    """

    def __init__(
        self,
        model: Any,
        objective: ScoringObjective,
        policy: PrecisionPolicy,
        name: str,
        max_context_length: int | None,
    ) -> None:
        self.objective, self.max_context_length = objective, max_context_length or 1 << 30
        input_vocab_size = min(model.get_input_embeddings().weight.shape[0], objective.tokenizer.vocab_size)
        # A bound method would form a reference cycle with `causality_check`, which would keep the weights alive.
        self.create_random_ids = partial(_create_random_ids, input_vocab_size, self.max_context_length)
        self.baseline_runner = self.reference_runner = ModelRunner(model, objective, policy, 1)
        # The source of later clones, initialized by its first forward pass.
        self.model = self.baseline_runner.model
        self.memo = Memo()  # for properties of the model, which are valid for all its clones

        ids, outputs = self.create_random_ids(SHORT_PROBE_LENGTH, 0), list[Tensor]()
        self.trace = trace_modules(
            self.model, lambda: outputs.append(self._compute_logits(self.baseline_runner, ids))
        )
        (logits,) = outputs
        if logits.log_softmax(-1).isnan().any():
            raise ModelError(f"{name} gives NaN in {policy.name}. Check its weights for NaN.")
        self.baseline_runner.lm_head = LMHead(logits.shape[1])
        self._output_vocab_size = min(input_vocab_size, logits.shape[1])
        self.tolerance = RELATIVE_TOLERANCE * (1 + float(logits.nan_to_num(0, 0, 0).abs().max()))
        sequence = self.create_sequence()
        self.memo.get_or_create(
            Probe([sequence]).cache_key,
            lambda: logits.log_softmax(-1).numpy()[sequence.logit_indices, sequence.targets],
        )

        lm_head, called_names = self.model.get_output_embeddings(), {call.name for call in self.trace.calls}
        self.lm_head_name = next(
            (
                module_name
                for module_name, module in self.model.named_modules()
                if module is lm_head and module_name in called_names
            ),
            None,
        )
        self.causality_check = CausalityCheck(
            self.baseline_runner, name, self.tolerance, self.create_random_ids
        )
        self.shares_quantization_scales = self.causality_check.validate_model(ids, logits)

    def create_sequence(
        self, seq_len: int = SHORT_PROBE_LENGTH, seed: int = 0, min_step: int = 1
    ) -> InputSequence:
        """Create a sequence of random tokens whose scored positions are at least `min_step` apart."""
        sequence = self.objective.create_probe_sequence(self.create_random_ids(seq_len, seed))
        step = max(min_step, -(-len(sequence.input_ids) // MAX_SCORED_POSITIONS))
        return self._add_random_targets(sequence, np.arange(len(sequence.input_ids))[::-step][::-1])

    def create_branch(self) -> InputSequence:
        """Create a shorter sequence that begins as that of `create_sequence` does, and then differs."""
        trunk, other = (self.create_random_ids(SHORT_PROBE_LENGTH, seed) for seed in (0, 1))
        sequence = self.objective.create_probe_sequence(np.concatenate([trunk[:2], other[2:5]]))
        return self._add_random_targets(sequence, np.arange(len(sequence.input_ids)))

    def get_expected_log_probs(self, probe: Probe) -> Floats:
        """Return the log-probabilities from running each sequence through the model separately."""

        def score_sequence(sequence: InputSequence) -> Floats:
            # `reference_runner` does not materialize the full logits.
            runner = (
                self.baseline_runner
                if len(sequence.input_ids) <= SHORT_PROBE_LENGTH
                else self.reference_runner
            )
            single = Probe([sequence], sliding_window=probe.sliding_window)
            return self.memo.get_or_create(single.cache_key, lambda: single.run(runner))

        return np.concatenate(list(map(score_sequence, probe.sequences)))

    @cached_property
    def noise(self) -> float:
        """Measure the output change when the embeddings move by one ULP, which perturbs every later rounding."""
        perturbed, probe = self.baseline_runner.clone(), Probe([self.create_sequence()])
        perturbed.model.get_input_embeddings().register_forward_hook(
            lambda _, __, embeddings: embeddings.nextafter(embeddings.roll(1, -1))
        )
        return float(compute_abs_errors(probe.run(perturbed), self.get_expected_log_probs(probe)).max())

    @cached_property
    def operator_trace(self) -> Trace:
        """A trace that also has the tensor operators between and within the modules."""
        runner, ids = self.baseline_runner.clone(), self.create_random_ids(SHORT_PROBE_LENGTH, 0)
        return trace_modules(runner.model, lambda: self._compute_logits(runner, ids), records_operators=True)

    def _compute_logits(self, runner: ModelRunner, ids: Ints) -> Tensor:
        batch = PaddedPlan([self.objective.create_probe_sequence(ids)]).build_batch()
        return runner.compute_hidden_states(batch).float().cpu()

    def _add_random_targets(self, sequence: InputSequence, logit_indices: Ints) -> InputSequence:
        targets = np.random.default_rng(0).integers(
            self._output_vocab_size, size=TARGETS_PER_POSITION * len(logit_indices)
        )
        return replace(
            sequence,
            logit_indices=logit_indices.repeat(TARGETS_PER_POSITION),
            targets=targets,
            token_indices=np.arange(len(targets)),
        )


def _create_random_ids(vocab_size: int, max_count: int, count: int, seed: int) -> Ints:
    """Draw non-special token IDs: special tokens cluster at both ends of a vocabulary."""
    return np.random.default_rng(seed).integers(vocab_size // 16, vocab_size // 2 + 1, min(count, max_count))
