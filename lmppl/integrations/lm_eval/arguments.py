"""Translate the arguments of lm-eval's `hf` model to lmppl's settings."""

from typing import Any

from lmppl.config.settings import ComputeSettings
from lmppl.errors import InputError, suggest_name

SETTING_NAMES = frozenset(
    {*ComputeSettings.model_fields, "tokenizer", "chat_template", "allow_extrapolation"}
)
# lmppl batches by tokens, and always shares the computation of a common prefix.
IGNORED_ARGUMENTS = frozenset({"batch_size", "max_batch_size", "logits_cache"})
PRECISION_BY_DTYPE = {"auto": None, "float32": "exact", "float16": "float16", "bfloat16": "bfloat16"}
# lm-eval's command line passes this unless it is given --device, even on a machine without a GPU.
DEFAULT_DEVICE = "cuda:0"
_REMEDIES = {
    "peft": "Name the adapter as pretrained=; it loads on the base in its config.",
    "gguf_file": "Name the file as pretrained=.",
    "subfolder": "Pass it in model_kwargs.",
    "parallelize": "Drop it; a model that exceeds one GPU is split automatically, and workers=N uses N GPUs.",
}


def translate_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the settings for the model's `arguments`. Reject one that lmppl does not implement."""
    settings = {name: value for name, value in arguments.items() if name not in IGNORED_ARGUMENTS}
    dtype = str(settings.pop("dtype", None) or "auto").removeprefix("torch.")
    if dtype not in PRECISION_BY_DTYPE:
        raise InputError(f"dtype can't be {dtype!r}. Use one of {', '.join(PRECISION_BY_DTYPE)}.")
    if precision := PRECISION_BY_DTYPE[dtype]:
        if settings.get("precision") not in (None, precision):
            raise InputError(f"dtype={dtype} contradicts precision={settings['precision']}. Keep one.")
        settings["precision"] = precision
    for name in sorted(settings.keys() - SETTING_NAMES):
        names = [*SETTING_NAMES, "dtype", "max_length", "revision", "add_bos_token", "prefix_token_id"]
        remedy = _REMEDIES.get(name) or suggest_name(name, names).strip() or "Drop it, or use --model hf."
        raise InputError(f"The model lmppl has no argument {name!r}. {remedy}")
    if str(settings.get("device")) == DEFAULT_DEVICE:
        del settings["device"]
    elif settings.get("device") is not None:
        settings["device"] = str(settings["device"])
    return settings
