"""The scorer for a module or a function that maps token ids to logits."""

from torch import nn
from transformers import PreTrainedConfig

from lmppl.config.settings import SettingError, Settings
from lmppl.models.neural.custom.adapter import CustomModel
from lmppl.models.neural.custom.engine import CustomEngine
from lmppl.models.neural.custom.inspection import create_adapter, get_module_device
from lmppl.models.neural.engine.devices import reject_other_device
from lmppl.models.neural.engine.engine import Engine
from lmppl.models.neural.loading.snapshot_scorer import SnapshotScorer
from lmppl.models.neural.loading.tokenizers import resolve_tokenizer


class CustomModelScorer(SnapshotScorer):
    """No checksum identifies the caller's code, so each session gets a new revision."""

    def __init__(self, model: CustomModel, settings: Settings) -> None:
        name = getattr(model, "__name__", type(model).__name__)
        if (tokenizer := resolve_tokenizer(settings, has_model_tokenizer=False)) is None:
            raise SettingError(
                "tokenizer",
                f"{name} needs the tokenizer that it was trained with. Pass tokenizer= with a Hub id, a "
                "directory or a transformers tokenizer.",
            )
        if settings.window is None:
            raise SettingError(
                "window", f"{name} has no transformers config that gives its context length. Pass window=."
            )
        if device := get_module_device(model):
            reject_other_device(device, settings.device)
        super().__init__(name, PreTrainedConfig(), "causal", tokenizer, settings, virtual_tokens=0)
        self.model, self._window, self._device_name = model, settings.window, settings.device
        self.uses_gpu = str(device or settings.device).startswith("cuda")
        if not isinstance(model, nn.Module):
            self.supported_settings -= {"precision"}

    def create_engine(self) -> Engine:
        tokenizer = self.objective.tokenizer
        adapter = create_adapter(self.model, self.name, tokenizer.vocab_size, self._window, self._device_name)
        return CustomEngine(adapter, tokenizer, self._window, self._precision)
