"""A weight-sharing clone of the model that scores batches under one precision policy."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lmppl.models.neural.engine.attention_context import AttentionContext, use_attention_context
from lmppl.models.neural.engine.batches import Batch
from lmppl.models.neural.engine.clone import ModuleWrapper, clone_module_tree, replace_module
from lmppl.models.neural.engine.dynamic_rope import has_dynamic_rope, reset_dynamic_rope
from lmppl.models.neural.engine.precision import CastExperts, PrecisionPolicy, use_precision
from lmppl.models.neural.engine.weights import get_input_device, has_expert_weights, is_plain_parameter
from lmppl.models.neural.kernels.packed_attention import PackedKernel, compute_packed_attention
from lmppl.models.neural.kernels.packed_layout import PackedLayout
from lmppl.models.neural.kernels.sdpa import UnmaskedKernel, compute_sdpa
from lmppl.models.neural.kernels.transfer import copy_to_device
from lmppl.models.neural.lm_head.base import LMHead
from lmppl.models.neural.lm_head.softmax import OutputOptions, Outputs
from lmppl.models.neural.objectives import ScoringObjective
from lmppl.utils.columns import mark_run_starts

# These SDPA backends accept any shape without setup, whereas cuDNN builds a plan for each.
_DYNAMIC_SHAPE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ModelRunner(nn.Module):
    """Run the model's unmodified forward pass, with full logits, on one sequence at a time.

    Optimizations then replace its modules and its `lm_head`. It subclasses `nn.Module` only so that
    `clone_module_tree` copies all of it. A forward pass may keep state in its modules, so each thread runs a clone:
    see `acquire_clone`.
    """

    def __init__(
        self, model: Any, objective: ScoringObjective, policy: PrecisionPolicy, vocab_size: int
    ) -> None:
        super().__init__()
        self.model, self.objective, self.policy = clone_module_tree(model), objective, policy
        self.device = get_input_device(model)
        self.lm_head: LMHead = LMHead(vocab_size)
        self.scored_positions = ScoredPositions()
        # Whether padding and other sequences leave a sequence's logits unchanged.
        self.supports_batching = False
        self.passes_attention_mask = False  # whether batches get an all-ones mask
        self.packs_rows = False  # whether the model takes every batch as one packed row
        self.unmasked_kernel: UnmaskedKernel = compute_sdpa
        self.packed_kernel: PackedKernel = compute_packed_attention
        self.idle_clones: list[Self] = []
        self.has_dynamic_rope = has_dynamic_rope(model)

        stored_dtypes = {weight.dtype for weight in model.parameters() if is_plain_parameter(weight)}
        # On CUDA, autocast alone reconciles 16-bit weights with a float32 residual stream.
        self.casts_weights = stored_dtypes != {policy.residual_dtype} and not (
            policy.is_mixed and self.device.type == "cuda"
        )
        parameters = inspect.signature(model.forward).parameters.values()
        self.accepts_use_cache = any(
            parameter.name == "use_cache" or parameter.kind is parameter.VAR_KEYWORD
            for parameter in parameters
        )
        if policy.is_mixed:  # a float32 embedding makes the residual stream float32
            self.model.get_input_embeddings().register_forward_hook(
                lambda _, __, embeddings: embeddings.float()
            )
            for name in [name for name, module in model.named_modules() if has_expert_weights(module)]:
                replace_module(self.model, name, partial(CastExperts, dtype=policy.matmul_dtype))

    def clone(self) -> Self:
        clone = clone_module_tree(self)
        clone.idle_clones = []
        return clone

    @contextmanager
    def acquire_clone(self) -> Iterator[Self]:
        """Yield a clone that no other thread is running."""
        try:
            clone = self.idle_clones.pop()
        except IndexError:
            clone = self.clone()
        yield clone
        # Skipped after an error, which may leave state from a partial forward pass.
        self.idle_clones.append(clone)

    def score(self, batch: Batch) -> Outputs:
        """Return outputs of shape [target_count] for the batch's unique targets. On a GPU this is asynchronous."""
        return self.run_lm_head(batch, self.compute_hidden_states(batch), OutputOptions())

    def run_lm_head(
        self,
        batch: Batch,
        hidden_states: Tensor,
        options: OutputOptions,
        reference: tuple[LMHead, Tensor] | None = None,
    ) -> Outputs:
        """Score `hidden_states` with the LM head. `reference` is another model's LM head and hidden states."""
        targets = copy_to_device(batch.targets, self.device)
        # The LM head casts its own operands, so autocast stays off, but TF32 must follow the policy.
        with use_precision(self.policy.without_autocast, self.device, cast_weights=False):
            if reference:
                return self.lm_head.score_with_reference(hidden_states, targets, options, *reference)
            return self.lm_head.score(hidden_states, targets, options)

    def compute_hidden_states(self, batch: Batch) -> Tensor:
        """Return the input of `lm_head`: [target_count, hidden_size], or the logits if the head is not separate."""
        try:
            hidden_states = self.compute_logits(batch)
        except _LMHeadReached as stop:
            (hidden_states,) = stop.args
        batch_size, seq_len = batch.input_ids.shape
        logit_indices = copy_to_device(batch.logit_indices, hidden_states.device)
        # Prompt tuning prepends virtual tokens.
        hidden_states = hidden_states.view(batch_size, -1, hidden_states.shape[-1])[:, -seq_len:]
        return hidden_states.flatten(0, 1).index_select(0, logit_indices)

    def compute_logits(self, batch: Batch) -> Tensor:
        model_inputs, layout = self.objective.build_model_inputs(batch, self.device), batch.layout
        if not self.accepts_use_cache:
            model_inputs.pop("use_cache", None)
        if self.passes_attention_mask and "attention_mask" not in model_inputs:
            model_inputs["attention_mask"] = torch.ones_like(model_inputs["input_ids"])
        if self.packs_rows:
            # A padded batch, such as one that is shared with a reference model, is a forest of plain sequences.
            batch_size, seq_len = batch.input_ids.shape
            layout = layout or PackedLayout.from_lengths(np.full(batch_size, seq_len))
            model_inputs["input_ids"] = model_inputs["input_ids"].view(1, -1)
            model_inputs["position_ids"] = copy_to_device(layout.positions[None], self.device)
        self.scored_positions.shape = (1, len(layout)) if layout else batch.input_ids.shape
        self.scored_positions.logit_indices = batch.logit_indices[mark_run_starts(batch.logit_indices)]
        if self.has_dynamic_rope:
            reset_dynamic_rope(self.model)
        with self.forward_context(layout):
            output = self.model(**model_inputs)
        return output[0] if isinstance(output, tuple) else output.logits

    @contextmanager
    def forward_context(self, layout: PackedLayout | None = None) -> Iterator[None]:
        """Enter the context in which the model's modules run."""
        attention = AttentionContext(self.unmasked_kernel, self.packed_kernel, layout, self.model.config)
        with ExitStack() as stack:
            stack.enter_context(use_precision(self.policy, self.device, self.casts_weights))
            stack.enter_context(use_attention_context(attention))
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(sdpa_kernel(_DYNAMIC_SHAPE_BACKENDS, set_priority=True))
            yield


class ScoredPositions(nn.Module):
    """The current batch's shape and logit indices, shared with the modules that skip unscored positions."""

    shape: tuple[int, ...]
    logit_indices: np.ndarray


class LMHeadInterceptor(ModuleWrapper):
    """Replace the model's LM head: abort the forward pass and pass its input to `compute_hidden_states`."""

    def forward(self, hidden_states: Tensor) -> NoReturn:
        raise _LMHeadReached(hidden_states.contiguous())


class _LMHeadReached(BaseException):
    """Derives from `BaseException`, so that no `except Exception` in the model catches it."""
