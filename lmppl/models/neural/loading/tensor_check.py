"""Check that a loaded model has every weight, and used every tensor that can affect the score of a text."""

import re
from collections.abc import Mapping
from typing import Any

from lmppl.errors import ModelError, format_names

# The modules and buffers that a text model never reads. Each pattern matches whole components of a name.
_IRRELEVANT_COMPONENTS = (
    # Encoders, projectors and decoders of other modalities
    r"visual|(vision|audio|image|video|speech)_\w+|embed_(vision|audio)|(mm|multi_modal)_projector|talker|"
    r"token2wav|code2wav",
    # Heads that predict further tokens, for speculative decoding
    r"mtp(_\w+)?|nextn|medusa_head",
    # Heads of other tasks
    r"pooler|seq_relationship|sop_classifier|classifier|classification_head|qa_outputs|score|v_head|value_head",
    # Constants that older versions of transformers and Transformer Engine stored
    r"inv_freq|(cos|sin)_cached|position_ids|token_type_ids|causal_mask|masked_bias|(attn|attention)\.bias$|"
    r"_float_tensor|_extra_state|version",
    # Scales of a quantized key-value cache. Scoring uses no cache.
    r"(k|v|kv)_scale$",
)
_IRRELEVANT_TENSOR = re.compile(rf"(^|\.)({'|'.join(_IRRELEVANT_COMPONENTS)})(\.|$)")
_LAYER_INDEX = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d+)\.")
_MULTI_TOKEN_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")
_LAYER_COUNT_KEYS = ("num_hidden_layers", "n_layer", "num_layers")


def check_loaded_tensors(
    loading_info: Mapping[str, Any], config: Any, name: str, model_kwargs: Mapping[str, Any]
) -> None:
    """Raise `ModelError` if the `loading_info` of `from_pretrained` shows missing, misshapen or unused tensors."""
    if missing := loading_info["missing_keys"]:
        raise ModelError(
            f"{name} has no trained weights for {format_names(sorted(missing))}, which would be random. "
            "Score a complete checkpoint, with its language-model head."
        )
    if mismatched := loading_info["mismatched_keys"]:
        details = [
            f"{key} ({list(stored)}, expected {list(expected)})" for key, stored, expected in mismatched
        ]
        raise ModelError(
            f"{name} has tensors whose shapes do not match its config: {format_names(sorted(details))}. "
            "Correct the config or --model-kwargs."
        )
    text_config = config.get_text_config(decoder=True)
    overrides = model_kwargs.get("text_config") or model_kwargs
    # Layers past the last one are a multi-token head, or were dropped on request.
    allows_extra_layers = any(getattr(text_config, key, 0) for key in _MULTI_TOKEN_LAYER_COUNTS) or any(
        key in overrides for key in _LAYER_COUNT_KEYS
    )

    def is_irrelevant(key: str) -> bool:
        layer = _LAYER_INDEX.search(key) if allows_extra_layers else None
        is_extra_layer = layer is not None and int(layer[1]) >= text_config.num_hidden_layers
        return is_extra_layer or bool(_IRRELEVANT_TENSOR.search(key))

    if unused := [key for key in loading_info["unexpected_keys"] if not is_irrelevant(key)]:
        raise ModelError(
            f"{name} has tensors that its {config.model_type} model does not use, so the score would be another "
            f"model's: {format_names(sorted(unused))}. Correct its config.json, or load it with the "
            "library that wrote it and pass the model to lmppl.evaluate."
        )
