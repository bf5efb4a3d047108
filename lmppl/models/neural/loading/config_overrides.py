"""Apply the config fields of `--model-kwargs`, as if config.json had been edited.

transformers assigns them after it has built the config, so derived fields keep their old values, and it ignores
a misspelled name.
"""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from lmppl.config.model_kwargs import LOADING_ARGUMENTS
from lmppl.config.settings import SettingError
from lmppl.errors import suggest_name

_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
# The RoPE parameters that do not depend on the type of scaling.
_UNSCALED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def apply_overrides(config: Any, fields: dict[str, Any], overrides: Mapping[str, Any], name: str) -> Any:
    """Return a new config. `fields` are the stored values from which `config` was built."""
    updated = type(config).from_dict(_merge_fields(config, fields, overrides, name))
    updated.name_or_path = config.name_or_path
    return updated


def _merge_fields(
    config: Any, fields: dict[str, Any], overrides: Mapping[str, Any], name: str
) -> dict[str, Any]:
    merged, rope = dict(fields), getattr(config, "rope_parameters", None)
    for key, value in overrides.items():
        current = getattr(config, key, None)
        if key in _ROPE_KEYS and rope:
            rope = _merge_rope(rope, {key: value} if key == "rope_theta" else value, name)
            merged = {k: v for k, v in merged.items() if k not in _ROPE_KEYS} | {"rope_parameters": rope}
        elif isinstance(current, PreTrainedConfig) and isinstance(value, dict):
            merged[key] = _merge_fields(current, fields.get(key) or current.to_dict(), value, name)
        elif (stored_key := config.attribute_map.get(key, key)) in vars(config):
            merged[stored_key] = value
        else:
            hint = suggest_name(key, [*vars(config), *LOADING_ARGUMENTS, "subfolder"])
            if hasattr(getattr(config, "text_config", None), key):
                hint = ' Put it inside "text_config".'
            elif key.startswith(("load_in_", "bnb_")):
                hint = ' Put it inside "quantization_config".'
            raise SettingError(
                "model_kwargs",
                f"--model-kwargs sets {key!r}, which is neither a supported argument of from_pretrained nor a field "
                f"of the config of {name}.{hint or ' Drop it.'}",
            )
    return merged


def _merge_rope(current: dict[str, Any], override: dict[str, Any] | None, name: str) -> dict[str, Any]:
    """Return `current` with `override` applied. None removes the scaling."""
    if "rope_type" not in current:  # it has one entry per layer type
        if not override or override.keys() - current.keys():
            raise SettingError(
                "model_kwargs",
                f"{name} has rope_parameters by layer type. Set them under {' or '.join(current)}.",
            )
        return current | {key: _merge_rope(current[key], value, name) for key, value in override.items()}
    override = dict(override or {"rope_type": "default"})
    rope_type = override.pop("type", override.get("rope_type", current["rope_type"]))
    if rope_type == "default" and "factor" in override:
        raise SettingError(
            "model_kwargs", "--model-kwargs sets a RoPE factor without scaling. Add its rope_type."
        )
    if rope_type != current["rope_type"]:
        current = {key: value for key, value in current.items() if key in _UNSCALED_ROPE_KEYS}
    return current | override | {"rope_type": rope_type}
