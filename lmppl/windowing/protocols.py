"""Protocols: lmppl's own rules and those of other tools, as data for the reader and the window planner."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from lmppl.config.settings import DataSettings, ProtocolSettings, SettingError
from lmppl.data import transforms
from lmppl.data.documents import Document
from lmppl.data.reader import CorpusReader, DocumentUnit
from lmppl.data.token_splitting import split_at_eos
from lmppl.errors import InputError
from lmppl.tokenization.base import BosRule, Tokenizer
from lmppl.tokenization.checkpoint import CheckpointTokenizer
from lmppl.windowing.window_spec import WindowSpec

DEFAULT_WINDOW = 2048


@dataclass(frozen=True)
class ProtocolPreset:
    """The rules that `--protocol` selects. The defaults are those of the `default` protocol."""

    window: int | None = DEFAULT_WINDOW  # capped at the models' context length; None to use that length
    stride: Callable[[int], int] = lambda window: max(1, window // 2)
    bos: Literal["every", "first", "none"] = "every"
    bos_rule: BosRule = "default"
    chunked: bool = False  # the window size includes the last target, and the last window is not extended
    drop_tail: bool = False
    second_half: bool = False  # only the second half of a window is scored
    unit: DocumentUnit = "file"
    transform: Callable[[Iterator[Document]], Iterator[Document]] = iter
    join: str | None = None
    special_tokens: bool = False  # parse special tokens in the text, as a plain tokenizer call does
    per_example: bool = False  # the loss is averaged over documents, and accuracy counts whole documents
    mean_perplexity: bool = False  # the mean of the documents' perplexities is reported too
    lm_eval_contexts: bool = False  # a text with a context is scored as by lm-eval's `loglikelihood`


def _get_disjoint_stride(window: int) -> int:
    return window


_PYTHON_TOOL = ProtocolPreset(window=None, bos="first", special_tokens=True)
_HF = replace(
    _PYTHON_TOOL, stride=lambda w: min(512, w), bos_rule="added", chunked=True, unit="row", join="\n\n"
)
_LM_EVAL = replace(_PYTHON_TOOL, stride=_get_disjoint_stride, bos_rule="bos-or-eos", lm_eval_contexts=True)
_LLAMA_CPP = ProtocolPreset(
    512, _get_disjoint_stride, bos_rule="added", chunked=True, drop_tail=True, second_half=True
)
PRESETS = {
    "default": ProtocolPreset(),
    "hf": _HF,
    "gptq": replace(_HF, window=2048, stride=_get_disjoint_stride, drop_tail=True),
    "lm-eval": _LM_EVAL,
    "lm-eval-wikitext": replace(_LM_EVAL, transform=transforms.group_wikitext_articles),
    "llama.cpp": replace(_LLAMA_CPP, transform=transforms.drop_final_newline),
    "evaluate": replace(_PYTHON_TOOL, bos_rule="bos", mean_perplexity=True),
    "lambada": replace(
        _PYTHON_TOOL, bos="none", unit="line", transform=transforms.split_last_words, per_example=True
    ),
}


@dataclass(frozen=True)
class Protocol:
    """A preset resolved against the settings, the window size and one tokenizer's special ids."""

    name: str
    preset: ProtocolPreset
    window: int
    window_spec: WindowSpec
    bos_id: int | None  # prepended to each document
    window_bos_id: int | None  # replaces the first input of each window after the first
    eos_id: int | None  # appended to each document, and scored
    special_tokens: bool
    end_of_text_ids: frozenset[int] = frozenset()  # at which `--split-at-eos` splits
    scores_eos: bool = True  # False if EOS is appended only to mark the end of the last word
    has_encoder_context: bool = False  # the context is the encoder input, and is not prepended to the text
    # False if only the total is meaningful, so there are no token rows and no confidence interval.
    has_token_scores: bool = True
    # False to skip the byte counts, word counts and fingerprint, which are then zero.
    measures_text: bool = True
    uses_lm_eval_contexts: bool = False  # whether the rules of `lm_eval_contexts.py` apply
    context_bos_id: int | None = None  # under those rules, replaces `bos_id` for a document with a context

    @property
    def bos(self) -> str:
        return "none" if self.bos_id is None else "first" if self.window_bos_id is None else "every"

    def get_join_separator(self, settings: DataSettings) -> str | None:
        return self.preset.join if settings.join is None else settings.join

    def validate_settings(self, settings: DataSettings) -> None:
        if settings.max_tokens and self.name == "lm-eval-wikitext":
            raise SettingError(
                "max_tokens",
                f"--protocol {self.name} counts the words of complete articles. Use --limit, not --max-tokens.",
            )
        if settings.join_by and self.get_join_separator(settings) is None:
            raise SettingError("join_by", "--join-by requires a separator. Add --join ' '.")

    def has_independent_records(self, settings: DataSettings) -> bool:
        """Return True if each record maps to a document independently of the previous records."""
        regroups_records = (
            self.get_join_separator(settings) is not None
            or self.preset.transform is transforms.group_wikitext_articles
        )
        return not (regroups_records or settings.limit or settings.max_tokens)

    def iter_documents(self, reader: CorpusReader) -> Iterator[Document]:
        settings, documents = reader.settings, reader.iter_documents(self.preset.unit)
        self.validate_settings(settings)
        if settings.split_at_eos:
            documents = split_at_eos(documents, self.end_of_text_ids, self.bos_id, reader.corpus.is_training)
        if self.preset.transform is iter:  # so that no record past the limit is read
            documents = islice(documents, settings.limit)
        is_start = reader.shard.progress[0] == 0
        if settings.has_context and settings.separator is None and is_start and not self.has_encoder_context:
            documents = transforms.validate_separator(documents)
        documents = islice(self.preset.transform(documents), settings.limit)
        if (join := self.get_join_separator(settings)) is None:
            return documents
        return transforms.join_documents(
            documents, join, settings.join_by, keeps_members=bool(reader.corpus.requested_fields)
        )


