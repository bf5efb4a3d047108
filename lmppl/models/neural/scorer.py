"""The base class of neural scorers. The subclasses in `loading/` provide the weights."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import SettingError, Settings, get_setting_names
from lmppl.models.base import Identity, Scorer, ScoringSession, add_reference_identity
from lmppl.models.neural.engine.engine import Engine
from lmppl.models.neural.engine.hidden_state_cache import HiddenStateCache
from lmppl.models.neural.engine.thread_pool import reset_threads_after_fork
from lmppl.models.neural.loading.config import (
    ModelType,
    get_max_context_length,
    get_rope_extension,
    get_rope_thresholds,
)
from lmppl.models.neural.loading.tokenizers import wrap_target_tokenizer, wrap_tokenizer
from lmppl.models.neural.objectives import (
    CausalObjective,
    MaskedObjective,
    ScoringObjective,
    Seq2SeqObjective,
)
from lmppl.models.neural.session import TorchSession
from lmppl.windowing.protocols import Protocol

# Two LM heads for one vocabulary may differ in size by this much, because of padding.
MAX_VOCAB_PADDING = 1024


class NeuralScorer(Scorer):
    is_resumable = True

    def __init__(
        self,
        name: str,
        config: Any,
        model_type: ModelType,
        tokenizer: Any,
        settings: Settings,
        virtual_tokens: int,
    ) -> None:
        self.name, self._precision = name, settings.precision
        self.config, self.transformers_tokenizer = config, tokenizer
        self.objective = _create_objective(model_type, config, tokenizer, settings)
        self.tokenizer, self.measure = self.objective.tokenizer, self.objective.measure
        self.supported_settings = (
            get_setting_names(SettingFlag.NEURAL | SettingFlag.WINDOW)
            | {"tokenizer"}
            | self.objective.supported_settings
        )
        self.max_context_length = get_max_context_length(config, tokenizer, model_type, virtual_tokens)
        self._rope_extension = get_rope_extension(config)
        self._engine: Engine | None = None  # a cache, which copies of the scorer do not inherit
        self._hidden_state_cache: HiddenStateCache | None = None
        self._lock = threading.Lock()

    def open_engine(self) -> AbstractContextManager[tuple[Engine, str]]:
        """Return a context that yields an engine for the model's current weights, and their revision."""
        raise NotImplementedError

    def get_window_limit(self, settings: Settings) -> int | None:
        window, limit = settings.window, self.max_context_length
        if window is None or limit is None or window <= limit:
            return limit
        if self._rope_extension is None:  # learned positions have no embedding beyond the limit
            reason = (
                " It has no RoPE, so --allow-extrapolation does not apply." * settings.allow_extrapolation
            )
            remedy = f"Use at most {limit}.{reason}"
        elif window <= limit + self._rope_extension or settings.allow_extrapolation:
            return window
        else:
            remedy = f"Use at most {limit + self._rope_extension}, or add --allow-extrapolation."
        raise SettingError("window", f"--window {window} exceeds the context length of {self.name}. {remedy}")

    def adapt_protocol(self, protocol: Protocol, settings: Settings) -> Protocol:
        return self.objective.adapt_protocol(protocol, settings)

    def check_reference(self, reference: Scorer) -> None:
        tokenizer, reference_tokenizer = self.tokenizer, reference.tokenizer
        if not isinstance(reference, NeuralScorer) or reference.measure != self.measure:
            raise SettingError(
                "reference",
                f"--reference {reference.name} must be a local model of the same type as {self.name}.",
            )
        is_same_vocabulary = tokenizer.fingerprint == reference_tokenizer.fingerprint or (
            tokenizer.vocab_size == reference_tokenizer.vocab_size
            and all(
                tokenizer.id_to_token(token_id) == reference_tokenizer.id_to_token(token_id)
                for token_id in range(tokenizer.vocab_size)
            )
        )
        if not is_same_vocabulary:
            raise self._create_vocabulary_error(reference)

    def _create_vocabulary_error(self, reference: Scorer) -> SettingError:
        return SettingError(
            "reference",
            f"{self.name} and {reference.name} have different vocabularies, so there is no KL divergence "
            "between them. Compare their bits per byte, with a -m for each.",
        )

    @contextmanager
    def open_session(self, settings: Settings, reference: Scorer | None) -> Iterator[ScoringSession]:
        assert reference is None or isinstance(reference, NeuralScorer)
        reset_threads_after_fork()
        with ExitStack() as stack:
            engine, revision = stack.enter_context(self.open_engine())
            engines, identity = [engine], _build_identity(engine, revision)
            if reference:
                reference_engine, revision = stack.enter_context(reference.open_engine())
                if abs(engine.vocab_size - reference_engine.vocab_size) > MAX_VOCAB_PADDING:
                    raise self._create_vocabulary_error(reference)
                engines.append(reference_engine)
                identity = add_reference_identity(
                    identity, reference.name, _build_identity(reference_engine, revision)
                )
            yield stack.enter_context(
                closing(
                    TorchSession(self, engines, settings, identity, (reference or self)._hidden_state_cache)
                )
            )

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        with closing(HiddenStateCache()) as self._hidden_state_cache:
            try:
                yield
            finally:
                self._hidden_state_cache = None


def _build_identity(engine: Engine, revision: str) -> Identity:
    return {"precision": engine.format_precision(engine.choice.policy), "revision": revision}


def _create_objective(
    model_type: ModelType, config: Any, tokenizer: Any, settings: Settings
) -> ScoringObjective:
    owns_tokenizer = tokenizer is not settings.tokenizer
    if model_type == "causal":
        text_config = config.get_text_config(decoder=True)
        return CausalObjective(
            wrap_tokenizer(tokenizer, text_config, owns_tokenizer, chat_template_file=settings.chat_template),
            get_rope_thresholds(config),
        )
    if settings.chat_template:
        raise SettingError(
            "chat_template", f"--chat-template does not apply to {model_type} models. Drop it."
        )
    if model_type == "masked":
        return MaskedObjective(wrap_tokenizer(tokenizer, config, owns_tokenizer), tokenizer.mask_token_id)
    target_tokenizer = wrap_target_tokenizer(tokenizer, config)
    start_ids = [getattr(config, f"{name}_token_id", None) for name in ("decoder_start", "bos", "pad")]
    if config.model_type in ("mbart", "plbart"):  # their decoder starts with the last token of the labels
        start_ids[:0] = target_tokenizer.special_ids.suffix_ids[-1:]
    return Seq2SeqObjective(
        target_tokenizer, next((start_id for start_id in start_ids if start_id is not None), None)
    )
