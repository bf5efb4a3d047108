"""Load a transformers tokenizer whose ids are those of the checkpoint's own tokenizer file.

The class that `AutoTokenizer` selects builds its own pipeline around the file's vocabulary, and so drops any rule in
which the file differs. The class still provides the special tokens, the chat template and any language codes.
"""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from lmppl.errors import InputError
from lmppl.utils.hub import TOKENIZER_DEFINITION_FILES, Repository

TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
)
# Set on a tokenizer that lmppl has loaded: the SentencePiece model that encodes instead, and the `legacy` option.
SENTENCEPIECE_ATTRIBUTE = "lmppl_sentencepiece_model"
_SAMPLE_STRIDE = 16
_MODEL_OPTIONS = ("unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk", "byte_fallback")
_ADDED_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip")


def load_tokenizer_files(repo: Repository, trust_remote_code: bool, config: Any = None) -> Any:
    # transformers treats a failed download as an absent file.
    repo.check_available(*TOKENIZER_DEFINITION_FILES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        repo.location, **repo.download_options, trust_remote_code=trust_remote_code, config=config
    )
    # A checkpoint's custom class is its own definition, and the other backends read the files directly.
    if not (
        hasattr(tokenizer, "backend_tokenizer") and type(tokenizer).__module__.startswith("transformers.")
    ):
        return tokenizer
    if path := repo.find_file("tokenizer.json"):
        if type(tokenizer) is not transformers.TokenizersBackend:
            _restore_definition(tokenizer.backend_tokenizer, json.loads(path.read_bytes()), path)
    elif proto := _read_sentencepiece_model(tokenizer):
        is_legacy = repo.read_json("tokenizer_config.json").get("legacy") is not False
        setattr(tokenizer, SENTENCEPIECE_ATTRIBUTE, (proto, is_legacy))
    return tokenizer


def _restore_definition(backend: tokenizers.Tokenizer, definition: dict[str, Any], path: Path) -> None:
    """Replace each component of `backend` that can give other ids than the one in `definition`.

    Equivalent components stay, because the tokenizer's fingerprint is a hash of their serialized form.
    """
    # Parse the small components without the vocabulary, which takes most of the time.
    empty_model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    pipeline = tokenizers.Tokenizer.from_str(
        json.dumps(definition | {"model": empty_model, "added_tokens": []})
    )
    for component in ("normalizer", "pre_tokenizer"):
        if _list_steps(getattr(backend, component)) != _list_steps(getattr(pipeline, component)):
            setattr(backend, component, getattr(pipeline, component))
            backend.decoder = pipeline.decoder
    if not _has_same_model(backend, definition["model"]):
        backend.model = tokenizers.Tokenizer.from_file(str(path)).model
        backend.decoder = pipeline.decoder

    actual_tokens = backend.get_added_tokens_decoder()
    for entry in definition.get("added_tokens") or ():
        token = actual_tokens.get(token_id := entry["id"])
        options = _ADDED_TOKEN_OPTIONS + ("normalized",) * (backend.normalizer is not None)
        if token is None or any(getattr(token, option) != entry[option] for option in options):
            flags = {key: value for key, value in entry.items() if key != "id"}
            flags["special"] |= token is not None and token.special
            backend.add_tokens([tokenizers.AddedToken(**flags)])
        if backend.token_to_id(entry["content"]) != token_id:
            raise InputError(
                f"{path} gives {entry['content']!r} the id {token_id}, but the checkpoint's other tokenizer files "
                f"give it {backend.token_to_id(entry['content'])}. Make them agree."
            )


def _list_steps(component: Any) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or pre-tokenizer, without nesting or options that affect only offsets."""

    def flatten_step(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [{key: value for key, value in step.items() if key != "trim_offsets"}]
        children = step.get("normalizers") or step.get("pretokenizers") or ()
        return [leaf for child in children for leaf in flatten_step(child)]

    return [] if component is None else flatten_step(json.loads(component.__getstate__()))


def _has_same_model(backend: tokenizers.Tokenizer, definition: dict[str, Any]) -> bool:
    """Compare the algorithm, its options and its vocabulary. A class passes the file's merges on unchanged."""
    model, vocab = backend.model, definition["vocab"]
    if definition.get("type", type(model).__name__) != type(model).__name__:
        return False
    if isinstance(model, tokenizers.models.Unigram):  # whose options are not attributes
        state = json.loads(model.__getstate__())
        return all(
            (state[key] or 0) == (definition.get(key) or 0) for key in ("vocab", "unk_id", "byte_fallback")
        )
    # A class can only insert or reorder entries, which shifts the later ids. So a sample suffices.
    has_same_ids = backend.get_vocab_size(with_added_tokens=False) == len(vocab) and all(
        model.token_to_id(token) == token_id
        for token, token_id in islice(vocab.items(), 0, None, _SAMPLE_STRIDE)
    )
    return has_same_ids and all(
        (getattr(model, option, None) or None) == (definition.get(option) or None)
        for option in (*_MODEL_OPTIONS, "ignore_merges")
    )


def _read_sentencepiece_model(tokenizer: Any) -> bytes | None:
    """Return the model from which `tokenizer` was converted, unless its class must first preprocess the text."""
    file = str(getattr(tokenizer, "vocab_file", None) or tokenizer.init_kwargs.get("vocab_file"))
    preprocesses = getattr(tokenizer, "do_lower_case", False) or not getattr(tokenizer, "keep_accents", True)
    if preprocesses or not file.endswith(".model"):
        return None
    proto = Path(file).read_bytes()
    return proto if proto.startswith(b"\n") else None  # a tiktoken file has the same name, but is base64