def choose_window(settings: ProtocolSettings, context_lengths: dict[str, int]) -> int:
    """Return the window size. `context_lengths` maps each model's name to its maximum context length."""
    limiting_model = min(context_lengths, key=lambda name: context_lengths[name], default=None)
    if settings.window is None:
        preset = PRESETS[settings.protocol].window
        return min([*context_lengths.values(), *([preset] if preset else [])], default=DEFAULT_WINDOW)
    if limiting_model is not None and settings.window > context_lengths[limiting_model]:
        raise SettingError(
            "window",
            f"--window {settings.window} exceeds the context length of {limiting_model}. "
            f"Use at most {context_lengths[limiting_model]}.",
        )
    return settings.window


def resolve_protocol(settings: ProtocolSettings, window: int, tokenizer: Tokenizer) -> Protocol:
    preset = PRESETS[settings.protocol]
    stride = settings.stride or preset.stride(window)
    if stride > window:
        raise SettingError(
            "stride", f"--stride {stride} exceeds the window, and would skip tokens. Use at most {window}."
        )
    window_spec = WindowSpec(
        span=window if preset.chunked else window + 1,
        stride=stride,
        min_left_context=window // 2 + 1 if preset.second_half else 1,
        extend_last_window=not preset.chunked,
        drop_tail=preset.drop_tail,
    )
    bos_id = tokenizer.select_bos_id("default" if settings.bos else preset.bos_rule)
    if settings.start_token is not None and (bos_id := tokenizer.token_to_id(settings.start_token)) is None:
        raise SettingError(
            "start_token", f"--start-token {settings.start_token!r} is not a token of {tokenizer.name}."
        )
    if settings.eos and tokenizer.eos_id is None:
        raise InputError(f"{tokenizer.name} has no EOS token to score. Drop --eos.")
    bos = settings.bos or preset.bos
    bos_id = None if bos == "none" else bos_id
    is_bos_explicit = settings.bos is not None or settings.start_token is not None
    return Protocol(
        settings.protocol,
        preset,
        window,
        window_spec,
        bos_id=bos_id,
        window_bos_id=bos_id if bos == "every" else None,
        eos_id=tokenizer.eos_id if settings.eos else None,
        end_of_text_ids=tokenizer.end_of_text_ids,
        special_tokens=settings.special_tokens or preset.special_tokens,
        # lm-eval defines its rules only for the tokenizer of a checkpoint.
        uses_lm_eval_contexts=preset.lm_eval_contexts and isinstance(tokenizer, CheckpointTokenizer),
        context_bos_id=bos_id if is_bos_explicit else tokenizer.select_bos_id("added"),
    )
