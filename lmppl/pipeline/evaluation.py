"""An evaluation: one scorer, one corpus and the resolved settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Self

from lmppl.config.setting_flags import MODEL_SPECIFIC, SettingFlag
from lmppl.config.settings import (
    OutputSettings,
    ProtocolSettings,
    SettingError,
    Settings,
    format_flag,
    get_setting_names,
)
from lmppl.data.corpus import Corpus
from lmppl.data.sharding import Shard, create_single_shard, split_into_shards
from lmppl.errors import InputError
from lmppl.metrics.accumulator import MetricAccumulator
from lmppl.metrics.result import Result
from lmppl.metrics.result_builder import build_result
from lmppl.metrics.rows import RowBuilder
from lmppl.models.base import Identity, Scorer, add_reference_identity
from lmppl.tokenization.bag_of_words import BagOfWordsTokenizer
from lmppl.version import __version__
from lmppl.windowing.chunks import Chunk
from lmppl.windowing.protocols import PRESETS, Protocol, choose_window, resolve_protocol

# The other protocols join or split documents, or drop tokens.
CHOICE_PROTOCOLS = ("default", "lm-eval", "evaluate")


@dataclass(frozen=True, eq=False)
class Evaluation:
    name: str  # of the model, in results and rows
    scorer: Scorer
    corpus: Corpus
    settings: Settings
    protocol: Protocol
    reference: Scorer | None
    window_set_by: str | None = None  # another model whose context length shortens the default window

    @classmethod
    def from_settings(
        cls,
        scorer: Scorer,
        corpus: Corpus,
        settings: Settings,
        reference: Scorer | None,
        name: str | None = None,
        peers: Sequence[Scorer] = (),
    ) -> Self:
        """Validate `settings` against the model without loading it. The default window also fits `peers`."""
        protocol_settings = settings.get_group(ProtocolSettings)
        limits = _get_window_limits([scorer, reference, *([] if settings.window else peers)], settings)
        window = choose_window(protocol_settings, limits)
        is_shortened = window < choose_window(
            protocol_settings, _get_window_limits([scorer, reference], settings)
        )
        if unsupported := get_unsupported_settings(scorer, settings):  # they apply to other models of the job
            settings = settings.drop_values(unsupported)
        _validate_row_settings(settings)
        protocol = scorer.adapt_protocol(
            resolve_protocol(settings.get_group(ProtocolSettings), window, scorer.tokenizer), settings
        )
        _validate_choice_settings(settings, scorer)
        _validate_truncation_settings(settings, scorer)
        if reference:
            scorer.check_reference(reference)
        if protocol.preset.per_example and "accuracy" in scorer.supported_settings:
            settings = settings.model_copy(update={"accuracy": True})
        window_set_by = (
            min(limits, key=limits.__getitem__) if is_shortened and "window" not in unsupported else None
        )
        return cls(name or scorer.name, scorer, corpus, settings, protocol, reference, window_set_by)

    @property
    def splits_by_line(self) -> bool:
        """Return True if each line of a text file is a document."""
        return self.corpus.settings.lines or self.protocol.preset.unit == "line"

    def plan_shards(self) -> list[Shard]:
        if not (self.scorer.is_shardable and self.protocol.has_independent_records(self.corpus.settings)):
            return [create_single_shard(self.corpus)]
        return split_into_shards(self.corpus, self.splits_by_line)

    def build_result(self, accumulator: MetricAccumulator, wall_seconds: float | None = None) -> Result:
        """Build the result once all shards are accumulated. `wall_seconds` replaces the sum of their times."""
        stats, metadata = accumulator.corpus_stats, accumulator.metadata
        assert metadata
        if not stats.tokens:
            raise self._create_no_targets_error(stats.left_out, stats.unknown)
        measure = metadata.measure
        if accumulator.is_conditional and measure in ("likelihood", "pseudo-likelihood"):
            measure = f"conditional {measure}"
        return build_result(
            accumulator,
            self.scorer.tokenizer,
            self.protocol,
            self.settings.get_group(OutputSettings),
            self._build_identity(measure, metadata.identity, str(accumulator.fingerprint)),
            self.corpus,
            wall_seconds or metadata.seconds,
            self.window_set_by,
        )

    def get_static_identity(self) -> Identity | None:
        """Return the signature fields with an empty `data`, or None if a model must be loaded to know them."""
        if (identity := self.scorer.identity()) is None:
            return None
        if self.reference:
            if (reference_identity := self.reference.identity()) is None:
                return None
            identity = add_reference_identity(identity, self.reference.name, reference_identity)
        if self.scorer.tokenizer.has_fixed_vocabulary:
            identity = identity | self.scorer.tokenizer.identity()
        return self._build_identity(self.scorer.measure, identity, text_fingerprint="")

    def get_shard_config(self) -> tuple[Any, ...] | None:
        """Return everything but the data that determines the shard files, or None if it is unknown before loading.

        `--skip-bad` is excluded, so that a run that stopped at a bad record can resume with that flag.
        """
        if not (identity := self.get_static_identity()):
            return None
        keyed_names = get_setting_names(SettingFlag.KEYED) - {"skip_bad"}
        settings = {name: value for name, value in self.settings if name in keyed_names}
        return identity, settings, self.corpus.name, self.settings.has_mixture

    def create_row_builder(self) -> RowBuilder:
        return RowBuilder(
            self.name, self.corpus.name, self.scorer.tokenizer, self.settings.get_group(OutputSettings)
        )

    def _build_identity(self, measure: str, model: Identity, text_fingerprint: str) -> Identity:
        """Collect every value that determines the metrics."""
        protocol, unsupported = self.protocol, get_unsupported_settings(self.scorer, self.settings)
        settings = {
            name: value for name, value in self.settings if name in get_setting_names(SettingFlag.SIGNED)
        } | {
            "split": self.corpus.split,
            "choices": self.settings.choices and ",".join(self.settings.choices),
            "window": protocol.window,
            "stride": protocol.window_spec.stride,
            "bos": protocol.bos,
            "word_boundary": None
            if self.settings.word_boundary == "leading"
            else self.settings.word_boundary,
            "start_token": None
            if protocol.bos_id is None
            else self.scorer.tokenizer.id_to_token(protocol.bos_id),
        }
        supported = {name: value for name, value in settings.items() if name not in unsupported}
        parts = {
            "model": self.name,
            "measure": measure,
            **supported,
            **model,
            "data": text_fingerprint,
            "lmppl": __version__,
        }
        return {name: value for name, value in parts.items() if value is not None and value is not False}

    def reject_empty_corpus(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Read ahead in `chunks`, so that a corpus without targets is rejected before the weights load."""
        first_chunks = list(islice(chunks, 1))
        if not any(len(chunk.target_indices) for chunk in first_chunks):
            first_chunks += islice(chunks, 1)
            if len(first_chunks) < 2:
                raise self._create_no_targets_error(sum(int(chunk.left_out.sum()) for chunk in first_chunks))
        return chain(first_chunks, chunks)

    def _create_no_targets_error(self, left_out: float, unknown: float = 0) -> InputError:
        if not left_out:
            return self.corpus.create_no_text_error()
        if unknown == left_out:
            return InputError(
                f"None of the {int(unknown):,} words of {self.corpus.name} is in the vocabulary of "
                f"{self.name}. Check the data, and its letter case."
            )
        return InputError(
            f"{self.corpus.name} has {int(left_out):,} tokens, and {self.name} scores none of them under "
            "these settings. Pass more text, or change --protocol, --window or --bos."
        )


