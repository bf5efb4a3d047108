"""The scorer for a checkpoint that lmppl loads by name."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lmppl.config.model_kwargs import parse_model_kwargs
from lmppl.config.settings import Settings
from lmppl.models.base import Identity
from lmppl.models.neural.engine.devices import choose_device, choose_worker_device
from lmppl.models.neural.engine.engine import Engine
from lmppl.models.neural.engine.precision import POLICY_BY_PRECISION, resolve_precision
from lmppl.models.neural.engine.thread_pool import reset_threads_after_fork
from lmppl.models.neural.loading.checkpoint import Checkpoint
from lmppl.models.neural.loading.config import detect_model_type
from lmppl.models.neural.loading.tokenizers import resolve_tokenizer
from lmppl.models.neural.scorer import NeuralScorer
from lmppl.utils.host import trim_heap
from lmppl.utils.hub import Repository


class CheckpointScorer(NeuralScorer):
    """The scorer owns the weights, so data derived from them stays valid until `release`."""

    def __init__(self, name: str, repo: Repository, settings: Settings) -> None:
        reset_threads_after_fork()
        self.device = choose_worker_device(settings.device, settings.ray)
        self.uses_gpu = self.device.type == "cuda"
        self.checkpoint = checkpoint = Checkpoint(
            name, settings.trust_remote_code, repo, parse_model_kwargs(settings.model_kwargs)
        )
        has_model_tokenizer = checkpoint.has_tokenizer
        model_type = detect_model_type(checkpoint.config, None, name)
        tokenizer = resolve_tokenizer(settings, has_model_tokenizer) or checkpoint.load_tokenizer()
        with checkpoint.restrict_hub_kernels():
            super().__init__(
                name, checkpoint.config, model_type, tokenizer, settings, checkpoint.virtual_tokens
            )
        self.supported_settings |= {"model_kwargs"}
        self.loading_notes = checkpoint.notes
        if has_model_tokenizer and tokenizer is not settings.tokenizer:
            self.supported_settings -= {"tokenizer"}

    @contextmanager
    def open_engine(self) -> Iterator[tuple[Engine, str]]:
        with self._lock:
            self.checkpoint.check_unchanged(is_loaded=self._engine is not None)
            if self._engine is None:
                self._engine = self._load_engine()
            engine = self._engine
        yield engine, self.checkpoint.revision
        self.checkpoint.check_unchanged(is_loaded=True)

    def _load_engine(self) -> Engine:
        choose_device(str(self.device))  # raises if only a Ray cluster has this device
        policy = POLICY_BY_PRECISION.get(self._precision or "fast")
        default_dtype = None if self.device.type == "cuda" else torch.float32
        model = self.checkpoint.load(self.device, policy.residual_dtype if policy else default_dtype)
        with (
            self.checkpoint.restrict_hub_kernels()
        ):  # a layer may request its kernel in the first forward pass
            return Engine(
                model, self.objective, self.name, self.max_context_length, self._precision, owns_weights=True
            )

    def release(self) -> None:
        if self._engine:
            weight_ref = weakref.ref(self._engine.probe_factory.model.get_input_embeddings().weight)
            self._engine = None
            if weight_ref() is not None:  # a reference cycle keeps them alive
                gc.collect()
            torch.cuda.empty_cache()
            trim_heap()

    def identity(self) -> Identity:
        """Report the requested precision, since no weights are loaded yet. `fast` depends on the device type."""
        precision = resolve_precision(self.device, self._precision)
        requested = f"fast on {self.device.type}" if precision == "fast" else precision
        return {"precision": requested, "revision": self.checkpoint.revision}
