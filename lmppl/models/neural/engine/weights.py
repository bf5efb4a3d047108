"""Inspect how a model stores its weights: plain, quantized, offloaded, or stacked per expert."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lmppl.models.neural import compat

PLAIN_TYPES: set[type] = {nn.Parameter}  # the tests add the tensor class of their simulated GPU
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def is_plain_parameter(weight: Any) -> bool:
    """Return True for an ordinary floating-point parameter that is neither quantized nor sharded."""
    return isinstance(weight, nn.Parameter) and type(weight) in PLAIN_TYPES and weight.dtype in FLOAT_DTYPES


def is_linear(module: Any) -> bool:
    """Return True if `module` is exactly a linear layer with a plain weight in memory."""
    return (
        type(module) in (nn.Linear, Conv1D)
        and is_plain_parameter(module.weight)
        and not module.weight.is_meta
    )


def get_weight_matrix(linear: Any) -> Tensor:
    """Return the weight as [out_features, in_features]. GPT-2's `Conv1D` stores the transpose."""
    return linear.weight.T if type(linear) is Conv1D else linear.weight


def get_offloaded_weights(module: nn.Module) -> Any:
    """Return the mapping from which accelerate loads the module's weights on each call, or None."""
    hook = compat.get_accelerate_hook(module)
    return hook.weights_map if getattr(hook, "offload", False) else None


def has_expert_weights(module: nn.Module) -> bool:
    """Return True if the module's direct parameters stack one matrix per expert of an MoE layer."""
    has_stacked_weight = any(
        weight.dim() == 3 and is_plain_parameter(weight) for weight in module.parameters(recurse=False)
    )
    return has_stacked_weight and "Expert" in type(module).__name__


def get_quantization(module: Any) -> str | None:
    """Return the quantization library and format of the module's direct weights, or None."""
    for weight in (*module.parameters(recurse=False), compat.get_buffer_table(module).get("qweight")):
        if weight is None or is_plain_parameter(weight) or weight.dim() < 2:
            continue
        library = type(weight).__module__.partition(".")[0]
        if library == "bitsandbytes":
            return f"{library}-{getattr(weight, 'quant_type', 'int8')}"
        if library != "torch":
            return f"{library}-{type(weight).__name__.removesuffix('Tensor').lower()}"
        if weight.dtype not in FLOAT_DTYPES:
            return f"{type(module).__name__.lower()}-{str(weight.dtype).removeprefix('torch.')}"
    return None


def get_input_device(model: Any) -> torch.device:
    embeddings = model.get_input_embeddings()
    execution_device = compat.get_execution_device(embeddings)
    return (
        next(embeddings.parameters()).device if execution_device is None else torch.device(execution_device)
    )


def get_compute_devices(model: Any) -> set[torch.device]:
    """Return the devices that run the model: several GPUs if its layers are split across them."""
    input_device = get_input_device(model)
    return {input_device} | {
        weight.device for weight in model.parameters() if weight.device.type == input_device.type
    }
