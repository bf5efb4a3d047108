"""Create the scorer for a model that the caller has in memory, and score a transformers model."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from lmppl.config.settings import SettingError, Settings
from lmppl.errors import InputError
from lmppl.models.base import Scorer
from lmppl.models.neural.custom.scorer import CustomModelScorer
from lmppl.models.neural.engine.clone import clone_user_model
from lmppl.models.neural.engine.devices import reject_other_device
from lmppl.models.neural.engine.engine import Engine
from lmppl.models.neural.engine.weights import get_input_device
from lmppl.models.neural.loading.checkpoint import Checkpoint
from lmppl.models.neural.loading.config import detect_model_type
from lmppl.models.neural.loading.module_state import ModuleState
from lmppl.models.neural.loading.revision import compute_revision
from lmppl.models.neural.loading.snapshot_scorer import SnapshotScorer
from lmppl.models.neural.loading.tokenizers import resolve_tokenizer
from lmppl.models.training_cache import TrainingCache

_DATA_PARALLEL_TYPES = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def create_in_memory_scorer(model: Any, settings: Settings, cache: TrainingCache) -> Scorer:
    """Create the scorer for a transformers model, or for any other module or function from token ids to logits."""
    if not isinstance(model, torch.nn.Module):
        return CustomModelScorer(model, settings)
    model = _unwrap_model(model)
    reject_sharded_model(model)
    has_config = isinstance(getattr(model, "config", None), PreTrainedConfig)
    is_transformers_model = has_config and hasattr(model, "get_output_embeddings")
    return (InMemoryModelScorer if is_transformers_model else CustomModelScorer)(model, settings)


def _unwrap_model(model: Any) -> Any:
    """Remove the wrappers of `torch.compile` and of data parallelism."""
    if hasattr(model, "_orig_mod"):
        return _unwrap_model(model._orig_mod)
    return _unwrap_model(model.module) if isinstance(model, _DATA_PARALLEL_TYPES) else model


class InMemoryModelScorer(SnapshotScorer):
    """Scores a transformers model. Its revision is a hash of its weights and modules."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self.model = model
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        name = model.config.name_or_path or type(base).__name__
        model_type = detect_model_type(model.config, type(base).__name__, name)
        if model.get_output_embeddings() is None and not base.can_generate():
            raise InputError(
                f"{name} is loaded as a {type(base).__name__}, with no language-model head. "
                "Load it with AutoModelForCausalLM, AutoModelForMaskedLM or AutoModelForSeq2SeqLM."
            )
        device = get_input_device(model)
        reject_other_device(device, settings.device)
        self.uses_gpu = device.type == "cuda"
        if settings.tokenizer is None and not model.config.name_or_path:
            raise SettingError(
                "tokenizer", f"{name} was created in memory, so it needs its tokenizer. Pass tokenizer=."
            )
        tokenizer = (
            resolve_tokenizer(settings, has_model_tokenizer=False)
            or Checkpoint(name, settings.trust_remote_code).load_tokenizer()
        )
        virtual_tokens = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None)
        super().__init__(name, model.config, model_type, tokenizer, settings, virtual_tokens or 0)

    def create_engine(self) -> Engine:
        clone = clone_user_model(self.model)
        return Engine(
            clone, self.objective, self.name, self.max_context_length, self._precision, owns_weights=False
        )

    def compute_revision(self, states: list[ModuleState]) -> str | None:
        return compute_revision(states)


def reject_sharded_model(model: Any) -> None:
    """Reject FSDP and ZeRO-3: each process has only a shard of each weight, and its forward pass is collective."""
    is_fsdp_wrapped = any("FullyShardedDataParallel" in type(module).__name__ for module in model.modules())
    if is_fsdp_wrapped or any(
        hasattr(weight, "ds_id") or hasattr(weight, "device_mesh") for weight in model.parameters()
    ):
        raise InputError(
            "The model is sharded over processes, as by FSDP or ZeRO-3, so no process has all its weights. "
            "Score its saved checkpoints, as with `lmppl score DATA -m 'run/checkpoint-*'`."
        )
