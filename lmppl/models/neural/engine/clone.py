"""Clone a model's module tree while sharing its weights. lmppl modifies and runs only clones, never the model."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lmppl.models.neural import compat

CloneMemo = dict[int, Any]  # keyed by the `id` of the original, so that the clone preserves shared references

# A larger buffer is a lookup table or a quantized weight, which no forward pass writes to.
MAX_CLONED_BUFFER_SIZE = 1 << 14


def clone_module_tree[M: nn.Module](module: M) -> M:
    """Return a weight-sharing clone in eval mode, with the same hooks but separate config and mutable state."""
    return _clone_module(module, {})


def clone_user_model(model: nn.Module) -> Any:
    """Return a clone that follows lmppl's precision policy and whose first pass leaves the user's weights intact."""
    clone = clone_module_tree(model)
    for module in clone.modules():
        state = vars(module)
        if "_original_forward" in state:  # accelerate has wrapped it in autocast
            state["forward"] = state.pop("_original_forward")
        # FlashAttention does not support float32.
        if "flash" in (compat.get_attention_implementation(state.get("config")) or ""):
            compat.set_attention_implementation(state["config"], "sdpa")
        if state.get("layers_are_rescaled") is False:  # RWKV's first pass would rescale its weights in place
            for submodule in module.modules():
                _copy_parameters(submodule, copy.deepcopy)
        if getattr(module._parameters.get("weight"), "quant_state", None):  # bitsandbytes repacks on a CPU
            _copy_parameters(module, _create_parameter_alias)
    return clone


def replace_module(model: nn.Module, name: str, factory: Callable[[Any], nn.Module]) -> None:
    """Replace the submodule called `name` with `factory(submodule)`."""
    parent, _, child = name.rpartition(".")
    children: Any = unwrap_module(get_submodule(model, parent))._modules
    children[child] = factory(children[child])


def get_submodule(model: nn.Module, name: str) -> Any:
    """Return the submodule called `name`, looking through any `ModuleWrapper` around its ancestors."""
    module: Any = model
    for part in filter(None, name.split(".")):
        module = unwrap_module(module)._modules[part]
    return module


def is_unpatched(module: nn.Module) -> bool:
    """Return True if a call runs only the class's `forward`, with no hooks, so the module is safe to replace."""
    has_hooks = compat.get_forward_hooks(module) or compat.get_global_forward_hooks()
    return not has_hooks and uses_class_forward(module)


def uses_class_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is None or getattr(forward, "__func__", None) is type(module).forward


class ModuleWrapper(nn.Module):
    """Wrap a module and forward attribute lookups to it, for parents that read its attributes."""

    def __init__(self, wrapped: nn.Module) -> None:
        super().__init__()
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("wrapped"), name)


def unwrap_module(module: Any) -> Any:
    return unwrap_module(module.wrapped) if isinstance(module, ModuleWrapper) else module


def _clone_module(module: Any, memo: CloneMemo) -> Any:
    module = module._modules.get("_orig_mod", module)  # unwrap torch.compile
    if id(module) in memo:
        return memo[id(module)]
    clone = memo[id(module)] = object.__new__(type(module))
    state = vars(clone)
    state["_modules"] = {
        name: None if child is None else _clone_module(child, memo) for name, child in module._modules.items()
    }
    state["_buffers"] = {name: _clone_buffer(buffer) for name, buffer in module._buffers.items()}
    for name, value in vars(module).items():
        if name not in state and name != "_compiled_call_impl":
            is_registry = name[0] == "_" and isinstance(value, dict | set)  # of parameters or hooks
            state[name] = value.copy() if is_registry else _rebind_attribute(value, memo)
    if "_hf_hook" in state:  # accelerate's hook keeps per-call state
        state["_hf_hook"] = copy.copy(state["_hf_hook"])
    state["training"] = False
    return clone


def _rebind_attribute(value: Any, memo: CloneMemo) -> Any:
    """Return `value` with its references to the original modules and configs replaced by their clones."""
    if isinstance(value, PreTrainedConfig):
        if id(value) not in memo:
            memo[id(value)] = object.__new__(type(value))
            memo[id(value)].__dict__.update(
                {name: _rebind_attribute(v, memo) for name, v in vars(value).items()}
            )
        return memo[id(value)]
    if not callable(value):
        return value
    if isinstance(value, nn.Module):
        return memo.get(id(value), value)
    if isinstance(value, MethodType):
        return MethodType(_rebind_closure(value.__func__, memo), memo.get(id(value.__self__), value.__self__))
    if isinstance(value, partial):
        function, *args = (_rebind_attribute(part, memo) for part in (value.func, *value.args))
        rebound = partial(function, *args, **value.keywords)
        rebound.__dict__.update(vars(value))
        return rebound
    if uncompiled := getattr(value, "__dict__", {}).get("_torchdynamo_orig_callable"):
        return _rebind_attribute(uncompiled, memo)
    return _rebind_closure(value, memo)


def _rebind_closure(function: Any, memo: CloneMemo) -> Any:
    """Return `function`, or a copy if its closure references an original module.

    TRL and others replace `forward` with a function that calls the previous one. Without the copy, a clone would run
    the original's modules, in their mode and precision.
    """
    if not isinstance(function, FunctionType) or not function.__closure__:
        return function
    if id(function) not in memo:
        memo[id(function)] = function  # a recursive function references itself
        cells = tuple(_rebind_cell(cell, memo) for cell in function.__closure__)
        if any(cell is not original for cell, original in zip(cells, function.__closure__, strict=True)):
            rebound = FunctionType(
                function.__code__, function.__globals__, None, function.__defaults__, cells
            )
            rebound.__kwdefaults__ = function.__kwdefaults__
            memo[id(function)] = update_wrapper(rebound, function)
    return memo[id(function)]


def _rebind_cell(cell: CellType, memo: CloneMemo) -> CellType:
    with suppress(ValueError):  # the variable is unassigned
        if callable(value := cell.cell_contents) and (rebound := _rebind_attribute(value, memo)) is not value:
            return CellType(rebound)
    return cell


def _clone_buffer(buffer: Tensor | None) -> Tensor | None:
    """Copy a small buffer: some RoPE variants rewrite their frequencies in place for each batch."""
    if buffer is None or buffer.numel() > MAX_CLONED_BUFFER_SIZE:
        return buffer
    # An inference tensor would be read-only once the caller leaves inference mode.
    with torch.inference_mode(False):
        return buffer.detach().clone()


def _copy_parameters(module: nn.Module, factory: Callable[[Any], Any]) -> None:
    module._parameters.update(
        {name: factory(weight) for name, weight in module.named_parameters(recurse=False)}
    )


def _create_parameter_alias(weight: Any) -> Any:
    """Create a parameter that shares the storage of `weight` but has independent attributes."""
    alias = torch.Tensor._make_subclass(type(weight), weight.data)
    vars(alias).update(vars(weight))
    if hasattr(weight, "quant_state"):
        alias.quant_state = copy.copy(weight.quant_state)  # type: ignore[attr-defined]
    return alias
