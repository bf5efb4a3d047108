"""Make dynamic NTK scaling depend on the current batch alone.

transformers keeps the RoPE frequencies of the longest sequence so far, and applies them to later, shorter ones.
"""

from typing import Any

from torch import nn

_CACHED_LENGTH = "max_seq_len_cached"  # prefixed with the layer type if RoPE differs by layer


def has_dynamic_rope(model: nn.Module) -> bool:
    return any(map(_is_dynamic_rope, model.modules()))


def reset_dynamic_rope(model: nn.Module) -> None:
    """Restore the initial frequencies of `model`, which must be a clone."""
    module: Any
    for module in filter(_is_dynamic_rope, model.modules()):
        for name in [name for name in vars(module) if name.endswith(_CACHED_LENGTH)]:
            setattr(module, name, module.original_max_seq_len)
            prefix = name.removesuffix(_CACHED_LENGTH)
            if (frequencies := getattr(module, f"{prefix}original_inv_freq", None)) is not None:
                setattr(module, f"{prefix}inv_freq", frequencies)


def _is_dynamic_rope(module: nn.Module) -> bool:
    attributes = vars(module)
    return "original_max_seq_len" in attributes and "dynamic" in str(attributes.get("rope_type"))
