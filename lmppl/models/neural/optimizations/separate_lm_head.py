"""Run the LM head separately from the rest of the model: only on scored positions, one block at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmppl.models.neural.compat import get_forward_hooks, has_accelerate_hook
from lmppl.models.neural.engine.clone import ModuleWrapper, get_submodule, is_unpatched, replace_module
from lmppl.models.neural.engine.model_runner import LMHeadInterceptor, ModelRunner
from lmppl.models.neural.engine.padding import PaddedPlan
from lmppl.models.neural.engine.probes import ProbeFactory
from lmppl.models.neural.engine.weights import (
    get_offloaded_weights,
    get_weight_matrix,
    is_linear,
    is_plain_parameter,
)
from lmppl.models.neural.lm_head.base import LMHead, LogitTransform
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead
from lmppl.models.neural.optimizations.base import Optimization

RAMP_LOGITS = (0.0, 1 / 64, 1 / 4, 1, 4, 16, 64, 256, 4096, 1e7)


@dataclass(frozen=True)
class SeparateLMHead(Optimization):
    """With `use_replay`, the model's code after its LM head is rerun for each block instead of being inferred."""

    use_replay: bool = False
    fallback_message = "the LM head computes the logits of every position"

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        name, vocab_size = probe_factory.lm_head_name, runner.lm_head.vocab_size
        if name is None:
            raise ValueError("the forward pass never calls the output embeddings")
        if probe_factory.shares_quantization_scales and not _get_linear_weights(
            get_submodule(runner.model, name)
        ):
            raise ValueError("its quantization shares a scale among the tokens of a window")
        if self.use_replay:
            runner.lm_head = ReplayedLMHead(_clone_with_substitute(runner, name), name)
        else:
            transform = probe_factory.memo.get_or_create(
                LogitTransform, lambda: _infer_logit_transform(runner, name, vocab_size)
            )
            module = get_submodule(runner.model, name)
            if weights := _get_linear_weights(module):
                device = runner.device if get_offloaded_weights(module) else weights[0].device
                runner.lm_head = ChunkedLMHead(*weights, transform, runner.policy, device)
            else:
                runner.lm_head = ModuleLMHead(runner.clone(), name, transform)
        replace_module(runner.model, name, LMHeadInterceptor)

    def get_fallback(self) -> Optimization | None:
        return None if self.use_replay else SeparateLMHead(use_replay=True)


class ModuleLMHead(LMHead):
    """An LM head that is more than a matmul, such as a quantized or adapted one, called through its module."""

    def __init__(self, runner: ModelRunner, name: str, transform: LogitTransform) -> None:
        super().__init__(transform.vocab_size)
        self.runner, self.name, self.transform = runner, name, transform

    def iter_logit_tiles(self, hidden_states: Tensor, targets: Tensor) -> Iterator[Tensor]:
        with self.runner.forward_context():
            logits = get_submodule(self.runner.model, self.name)(hidden_states[None])[0]
        yield self.transform(logits[:, : self.vocab_size].float()).to(hidden_states.device)


class ReplayedLMHead(LMHead):
    """Run the model on one dummy token, and feed its LM head the block of hidden states instead of that token's."""

    def __init__(self, runner: ModelRunner, name: str) -> None:
        super().__init__(runner.lm_head.vocab_size)
        self.runner, self.name = runner, name

    def iter_logit_tiles(self, hidden_states: Tensor, targets: Tensor) -> Iterator[Tensor]:
        lm_head = get_submodule(self.runner.model, self.name).wrapped
        logits = _compute_substituted_logits(
            self.runner, self.name, lambda dummy: lm_head(hidden_states[None].to(dummy.device))
        )
        yield logits.float().to(hidden_states.device)


class _SubstituteModule(ModuleWrapper):
    function: Callable[[Tensor], Tensor] | None

    def forward(self, hidden_states: Tensor) -> Tensor:
        assert self.function
        return self.function(hidden_states)


def _clone_with_substitute(runner: ModelRunner, name: str) -> ModelRunner:
    clone = runner.clone()
    replace_module(clone.model, name, _SubstituteModule)
    return clone


def _compute_substituted_logits(
    runner: ModelRunner, name: str, function: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the model's logits for one dummy token, with `function` substituted for its LM head."""
    substitute = get_submodule(runner.model, name)
    substitute.function = function
    try:
        plan = PaddedPlan([runner.objective.create_probe_sequence(np.array([1]))])
        return runner.compute_logits(plan.build_batch())[0]
    finally:
        substitute.function = None


def _infer_logit_transform(runner: ModelRunner, name: str, vocab_size: int) -> LogitTransform:
    """Substitute a wide ramp for the LM head's output, and fit the scale and soft cap to the resulting logits.

    Config keys are unreliable for this: the same key divides in one architecture and multiplies in another.
    """
    out_features = getattr(get_submodule(runner.model, name), "out_features", vocab_size)
    ramp = torch.from_numpy(np.resize(np.outer([1, -1], RAMP_LOGITS), out_features)).float()
    logits = _compute_substituted_logits(
        _clone_with_substitute(runner, name),
        name,
        lambda dummy: ramp.to(dummy.device).repeat(*dummy.shape[:-1], 1),
    )
    actual = logits[-1].cpu().double()
    small, large = (float(actual[i]) for i in (1, len(RAMP_LOGITS) - 1))
    transform = LogitTransform(vocab_size, small / RAMP_LOGITS[1])
    if abs(large) < 0.5 * abs(transform.scale) * RAMP_LOGITS[-1]:
        transform = LogitTransform(vocab_size, large * math.atanh(small / large) / RAMP_LOGITS[1], abs(large))
    if not torch.allclose(transform(ramp[:vocab_size].double()), actual, rtol=1e-5, atol=1e-6):
        raise ValueError("the model transforms its logits by more than a scale and a soft cap")
    return transform


def _get_linear_weights(lm_head: Any) -> tuple[Tensor, Tensor | None] | None:
    """Return the weight and bias of a plain linear LM head, or None. accelerate's hook only moves tensors."""
    has_only_accelerate_hook = has_accelerate_hook(lm_head) and not get_forward_hooks(lm_head)
    if not (has_only_accelerate_hook or is_unpatched(lm_head)):
        return None
    if (
        (offloaded := get_offloaded_weights(lm_head)) is not None
        and type(lm_head) is nn.Linear
        and is_plain_parameter(lm_head.weight)
    ):
        return offloaded["weight"], None if lm_head.bias is None else offloaded["bias"]
    return (get_weight_matrix(lm_head), lm_head.bias) if is_linear(lm_head) else None
