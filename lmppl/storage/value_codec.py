"""Encode a value as JSON followed by the buffers of its NumPy arrays, and decode it with the same types.

A JSON scalar encodes itself, and every other value is a list of a tag and its arguments. An output directory is
untrusted input, so decoding constructs only the types in `_ARGUMENT_GETTERS` and numeric or string arrays.
"""

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import fields
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from lmppl.data.read_stats import ReadStats
from lmppl.errors import BadRecordError
from lmppl.metrics.chunk_stats import ChunkStats
from lmppl.metrics.context_bins import ContextStats
from lmppl.metrics.divergence import DivergenceHistogram
from lmppl.metrics.scored_chunk import BlockStats
from lmppl.metrics.shard_metadata import ShardMetadata
from lmppl.metrics.statistics import SufficientStats
from lmppl.utils.hashing import Fingerprint

_DATACLASSES = (
    BlockStats,
    ChunkStats,
    ContextStats,
    DivergenceHistogram,
    Fingerprint,
    ReadStats,
    ShardMetadata,
    SufficientStats,
)
SCHEMA = {cls.__name__: [field.name for field in fields(cls)] for cls in _DATACLASSES}

_DATE_FIELDS, _TIME_FIELDS = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")
# For each type, a function that returns the constructor arguments of an instance.
_ARGUMENT_GETTERS: dict[type, Callable[[Any], Sequence[Any]]] = {
    **{cls: attrgetter(*SCHEMA[cls.__name__]) for cls in _DATACLASSES},
    **dict.fromkeys((tuple, set, frozenset), lambda value: [list(value)]),
    **dict.fromkeys((bytes, bytearray), lambda value: [np.frombuffer(value, np.uint8)]),
    BadRecordError: attrgetter("args"),
    complex: attrgetter("real", "imag"),
    Decimal: lambda value: [str(value)],
    date: attrgetter(*_DATE_FIELDS),
    time: attrgetter(*_TIME_FIELDS),
    datetime: attrgetter(*_DATE_FIELDS, *_TIME_FIELDS),
    timedelta: attrgetter("days", "seconds", "microseconds"),
    timezone: lambda value: value.__getinitargs__(),
}
_TYPES_BY_TAG = {cls.__name__: cls for cls in _ARGUMENT_GETTERS}
_JSON_SCALARS = {type(None), bool, int, float, str}
_JSON_LENGTH = struct.Struct("<Q")


class UnsupportedValueError(Exception):
    """A value that would not decode to an equal value of the same type."""


def encode_value(value: Any) -> bytes:
    buffer = bytearray()
    try:
        text = json.dumps(_encode_node(value, buffer), ensure_ascii=False, separators=(",", ":"))
    except (RecursionError, ValueError) as error:  # a circular reference, or an int with too many digits
        raise UnsupportedValueError(str(error)) from None
    header = text.encode(errors="surrogatepass")
    return b"".join([_JSON_LENGTH.pack(len(header)), header, buffer])


def decode_value(data: bytes) -> Any:
    buffer_offset = _JSON_LENGTH.size + _JSON_LENGTH.unpack_from(data)[0]
    node = json.loads(data[_JSON_LENGTH.size : buffer_offset].decode(errors="surrogatepass"))
    return _decode_node(node, memoryview(data)[buffer_offset:])


def _encode_node(value: Any, buffer: bytearray) -> Any:
    """Return the JSON node of `value`, and append the bytes of its arrays to `buffer`."""
    cls = type(value)
    if cls in _JSON_SCALARS:
        return value
    if cls is list:
        if (
            value
            and type(value[0]) is str
            and set(map(type, value)) == {str}
            and value.count(value[0]) == len(value)
        ):
            return ["repeat", value[0], len(value)]  # such as the model's name in each row
        return (
            ["json", value]
            if _are_json_values(value)
            else ["list", *(_encode_node(item, buffer) for item in value)]
        )
    if cls is dict:
        return ["dict", _encode_node(list(value), buffer), _encode_node(list(value.values()), buffer)]
    if cls is np.ndarray and value.dtype.kind == "O":
        return ["object_array", value.shape, _encode_node(value.ravel().tolist(), buffer)]
    if cls is np.ndarray and value.dtype.kind in "biufcmMSU":
        offset = len(buffer)
        buffer += value.tobytes()
        return ["array", value.dtype.str, value.shape, offset, len(buffer)]
    if isinstance(value, np.generic):
        return ["scalar", _encode_node(np.asarray(value), buffer)]
    if cls not in _ARGUMENT_GETTERS or getattr(value, "fold", False):  # `fold` is a keyword-only argument
        raise UnsupportedValueError(f"Can't encode a value of type {cls.__name__}.")
    return [cls.__name__, *(_encode_node(argument, buffer) for argument in _ARGUMENT_GETTERS[cls](value))]


def _decode_node(node: Any, buffer: memoryview) -> Any:
    if type(node) is not list:
        return node
    match node:
        case ["json", values]:
            return values
        case ["repeat", value, count]:
            return [value] * count
        case ["list", *items]:
            return [_decode_node(item, buffer) for item in items]
        case ["dict", keys, values]:
            return dict(zip(_decode_node(keys, buffer), _decode_node(values, buffer), strict=True))
        case ["object_array", shape, items]:
            return np.fromiter(_decode_node(items, buffer), object).reshape(shape)
        case ["array", dtype, shape, start, end]:
            return np.frombuffer(buffer[start:end], dtype).reshape(shape).copy()  # aligned and writable
        case ["scalar", array]:
            return _decode_node(array, buffer)[()]
    return _TYPES_BY_TAG[node[0]](*(_decode_node(argument, buffer) for argument in node[1:]))


def _are_json_values(values: list[Any]) -> bool:
    """Return True if JSON preserves all `values`. Checking a nesting level at a time keeps long columns fast."""
    containers = set(map(type, values)) - _JSON_SCALARS
    if not containers or not containers <= {list, dict}:
        return not containers
    dicts = [value for value in values if type(value) is dict]
    lists = [value for value in values if type(value) is list]
    has_string_keys = set(map(type, chain.from_iterable(dicts))) <= {str}
    return has_string_keys and _are_json_values(list(chain.from_iterable([*lists, *map(dict.values, dicts)])))
