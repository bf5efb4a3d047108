"""Define and validate each setting of an evaluation. Flags, job-file keys and keyword arguments come from here."""

import codecs
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from lmppl.config.model_kwargs import normalize_model_kwargs
from lmppl.config.setting_flags import AT_LOAD, FITTING, KEYED, READING, SIGNED, SettingFlag
from lmppl.errors import InputError, redact_credentials, suggest_name

Precision = Literal["exact", "fast", "float16", "bfloat16"]
FileFormat = Literal["text", "json", "csv", "tsv", "parquet", "arrow", "ldac", "npy", "bin", "wet"]
ProtocolName = Literal[
    "default", "hf", "gptq", "lm-eval", "lm-eval-wikitext", "llama.cpp", "evaluate", "lambada"
]
LogBase = Annotated[Literal["2", "e", "10"], BeforeValidator(str)]
FieldNames = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]
Share = Annotated[float, Field(ge=0, le=1)]
Shares = Annotated[
    tuple[Share, ...] | None, BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)
]
CONTEXT_SETTINGS = ("context_column", "context_template", "separator")
CHOICE_SETTINGS = ("choices", "label_column", "preprocess")
_SCALAR_TYPES = str | PurePath | int | float | None


def define_setting(
    flags: SettingFlag, default: Any, description: str, metavar: str | None = None, **constraints: Any
) -> Any:
    """Create a pydantic field. `metavar` names its value in the help, and `constraints` go to `Field`."""
    field = Field(default, description=description, title=metavar, **constraints)
    field.metadata.append(flags)
    return field


