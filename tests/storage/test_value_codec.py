"""Values in shard files decode with their original types, or are rejected when they are encoded."""

import datetime
import enum
import uuid

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmppl.storage.value_codec import UnsupportedValueError, decode_value, encode_value

TIMEZONES = st.sampled_from([None, datetime.UTC, datetime.timezone(datetime.timedelta(hours=2), "EET")])
KEYS = st.text(st.sampled_from("ab\0é\ud83d\ude00"), max_size=3) | st.integers() | st.booleans() | st.none()
SCALARS = (
    KEYS
    | st.sampled_from(["json", "list", "array"])
    | st.floats()
    | st.binary()
    | st.decimals()
    | st.dates()
    | st.timedeltas()
    | (st.datetimes(timezones=TIMEZONES) | st.times(timezones=TIMEZONES)).map(
        lambda value: value.replace(fold=0)
    )
)
VALUES = st.recursive(
    SCALARS,
    lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(KEYS, items),
    max_leaves=8,
)


@given(VALUES)
def test_python_values_round_trip(value):
    assert repr(decode_value(encode_value(value))) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        [1, 1.0, True],
        ["a", "a"],
        ["a", np.str_("a")],
        [np.float32(0.1), np.bool_(True), np.datetime64("2020-01-02")],
        np.zeros((0, 3), np.int16),
        np.arange(6).reshape(2, 3).T,
        np.array([[1], None, "a"], object),
        [{1}, frozenset(), 1j, bytearray(b"a")],
    ],
    ids=repr,
)
def test_equal_values_of_different_types_round_trip(value):
    assert repr(decode_value(encode_value(value))) == repr(value)


def test_unsupported_values_are_rejected():
    circular = []
    circular.append(circular)
    for value in (uuid.UUID(int=1), enum.IntEnum("Label", "A").A, datetime.time(fold=1), circular, 10**5000):
        with pytest.raises(UnsupportedValueError):
            encode_value([value])
