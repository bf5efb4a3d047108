"""Check quantization configs, and dequantize the FP8 layouts whose scales transformers would drop."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.quantizers import AutoHfQuantizer, AutoQuantizationConfig

from lmppl.errors import ModelError, format_names
from lmppl.models.neural.loading.errors import translate_load_errors
from lmppl.models.neural.loading.lazy_tensor import LazyTensor
from lmppl.utils.hub import Repository

_HUB_KERNEL_METHODS = ("fp8", "mxfp8", "mxfp4", "metal")
_WEIGHT_SCALE_SUFFIXES = ("_scale", "_scale_inv")  # both are multipliers
_ACTIVATION_SCALE_SUFFIXES = (".input_scale", ".activation_scale", ".act_scale", ".output_scale")


def get_stored_config(config: Any) -> dict[str, Any] | None:
    text_config = config.get_text_config(decoder=True)
    return getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)


def remove_stored_config(config: Any) -> None:
    for owner in (config, config.get_text_config(decoder=True)):
        vars(owner).pop("quantization_config", None)


def check_stored_config(config: Any, name: str) -> None:
    """Raise `ModelError` for a method that transformers would skip."""
    if (stored := get_stored_config(config)) and not AutoHfQuantizer.supports_quant_method(stored):
        raise ModelError(
            f"{name} is quantized with quant_method {stored['quant_method']!r}, which transformers does not "
            "implement. Score it through a server. If its weights are not quantized, add "
            """--model-kwargs '{"quantization_config": null}'."""
        )


def parse_requested_config(requested: dict[str, Any], config: Any, name: str) -> Any:
    """Parse the `quantization_config` of `--model-kwargs`. Raise `ModelError` if part of it would be ignored."""
    if get_stored_config(config):
        raise ModelError(f"{name} is already quantized. Drop quantization_config from --model-kwargs.")
    with translate_load_errors(f"the quantization_config of --model-kwargs for {name}", ModelError):
        parsed = AutoQuantizationConfig.from_dict(dict(requested))
    if unknown := [key for key in requested if not hasattr(parsed, key)]:
        raise ModelError(
            f"The quantization_config of --model-kwargs sets {format_names(sorted(unknown))}, which "
            f"{type(parsed).__name__} does not have. Check the spelling."
        )
    return parsed


def get_hub_kernel_method(config: Any) -> str | None:
    """Return the checkpoint's `quant_method` if transformers would run it in a Hub kernel but can dequantize it."""
    stored = get_stored_config(config) or {}
    method = stored.get("quant_method")
    return method if method in _HUB_KERNEL_METHODS and not stored.get("dequantize") else None


def request_dequantization(config: Any) -> None:
    for owner in (config, config.get_text_config(decoder=True)):
        if stored := getattr(owner, "quantization_config", None):
            owner.quantization_config = stored | {"dequantize": True}


def has_weight_scales(config: Any, repo: Repository) -> bool:
    """Return True for the FP8 layouts of ModelOpt and AutoFP8, with one scale per tensor or per output channel."""
    if stored := get_stored_config(config):
        method = stored.get("quant_method")
        return method == "modelopt" or (method == "fp8" and "weight_block_size" not in stored)
    return repo.find_file("hf_quant_config.json") is not None


def read_scaled_weights(repo: Repository, name: str) -> dict[str, LazyTensor]:
    """Return the checkpoint's tensors, with each FP8 weight multiplied by its scale."""
    index = repo.read_json("model.safetensors.index.json")
    paths: dict[str, Path] = {}
    dtypes, shapes = {}, {}
    for path in map(
        repo.require_file, sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    ):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is not iterable)
                header = file.get_slice(key)
                paths[key], dtypes[key], shapes[key] = path, header.get_dtype(), header.get_shape()

    def read_tensor(key: str, scale_key: str | None = None) -> Tensor:
        with safe_open(paths[key], "pt") as file:
            tensor = file.get_tensor(key)
        return tensor if scale_key is None else tensor.float() * read_tensor(scale_key).float().view(-1, 1)

    scale_keys = {
        key: key + suffix for key in paths for suffix in _WEIGHT_SCALE_SUFFIXES if key + suffix in paths
    }
    if unsupported := [
        scale_key
        for key, scale_key in scale_keys.items()
        if not dtypes[key].startswith("F8_")
        or not (torch.Size(shapes[scale_key]).numel() == 1 or _is_per_channel(shapes[key], shapes[scale_key]))
    ]:
        raise ModelError(
            f"{name} has scales that lmppl can't apply: {format_names(sorted(unsupported))}. "
            "It supports FP8 weights with one scale per tensor or per output channel. "
            "Score this checkpoint through a server."
        )
    applied = set(scale_keys.values())
    return {
        key: LazyTensor(partial(read_tensor, key, scale_keys.get(key)))
        for key in paths
        if key not in applied and not key.endswith(_ACTIVATION_SCALE_SUFFIXES)
    }


def _is_per_channel(weight_shape: list[int], scale_shape: list[int]) -> bool:
    return len(weight_shape) == 2 and scale_shape in ([weight_shape[0]], [weight_shape[0], 1])
