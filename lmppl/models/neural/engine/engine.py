"""One version of a model's weights, with its validated optimizations and precision policy. Thread-safe."""

import threading
from functools import reduce
from typing import Any

import numpy as np
import torch

from lmppl.models.neural import optimizations
from lmppl.models.neural.engine.clone import is_unpatched
from lmppl.models.neural.engine.model_config import describe_missing_kernels
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.precision import (
    FLOAT32,
    INT8_HEAD,
    POLICY_BY_PRECISION,
    PrecisionPolicy,
    create_uniform_policy,
    get_fast_policies,
    resolve_precision,
)
from lmppl.models.neural.engine.precision_selection import (
    PrecisionChoice,
    create_sample_sequences,
    select_fast_policy,
)
from lmppl.models.neural.engine.probes import Probe, ProbeFactory
from lmppl.models.neural.engine.validator import Validator
from lmppl.models.neural.engine.weights import (
    get_compute_devices,
    get_input_device,
    get_offloaded_weights,
    get_quantization,
    has_expert_weights,
)
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead
from lmppl.models.neural.objectives import ScoringObjective
from lmppl.models.neural.optimizations.base import Optimization, WorkloadEstimate
from lmppl.models.neural.optimizations.cpu.int8_lm_head import LMHeadQuantization
from lmppl.models.neural.optimizations.cpu.linear_layers import make_weights_movable
from lmppl.utils.host import raise_malloc_trim_threshold

# Rescaling int8 logits costs as much as this many hidden dimensions of a float32 LM head.
DEQUANTIZATION_COST = 128


