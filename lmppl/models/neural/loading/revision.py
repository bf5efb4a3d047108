"""Hash an in-memory model: all its weights, its modules and their attributes."""

from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel

from lmppl.models.neural.compat import get_forward_hooks, get_global_forward_hooks, has_accelerate_hook
from lmppl.models.neural.engine.clone import uses_class_forward
from lmppl.models.neural.engine.weights import get_offloaded_weights, get_quantization
from lmppl.models.neural.loading.module_state import Attributes, ModuleState
from lmppl.utils.hashing import hash_values

CHECKSUM_BLOCK_SIZE = 1 << 12  # int32 values per row of the GPU checksum
BLOCKS_PER_STEP = 1 << 12
_SCALAR_TYPES = bool | int | float | str | torch.dtype | None


@torch.no_grad()
def compute_revision(states: list[ModuleState]) -> str | None:
    """Return the model's hash, or None if a hook or a patched `forward` makes its behavior unknown."""
    if get_global_forward_hooks() or not all(_has_known_behavior(state.module) for state in states):
        return None
    checksums: dict[int, Any] = {}  # tied weights are hashed once
    parts: list[Any] = []
    for state in states:
        includes_configs = isinstance(state.module, PreTrainedModel)  # a layer shares its model's config
        parts += (
            state.name,
            type(state.module).__qualname__,
            _select_plain_values(state.attributes, includes_configs),
        )
        for tensor in _iter_tensors(state):
            if tensor.is_meta:  # it is offloaded, and only a parent's hook has its location
                return None
            if id(tensor) not in checksums:
                checksums[id(tensor)] = tensor, _compute_checksum(tensor)
            parts += str(tensor.dtype), tuple(tensor.shape), checksums[id(tensor)][1]
    return f"memory-{hash_values(parts)}"


def _has_known_behavior(module: nn.Module) -> bool:
    """Accept accelerate's wrappers, which only move tensors or set autocast, and transformers' recording hooks."""
    has_known_forward = (
        uses_class_forward(module) or has_accelerate_hook(module) or "_original_forward" in vars(module)
    )
    return has_known_forward and all(
        getattr(hook, "__module__", "").startswith("transformers.") for hook in get_forward_hooks(module)
    )


def _select_plain_values(attributes: Attributes, includes_configs: bool) -> list[Any]:
    """Return the names and values of plain attributes, such as scales, epsilons and the active adapter."""
    selected: list[Any] = []
    for name, value in sorted(attributes.values.items()):
        if includes_configs and name in attributes.configs:
            selected += name, _select_plain_values(attributes.configs[name], includes_configs)
        elif _is_plain_value(value):
            selected += name, value
    return selected


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return bool(value) and all(map(_is_plain_value, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _SCALAR_TYPES)


def _iter_tensors(state: ModuleState) -> Iterator[Tensor]:
    """Yield the module's direct parameters and buffers, including offloaded ones, as plain tensors."""
    module, tensors = state.module, _drop_aliases(state.parameters) | _drop_aliases(state.buffers)
    if get_quantization(module):  # its scales are not parameters, but are in its state dict
        tensors |= module.state_dict()
    offloaded = get_offloaded_weights(module)
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor):
            yield from _iter_inner_tensors(
                offloaded[name] if tensor.is_meta and offloaded is not None else tensor
            )


def _drop_aliases(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Keep only the first name of a tensor that a module has registered under several."""
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}


def _iter_inner_tensors(tensor: Any) -> Iterator[Tensor]:
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:  # a quantized tensor subclass wraps several tensors
        yield from _iter_inner_tensors(getattr(tensor, name))


def _compute_checksum(tensor: Tensor) -> Any:
    """Hash a CPU tensor. On a GPU, return row and column sums of its bits, so that only those are transferred."""
    data = tensor.data.contiguous().view(-1).view(torch.uint8)
    if data.device.type == "cpu":
        return xxhash.xxh3_128_hexdigest(data.numpy().data)
    aligned_size = len(data) // (4 * CHECKSUM_BLOCK_SIZE) * 4 * CHECKSUM_BLOCK_SIZE
    sums = [data[aligned_size:].long()]
    for block in data[:aligned_size].split(4 * CHECKSUM_BLOCK_SIZE * BLOCKS_PER_STEP) if aligned_size else ():
        bits = block.view(torch.int32).view(-1, CHECKSUM_BLOCK_SIZE)
        sums += bits.sum(0), bits.sum(1)
    return torch.cat(sums).cpu().numpy()
