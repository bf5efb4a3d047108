"""Read the state of a caller's model in one traversal, for its snapshot and its revision."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from lmppl.models.neural.compat import get_buffer_table, get_parameter_table


@dataclass(slots=True)
class Attributes:
    """The instance attributes of a module or a config. A module's include its tables of submodules and hooks."""

    values: dict[str, Any]
    configs: dict[str, "Attributes"]  # the attributes of each value that is a transformers config


@dataclass(slots=True)
class ModuleState:
    name: str
    module: nn.Module
    attributes: Attributes
    parameters: dict[str, Tensor]  # its direct parameters, without those of its submodules
    buffers: dict[str, Tensor]


def read_module_states(model: nn.Module) -> list[ModuleState]:
    """Return the state of `model` and of each of its submodules."""
    attributes_by_id: dict[int, Attributes] = {}  # the layers of a model share its config

    def read_attributes(owner: Any) -> Attributes:
        if id(owner) not in attributes_by_id:
            values = vars(owner).copy()
            values.pop("training", None)  # a clone is always in eval mode
            attributes = attributes_by_id[id(owner)] = Attributes(values, {})
            # This runs before every evaluation, so a layer is searched by name instead of by type.
            is_layer = not isinstance(owner, (PreTrainedModel, PreTrainedConfig))
            for name in [name for name in values if name.endswith("config")] if is_layer else values:
                if isinstance(values[name], PreTrainedConfig) and values[name] is not owner:
                    attributes.configs[name] = read_attributes(values[name])
        return attributes_by_id[id(owner)]

    return [
        ModuleState(
            name,
            module,
            read_attributes(module),
            _drop_missing(get_parameter_table(module)),
            _drop_missing(get_buffer_table(module)),
        )
        for name, module in model.named_modules()
    ]


def _drop_missing(tensors: dict[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None} if tensors else {}
