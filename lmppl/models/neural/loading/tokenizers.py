"""Wrap a transformers tokenizer as an lmppl tokenizer, without modifying the caller's object."""

import copy
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from lmppl.config.settings import SettingError, Settings
from lmppl.errors import InputError
from lmppl.models.neural.loading.errors import translate_load_errors
from lmppl.models.neural.loading.python_tokenizer import PythonTokenizer
from lmppl.models.neural.loading.tokenizer_files import (
    SENTENCEPIECE_ATTRIBUTE,
    TOKENIZER_FILES,
    load_tokenizer_files,
)
from lmppl.tokenization.chat import with_fixed_date
from lmppl.tokenization.checkpoint import CheckpointTokenizer, derive_special_tokens, find_affixes
from lmppl.tokenization.huggingface import HuggingFaceTokenizer
from lmppl.utils.file_io import expand_path, open_bytes
from lmppl.utils.hub import Repository
from lmppl.utils.text_decoding import read_blocks


def wrap_tokenizer(
    tokenizer: Any,
    config: Any = None,
    owns_tokenizer: bool = False,
    is_target: bool = False,
    chat_template_file: Path | None = None,
) -> CheckpointTokenizer:
    """Wrap `tokenizer`. With `is_target`, it tokenizes text as the labels of an encoder-decoder model.

    The template in `chat_template_file` replaces the tokenizer's.
    """
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a multimodal processor contains one
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise InputError(
            f"A {type(tokenizer).__name__} is not a tokenizer. Pass a name or a transformers tokenizer."
        )
    name = tokenizer.name_or_path or type(tokenizer).__name__
    if type(tokenizer).__name__ == "MistralCommonBackend":
        tokenizer, owns_tokenizer = _convert_mistral_tokenizer(tokenizer), True

    def get_config_token_id(role: str) -> int | None:
        token = getattr(config, f"{role}_token_id", None)
        return token if isinstance(token, int) and 0 <= token < len(tokenizer) else None

    specials = derive_special_tokens(
        _detect_affixes(tokenizer, is_target),
        getattr(tokenizer, "added_tokens_decoder", {}),
        bos_id=tokenizer.bos_token_id,
        eos_id=tokenizer.eos_token_id,
        unk_id=tokenizer.unk_token_id,
        config_bos_id=get_config_token_id("bos"),
        config_eos_id=get_config_token_id("eos"),
        use_end_of_text_as_eos=False,
    )
    template = getattr(tokenizer, "chat_template", None)
    template = template.get("default") if isinstance(template, dict) else template
    if chat_template_file:
        template = _read_chat_template(chat_template_file)
    chat = None
    if template:
        chat = partial(tokenizer.apply_chat_template, chat_template=with_fixed_date(template), tokenize=False)
    wrapped: CheckpointTokenizer
    if sentencepiece := vars(tokenizer).get(SENTENCEPIECE_ATTRIBUTE):
        from lmppl.tokenization.sentencepiece_checkpoint import SentencePieceCheckpointTokenizer

        proto, is_legacy = sentencepiece
        wrapped = SentencePieceCheckpointTokenizer(name, proto, is_legacy, tokenizer, specials, chat)
    elif hasattr(tokenizer, "backend_tokenizer"):
        backend = tokenizer.backend_tokenizer
        wrapped = HuggingFaceTokenizer(
            name, backend if owns_tokenizer else type(backend).from_str(backend.to_str()), specials, chat
        )
    else:
        wrapped = PythonTokenizer(name, tokenizer, specials, chat, is_target)
    wrapped.chat_template = str(template or "")
    return wrapped


def wrap_target_tokenizer(tokenizer: Any, config: Any) -> CheckpointTokenizer:
    """Wrap the target side of `tokenizer`: a translation model has a separate language code or vocabulary for it."""
    source = wrap_tokenizer(tokenizer, config)
    if getattr(tokenizer, "tgt_lang", "") is None:
        raise InputError(
            f"{source.name} has no target language. Set src_lang and tgt_lang in its tokenizer_config.json, "
            "or pass a tokenizer that was loaded with them."
        )
    # Switching to target mode and back mutates a tokenizer, so each side gets a copy.
    target = wrap_tokenizer(copy.deepcopy(tokenizer), config, owns_tokenizer=True, is_target=True)
    target.source_tokenizer = source
    return target


def _read_chat_template(file: Path) -> str:
    with open_bytes(expand_path(file)) as stream:
        template = "".join(read_blocks(stream, file))
    if "messages" not in template or file.suffix == ".json":
        raise SettingError(
            "chat_template",
            f"--chat-template {file} is not a Jinja template of `messages`. Name a file such as chat_template.jinja.",
        )
    return template


def _convert_mistral_tokenizer(tokenizer: Any) -> Any:
    """Reload with the tokenizers backend: Mistral's backend returns no offsets and parses no special tokens."""
    with (
        tempfile.TemporaryDirectory() as directory,
        translate_load_errors(f"the tokenizer {tokenizer.name_or_path}", InputError),
    ):
        tokenizer.save_pretrained(directory)
        return transformers.TokenizersBackend.from_pretrained(directory)


def resolve_tokenizer(settings: Settings, has_model_tokenizer: bool) -> Any:
    """Return the tokenizer from `settings`. If `has_model_tokenizer`, a name applies only to the baselines."""
    requested = settings.tokenizer
    if not isinstance(requested, str | os.PathLike):
        return requested
    if has_model_tokenizer or requested in ("word", "char", "byte"):
        return None
    repo = Repository.parse(os.fspath(requested), "tokenizer").pin_revision(*TOKENIZER_FILES)
    with translate_load_errors(f"the tokenizer {requested}", InputError):
        return load_tokenizer_files(repo, settings.trust_remote_code)


def _detect_affixes(tokenizer: Any, is_target: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if is_target:
        return find_affixes(
            *(tokenizer(text_target="a", add_special_tokens=add).input_ids for add in (True, False))
        )
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # Calling a fast tokenizer would reset the truncation and padding that its owner has set.
    if backend is not None and (backend.padding or backend.truncation):
        backend = type(backend).from_str(backend.to_str())
        backend.no_padding()
        backend.no_truncation()
        return find_affixes(backend.encode("a").ids, backend.encode("a", add_special_tokens=False).ids)
    return find_affixes(tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False))