def _get_window_limits(scorers: Sequence[Scorer | None], settings: Settings) -> dict[str, int]:
    return {model.name: limit for model in scorers if model and (limit := model.get_window_limit(settings))}


def _validate_row_settings(settings: Settings) -> None:
    for name in ("entropy", "top_k"):
        if getattr(settings, name) and not (settings.per == "token" or settings.store_tokens):
            raise SettingError(
                name, f"{format_flag(name)} adds a column to the rows by token. Add --per token."
            )
    if settings.word_boundary == "trailing" and settings.per != "word":
        raise SettingError("word_boundary", "--word-boundary changes the rows by word. Add --per word.")


def _validate_choice_settings(settings: Settings, scorer: Scorer) -> None:
    if not settings.choices:
        for name in ("label_column", "preprocess"):
            if getattr(settings, name) is not None:
                raise SettingError(name, f"{format_flag(name)} applies to multiple choice. Add --choices.")
        return
    for name in ("column", "join", "max_tokens", "max_document_tokens"):
        if getattr(settings, name) is not None:
            raise SettingError(
                name,
                f"--choices scores each complete choice separately, so {format_flag(name)} does not apply. Drop it.",
            )
    if settings.protocol not in CHOICE_PROTOCOLS:
        raise SettingError(
            "protocol",
            f"--protocol {settings.protocol} does not score each choice separately. "
            f"Use one of {', '.join(CHOICE_PROTOCOLS)}.",
        )
    _reject_bag_of_words("choices", scorer)


