"""Accumulated statistics do not depend on the chunk boundaries."""

from unittest import mock

import pytest
import tiny

import lmppl
from lmppl.windowing import chunk_stream

RECORDS = [
    {"text": text, "lang": "abc"[index % 7 % 3]}
    for index, text in enumerate([*tiny.SENTENCES, tiny.TRAIN * 9])
]
METRICS = ("log_likelihood", "perplexity_interval", "bits_per_byte_interval", "tokens", "documents")


def evaluate_in_chunks(chunk_bytes):
    with mock.patch.multiple(chunk_stream, FIRST_CHUNK_BYTES=chunk_bytes, MAX_CHUNK_BYTES=chunk_bytes):
        return lmppl.evaluate(tiny.Spy(), RECORDS, group_by="lang", window=64)


def test_a_result_does_not_depend_on_the_chunk_size():
    expected, actual = evaluate_in_chunks(10**7), evaluate_in_chunks(500)
    assert all(getattr(actual, name) == pytest.approx(getattr(expected, name)) for name in METRICS)
    assert (actual.signature, actual.interval_unit) == (expected.signature, "blocks")
    for name in ("groups", "by_context"):
        assert getattr(actual, name) == [
            {key: pytest.approx(value) for key, value in row.items()} for row in getattr(expected, name)
        ]
