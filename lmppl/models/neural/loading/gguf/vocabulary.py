"""Build a tokenizer that gives llama.cpp's ids for the vocabulary of a GGUF file."""

from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from lmppl.errors import InputError
from lmppl.models.neural.loading.gguf.pre_tokenizers import ADDS_BOS, IGNORES_MERGES, SPLIT_PATTERNS

Vocabulary = dict[str, Any]  # the `tokenizer.ggml.` keys, without that prefix
_PREFIX = "tokenizer.ggml."
_KNOWN_KEYS = frozenset(
    [
        "model",
        "pre",
        "tokens",
        "token_type",
        "token_type_count",
        "scores",
        "merges",
        "add_bos_token",
        "add_eos_token",
        "add_sep_token",
        "add_space_prefix",
        "remove_extra_whitespaces",
        "precompiled_charsmap",
        "normalizer.nfc",
        "metaspace.prepend_scheme",
        "suppress_tokens",
    ]
)
# llama.cpp treats these as control tokens, whatever type the file gives them.
_END_TOKENS = frozenset(
    [
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",
        "<eos>",
        "<EOT>",
        "<|EOT|>",
        "<｜end▁of▁sentence｜>",
    ]
)
_SPECIAL_TYPES = frozenset({TokenType.CONTROL, TokenType.UNKNOWN})
_UNMATCHED_SCORE = -1e3  # keeps a unigram model from selecting a special token for ordinary text
_TOKEN_ARGUMENTS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2, "unknown": 0}, "t5": {"eos": 1, "unknown": 2, "padding": 0}}


def find_unsupported_feature(metadata: dict[str, Any]) -> str | None:
    """Return the key and value of `metadata` for which llama.cpp's ids can't be reproduced, or None."""
    vocabulary = _get_vocabulary(metadata)
    model, scheme = vocabulary.get("model"), vocabulary.get("metaspace.prepend_scheme", "never")
    is_supported = {key: key in _KNOWN_KEYS or key.endswith("_token_id") for key in vocabulary} | {
        "model": model in _BUILDERS,
        "pre": model != "gpt2" or (vocabulary.get("pre") or "default") in SPLIT_PATTERNS,
        "metaspace.prepend_scheme": model == "llama" or scheme == "never",
    }
    key = next((key for key, flag in is_supported.items() if not flag), None)
    return key and f"{_PREFIX}{key}={str(vocabulary.get(key))[:40]}"


def build_tokenizer(metadata: dict[str, Any], name: str) -> Any:
    if feature := find_unsupported_feature(metadata):
        raise InputError(
            f"lmppl can't reproduce the tokenizer of {name}, which has {feature}. "
            "Name the original model's tokenizer with --tokenizer."
        )
    vocabulary = _get_vocabulary(metadata)
    model = vocabulary["model"]
    tokens = vocabulary["tokens"] = [token or f"[EMPTY_{n}]" for n, token in enumerate(vocabulary["tokens"])]
    default_ids = _DEFAULT_IDS.get(model, {})
    ids = {role: vocabulary.get(f"{role}_token_id", default_ids.get(role, -1)) for role in _TOKEN_ARGUMENTS}
    special_ids = {role: token_id for role, token_id in ids.items() if 0 <= token_id < len(tokens)}
    backend = _BUILDERS[model](vocabulary)
    if vocabulary.get("normalizer.nfc"):
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), *filter(None, [backend.normalizer])])
    backend.add_tokens(_list_added_tokens(vocabulary, metadata.get("general.name", "")))

    adds_bos = vocabulary.get("add_bos_token", model == "llama" or vocabulary.get("pre") in ADDS_BOS)
    affixes = {"bos": adds_bos or model == "gemma4", "eos": vocabulary.get("add_eos_token", model == "t5")}
    prefix, suffix = ([role] if flag and role in special_ids else [] for role, flag in affixes.items())
    backend.post_processor = processors.TemplateProcessing(
        [*prefix, "$A", *suffix],
        special_tokens=[
            {"id": role, "ids": [special_ids[role]], "tokens": [tokens[special_ids[role]]]}
            for role in prefix + suffix
        ],
    )
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        name_or_path=name,
        chat_template=metadata.get("tokenizer.chat_template"),
        **{_TOKEN_ARGUMENTS[role]: tokens[token_id] for role, token_id in special_ids.items()},
    )


