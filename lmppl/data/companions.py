"""Companion fields: the fields of a record that change how its scored field is read, such as `labels`."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from itertools import accumulate
from operator import getitem
from typing import Any

from lmppl.data.documents import BadValueError, is_null
from lmppl.data.field_paths import FieldPath


@lru_cache(maxsize=1024)
def normalize_name(name: Any) -> str:
    """Remove the case and the word separators of `name`, so that `attentionMask` equals `attention_mask`."""
    return re.sub(r"[\s_-]", "", str(name).casefold())


def iter_scopes(record: Mapping[str, Any], path: FieldPath) -> Iterator[tuple[Mapping[str, Any], Any]]:
    """Yield each object that encloses the field at `path`, innermost first, with its key that is on `path`."""
    containers = list(accumulate(path[:-1], getitem, initial=record))
    for container, key in zip(reversed(containers), reversed(path), strict=True):
        if isinstance(container, Mapping):
            yield container, key


def select_fields(scope: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return the non-null fields of `scope` that match `names`, under the spelling of `names`."""
    names_by_normalized, fields = _index_names(tuple(names)), {}
    for key, value in scope.items():
        if (name := names_by_normalized.get(normalize_name(key))) and not is_blank(value):
            if name in fields:
                raise BadValueError(f"{key!r} and another field are both read as {name}. Remove one.")
            fields[name] = value
    return fields


def find_companions(record: Mapping[str, Any], path: FieldPath, names: Collection[str]) -> dict[str, Any]:
    """Return each of `names` from the innermost object around `path` that has it."""
    companions: dict[str, Any] = {}
    for scope, _ in iter_scopes(record, path):
        companions = select_fields(scope, names) | companions
    return companions


def is_blank(value: Any) -> bool:
    """Return True for null, and for a string of whitespace such as a table's empty cell."""
    return not value.strip() if isinstance(value, str) else is_null(value)


@lru_cache(maxsize=64)
def _index_names(names: tuple[str, ...]) -> dict[str, str]:
    return {normalize_name(name): name for name in names}