def _validate_truncation_settings(settings: Settings, scorer: Scorer) -> None:
    if settings.max_document_tokens is None:
        return
    if settings.protocol == "lm-eval-wikitext":
        raise SettingError(
            "max_document_tokens",
            "lm-eval-wikitext counts the words of complete articles. Drop --max-document-tokens.",
        )
    _reject_bag_of_words("max_document_tokens", scorer)


def _reject_bag_of_words(name: str, scorer: Scorer) -> None:
    if isinstance(scorer.tokenizer, BagOfWordsTokenizer):
        raise SettingError(
            name,
            f"{format_flag(name)} needs a model of sequences, but {scorer.name} scores bags of words. "
            "Drop one of them.",
        )


def get_unsupported_settings(scorer: Scorer, settings: Settings) -> frozenset[str]:
    """Return the settings that do not affect `scorer`. A chunked protocol's window affects every model."""
    windows = get_setting_names(SettingFlag.WINDOW) if PRESETS[settings.protocol].chunked else frozenset()
    return get_setting_names(MODEL_SPECIFIC) - scorer.supported_settings - windows


def reject_unsupported_settings(pairs: Sequence[tuple[Scorer, Settings]]) -> None:
    """Raise SettingError for an explicit setting that no model supports."""
    explicit = {name for _, settings in pairs for name in settings.model_fields_set}
    supported = {
        name
        for scorer, settings in pairs
        for name in settings.model_fields_set - get_unsupported_settings(scorer, settings)
    }
    if unsupported := explicit - supported - {"trust_remote_code"}:
        models = ", ".join(dict.fromkeys(scorer.name for scorer, _ in pairs))
        raise SettingError(
            min(unsupported), f"{format_flag(min(unsupported))} does not apply to {models}. Drop it."
        )


def resolve_settings(model: object, values: dict[str, object], is_only_model: bool = True) -> Settings:
    """Parse `values` over a loaded scorer's defaults. Load-time values apply only to the job's other models."""
    requested = Settings.parse(values)
    if not isinstance(model, Scorer) or model.settings is None:
        return requested
    load_names = get_setting_names(SettingFlag.AT_LOAD)
    for name in requested.model_fields_set & load_names if is_only_model else ():
        if requested.get_cache_key([name]) != model.settings.get_cache_key([name]):
            raise SettingError(name, f"The scorer is already loaded. Pass {name} to lmppl.load.")
    overrides = requested.drop_values(load_names).get_explicit_values()
    return Settings.parse(model.settings.get_explicit_values() | overrides)
