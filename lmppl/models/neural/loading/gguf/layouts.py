"""Undo the changes that llama.cpp's converter makes to a tensor's values and layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def restore_layout(architecture: str, key: str, tensor: Tensor, config: Any) -> Tensor:
    """Return `tensor` as transformers stores it under `key`, apart from dimensions of size 1."""
    restore = _RESTORERS.get(architecture)
    return restore(key, tensor, config) if restore else tensor


def _restore_llama(key: str, tensor: Tensor, config: Any) -> Tensor:
    """Separate the rows of a query or key head [head_dim / 2, 2], which GGUF interleaves, into two halves."""
    if not (".q_proj." in key or ".k_proj." in key):
        return tensor
    return tensor.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _restore_norm_offset(key: str, tensor: Tensor, config: Any) -> Tensor:
    """Subtract the 1 that the model adds to the weight of a norm."""
    return tensor - 1 if key.endswith("norm.weight") else tensor


def _restore_gpt2(key: str, tensor: Tensor, config: Any) -> Tensor:
    return tensor.T if key.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")) else tensor


def _restore_gpt_oss(key: str, tensor: Tensor, config: Any) -> Tensor:
    """Interleave the gate and up rows of the experts [expert_count, 2 * size, ...], and transpose their weights."""
    if ".experts.gate_up_proj" in key:
        tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return tensor.mT if tensor.dim() == 3 else tensor


def _restore_grouped_qkv(key: str, tensor: Tensor, config: Any) -> Tensor:
    """Group the rows of a fused projection by key-value head. GGUF has all queries, then all keys, then all values."""
    if "query_key_value" not in key:
        return tensor
    group_count = getattr(config, "num_kv_heads", config.num_attention_heads)
    key_size = group_count * config.hidden_size // config.num_attention_heads
    parts = tensor.split([config.hidden_size, key_size, key_size])
    return torch.cat([part.unflatten(0, (group_count, -1)) for part in parts], 1).flatten(0, 1)


def _restore_decay(key: str, tensor: Tensor, config: Any) -> Tensor:
    return (-tensor).log() if key.endswith("A_log") else tensor


def _restore_qwen35(key: str, tensor: Tensor, config: Any) -> Tensor:
    """Group the value heads of a linear attention layer by key head. GGUF cycles through the key heads."""
    if ".linear_attn." not in key:
        return _restore_norm_offset(key, tensor, config)
    if key.endswith("norm.weight"):
        return tensor
    key_head_count, value_head_count = config.linear_num_key_heads, config.linear_num_value_heads
    dim = 1 if "out_proj" in key else 0
    has_query_and_key = "in_proj_qkv" in key or "conv1d" in key
    start = 2 * key_head_count * config.linear_key_head_dim if has_query_and_key else 0
    others, value_rows = _restore_decay(key, tensor, config).tensor_split([start], dim)
    heads = value_rows.unflatten(dim, (value_head_count // key_head_count, key_head_count, -1))
    return torch.cat([others, heads.transpose(dim, dim + 1).flatten(dim, dim + 2)], dim)


_RESTORERS: dict[str, Callable[[str, Tensor, Any], Tensor]] = {
    "bloom": _restore_grouped_qkv,
    "falcon": _restore_grouped_qkv,
    "gemma2": _restore_norm_offset,
    "gemma3": _restore_norm_offset,
    "gpt-oss": _restore_gpt_oss,
    "gpt2": _restore_gpt2,
    "llama": _restore_llama,
    "mamba": _restore_decay,
    "nemotron": _restore_norm_offset,
    "qwen35": _restore_qwen35,
    "qwen35moe": _restore_qwen35,
}
