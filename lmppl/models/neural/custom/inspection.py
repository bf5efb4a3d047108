"""Run a custom model on a few tokens to find its device, embedding and LM head, and to validate its output."""

from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lmppl.errors import ModelError
from lmppl.models.neural.custom.adapter import CustomModel, ModelAdapter
from lmppl.models.neural.engine.clone import clone_user_model
from lmppl.models.neural.engine.devices import choose_device
from lmppl.models.neural.engine.precision import FLOAT32, use_precision
from lmppl.models.neural.engine.weights import is_plain_parameter

PROBE_LENGTH = 4
MIN_LOG_PROB_CHANGE = 1e-4  # a smaller change is rounding error


def get_module_device(model: CustomModel) -> torch.device | None:
    """Return the device of a module's first weight. Return None for a function, or a module without weights."""
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return next((tensor.device for tensor in tensors if not tensor.is_meta), None)


def create_adapter(
    model: CustomModel, name: str, vocab_size: int, window: int, device_name: str | None
) -> ModelAdapter:
    """Wrap a function, or a clone of a module. `vocab_size` is that of the tokenizer."""
    adapter = ModelAdapter(clone_user_model(model) if isinstance(model, nn.Module) else model, name)
    # Special tokens cluster at both ends of a vocabulary.
    ids = (torch.arange(min(PROBE_LENGTH, window), device="cpu")[None] + vocab_size // 4) % vocab_size
    device = get_module_device(model) or (choose_device(device_name) if device_name else None)
    ids = ids.to(device or _detect_device(adapter, ids))
    logits = _find_layers(adapter, ids)
    _validate_logits(name, logits)
    _reject_sequence_first_layout(adapter, ids)
    if not adapter.embedding_name:
        adapter.add_placeholder_embedding(logits.shape[-1], ids.device)
    return adapter


def _compute_logits(adapter: ModelAdapter, ids: Tensor) -> Tensor:
    casts_weights = any(
        weight.dtype != torch.float32 for weight in filter(is_plain_parameter, adapter.parameters())
    )
    with use_precision(FLOAT32, ids.device, casts_weights):
        return adapter.compute_logits(ids.clone()).clone()


def _detect_device(adapter: ModelAdapter, ids: Tensor) -> torch.device:
    """Return the device of the logits for `ids` on the CPU. If the model rejects those, return the default GPU."""
    try:
        return _compute_logits(adapter, ids).device
    except ModelError:
        return choose_device("mps" if torch.backends.mps.is_available() else None)


def _find_layers(adapter: ModelAdapter, ids: Tensor) -> Tensor:
    """Set the adapter's embedding, which reads `ids`, and its LM head, the last linear layer. Return the logits."""
    linear_calls: list[tuple[str, torch.Size]] = []

    def record_call(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(module, nn.Linear):
            linear_calls.append((name, output.shape))
        elif not adapter.embedding_name and args and torch.equal(args[0].to(ids.device), ids):
            adapter.embedding_name = name

    with ExitStack() as stack:
        for name, module in adapter.named_modules():
            if isinstance(module, nn.Embedding | nn.Linear):
                stack.enter_context(module.register_forward_hook(partial(record_call, name)))
        logits = _compute_logits(adapter, ids)
    if linear_calls:
        name, shape = linear_calls[-1]
        if (
            shape[:-1] == ids.shape
            and shape[-1] >= logits.shape[-1]
            and linear_calls.count((name, shape)) == 1
        ):
            adapter.lm_head_name = name
    return logits


def _validate_logits(name: str, logits: Tensor) -> None:
    if not logits.is_floating_point():
        raise ModelError(f"{name} returns {logits.dtype}. Return floating-point logits.")
    if bool((logits >= 0).all()) and bool(((logits.float().sum(-1) - 1).abs() < 0.02).all()):
        raise ModelError(f"{name} returns probabilities. Return logits or log-probabilities.")


def _reject_sequence_first_layout(adapter: ModelAdapter, ids: Tensor) -> None:
    """Reject a model that reads [seq_len, batch_size]: given one row, it would score each token without context."""
    batch = ids.repeat(2, 1)
    changed_batch = batch.clone()
    changed_batch[0, 0] = ids[0, -1]
    try:
        log_probs, changed_log_probs = (
            _compute_logits(adapter, rows).float().log_softmax(-1) for rows in (batch, changed_batch)
        )
    except ModelError:  # it accepts only one row, and the engine will find that
        return
    is_changed = ((log_probs - changed_log_probs).abs() > MIN_LOG_PROB_CHANGE).any(-1)  # [2, seq_len]
    if is_changed[1, 0] and not is_changed[:, 1:].any():
        raise ModelError(
            f"{adapter.name} reads input_ids as [seq_len, batch_size]. Set batch_first=True in its layers, or "
            "wrap it in a function that transposes its input and output."
        )
