"""Load the weights of a resolved checkpoint into a transformers model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from lmppl.config.model_kwargs import LOADING_ARGUMENTS
from lmppl.models.neural.engine.devices import get_free_bytes
from lmppl.models.neural.loading import quantization
from lmppl.models.neural.loading.config import create_meta_model
from lmppl.models.neural.loading.mapping import map_tensors_separately
from lmppl.models.neural.loading.tensor_check import check_loaded_tensors
from lmppl.utils.hub import Repository

# Fractions of the device's free memory. Above the first, the weights keep their stored dtype. Above the second, they
# are split across all GPUs.
MAX_FLOAT32_FRACTION = 0.7
MAX_SINGLE_GPU_FRACTION = 0.8
# lmppl loads adapters itself. transformers has no switch for its own search, so it is given an empty location.
_NO_ADAPTER = {"subfolder": ".no-adapter", "local_files_only": True}


class ResolvedCheckpoint(Protocol):
    """The attributes of `Checkpoint` that loading reads."""

    name: str
    repo: Repository
    config: Any
    model_kwargs: dict[str, Any]
    trust_remote_code: bool
    has_weight_scales: bool
    gguf: Any  # the `GgufFile`, or None
    base: Any  # the checkpoint of an adapter's base model, or None


def load_model(
    checkpoint: ResolvedCheckpoint, auto_class: Any, device: torch.device, dtype: torch.dtype | None
) -> Any:
    """Load the model, with any adapter, and check its tensors. The caller must hold the loading lock."""
    if checkpoint.base:
        from lmppl.models.neural.loading.adapters import load_adapter

        return load_adapter(load_model(checkpoint.base, auto_class, device, dtype), checkpoint.repo)
    meta_model = create_meta_model(auto_class, checkpoint.config, checkpoint.trust_remote_code)
    options = _build_loading_options(checkpoint, meta_model, device, dtype)
    if (state_dict := _read_state_dict(checkpoint, meta_model)) is not None:
        model, loading_info = type(meta_model).from_pretrained(
            None, config=meta_model.config, state_dict=state_dict, **options
        )
    else:
        with map_tensors_separately(device.type == "cpu"), _disable_safetensors_conversion():
            model, loading_info = auto_class.from_pretrained(
                checkpoint.repo.location,
                config=checkpoint.config,
                trust_remote_code=checkpoint.trust_remote_code,
                adapter_kwargs=dict(_NO_ADAPTER),
                **checkpoint.repo.download_options,
                **options,
            )
    check_loaded_tensors(loading_info, checkpoint.config, checkpoint.name, checkpoint.model_kwargs)
    return model


def _read_state_dict(checkpoint: ResolvedCheckpoint, meta_model: Any) -> dict[str, Any] | None:
    """Return lazily read tensors for the formats that lmppl decodes itself, or None for the others."""
    if checkpoint.gguf:
        from lmppl.models.neural.loading.gguf.weights import read_state_dict

        return read_state_dict(checkpoint.gguf, meta_model)
    if checkpoint.has_weight_scales:
        return quantization.read_scaled_weights(checkpoint.repo, checkpoint.name)
    return None


def _build_loading_options(
    checkpoint: ResolvedCheckpoint, meta_model: Any, device: torch.device, dtype: torch.dtype | None
) -> dict[str, Any]:
    """Return the keyword arguments of `from_pretrained` that do not depend on the file format."""
    requested = _parse_loading_arguments(checkpoint, meta_model)
    parameter_count = sum(parameter.numel() for parameter in meta_model.parameters())
    free_bytes = get_free_bytes(device)
    if dtype == torch.float32 and 4 * parameter_count > MAX_FLOAT32_FRACTION * free_bytes:
        dtype = None
    stored_dtype = getattr(checkpoint.config, "dtype", None) or torch.float32
    byte_count = parameter_count * (dtype or stored_dtype).itemsize
    device_map: Any = {"": device}
    if device.type == "cuda" and device.index is None and byte_count > MAX_SINGLE_GPU_FRACTION * free_bytes:
        device_map = "auto"
    elif device.type == "cpu" and not (
        "quantization_config" in requested or quantization.get_stored_config(checkpoint.config)
    ):  # without a device map, a quantizer would choose a GPU
        device_map = None
    # transformers can't infer "auto" from lazily read tensors.
    default_dtype = stored_dtype if checkpoint.gguf or checkpoint.has_weight_scales else "auto"
    return {
        "dtype": dtype or default_dtype,
        "device_map": device_map,
        "use_kernels": False,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # `check_loaded_tensors` reports them
    } | requested


def _parse_loading_arguments(checkpoint: ResolvedCheckpoint, meta_model: Any) -> dict[str, Any]:
    """Convert the loading arguments of `--model-kwargs` from their JSON form."""
    arguments = {
        key: value
        for key, value in checkpoint.model_kwargs.items()
        if key in LOADING_ARGUMENTS and value is not None
    }
    if type(meta_model).__module__.startswith("transformers."):  # custom code may implement any method
        quantization.check_stored_config(checkpoint.config, checkpoint.name)
    if "quantization_config" in arguments:
        arguments["quantization_config"] = quantization.parse_requested_config(
            arguments["quantization_config"], checkpoint.config, checkpoint.name
        )
    if "max_memory" in arguments:  # JSON has no integer keys
        arguments["max_memory"] = {
            int(key) if key.isdigit() else key: size for key, size in arguments["max_memory"].items()
        }
    return arguments


@contextmanager
def _disable_safetensors_conversion() -> Iterator[None]:
    """Keep transformers from asking a remote service to convert `.bin` weights."""
    variable = "DISABLE_SAFETENSORS_CONVERSION"
    previous, os.environ[variable] = os.environ.get(variable), "1"
    try:
        yield
    finally:
        if previous is None:
            del os.environ[variable]
        else:
            os.environ[variable] = previous
