"""The attention implementation for padded batches. It handles only the calls that have no mask.

Sliding windows, padding, soft caps and attention sinks stay with the model's implementation.
"""

import re
from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from lmppl.models.neural.compat import get_attention_implementation, set_attention_implementation
from lmppl.models.neural.engine.attention_context import get_attention_context
from lmppl.models.neural.engine.model_config import read_source
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import ProbeFactory
from lmppl.models.neural.optimizations.base import Optimization

IMPLEMENTATION = "sdpa_lmppl"


@dataclass(frozen=True)
class AttentionOverride(Optimization):
    """Avoid the GPU synchronization of transformers' mask inspection, and the quadratic-memory math kernel."""

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        if not runner.model.config.model_type:  # a custom model may pass its own masks to a model inside it
            return
        transformers.AttentionInterface.register(IMPLEMENTATION, _run_attention)
        transformers.AttentionMaskInterface.register(IMPLEMENTATION, _create_mask)
        models = [
            module for module in runner.model.modules() if isinstance(module, transformers.PreTrainedModel)
        ]
        unsupported_config_ids = {
            id(model.config) for model in models if not _supports_custom_attention(type(model).__module__)
        }
        configs = [model.config for model in models if get_attention_implementation(model.config) == "sdpa"]
        for config in configs:
            if id(config) not in unsupported_config_ids:
                set_attention_implementation(config, IMPLEMENTATION)
        # Without a mask, transformers synchronizes with the GPU to check the position IDs for packed sequences.
        all_overridden = all(get_attention_implementation(config) != "sdpa" for config in configs)
        runner.passes_attention_mask = (
            runner.device.type == "cuda" and runner.objective.measure == "likelihood" and all_overridden
        )


def has_attention_override(runner: ModelRunner) -> bool:
    """Return True if some of the model's attention calls reach `runner.unmasked_kernel`."""
    configs = (
        module.config for module in runner.model.modules() if isinstance(module, transformers.PreTrainedModel)
    )
    return runner.packs_rows or IMPLEMENTATION in map(get_attention_implementation, configs)


def _run_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    extras = attention_mask, kwargs.get("position_bias"), kwargs.get("softcap")
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    if (
        any(extra is not None for extra in extras)
        or kwargs.get("dropout")
        or (is_causal and query.shape[2] != key.shape[2])
    ):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    kernel = get_attention_context().unmasked_kernel
    return kernel(query, key, value, kwargs.get("scaling"), bool(is_causal)), None


def _create_mask(attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor | None:
    """Create transformers' SDPA mask without inspecting the padding, which would synchronize a GPU.

    lmppl pads on the right, so a causal mask can ignore the padding. Any other mask is built if there may be
    padding.
    """
    if kwargs.get("allow_is_causal_skip", True):
        return sdpa_mask(**kwargs)
    if attention_mask is not None:
        kwargs["allow_is_bidirectional_skip"] = False
    return sdpa_mask(attention_mask=attention_mask, **kwargs)


def _supports_custom_attention(module_name: str) -> bool:
    """Return True if the architecture dispatches through the attention registry and never special-cases `sdpa`."""
    source = read_source(module_name)
    return "ALL_ATTENTION_FUNCTIONS" in source and not re.search("[\"']sdpa[\"']", source)
