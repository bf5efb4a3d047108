"""Detect and bypass the rounding of fake quantization, in code that lmppl does not know."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmppl.models.neural.engine.clone import is_unpatched

_ROUNDING_OPERATORS = frozenset(
    {"round", "floor", "ceil", "trunc", "fake_quantize_per_tensor_affine", "fused_moving_avg_obs_fake_quant"}
)
# The modules of these packages do not round their activations unless their weights are quantized too.
_KNOWN_PACKAGES = ("torch.nn.", "transformers.", "peft.", "lmppl.models.neural.optimizations.")


def has_custom_code(model: nn.Module) -> bool:
    """Return True if `model` has a hook, a replaced `forward`, or a module from outside the known packages."""
    return not all(
        type(module).__module__.startswith(_KNOWN_PACKAGES) and is_unpatched(module)
        for module in model.modules()
    )


class RoundingBypass(TorchFunctionMode):
    """Make each rounding of a float tensor to integers or to an 8-bit dtype return its input, and count them."""

    def __init__(self) -> None:
        super().__init__()
        self.rounding_count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").removesuffix("_")
        is_narrowing_cast = name in ("to", "type") and any(map(_is_8_bit_dtype, (*args, *kwargs.values())))
        has_float_input = bool(args) and isinstance(args[0], Tensor) and args[0].is_floating_point()
        if has_float_input and (name in _ROUNDING_OPERATORS or is_narrowing_cast):
            self.rounding_count += 1
            return args[0] if func.__name__.endswith("_") else args[0].clone()
        return func(*args, **kwargs)


def _is_8_bit_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) and value.itemsize == 1 and value != torch.bool
