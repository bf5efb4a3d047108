"""Reject a model whose predictions depend on later tokens, and name the cause.

Activations may be quantized with one scale for all tokens. Later tokens then change how the earlier ones are
rounded, which is part of the model's own loss. Such a model is accepted if it is causal apart from that rounding.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lmppl.errors import ModelError
from lmppl.models.neural.engine.abs_errors import compute_abs_errors
from lmppl.models.neural.engine.clone import ModuleWrapper, replace_module
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.padding import PaddedPlan
from lmppl.models.neural.engine.rounding import RoundingBypass, has_custom_code
from lmppl.models.neural.engine.weights import get_quantization
from lmppl.utils.columns import Floats, Ints

# A model is non-causal if a later token changes an output by more than this multiple of the tolerance.
MAX_LEAK_RATIO = 50
PREFIX_LENGTH = 3  # odd, so that the prefix ends inside any block of a power of two
SCALE_PROBE_LENGTH = 64  # the largest activation of two such sequences is rarely in their common first token


@dataclass(frozen=True)
class SequencePair:
    """Two sequences of equal length that differ only after their first `prefix_length` tokens."""

    first: Ints
    second: Ints
    prefix_length: int


@dataclass(frozen=True)
class CausalityCheck:
    runner: ModelRunner  # without optimizations
    name: str
    tolerance: float  # in nats
    create_random_ids: Callable[[int, int], Ints]  # takes a count and a seed

    def validate_model(self, ids: Ints, logits: Tensor) -> bool:
        """Raise `ModelError` if the model is not causal. Return True if its tokens share a quantization scale.

        `logits` [seq_len, vocab_size] are the model's for `ids`.
        """
        model = self.runner.model
        quantized_names = [name for name, module in model.named_modules() if get_quantization(module)]
        # LLM.int8 selects outliers across the whole batch, and a probe may contain none.
        shares_scales = any(
            getattr(getattr(module, "state", None), "threshold", 0) for module in model.modules()
        )
        has_custom_rounding = not quantized_names and has_custom_code(model) and self._has_rounding(ids)
        shares_scales = shares_scales or (has_custom_rounding and self._detect_shared_scale(ids))
        if self.runner.objective.measure != "likelihood":
            return shares_scales

        pair, runner = self.create_pair(ids, PREFIX_LENGTH), self.runner
        leak = _compute_max_error(
            logits[: pair.prefix_length].log_softmax(-1).numpy(),
            self.compute_log_probs([pair.second], pair.prefix_length),
        )
        if quantized_names and leak > self.tolerance:
            shares_scales, runner = True, runner.clone()
            for name in quantized_names:
                replace_module(runner.model, name, _PerTokenModule)
            leak = replace(self, runner=runner).measure_leak(pair)
        elif has_custom_rounding and leak > self.tolerance:
            shares_scales = True
            with suppress(Exception), RoundingBypass():  # an integer kernel rejects the unrounded values
                leak = self.measure_leak(pair)
        if leak > MAX_LEAK_RATIO * self.tolerance:
            raise replace(self, runner=runner)._create_error(pair, leak)
        return shares_scales

    def reject_leak(self, pair: SequencePair) -> None:
        """Raise `ModelError` if the predictions for the prefix of `pair` depend on what follows it."""
        if (leak := self.measure_leak(pair)) > MAX_LEAK_RATIO * self.tolerance:
            raise self._create_error(pair, leak)

    def create_pair(self, ids: Ints, prefix_length: int) -> SequencePair:
        """Pair `ids` with a sequence that has other tokens after `prefix_length`."""
        prefix_length = max(1, min(prefix_length, len(ids) - 1))
        suffix = self.create_random_ids(len(ids), 1)[prefix_length:]
        return SequencePair(ids, np.concatenate([ids[:prefix_length], suffix]), prefix_length)

    def measure_leak(self, pair: SequencePair) -> float:
        """Return the largest difference between the two sequences in a log-probability within their prefix."""
        return _compute_max_error(
            self.compute_log_probs([pair.first], pair.prefix_length),
            self.compute_log_probs([pair.second], pair.prefix_length),
        )

    def compute_log_probs(self, rows: Sequence[Ints], position_count: int) -> Floats:
        """Run `rows` as one batch. Return [row_count * position_count, vocab_size] for their first positions."""
        positions = np.arange(position_count)
        sequences = [
            replace(
                self.runner.objective.create_probe_sequence(ids),
                logit_indices=positions,
                targets=ids[positions],
                token_indices=positions,
            )
            for ids in rows
        ]
        logits = self.runner.compute_hidden_states(PaddedPlan(sequences).build_batch())
        return logits.float().cpu().log_softmax(-1).numpy()

    def _has_rounding(self, ids: Ints) -> bool:
        # The unrounded values must not reach the state of the runner's modules, such as a cache of weights.
        check, bypass = replace(self, runner=self.runner.clone()), RoundingBypass()
        with suppress(Exception), bypass:
            check.compute_log_probs([ids], 1)
        return bypass.rounding_count > 0

    def _detect_shared_scale(self, ids: Ints) -> bool:
        """Return True if other sequences of a batch, or later tokens, change how a token is rounded."""
        other_ids = self.create_random_ids(len(ids), 1)
        with suppress(ModelError):  # a custom model may not accept a batch
            # The largest activation is in one of the two rows, so it changes the scale of the other.
            mixed, first, second = (
                np.split(self.compute_log_probs(rows, len(ids)), 2)
                for rows in ([ids, other_ids], [ids, ids], [other_ids, other_ids])
            )
            if _compute_max_error(np.stack(mixed), np.stack([first[0], second[1]])) > self.tolerance:
                return True
        if self.runner.objective.measure != "likelihood":
            return False
        pair = self.create_pair(self.create_random_ids(SCALE_PROBE_LENGTH, 0), 1)
        return self.measure_leak(pair) > self.tolerance

    def _create_error(self, pair: SequencePair, leak: float) -> ModelError:
        if self.measure_leak(replace(pair, second=pair.first)) > self.tolerance:
            return ModelError(
                f"{self.name} gives different logits on each call. Disable its dropout with model.eval(), and "
                "keep no state between calls."
            )
        summary = f"{self.name} is not causal: later tokens change a log-probability by {leak:.2g} nats"
        if self.runner.model.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            return ModelError(f"{summary}. Load a BERT-style model with AutoModelForMaskedLM.")
        name, class_name = self._find_leaking_module(pair)
        location = f", first in {name} ({class_name})" if name else ""
        if "attention" in class_name.lower():
            return ModelError(
                f"{summary}{location}. That attention is bidirectional, as it is over the prefix of a prefix LM "
                "such as PaliGemma. Perplexity needs a causal mask over all tokens."
            )
        return ModelError(
            f"{summary}{location}. It computes a quantization scale or another statistic over all tokens, or it "
            "mixes them without a causal mask. Compute such values for each token, or add the mask."
        )

    def _find_leaking_module(self, pair: SequencePair) -> tuple[str, str]:
        """Return the name and class of the first submodule whose input prefix is equal but whose output's is not."""
        calls: list[tuple[str, str, list[Tensor], list[Tensor]]] = []

        def select_prefixes(values: Sequence[Any]) -> list[Tensor]:
            tensors = (value for value in values if isinstance(value, Tensor) and value.dim() == 3)
            shape = 1, len(pair.first)
            return [
                tensor[:, : pair.prefix_length].clone() for tensor in tensors if tensor.shape[:2] == shape
            ]

        def record_call(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            inputs = select_prefixes([*args, *kwargs.values()])
            outputs = select_prefixes(output[:1] if isinstance(output, tuple) else [output])
            calls.append((name, type(module).__name__, inputs, outputs))

        check = replace(self, runner=self.runner.clone())
        for name, module in check.runner.model.named_modules():
            module.register_forward_hook(partial(record_call, name), with_kwargs=True)
        check.compute_log_probs([pair.first], 1)
        first_calls = calls.copy()
        calls.clear()
        check.compute_log_probs([pair.second], 1)
        for (name, class_name, inputs, outputs), second in zip(first_calls, calls, strict=False):
            if (
                inputs
                and name == second[0]
                and _are_close(inputs, second[2])
                and not _are_close(outputs, second[3])
            ):
                return name, class_name
        return "", ""


def _compute_max_error(actual: Floats, expected: Floats) -> float:
    return float(compute_abs_errors(actual, expected).max())


def _are_close(tensors: list[Tensor], others: list[Tensor]) -> bool:
    return all(map(partial(torch.allclose, rtol=1e-4, atol=1e-6), tensors, others))


class _PerTokenModule(ModuleWrapper):
    wrapped: nn.Module

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not x.is_floating_point() or x.dim() < 2:
            return self.wrapped(x, *args, **kwargs)
        return torch.cat([self.wrapped(token.contiguous()) for token in x.split(1, -2)], -2)
