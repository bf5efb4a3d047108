"""Finding a field in a record by a name such as `doc.text` or `choices.0`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

FieldPath = tuple[Any, ...]  # the keys and indices that lead to a value


def find_path(name: str, records: Sequence[Mapping[str, Any]]) -> FieldPath | None:
    """Return the path of `name` in any record, preferring an exact match to a case-insensitive one."""
    folds: tuple[Callable[[str], str], ...] = (str, str.casefold)
    return next(
        (path for fold in folds for record in records if (path := _find_in_value(record, fold(name), fold))),
        None,
    )


def _find_in_value(value: Any, name: str, fold: Callable[[str], str]) -> FieldPath | None:
    if isinstance(value, list):
        index = name.partition(".")[0]
        keys: Any = [int(index)] if index.isdecimal() and len(index) < 10 and int(index) < len(value) else []
    else:
        keys = value if isinstance(value, Mapping) else ()
    for key in keys:
        if (folded_key := fold(str(key))) == name:
            return (key,)
        if name.startswith(f"{folded_key}.") and (
            rest := _find_in_value(value[key], name[len(folded_key) + 1 :], fold)
        ):
            return key, *rest
    return None


def get_value(record: Any, path: FieldPath) -> Any:
    """Return the value at `path`, or raise KeyError."""
    try:
        return reduce(getitem, path, record)
    except (LookupError, TypeError):
        raise KeyError(format_path(path)) from None


def get_value_or_none(record: Any, path: FieldPath) -> Any:
    try:
        return reduce(getitem, path, record)
    except (LookupError, TypeError):
        return None


def format_path(path: FieldPath) -> str:
    return ".".join(map(str, path))


def iter_field_names(record: Mapping[str, Any], depth: int = 3) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, Mapping) and value and depth > 1:
            yield from (f"{key}.{name}" for name in iter_field_names(value, depth - 1))
        else:
            yield str(key)