class SettingsGroup(BaseModel):
    """A group of related settings. The docstring of a subclass is its heading in the help."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`; None selects the default."""
        for name, value in values.items():
            if name not in cls.model_fields:
                raise SettingError(name, f"Unknown setting {name!r}.{suggest_name(name, cls.model_fields)}")
            # pydantic would coerce True to 1.
            if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
                raise SettingError(
                    name, f"{format_flag(name)} takes a value, not {value}. In YAML, put text in quotes."
                )
        try:
            return cls.model_validate({name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            details = error.errors()[0]
            name, reason = str(details["loc"][0]), details["msg"].removeprefix("Value error, ")
            if name == "model_kwargs":  # its value may contain a credential
                raise SettingError(name, f"{format_flag(name)} {reason}.") from None
            message = f"{format_flag(name)} can't be {details['input']!r}: {reason[0].lower()}{reason[1:]}."
            if details["type"] == "int_parsing" and re.fullmatch(
                r"\d{1,9}(,\d{1,9})+", str(details["input"])
            ):
                message += " To try several values, list them in a job file."
            raise SettingError(name, message) from None


class DataSettings(SettingsGroup):
    """Data"""

    lines: bool = define_setting(SIGNED | READING, False, "Each non-blank line of a text file is a document.")
    join: str | None = define_setting(
        SIGNED | READING, None, "Join a corpus's documents into one, with this between them.", "TEXT"
    )
    join_by: str | None = define_setting(
        SIGNED | READING,
        None,
        "With --join, one document per run of consecutive records that share this field.",
        "NAME",
    )
    column: str | None = define_setting(
        SIGNED | READING,
        None,
        "Field to score, such as doc.text. Default: text, messages, input_ids or another common name.",
        "NAME",
    )
    context_column: str | None = define_setting(
        SIGNED, None, "Field that the model reads first, unscored.", "NAME"
    )
    context_template: str | None = define_setting(
        SIGNED, None, "A context made of fields, such as '{instruction}\\n{input}\\n'.", "TEXT"
    )
    separator: str | None = define_setting(
        SIGNED, None, "Text inserted between the context and the scored text.", "TEXT"
    )
    choices: FieldNames | None = define_setting(
        SIGNED | SettingFlag.REPEATABLE,
        None,
        "Measure multiple-choice accuracy: a field with a list of choices, or repeat it with one field for each.",
        "NAME",
    )
    label_column: str | None = define_setting(
        SIGNED, None, "With --choices, the field with the correct choice's index. Default: index 0.", "NAME"
    )
    preprocess: Literal["hellaswag"] | None = define_setting(
        SIGNED, None, "With --choices, rewrite each record as lm-eval does for this task."
    )
    subset: str | None = define_setting(
        SIGNED | READING, None, "Configuration of a dataset. Default: the only one.", "NAME"
    )
    split: str | None = define_setting(
        SIGNED, None, "Split of a dataset or directory. Default: the only one; on the Hub, test.", "NAME"
    )
    streaming: bool = define_setting(READING, False, "Stream a Hub dataset instead of downloading it.")
    limit: int | None = define_setting(SIGNED, None, "Score only the first N documents.", "N", ge=1)
    max_tokens: int | None = define_setting(SIGNED, None, "Score only the first N tokens.", "N", ge=1)
    max_document_tokens: int | None = define_setting(
        SIGNED, None, "Score only the first N tokens of each document.", "N", ge=1
    )
    format: FileFormat | None = define_setting(
        KEYED | READING, None, "Format of the files. Default: by extension, else text."
    )
    encoding: str = define_setting(
        KEYED | READING, "utf-8", "Encoding of files that have no byte-order mark.", "NAME"
    )
    id_dtype: Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"] | None = (
        define_setting(
            KEYED | READING,
            None,
            "Integer type of token ids with no header or index, such as uint16.",
            "DTYPE",
        )
    )
    split_at_eos: bool = define_setting(
        SIGNED | READING, False, "In token ids, each end-of-text token ends a document and is scored with it."
    )
    skip_bad: bool = define_setting(KEYED, False, "Skip and count invalid records.")

    @property
    def has_context(self) -> bool:
        return self.context_column is not None or self.context_template is not None

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError("unknown text encoding; try utf-8, cp1252 or utf-16") from None
        return codecs.lookup(name).name


class ProtocolSettings(SettingsGroup):
    """Protocol"""

    protocol: ProtocolName = define_setting(
        SIGNED | SettingFlag.SEQUENCE, "default", "Reproduce another tool's evaluation protocol."
    )
    window: int | None = define_setting(
        SIGNED | SettingFlag.WINDOW,
        None,
        "Tokens per window. Default: the models' context length, at most 2048.",
        "N",
        ge=1,
    )
    stride: int | None = define_setting(
        SIGNED | SettingFlag.WINDOW, None, "Tokens between windows. Default: half the window.", "N", ge=1
    )
    allow_extrapolation: bool = define_setting(
        SettingFlag.NEURAL, False, "Allow a window past the length that the config and its RoPE scaling give."
    )
    bos: Literal["every", "first", "none"] | None = define_setting(
        SIGNED | SettingFlag.SEQUENCE, None, "Which windows begin with the start token. Default: every."
    )
    start_token: str | None = define_setting(
        SIGNED | SettingFlag.SEQUENCE, None, "The start token. Default: the model's own.", "TOKEN"
    )
    eos: bool = define_setting(
        SIGNED | SettingFlag.SEQUENCE, False, "Also score an end token after each document."
    )
    special_tokens: bool = define_setting(
        SIGNED | SettingFlag.SEQUENCE | SettingFlag.NEURAL | READING,
        False,
        "Parse special-token strings in the text as special tokens.",
    )
    chat_template: Path | None = define_setting(
        SettingFlag.NEURAL | AT_LOAD | SettingFlag.MAY_BE_PATH,
        None,
        "Jinja template for conversations. Default: the tokenizer's.",
        "FILE",
    )
    masking: Literal["within-word", "original"] = define_setting(
        SIGNED | SettingFlag.OPT_IN,
        "within-word",
        "What a masked model masks: the target and the rest of its word, or only the target.",
    )


class ComputeSettings(SettingsGroup):
    """Computation"""

    device: str | None = define_setting(
        SettingFlag.NEURAL | AT_LOAD, None, "cpu, cuda, cuda:N or mps. Default: CUDA if present.", "NAME"
    )
    precision: Precision | None = define_setting(
        SettingFlag.NEURAL | AT_LOAD, None, "Numerical precision. Default: exact on a CPU, fast on CUDA."
    )
    batch_tokens: int | None = define_setting(
        SettingFlag.NEURAL, None, "Input positions in a batch. Default: automatic.", "N", ge=1
    )
    workers: int | None = define_setting(
        SettingFlag.NONE,
        None,
        "Worker processes. Default: one; with --ray one per GPU or core; to filter with a baseline, up to 8.",
        "N",
        ge=1,
        le=1 << 16,
    )
    ray: str | None = define_setting(
        SettingFlag.NONE, None, "Run on the Ray cluster at this address, or auto.", "ADDRESS"
    )
    trust_remote_code: bool = define_setting(
        SettingFlag.NEURAL | AT_LOAD, False, "Run a checkpoint's custom Python code."
    )
    model_kwargs: Annotated[str | None, BeforeValidator(normalize_model_kwargs)] = define_setting(
        SIGNED | SettingFlag.OPT_IN | AT_LOAD,
        None,
        "Arguments of from_pretrained, such as subfolder, quantization_config or rope_parameters.",
        "JSON",
    )


class BaselineSettings(SettingsGroup):
    """Baselines"""

    train: Any = define_setting(
        SettingFlag.OPT_IN | AT_LOAD | SettingFlag.REPEATABLE,
        None,
        "Text to fit n-gram and topic models on. Repeat it to concatenate files.",
        "DATA",
    )
    tokenizer: Any = define_setting(
        FITTING | SettingFlag.MAY_BE_PATH,
        None,
        "word, char, byte, a Hub id or a SentencePiece model. Default: the first neural model's, else word.",
        "NAME",
    )
    smoothing: Literal["kneser-ney", "add-k", "laplace", "mle"] = define_setting(
        SIGNED | FITTING, "kneser-ney", "Smoothing of n-gram models. laplace adds one."
    )
    add_k: float = define_setting(SIGNED | FITTING, 1.0, "The k of add-k smoothing.", "K", gt=0, le=1e9)
    vocab_size: int | None = define_setting(
        SIGNED | FITTING | SettingFlag.LIMITS_VOCABULARY,
        None,
        "Keep only the N most frequent training words.",
        "N",
        ge=1,
    )
    min_count: int = define_setting(
        SIGNED | FITTING | SettingFlag.LIMITS_VOCABULARY,
        1,
        "Keep only training words seen at least N times.",
        "N",
        ge=1,
    )


class TopicSettings(SettingsGroup):
    """Topic models"""

    estimator: Literal["completion", "fold-in", "bound"] = define_setting(
        SIGNED | SettingFlag.OPT_IN, "completion", "How a topic model is scored."
    )
    keep_case: bool = define_setting(
        SIGNED | FITTING | SettingFlag.COUNTS_WORDS, False, "Do not lowercase the text."
    )
    stop_words: str | None = define_setting(
        FITTING | SettingFlag.COUNTS_WORDS | SettingFlag.MAY_BE_PATH,
        None,
        "Words to drop: english, or a file of them.",
        "NAME",
    )
    max_share: float = define_setting(
        SIGNED | FITTING | SettingFlag.COUNTS_WORDS,
        1.0,
        "Drop words that occur in more than this fraction of training documents.",
        "SHARE",
        gt=0,
        le=1,
    )
    vocabulary: Any = define_setting(
        FITTING | SettingFlag.COUNTS_WORDS | SettingFlag.MAY_BE_PATH,
        None,
        "File with one word per line: an n-gram model's vocabulary, or the words of bag-of-words ids.",
        "FILE",
    )
    passes: int = define_setting(
        SIGNED | FITTING, 20, "Passes over the training documents when fitting.", "N", ge=1
    )
    seed: int = define_setting(
        SIGNED | FITTING,
        0,
        "Seed for fitting, and for the document split of completion.",
        "N",
        ge=0,
        lt=2**32,
    )


class OutputSettings(SettingsGroup):
    """Results"""

    base: LogBase = define_setting(KEYED, "e", "Unit of cross-entropy and surprisal: bits, nats or hartleys.")
    per: Literal["document", "word", "token"] | None = define_setting(
        KEYED, None, "Output one row per unit instead of totals."
    )
    keep: FieldNames = define_setting(
        KEYED | SettingFlag.REPEATABLE, (), "Copy this field of the input into the rows. Repeatable.", "NAME"
    )
    store_tokens: bool = define_setting(KEYED, False, "With -o, also store a row for each token.")
    group_by: str | None = define_setting(
        KEYED, None, "Add a row for each value of this field, or of file.", "NAME"
    )
    accuracy: bool = define_setting(KEYED | SettingFlag.NEURAL, False, "Also measure top-1 accuracy.")
    entropy: bool = define_setting(
        KEYED | SettingFlag.NEURAL, False, "With --per token, add the entropy of each prediction."
    )
    top_k: int | None = define_setting(
        KEYED | SettingFlag.NEURAL,
        None,
        "With --per token, add the K most probable tokens.",
        "K",
        ge=1,
        le=1000,
    )
    word_boundary: Literal["leading", "trailing"] = define_setting(
        SIGNED | SettingFlag.OPT_IN,
        "leading",
        "With --per word, whether a word's surprisal includes the preceding or the following space.",
    )
    mix: Any = define_setting(
        SettingFlag.REPEATABLE,
        None,
        "Add a mixture of the models, with weights fitted on this held-out text.",
        "DEV",
    )
    mix_weights: Shares = define_setting(
        SettingFlag.NONE, None, "Add a mixture of the models with these weights.", "0.8,0.2"
    )
    reference: Any = define_setting(
        SettingFlag.NEURAL | SettingFlag.MAY_BE_PATH,
        None,
        "Score this model first, and measure KL(reference || model) for each other model.",
        "MODEL",
    )
    reference_precision: Precision = define_setting(
        SettingFlag.NEURAL, "exact", "Numerical precision of the reference model."
    )
    fail_if_worse: bool = define_setting(
        SettingFlag.NONE,
        False,
        "Exit with status 3 if a later model is worse than the first, and 2 if they can't be compared.",
    )


SETTINGS_GROUPS = (
    DataSettings,
    ProtocolSettings,
    ComputeSettings,
    BaselineSettings,
    TopicSettings,
    OutputSettings,
)


class Settings(*SETTINGS_GROUPS):  # type: ignore[misc]
    """All settings. `model_fields_set` names those that were set explicitly."""

    @property
    def has_mixture(self) -> bool:
        return self.mix is not None or self.mix_weights is not None

    def get_explicit_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}

    def drop_values(self, names: Collection[str]) -> Self:
        """Return a copy in which the settings `names` have their defaults, and are no longer explicit."""
        return self.parse({name: getattr(self, name) for name in self.model_fields_set if name not in names})

    def get_group[G: SettingsGroup](self, group: type[G]) -> G:
        """Return only the settings of `group`, without validating them again."""
        values = {name: getattr(self, name) for name in group.model_fields}
        return group.model_construct(self.model_fields_set & set(values), **values)

    def get_cache_key(self, names: Iterable[str]) -> tuple[Any, ...]:
        """Return a hashable key for `names`. Objects, such as a tokenizer or a list, compare by identity."""
        values = ((name, getattr(self, name)) for name in sorted(names))
        return tuple(
            v if name in ("keep", "choices", "mix_weights") or isinstance(v, _SCALAR_TYPES) else id(v)
            for name, v in values
        )


@cache
def get_setting_names(flags: SettingFlag) -> frozenset[str]:
    """Return the names of the settings that have any of `flags`."""
    fields = Settings.model_fields.items()
    return frozenset(
        name
        for name, field in fields
        for metadata in field.metadata
        if isinstance(metadata, SettingFlag) and metadata & flags
    )


class SettingError(InputError):
    """An error in the setting `name`, which a job file maps to a line number."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(name, message)
        self.name, self.message = name, message

    def __str__(self) -> str:
        return redact_credentials(self.message)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
