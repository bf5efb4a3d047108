"""The special tokens and optional chat template of a checkpoint's tokenizer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lmppl.data.documents import BadValueError, Message
from lmppl.errors import summarize_error
from lmppl.tokenization.base import BosRule, Tokenizer
from lmppl.utils.hashing import compute_short_hash

END_OF_TEXT = "<|endoftext|>"
# The key under which signatures and saved models store each field of `SpecialTokens`.
_STORED_KEYS = {
    "prefix_ids": "prefix",
    "suffix_ids": "suffix",
    "end_of_text_id": "end_of_text",
    "bos_id": "bos",
    "config_bos_id": "config_bos",
    "eos_id": "eos",
    "unk_id": "unknown",
}


@dataclass(frozen=True)
class SpecialTokens:
    """The special token ids of a checkpoint."""

    prefix_ids: tuple[int, ...] = ()  # ids that the tokenizer prepends to a text
    suffix_ids: tuple[int, ...] = ()  # ids that it appends
    end_of_text_id: int | None = None
    bos_id: int | None = None
    config_bos_id: int | None = None
    eos_id: int | None = None
    unk_id: int | None = None

    def select_bos_id(self, rule: BosRule) -> int | None:
        # `<|endoftext|>` takes precedence over a declared BOS, which in a fine-tuned model may be a chat marker.
        prefix_id = self.prefix_ids[0] if self.prefix_ids else None
        candidates = {
            "default": [prefix_id, self.end_of_text_id, self.bos_id, self.config_bos_id, self.eos_id],
            "added": [prefix_id],
            "bos": [self.bos_id],
            "bos-or-eos": [self.bos_id, self.eos_id],
        }
        return next((token for token in candidates[rule] if token is not None), None)

    def to_state(self) -> dict[str, Any]:
        """Return the ids under their stored keys."""
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore the output of `to_state`, in which JSON may have turned tuples into lists."""
        ids: dict[str, Any] = {name: state[key] for name, key in _STORED_KEYS.items()}
        ids |= {name: tuple(value) for name, value in ids.items() if isinstance(value, list)}
        return cls(**ids)

    def compute_hash(self) -> str:
        """Return the hash for signatures. The hashed text is fixed: changing it would invalidate stored results."""
        fields = ", ".join(f"{key}={value!r}" for key, value in self.to_state().items())
        return compute_short_hash(f"Specials({fields})")


def derive_special_tokens(
    affix_ids: tuple[tuple[int, ...], tuple[int, ...]],
    added_tokens: Mapping[int, Any],
    *,
    bos_id: int | None,
    eos_id: int | None,
    unk_id: int | None,
    config_bos_id: int | None,
    config_eos_id: int | None,
    use_end_of_text_as_eos: bool,
) -> SpecialTokens:
    """Combine the ids that a tokenizer and its model's config declare. `added_tokens` maps ids to `AddedToken`s.

    EOS is the first that exists of `eos_id`, `config_eos_id`, `<|endoftext|>` if `use_end_of_text_as_eos`, and
    the first suffix id. Baselines set that flag and neural models do not; the signatures of both hash the result.
    """
    prefix_ids, suffix_ids = affix_ids
    special_ids = {token.content: token_id for token_id, token in added_tokens.items() if token.special}
    end_of_text_id = special_ids.get(END_OF_TEXT)
    eos_candidates = (eos_id, config_eos_id, end_of_text_id if use_end_of_text_as_eos else None, *suffix_ids)
    return SpecialTokens(
        prefix_ids,
        suffix_ids,
        end_of_text_id=end_of_text_id,
        bos_id=bos_id,
        config_bos_id=config_bos_id,
        eos_id=next((token_id for token_id in eos_candidates if token_id is not None), None),
        unk_id=unk_id,
    )


class CheckpointTokenizer(Tokenizer):
    """A tokenizer with the special tokens and any chat template of a checkpoint. A subclass encodes."""

    def __init__(
        self, name: str, special_ids: SpecialTokens, apply_chat_template: Callable[..., str] | None
    ) -> None:
        self.name, self.special_ids, self._apply_chat_template = name, special_ids, apply_chat_template
        self.chat_template = ""
        self.source_tokenizer = self  # tokenizes the encoder input
        self.returns_word_starts = False  # set by a model that needs them
        self.start, self.eos_id = special_ids.select_bos_id("default"), special_ids.eos_id
        # Byte-level vocabularies have no UNK, and declare their EOS as `unk_token`.
        self.unk_id = None if special_ids.unk_id in (self.start, self.eos_id) else special_ids.unk_id

    def identity(self) -> dict[str, str | None]:
        template = compute_short_hash(self.chat_template) if self.chat_template else None
        return super().identity() | {
            "special_ids": self.special_ids.compute_hash(),
            "source_ids": None
            if self.source_tokenizer.special_ids == self.special_ids
            else self.source_tokenizer.special_ids.compute_hash(),
            "chat_template": template,
        }

    def select_bos_id(self, rule: BosRule) -> int | None:
        return self.special_ids.select_bos_id(rule)

    @property
    def bos_candidates(self) -> set[int | None]:
        return {self.start, self.special_ids.bos_id}

    @property
    def end_of_text_ids(self) -> frozenset[int]:
        """EOS and `<|endoftext|>`. They differ in a chat model, whose pre-training data has the latter."""
        return frozenset(i for i in (self.eos_id, self.special_ids.end_of_text_id) if i is not None)

    def render_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None,
        add_generation_prompt: bool,
        /,
        **template_variables: Any,
    ) -> str:
        if self._apply_chat_template is None:
            return super().render_chat(messages, tools, add_generation_prompt)
        try:
            return self._apply_chat_template(
                list(messages), tools=tools, add_generation_prompt=add_generation_prompt, **template_variables
            )
        except Exception as error:  # a template can raise any exception type
            raise BadValueError(f"rejects the conversation: {summarize_error(error)}") from None


def find_affixes(
    with_affixes: Sequence[int], without_affixes: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the prefix and suffix ids, given one text encoded with and without special tokens."""
    start = next(
        (
            i
            for i in range(len(with_affixes))
            if with_affixes[i : i + len(without_affixes)] == without_affixes
        ),
        0,
    )
    return tuple(with_affixes[:start]), tuple(with_affixes[start + len(without_affixes) :])