class Engine:
    def __init__(
        self,
        model: Any,
        objective: ScoringObjective,
        name: str,
        max_context_length: int | None,
        precision: str | None,
        owns_weights: bool,
    ) -> None:
        """Pass `owns_weights` if no other code will read the weights, so that they may be prepacked in place."""
        self.objective, self.max_context_length = objective, max_context_length
        self.device, self.devices = get_input_device(model), get_compute_devices(model)
        embeddings = model.get_input_embeddings().weight
        self.input_vocab_size, self.hidden_size = embeddings.shape[0], embeddings.shape[-1]
        self.parameter_count = sum(parameter.numel() for parameter in model.parameters())
        self.quantization = next(filter(None, map(get_quantization, model.modules())), None)
        self.has_offloaded_weights = any(
            get_offloaded_weights(module) is not None for module in model.modules()
        )
        self._model_notes = []
        if self.has_offloaded_weights:
            self._model_notes.append("some weights are offloaded, and are fetched again for each batch")
        if self.device.type == "cuda":
            self._model_notes += describe_missing_kernels(model)
        # Hooks and quantization libraries may keep state, so two threads must not call them concurrently.
        self.is_thread_safe = (
            self.device.type == "cpu" and not self.quantization and all(map(is_unpatched, model.modules()))
        )
        # The exact policy of a quantized model is the dtype in which it was loaded.
        quantized_dtype = self.quantization and embeddings.is_floating_point() and embeddings.dtype
        self.exact_policy = create_uniform_policy(quantized_dtype) if quantized_dtype else FLOAT32
        if self.device.type == "cpu":
            raise_malloc_trim_threshold()
            if owns_weights and model.dtype == torch.float32 and not self.quantization:
                make_weights_movable(model)

        self.probe_factory = ProbeFactory(model, objective, self.exact_policy, name, max_context_length)
        if self.probe_factory.shares_quantization_scales:  # the caller's own code may round the activations
            self.quantization = self.quantization or "shared-scale"
        self.vocab_size = min(self.input_vocab_size, self.probe_factory.baseline_runner.lm_head.vocab_size)
        self.validator = Validator(self.probe_factory, is_quantized=bool(self.quantization))
        exact_runner, self.default_optimizations = self.validator.apply_validated(
            self.probe_factory.baseline_runner,
            optimizations.LAYOUT_OPTIMIZATIONS
            if self.quantization
            else optimizations.get_default_optimizations(self.device.type, self.probe_factory),
        )
        layout_types = tuple(map(type, optimizations.LAYOUT_OPTIMIZATIONS))
        self.probe_factory.reference_runner = self.validator.apply_unvalidated(
            self.probe_factory.baseline_runner,
            [item for item in self.default_optimizations if isinstance(item, layout_types)],
        )

        self.processed_token_count = 0  # since the last `clear_weight_copies`
        self.lifetime_token_count = 0  # with each shared prefix counted once
        self._lock = threading.RLock()
        self._runners = {self.exact_policy: exact_runner}
        self._tuned_runners: dict[PrecisionPolicy, tuple[ModelRunner, list[Optimization]]] = {}
        # For each optimization that was validated: itself or its fallback if that passed, or else nothing.
        self._accepted: dict[tuple[Optimization, PrecisionPolicy], list[Optimization]] = {}
        precision = resolve_precision(self.device, precision)
        self.is_fast = precision == "fast"
        self._candidate_policies = self._list_fast_policies(model) if self.is_fast else []
        self._overflow_choices: dict[PrecisionPolicy, PrecisionChoice] = {}
        if self.is_fast:
            self.choice = self._select_policy(self._candidate_policies)
        else:
            self.choice = PrecisionChoice(
                self.exact_policy if precision == "exact" else POLICY_BY_PRECISION[precision]
            )

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys([*self._model_notes, *self.validator.notes, *self.choice.notes]))

    def format_precision(self, policy: PrecisionPolicy) -> str:
        return f"{self.quantization}+{policy.name}" if self.quantization else policy.name

    def get_runner(self, policy: PrecisionPolicy) -> ModelRunner:
        """Return the runner with the default optimizations. It copies no weights, except for an int8 LM head."""
        with self._lock:
            if policy not in self._runners:
                runner = ModelRunner(
                    self.probe_factory.model,
                    self.objective,
                    policy,
                    self.probe_factory.baseline_runner.lm_head.vocab_size,
                )
                self._runners[policy] = self.validator.apply_unvalidated(
                    runner, self.default_optimizations + [LMHeadQuantization()] * policy.int8_head
                )
            return self._runners[policy]

    def get_tuned_runner(self, policy: PrecisionPolicy, workload: WorkloadEstimate) -> ModelRunner:
        """Return the runner with the optimizations that `workload`, or any earlier workload, amortizes."""
        with self._lock:
            runner, tried = self._tuned_runners.get(policy) or (self.get_runner(policy), [])
            candidates = (
                [] if self.quantization else optimizations.get_long_job_optimizations(self.device.type)
            )
            pending = [
                item for item in candidates if item not in tried and item.should_apply(runner, workload)
            ]
            if any((item, policy) not in self._accepted for item in pending):
                runner = reduce(self._apply_if_valid, pending, runner)
            elif accepted := [item for key in pending for item in self._accepted[key, policy]]:
                runner = self.validator.apply_unvalidated(runner, accepted)  # in one clone
            self._tuned_runners[policy] = runner, tried + pending
            return runner

    def clear_weight_copies(self) -> None:
        """Drop everything that was derived from the weights' values."""
        with self._lock:
            self._tuned_runners, self.processed_token_count = {}, 0
            self._runners.pop(INT8_HEAD, None)

    def get_overflow_policy(self, policy: PrecisionPolicy) -> PrecisionPolicy:
        """Return the policy to use if `policy` overflows: the next that `fast` accepts, or else the exact one."""
        if policy not in self._candidate_policies or policy.matmul_dtype != torch.float16:
            return self.exact_policy
        with self._lock:
            if policy not in self._overflow_choices:
                self._overflow_choices[policy] = self._select_policy(
                    self._candidate_policies[self._candidate_policies.index(policy) + 1 :]
                )
            return self._overflow_choices[policy].policy

    def _apply_if_valid(self, runner: ModelRunner, optimization: Optimization) -> ModelRunner:
        """Apply `optimization`, or its fallback, if it passes validation, which runs once per policy."""
        key = optimization, runner.policy
        if key not in self._accepted:
            needs_float32 = optimization.validate_in_float32 and runner.policy != self.exact_policy
            validation_runner = self.get_runner(self.exact_policy) if needs_float32 else runner
            optimized, self._accepted[key] = self.validator.apply_validated(validation_runner, [optimization])
            if validation_runner is runner:
                return optimized
        return self.validator.apply_unvalidated(runner, self._accepted[key])

    def _list_fast_policies(self, model: Any) -> list[PrecisionPolicy]:
        if self.quantization:
            return []
        lm_head, lm_head_cost = self._runners[self.exact_policy].lm_head, 0
        if isinstance(lm_head, ChunkedLMHead) and not self.has_offloaded_weights:
            lm_head_cost = lm_head.vocab_size * (self.hidden_size - DEQUANTIZATION_COST)
        has_experts = any(map(has_expert_weights, model.modules()))
        return get_fast_policies(self.device, has_experts, lm_head_cost / self.parameter_count)

    def _select_policy(self, candidates: list[PrecisionPolicy]) -> PrecisionChoice:
        def score_sample(policy: PrecisionPolicy, sample_index: int) -> np.ndarray:
            sequences = create_sample_sequences(
                self.objective, self.vocab_size, self.max_context_length, sample_index
            )
            return np.concatenate(
                [Probe([sequence]).run(self.get_runner(policy)) for sequence in sequences], dtype=float
            )

        if not candidates:
            return PrecisionChoice(self.exact_policy, 0.0)
        return select_fast_policy(candidates, score_sample)
