"""Infer a checkpoint's model type and context length from its config, before any weights load."""

import copy
import re
from collections.abc import Sequence
from typing import Any, Literal

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from lmppl.errors import InputError
from lmppl.models.neural.engine.model_config import get_rope_options

ModelType = Literal["causal", "masked", "encoder-decoder"]

_NON_LM_ARCHITECTURE = re.compile(
    r"For\w*(Classification|QuestionAnswering|MultipleChoice|Prediction)\w*$|EncoderModel$"
)
_CAUSAL_OR_MASKED_TYPES = ("xlm", "flaubert")  # one class serves both types; `config.causal` selects
_CONTEXT_LENGTH_KEYS = (
    "max_position_embeddings",
    "max_decoder_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_target_positions",
    "n_ctx",
)


def detect_model_type(config: Any, architecture: str | None, name: str) -> ModelType:
    architecture = architecture or (config.architectures or [""])[0]
    if _NON_LM_ARCHITECTURE.search(architecture):
        raise InputError(
            f"{name} is a {architecture}, with no trained language-model head. Score the model it was tuned from."
        )
    if config.is_encoder_decoder:
        return "encoder-decoder"
    is_causal = (
        architecture.endswith(("ForCausalLM", "LMHeadModel"))
        and config.model_type not in _CAUSAL_OR_MASKED_TYPES
    )
    is_causal = is_causal or getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    is_masked = (
        architecture.endswith("ForMaskedLM") or config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    if is_masked and not is_causal:
        return "masked"
    known_types = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    if (
        is_causal
        or config.model_type in known_types
        or not type(config).__module__.startswith("transformers.")
    ):
        return "causal"
    raise InputError(f"{name} is a {config.model_type} model, which does not predict text.")


def get_auto_class(config: Any) -> Any:
    model_type = detect_model_type(config, None, "")
    if model_type != "causal":
        return (
            transformers.AutoModelForMaskedLM
            if model_type == "masked"
            else transformers.AutoModelForSeq2SeqLM
        )
    is_multimodal = config.model_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def create_meta_model(auto_class: Any, config: Any, trust_remote_code: bool = False) -> Any:
    """Create the modules without weights. `config` is copied, because a constructor writes to it."""
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def get_max_context_length(
    config: Any, tokenizer: Any, model_type: ModelType, virtual_tokens: int
) -> int | None:
    """Return the maximum input length in tokens, or None for recurrent and ALiBi models, which have no limit.

    Prompt tuning and prefix tuning occupy `virtual_tokens` of the positions.
    """
    if model_type == "encoder-decoder" and {"encoder", "decoder"} <= config.sub_configs.keys():
        limits = [_get_max_positions(config.encoder), _get_max_positions(config.decoder)]
    else:
        limits = [
            _get_max_positions(config.get_text_config(decoder=True) if model_type == "causal" else config)
        ]
    if limit := min(filter(None, limits), default=None):
        return limit - virtual_tokens
    declared = getattr(tokenizer, "model_max_length", None)
    return declared if model_type != "causal" and declared and declared < 1e6 else None


def _get_max_positions(config: Any) -> int | None:
    limit = next(
        (n for name in _CONTEXT_LENGTH_KEYS if isinstance(n := getattr(config, name, None), int) and n > 0),
        None,
    )
    if not limit or type(config) not in auto.MODEL_FOR_MASKED_LM_MAPPING:
        return limit
    meta_model = create_meta_model(transformers.AutoModelForMaskedLM, config)
    # RoBERTa and related models start their position IDs at `padding_idx + 1`.
    tables = (module for name, module in meta_model.named_modules() if name.endswith(".position_embeddings"))
    padded_table = next((table for table in tables if getattr(table, "padding_idx", None) is not None), None)
    return limit if padded_table is None else limit - padded_table.padding_idx - 1


def get_rope_extension(config: Any) -> int | None:
    """Return how many positions RoPE scaling adds to the config's context length, or None if there is no RoPE."""
    text_config = config.get_text_config(decoder=True)
    rope_configs = [rope for rope in get_rope_options(config) if "rope_type" in rope]
    length = getattr(text_config, "max_position_embeddings", None)
    if not rope_configs or not length or config.is_encoder_decoder:
        return None

    def get_scaled_length(rope: dict[str, Any]) -> int:
        if rope["rope_type"] not in ("yarn", "linear", "dynamic"):  # the others' length is already scaled
            return length
        original_length = rope.get("original_max_position_embeddings") or length
        return max(length, int(original_length * (rope.get("factor") or 1)))

    # If only some layer types are scaled, as in Gemma 3, the config's length is already the scaled one.
    return min(map(get_scaled_length, rope_configs)) - length


def get_rope_thresholds(config: Any) -> Sequence[int]:
    """Return the sequence lengths above which RoPE switches frequencies for the whole batch."""
    text_config = config.get_text_config(decoder=True)
    thresholds = set()
    for rope_config in get_rope_options(config):
        if rope_config.get("rope_type") == "dynamic":  # each longer sequence has its own frequencies
            return range(text_config.max_position_embeddings, 1 << 31)
        if rope_config.get("rope_type") == "longrope" or "long_mscale" in rope_config:
            name = "original_max_position_embeddings"
            thresholds.add(
                rope_config.get(name) or getattr(text_config, name, text_config.max_position_embeddings)
            )
    return tuple(sorted(thresholds))
