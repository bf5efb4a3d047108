"""Convert the RoPE metadata and frequency tensors of a GGUF file to transformers' `rope_parameters`."""

import math
from typing import Any

import torch
from torch import Tensor

from lmppl.errors import InputError
from lmppl.models.neural.loading.gguf.hyperparameters import Hyperparameters

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}


def read_rope_parameters(values: Hyperparameters, default_theta: float = 10_000.0) -> dict[str, Any]:
    theta = values.read_value("rope.freq_base", default_theta)
    context_length = values.read_value("context_length")
    original_length = values.read_value("rope.scaling.original_context_length", 0) or context_length
    factor = values.read_value("rope.scaling.factor", 0) or values.read_value("rope.scale_linear", 0) or 1.0
    scaling_type = values.read_value("rope.scaling.type", "linear")  # llama.cpp's default
    is_scaled = scaling_type != "none" and factor != 1
    has_divisors = values.has_tensor(*ROPE_TENSORS)

    if has_divisors and not is_scaled:
        scaling = _read_divisors(values, theta, context_length, original_length)
    elif has_divisors or scaling_type not in ("none", "linear", "yarn"):
        raise InputError(
            f"{values.file.name} has RoPE scaling that lmppl can't apply: rope.scaling.type={scaling_type}, "
            f"{'with' if has_divisors else 'without'} frequency tensors. "
            "Score the checkpoint that it was converted from."
        )
    elif scaling_type == "yarn":
        options = {name: values.read_value(f"rope.scaling.{key}", None) for key, name in _YARN_KEYS.items()}
        scaling = {name: value for name, value in options.items() if value is not None}
        scaling |= {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original_length,
        }
    else:
        scaling = {"rope_type": "linear", "factor": factor} if is_scaled else {"rope_type": "default"}
    return {"rope_theta": theta} | scaling


def _read_divisors(
    values: Hyperparameters, theta: float, context_length: int, original_length: int
) -> dict[str, Any]:
    """Convert the tensors [rotary_dim / 2] by which llama.cpp divides the frequencies."""
    file = values.file
    if "rope_freqs.weight" in file.tensors:
        short = long = file.read_tensor("rope_freqs.weight")
        original_length, factor = context_length, long.max().item()
        # LongRoPE expresses any divisors, but it depends on the length, which rules out packed rows.
        if torch.allclose(long, _compute_llama3_divisors(len(long), theta, factor), rtol=1e-5):
            return {"rope_type": "llama3", "factor": factor} | _LLAMA3_BANDS
    else:
        short, long = (file.read_tensor(f"rope_factors_{name}.weight") for name in ("short", "long"))
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "factor": context_length / original_length,
        "original_max_position_embeddings": original_length,
        "attention_factor": values.read_value("rope.scaling.attn_factor", 1.0),
    }


def _compute_llama3_divisors(count: int, theta: float, factor: float) -> Tensor:
    """Return the divisors [count] of Llama 3.1's scaling."""
    low, high, original_length = _LLAMA3_BANDS.values()
    rotation_counts = original_length / (2 * math.pi * theta ** (torch.arange(count) / count))
    unscaled_share = ((rotation_counts - low) / (high - low)).clamp(0, 1)
    return 1 / ((1 - unscaled_share) / factor + unscaled_share)
