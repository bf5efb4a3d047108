"""The settings that only `lmppl filter` has, and the evaluation settings that it rejects."""

from typing import Literal

from pydantic import field_validator

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import (
    CHOICE_SETTINGS,
    SETTINGS_GROUPS,
    OutputSettings,
    SettingsGroup,
    Share,
    Shares,
    define_setting,
)


class FilterSettings(SettingsGroup):
    """Filtering"""

    max_perplexity: float | None = define_setting(
        SettingFlag.NONE, None, "Keep records of at most this perplexity.", "X", gt=0
    )
    min_perplexity: float | None = define_setting(
        SettingFlag.NONE, None, "Keep records of at least this perplexity.", "X", gt=0
    )
    lowest: float | None = define_setting(
        SettingFlag.NONE, None, "Keep this fraction of records, those that rank lowest.", "SHARE", gt=0, le=1
    )
    highest: float | None = define_setting(
        SettingFlag.NONE, None, "Keep this fraction of records, those that rank highest.", "SHARE", gt=0, le=1
    )
    quantiles: Shares = define_setting(
        SettingFlag.NONE, None, "Keep the records between these quantiles of the ranking.", "LOW,HIGH"
    )
    buckets: int | None = define_setting(
        SettingFlag.NONE, None, "Add bucket, from 0 for the lowest Nth of the ranking.", "N", ge=1, le=1000
    )
    group_by: str | None = define_setting(
        SettingFlag.NONE, None, "Rank separately within each value of this field, or of file.", "NAME"
    )
    rank_by: Literal["perplexity", "ifd"] | None = define_setting(
        SettingFlag.NONE,
        None,
        "What to rank by; ifd is the loss after the context over the loss without it."
        " Default: perplexity, or the difference of two models.",
    )
    max_unknown_share: Share = define_setting(
        SettingFlag.NONE,
        0.5,
        "Any selection drops a record with a greater share of unknown words under every model.",
        "X",
    )
    prefix: str = define_setting(SettingFlag.NONE, "", "Prefix for the names of the new fields.", "TEXT")
    overwrite: bool = define_setting(
        SettingFlag.NONE, False, "Replace files in DIR that lmppl did not write."
    )

    @field_validator("quantiles")
    @classmethod
    def _validate_quantiles(cls, bounds: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if bounds is not None and not (len(bounds) == 2 and bounds[0] < bounds[1]):
            raise ValueError("expected two numbers in ascending order, such as 0.1,0.9")
        return bounds


FILTER_SETTINGS_GROUPS = (
    FilterSettings,
    *(group for group in SETTINGS_GROUPS if group is not OutputSettings),
)
UNSUPPORTED_FILTER_SETTINGS = frozenset(
    {*OutputSettings.model_fields, "max_tokens", "join", "join_by", *CHOICE_SETTINGS}
    - FilterSettings.model_fields.keys()
)
