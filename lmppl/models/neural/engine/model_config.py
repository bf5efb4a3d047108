"""Read a model's attention pattern and RoPE type from its config and its source code."""

import inspect
import re
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

from torch import nn

# Options that limit or rescale attention in a way that only a mask, or a token's index in its row, expresses.
# They take effect after thousands of tokens, so no probe would show them.
_LONG_RANGE_OPTION = re.compile(r"window|attention_chunk|local_att|index_topk|sparse_att|temperature_tuning")
_HANDLED_OPTION = re.compile(r"(use_)?sliding_window|\w*sliding_window_pattern|max_window_layers")
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
_KERNEL_PACKAGES = {"fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm"}


def get_text_config(config: Any) -> Any:
    return config.get_text_config(decoder=True)


def get_sliding_window(config: Any) -> int | None:
    """Return the window of the model's sliding layers, or None if it has no such layer."""
    text_config = get_text_config(config)
    has_sliding_layers = "sliding_attention" in (_get_layer_types(text_config) or ["sliding_attention"])
    return (has_sliding_layers and getattr(text_config, "sliding_window", None)) or None


def get_layer_window(config: Any, attention: Any) -> int | None:
    """Return the sliding window that the config gives to the layer of this attention module."""
    window, layer_types = get_sliding_window(config), _get_layer_types(get_text_config(config))
    is_sliding = window and (not layer_types or layer_types[attention.layer_idx] == "sliding_attention")
    return window if is_sliding else None


def set_sliding_window(model: Any, window: int) -> None:
    """Change the sliding window of a cloned model, in its configs and in the modules that have copied it."""
    old_window = get_sliding_window(model.config)
    for module in model.modules():
        for owner in (module, vars(module).get("config")):
            if getattr(owner, "__dict__", {}).get("sliding_window") == old_window:
                vars(owner)["sliding_window"] = window


def has_only_packable_layers(config: Any) -> bool:
    """Return False if the config shows recurrent or chunked layers, or RoPE that depends on a row's length."""
    text_config = get_text_config(config)
    options = [name for name, value in vars(text_config).items() if value and _LONG_RANGE_OPTION.search(name)]
    rope_options = get_rope_options(config)
    return (
        set(_get_layer_types(text_config)) <= {"full_attention", "sliding_attention"}
        and all(map(_HANDLED_OPTION.fullmatch, options))
        and not any(
            rope.get("rope_type") in _LENGTH_DEPENDENT_ROPE or "long_mscale" in rope for rope in rope_options
        )
    )


def get_rope_options(config: Any) -> list[dict[str, Any]]:
    """Return the model's RoPE parameters, and those of each type of layer."""
    rope = getattr(get_text_config(config), "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def describe_missing_kernels(model: nn.Module) -> list[str]:
    """Return a note for each package without which transformers runs the model's recurrent layers slowly on CUDA."""
    sources = "".join(read_sources(model))
    return [
        f"the recurrent layers run transformers' slow fallback; install {distribution} to speed them up"
        for package, distribution in _KERNEL_PACKAGES.items()
        if re.search(rf'"{package}"|from {package}\b', sources) and not find_spec(package)
    ]


def read_sources(model: nn.Module) -> list[str]:
    """Return the source of each Python module outside torch that defines one of the model's classes."""
    names = {type(module).__module__ for module in model.modules()}
    return [read_source(name) for name in sorted(names) if not name.startswith(("torch.", "lmppl."))]


@cache
def read_source(module_name: str) -> str:
    try:
        return inspect.getsource(sys.modules[module_name])
    except (KeyError, OSError, TypeError):
        return ""


def _get_layer_types(text_config: Any) -> list[str]:
    return list(getattr(text_config, "layer_types", None) or [])
