"""Format the signature: one line with every setting that can change a metric."""

import json
from collections.abc import Mapping
from typing import Any


def format_signature(fields: Mapping[str, Any]) -> str:
    """Format `key=value` pairs. Omit None and False, and JSON-quote empty or ambiguous text."""
    return " ".join(
        f"{key.replace('_', '-')}={_format_value(value)}"
        for key, value in fields.items()
        if value is not None and value is not False
    )


def _format_value(value: Any) -> str:
    text = "yes" if value is True else str(value)
    is_unquoted = text and text.isprintable() and not {" ", '"'} & set(text)
    return text if is_unquoted else json.dumps(text)
