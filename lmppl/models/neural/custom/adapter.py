"""Give a custom model the interface of a transformers model that the engine uses."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lmppl.errors import ModelError, summarize_error
from lmppl.models.neural.engine.clone import get_submodule
from lmppl.models.neural.engine.devices import is_out_of_memory

CustomModel = Callable[[Tensor], Any]


class ModelAdapter(nn.Module):
    """If `model` is a module, it becomes a submodule, so it is cloned and optimized like any other model.

    `inspection.py` sets the names of the embedding and the LM head.
    """

    def __init__(self, model: CustomModel, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name
        self.config = PreTrainedConfig()
        self.embedding_name = ""
        self.lm_head_name: str | None = None

    def get_input_embeddings(self) -> nn.Module:
        return get_submodule(self, self.embedding_name)

    def get_output_embeddings(self) -> nn.Module | None:
        return get_submodule(self, self.lm_head_name) if self.lm_head_name else None

    def add_placeholder_embedding(self, vocab_size: int, device: torch.device) -> None:
        """Add a table that is never called, from which the engine reads the vocabulary size and the device."""
        weight = torch.zeros(vocab_size, 1, dtype=torch.float32, device=device)
        self.placeholder, self.embedding_name = nn.Embedding.from_pretrained(weight), "placeholder"

    def forward(self, input_ids: Tensor) -> tuple[Tensor]:
        """Map `input_ids` [batch_size, seq_len] to logits [batch_size, seq_len, vocab_size] on the same device."""
        return (self.compute_logits(input_ids).to(input_ids.device),)

    def compute_logits(self, input_ids: Tensor) -> Tensor:
        """Call the model, and return the one array in its output that has the shape of logits."""
        shape = list(input_ids.shape)
        try:
            output = self.model(input_ids)
        except Exception as error:  # the caller's code may raise anything
            if is_out_of_memory(error):
                raise
            raise ModelError(
                f"{self.name} fails on input_ids of shape {shape} on {input_ids.device}, with "
                f"{type(error).__name__}: {summarize_error(error).rstrip('.')}. It must accept them as its only "
                "argument. Check that window, tokenizer and device fit the model."
            ) from error
        arrays = _list_arrays(output)
        candidates = [array for array in arrays if array.ndim == 3 and list(array.shape[:2]) == shape]
        if len(candidates) != 1:
            shapes = " and ".join(str(list(array.shape)) for array in arrays)
            raise ModelError(
                f"{self.name} returns {f'shape {shapes}' if shapes else f'a {type(output).__name__}'} for "
                f"input_ids of shape {shape}. Wrap it so that it returns only the logits of every position, of "
                f"shape [{shape[0]}, {shape[1]}, vocab_size]."
            )
        logits = candidates[0]
        return logits if isinstance(logits, Tensor) else torch.tensor(np.asarray(logits))


def _list_arrays(output: Any) -> list[Any]:
    if hasattr(output, "logits"):
        items = [output.logits]
    elif isinstance(output, Mapping):
        items = [output["logits"]] if "logits" in output else list(output.values())
    else:
        items = list(output) if isinstance(output, tuple | list) else [output]
    return [item for item in items if hasattr(item, "shape") and hasattr(item, "ndim")]
