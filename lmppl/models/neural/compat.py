"""Wrappers for the private APIs of torch, transformers and accelerate, which may change in any release.

The module internals that cloning copies are in `engine/clone.py`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def get_forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def get_global_forward_hooks() -> list[Any]:
    """Return the hooks that run around every module."""
    registry = nn.modules.module
    return [*registry._global_forward_pre_hooks.values(), *registry._global_forward_hooks.values()]


def get_parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's direct parameters, several times faster than `named_parameters(recurse=False)`."""
    return module._parameters


def get_buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def get_tensor_version(tensor: Tensor) -> int:
    """Return the counter that each in-place operation increments. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def has_accelerate_hook(module: nn.Module) -> bool:
    return "_hf_hook" in vars(module)


def get_accelerate_hook(module: nn.Module) -> Any:
    """Return the hook attached to `module` itself, or None."""
    return vars(module).get("_hf_hook")


def get_execution_device(module: nn.Module) -> Any:
    """Return the device on which accelerate runs `module` or the module that it wraps, or None."""
    return getattr(getattr(module, "_hf_hook", None), "execution_device", None)


def get_attention_implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_attention_implementation(config: Any, name: str) -> None:
    """Set the implementation of `config` only, leaving its sub-configs unchanged."""
    config._attn_implementation = {"": name}


def map_leaves(leaf_type: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each `leaf_type` instance in the nested containers of `tree`."""
    return tree_map_only(leaf_type, function, tree)


def has_cpu_bfloat16() -> bool:
    try:
        return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    except (AttributeError, RuntimeError):
        return False


def has_cpu_vnni() -> bool:
    return getattr(torch.cpu, "_is_vnni_supported", lambda: False)()


def multiply_int8(left: Tensor, right: Tensor) -> Tensor:
    """Multiply int8 matrices [m, k] and [k, n] into int32 [m, n]."""
    return torch._int_mm(left, right)


def prepack_onednn_weight(weight: Tensor, row_count: int) -> Tensor:
    """Reorder `weight` [out_features, in_features] for inputs of about `row_count` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, row_count)


def run_onednn_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, algorithm: str
) -> Tensor:
    """Compute `activation(x @ weight.T + bias)`. `activation` and `algorithm` are oneDNN's names."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], algorithm)


def run_onednn_linear_add(x: Tensor, weight: Tensor, addend: Tensor) -> Tensor:
    """Compute `x @ weight.T + addend`."""
    return torch.ops.mkldnn._linear_pointwise.binary(x, addend, weight, None, "add")


def prepack_mkl_weight(weight: Tensor, row_count: int) -> Tensor:
    """Reorder `weight` [out_features, in_features] for inputs of about `row_count` rows."""
    return torch.ops.mkl._mkl_reorder_linear_weight(weight, row_count)


def run_mkl_linear(x: Tensor, prepacked: Tensor, weight_shape: torch.Size, bias: Tensor | None) -> Tensor:
    """Compute `x @ weight.T + bias` from the result of `prepack_mkl_weight`."""
    # The layout is valid for any row count. If told that it was prepacked for this `row_count`, torch reads only
    # the shape of the original weight, so a placeholder suffices.
    placeholder, row_count = x.new_empty(()).expand(weight_shape), x.numel() // x.shape[-1]
    return torch.ops.mkl._mkl_linear.default(x, prepacked, placeholder, bias, row_count)
