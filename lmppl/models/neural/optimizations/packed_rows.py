"""Run a batch as one packed row: no padding, no mask, and each shared prefix once."""

from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor

from lmppl.models.neural.compat import set_attention_implementation
from lmppl.models.neural.engine.attention_context import get_attention_context
from lmppl.models.neural.engine.model_config import (
    get_layer_window,
    get_sliding_window,
    has_only_packable_layers,
    read_sources,
)
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import Probe, ProbeFactory
from lmppl.models.neural.kernels.packed_attention import AttentionOptions
from lmppl.models.neural.optimizations.base import Optimization

IMPLEMENTATION = "lmppl_packed"
PROBE_WINDOW = 3  # shorter than both branches of the probe
# Arguments that architectures pass to every attention function, and that do not change its result.
_IGNORED_ARGUMENTS = frozenset(
    {"position_ids", "cache_position", "use_cache", "output_attentions", "output_hidden_states"}
    | {"output_router_logits", "return_dict", "logits_to_keep", "position_embeddings"}
)


@dataclass(frozen=True)
class PackedRows(Optimization):
    """A tree must match its branches run alone. Recurrence leaks between them, and ALiBi gets wrong distances."""

    @staticmethod
    def is_candidate(probe_factory: ProbeFactory) -> bool:
        """Return False for a model that can't pack rows, or whose probe would pass although long rows differ."""
        return (
            probe_factory.objective.measure == "likelihood"
            and has_only_packable_layers(probe_factory.model.config)
            and any("ALL_ATTENTION_FUNCTIONS" in source for source in read_sources(probe_factory.model))
        )

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        if not runner.supports_batching:
            raise ValueError("the model does not support batches")
        # With no mask function under the same name, transformers builds no mask.
        transformers.AttentionInterface.register(IMPLEMENTATION, _run_attention)
        for module in runner.model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                set_attention_implementation(module.config, IMPLEMENTATION)
        runner.packs_rows, runner.passes_attention_mask = True, False

    def create_probes(self, probe_factory: ProbeFactory) -> list[Probe]:
        """A real sliding window takes thousands of tokens to exceed, so a second probe shrinks it on both sides."""
        branches = [probe_factory.create_sequence(), probe_factory.create_branch()]
        windows = [None, PROBE_WINDOW] if get_sliding_window(probe_factory.model.config) else [None]
        return [Probe(branches, is_packed=True, sliding_window=window) for window in windows]


def _run_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Map states [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]. Reject what the layout can't express."""
    context = get_attention_context()
    layout = context.layout
    if layout is None or not query.shape[0] * query.shape[2] == key.shape[2] == len(layout):
        raise ValueError("the attention's tokens are not those of the packed row")
    if attention_mask is not None or not (
        getattr(module, "is_causal", True) if is_causal is None else is_causal
    ):
        raise ValueError("the attention has a custom mask, or is not causal")
    if unknown := [name for name in kwargs.keys() - _IGNORED_ARGUMENTS if _is_set(kwargs[name])]:
        raise ValueError(f"the attention has the unknown argument {unknown[0]}")
    if (sliding_window or None) != get_layer_window(context.config, module):
        raise ValueError(f"the attention gets sliding_window={sliding_window}, which differs from its config")
    options = AttentionOptions(
        query.shape[-1] ** -0.5 if scaling is None else scaling,
        sliding_window if sliding_window and sliding_window < layout.max_length else None,
        softcap or None,
        s_aux,
    )
    # Under autocast, RoPE or a norm may have left the queries and keys in float32.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    return context.packed_kernel(query, key, value, layout, options, context.unmasked_kernel)[None], None


def _is_set(argument: Any) -> bool:
    return isinstance(argument, Tensor) or bool(argument)
