"""Validate `--model-kwargs`, the keyword arguments of `from_pretrained`, without importing transformers.

No error message here contains a value, which could be a credential.
"""

import json
from collections.abc import Mapping
from typing import Any

# The arguments that control loading. Any other key must be a field of the model's config.
LOADING_ARGUMENTS = frozenset(
    {
        "attn_implementation",
        "device_map",
        "experts_implementation",
        "key_mapping",
        "max_memory",
        "offload_folder",
        "quantization_config",
        "variant",
    }
)
# The values that need no kernel from the Hub. FlashAttention falls back to one if its package is missing.
LOCAL_IMPLEMENTATIONS = {
    "attn_implementation": ("eager", "sdpa"),
    "experts_implementation": ("eager", "batched_mm", "grouped_mm"),
    "quant_method": ("bitsandbytes", "torchao", "quanto", "hqq", "sinq"),
}
_OBJECT_KEYS = ("quantization_config", "rope_parameters", "rope_scaling", "max_memory", "key_mapping")
_REMEDY_BY_KEYS = {
    "token use_auth_token": "Set HF_TOKEN, or run `hf auth login`",
    "proxies": "Set HTTPS_PROXY",
    "cache_dir local_files_only force_download": "Set HF_HUB_CACHE or HF_HUB_OFFLINE",
    "trust_remote_code code_revision auto_map": "Only --trust-remote-code runs a checkpoint's code",
    "use_kernels allow_all_kernels kernel_config kernels_mode": "Kernels from the Hub are remote code",
    "weights_only": "Unpickling a checkpoint could run its code",
    "revision": "Name the model as NAME@REVISION",
    "gguf_file": "Name the .gguf file as the model",
    "dtype torch_dtype": "Use --precision",
    "ignore_mismatched_sizes": "The mismatched weights would be random",
}
_REMEDIES = {key: remedy for keys, remedy in _REMEDY_BY_KEYS.items() for key in keys.split()}


def normalize_model_kwargs(value: Any) -> str | None:
    """Return `value`, a mapping or its JSON, as canonical JSON, or None if it is empty. Raise `ValueError`."""
    try:
        kwargs = json.loads(value if isinstance(value, str) else json.dumps(value, default=_to_json_value))
    except json.JSONDecodeError as error:
        raise ValueError(f"is invalid JSON: {error}. Put keys and strings in double quotes") from None
    except TypeError as error:
        raise ValueError(f"must be convertible to JSON: {error}") from None
    if not isinstance(kwargs, dict):
        raise ValueError("""takes a JSON object, such as '{"subfolder": "final"}'""")
    if not isinstance(kwargs.get("subfolder", ""), str):
        raise ValueError("takes a string as subfolder. Put it in double quotes")
    _validate_keys(kwargs)
    return json.dumps(kwargs, sort_keys=True, separators=(",", ":")) if kwargs else None


def parse_model_kwargs(text: str | None) -> dict[str, Any]:
    """Parse the output of `normalize_model_kwargs`."""
    return json.loads(text) if text else {}


def _to_json_value(value: Any) -> Any:
    """Convert a mapping, a path, or a transformers config such as `BitsAndBytesConfig`."""
    if isinstance(value, Mapping):
        return dict(value)
    if convert := getattr(value, "to_dict", None) or getattr(value, "__fspath__", None):
        return convert()
    raise TypeError(f"it contains a {type(value).__name__}")


def _validate_keys(value: Any) -> None:
    """Check the keys at every depth, because a sub-config accepts the same keys as its parent."""
    for key, item in value.items() if isinstance(value, dict) else ():
        name = key.strip("_").removesuffix("_internal")
        if name in _REMEDIES:
            raise ValueError(f"can't set {key}. {_REMEDIES[name]}")
        if name in _OBJECT_KEYS and not isinstance(item, dict | None):
            raise ValueError(f"takes a JSON object as {key}")
        if name in LOCAL_IMPLEMENTATIONS and item not in LOCAL_IMPLEMENTATIONS[name]:
            raise ValueError(
                f"takes as {key} one of {', '.join(LOCAL_IMPLEMENTATIONS[name])}. "
                "Other values may download kernels from the Hub"
            )
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _validate_keys(item)