def _get_vocabulary(metadata: dict[str, Any]) -> Vocabulary:
    return {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}


def _get_types(vocabulary: Vocabulary) -> list[int]:
    return vocabulary.get("token_type") or [TokenType.NORMAL] * len(vocabulary["tokens"])


def _list_added_tokens(vocabulary: Vocabulary, model_name: str) -> list[AddedToken]:
    """List the tokens that are matched before any splitting. Control tokens are special, user-defined ones not."""
    is_phi3 = "phi-3" in model_name.lower() or "phi3" in model_name.lower()  # llama.cpp's own test
    added_types = _SPECIAL_TYPES | {TokenType.USER_DEFINED}
    return [
        AddedToken(
            token,
            special=token_type in _SPECIAL_TYPES or token in _END_TOKENS or token == "</s>",
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, token_type in zip(vocabulary["tokens"], _get_types(vocabulary), strict=False)
        if token_type in added_types or token in _END_TOKENS
    ]


def _create_bpe(vocabulary: Vocabulary, **options: Any) -> Tokenizer:
    ids = {token: token_id for token_id, token in enumerate(vocabulary["tokens"])}
    merges = []
    for merge in dict.fromkeys(vocabulary["merges"]):
        left, right = merge[: (index := merge.index(" ", 1))], merge[index + 1 :]
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return Tokenizer(models.BPE(ids, merges, **options))


def _build_byte_level(vocabulary: Vocabulary) -> Tokenizer:
    name = vocabulary.get("pre") or "default"
    backend = _create_bpe(vocabulary, ignore_merges=name in IGNORES_MERGES)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLIT_PATTERNS[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _build_gemma4(vocabulary: Vocabulary) -> Tokenizer:
    backend = _create_bpe(vocabulary, byte_fallback=True)
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    backend.decoder = _create_sentencepiece_decoder(has_dummy_prefix=False)
    return backend


def _build_sentencepiece_bpe(vocabulary: Vocabulary) -> Tokenizer:
    """Derive the merges: any two tokens that concatenate to a third, in the order of that token's score."""
    tokens = vocabulary["tokens"]
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    scores = vocabulary.get("scores") or [0] * len(tokens)
    # Of equal scores the leftmost pair merges first, so in a run of spaces the longest left part keeps growing.
    ranked = sorted(
        (-score, -index, token)
        for token, score in zip(tokens, scores, strict=False)
        for index in range(1, len(token))
        if token[:index] in ids and token[index:] in ids
    )
    merges = [(token[:-negated_index], token[-negated_index:]) for _, negated_index, token in ranked]
    backend = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    has_dummy_prefix = vocabulary.get("add_space_prefix", True)
    if has_dummy_prefix and vocabulary.get("metaspace.prepend_scheme") == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prepend = [normalizers.Prepend("▁")] * has_dummy_prefix
        backend.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", "▁")])
    backend.decoder = _create_sentencepiece_decoder(has_dummy_prefix)
    return backend


def _create_sentencepiece_decoder(has_dummy_prefix: bool) -> Any:
    strip_prefix = decoders.Strip(" ", left=int(has_dummy_prefix))
    return decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip_prefix]
    )


def _build_unigram(vocabulary: Vocabulary) -> Tokenizer:
    entries = [
        (token, _UNMATCHED_SCORE if token_type in _SPECIAL_TYPES else score)
        for token, score, token_type in zip(
            vocabulary["tokens"], vocabulary["scores"], _get_types(vocabulary), strict=False
        )
    ]
    backend = Tokenizer(
        models.Unigram(entries, vocabulary.get("unknown_token_id", _DEFAULT_IDS["t5"]["unknown"]))
    )
    steps: list[Any] = []
    if charsmap := vocabulary.get("precompiled_charsmap"):
        steps.append(normalizers.Precompiled(bytes(value & 0xFF for value in charsmap)))
    if vocabulary.get("remove_extra_whitespaces"):
        steps += normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")
    if has_dummy_prefix := vocabulary.get("add_space_prefix", False):
        steps.append(normalizers.Prepend("▁"))
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    backend.decoder = _create_sentencepiece_decoder(has_dummy_prefix)
    return backend


_BUILDERS = {
    "gpt2": _build_byte_level,
    "gemma4": _build_gemma4,
    "llama": _build_sentencepiece_bpe,
    "t5": _build_unigram,
}
