"""Detect whether the caller's model has changed since it was cloned and validated."""

import operator
from typing import Any

import torch

from lmppl.models.neural.compat import get_global_forward_hooks, get_tensor_version
from lmppl.models.neural.engine.weights import is_plain_parameter
from lmppl.models.neural.loading.module_state import Attributes, ModuleState
from lmppl.utils.hashing import hash_values


class ModelSnapshot:
    def __init__(self, states: list[ModuleState]) -> None:
        self._objects = [*get_global_forward_hooks(), *(type(state.module) for state in states)]
        visited_ids: set[int] = set()
        for state in states:
            _collect_objects(state.attributes, self._objects, visited_ids)
        weights = [weight for state in states for weight in state.parameters.values()]
        buffers = [buffer for state in states for buffer in state.buffers.values()]
        self._versions = [
            (tensor.device, tensor.dtype, get_tensor_version(tensor)) for tensor in (*weights, *buffers)
        ]
        self._sample_hash = _hash_weight_samples(list(dict.fromkeys(weights)))

    def equals(self, other: "ModelSnapshot | None") -> bool:
        return (
            other is not None
            and (self._sample_hash, self._versions) == (other._sample_hash, other._versions)
            and len(self._objects) == len(other._objects)
            and all(map(operator.is_, self._objects, other._objects))
        )


def _collect_objects(attributes: Attributes, objects: list[Any], visited_ids: set[int]) -> None:
    """Append every attribute of a module or config to `objects`, including its weights, submodules and hooks."""
    visited_ids.add(id(attributes))
    objects += attributes.values.values()
    for value in attributes.values.values():
        if isinstance(value, dict):
            if value:  # most are empty tables of hooks
                objects += value.values()
        elif isinstance(value, list):
            objects += value
    for config in attributes.configs.values():
        if id(config) not in visited_ids:
            _collect_objects(config, objects, visited_ids)


@torch.no_grad()
def _hash_weight_samples(weights: list[Any]) -> str:
    """Hash the first row and column of each weight.

    A write through `.data` does not increment a tensor's version. This detects any that covers a row or a column.
    """
    samples: dict[Any, list[torch.Tensor]] = {}
    for weight in weights:
        if is_plain_parameter(weight) and not weight.is_meta and weight.numel():
            edges = (
                [weight[..., 0].flatten(), weight[(0,) * (weight.dim() - 1)]]
                if weight.dim() > 1
                else [weight.flatten()]
            )
            samples.setdefault((weight.device, weight.dtype), []).extend(edges)
    return hash_values(torch.cat(tensors).view(torch.uint8).cpu().numpy() for tensors in samples.values())
