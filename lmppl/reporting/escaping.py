"""Escape text so that a terminal, a spreadsheet or a Markdown renderer does not interpret it."""

import re
from typing import Any

_CONTROL_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SIGNED_NUMBER_PATTERN = re.compile(r" *+[-+]([0-9]++([.,][0-9]*+)?+|[.,][0-9]++)([eE][-+]?[0-9]++)?+ *+")


def escape_control_characters(text: str) -> str:
    """Replace control characters with Python escape sequences."""
    return _CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_spreadsheet_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str | list | dict | tuple):
        return value
    text = escape_control_characters(str(value))
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _SIGNED_NUMBER_PATTERN.fullmatch(text)
    return f"'{text}" if is_formula else text


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", escape_control_characters(text))
