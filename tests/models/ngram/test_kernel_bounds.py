"""The kernels check no bounds. Here they are compiled with checks, and given corrupt files and arbitrary text."""

import math
from importlib.resources import files
from pathlib import Path

import numba
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numba.extending import is_jitted

import lmppl
from lmppl.data.documents import Document, TextSegment
from lmppl.models.ngram import arpa_fields, arpa_reader, probing, trie_index
from lmppl.models.ngram.arpa_sections import ArpaBlock, ArpaSyntaxError
from lmppl.tokenization import word_index, word_splitting
from lmppl.tokenization.word_index import WordIndex, WordSpans

MODEL = b"""\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-1\t<unk>
-99\t<s>\t-0.5
-0.7\t</s>
-0.4\ta\t-2e-1
-0.6\tlonger-than-16-bytes

\\2-grams:
-0.1\t<s> a\t-0.1
-0.3\ta longer-than-16-bytes
-0.3\ta a

\\3-grams:
-0.2\t<s> a a

\\end\\
"""
BINARY = (Path(__file__).parent / "binaries/probing.bin").read_bytes()
TEXTS = [
    "a a longer-than-16-bytes z\n\na",
    "",
    (files("lmppl") / "samples/train.txt").read_text("utf-8")[:300],
]
FRAGMENTS = [
    "",
    "\n",
    "\r",
    " ",
    "\t",
    "\f",
    "-",
    ".",
    "e",
    "nan",
    "1e999",
    "9" * 30,
    "é",
    "\0",
    " a a a a a",
]
MARKERS = ["\\end\\\n", "\\data\\\n", "\\2-grams:\n", "\n\\4-grams:\n", "-1 a\n", "-1 a a a -1\n"]


@pytest.fixture(scope="module", autouse=True)
def enable_bounds_checks():
    with pytest.MonkeyPatch.context() as patch:
        for module in (arpa_fields, probing, trie_index, word_index, word_splitting):
            for name, kernel in list(vars(module).items()):
                if is_jitted(kernel):
                    patch.setattr(module, name, numba.njit(kernel.py_func, boundscheck=True))
        yield


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("bounds")


def apply_edits(data, edits):
    for offset, length, replacement in edits:
        data = data[:offset] + replacement + data[offset + length :]
    return data


def assert_result_or_named_error(path):
    try:
        assert not math.isnan(lmppl.evaluate(path, TEXTS).log_likelihood)
    except lmppl.LmpplError as error:
        assert path.name in str(error)


def test_bounds_checks_are_enabled():
    with pytest.raises(IndexError):
        arpa_fields._find_separators(np.frombuffer(b"a b c", np.uint8), np.empty(1, np.uint32))


replacements = st.sampled_from([*FRAGMENTS, *MARKERS]).map(str.encode) | st.binary(max_size=3)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, len(MODEL)), st.integers(0, 12), replacements), max_size=3),
    st.sampled_from([7, 60, 1000]),
)
def test_corrupt_arpa_file_gives_a_result_or_an_error(directory, edits, block_bytes):
    (path := directory / "corrupt.arpa").write_bytes(apply_edits(MODEL, edits))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arpa_reader, "BLOCK_BYTES", block_bytes)
        assert_result_or_named_error(path)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(88, 160) | st.integers(8, len(BINARY)), st.binary(max_size=8)), max_size=3)
)
def test_corrupt_binary_gives_a_result_or_an_error(directory, edits):
    (path := directory / "corrupt.bin").unlink(missing_ok=True)  # an earlier example may still map it
    path.write_bytes(apply_edits(BINARY, [(offset, len(data), data) for offset, data in edits]))
    assert_result_or_named_error(path)


@settings(max_examples=150)
@given(
    st.lists(st.lists(st.sampled_from(["-1", "-2.5", "0"]), max_size=5)), st.sampled_from([" ", "\t", " \t "])
)
def test_fields_match_str_split(lines, separator):
    block = ArpaBlock(2, 10, "\n".join(separator[1:] + separator.join(line) for line in lines).encode())
    rows = {number: line for number, line in enumerate(lines, 10) if line}
    if invalid_lines := [number for number, line in rows.items() if len(line) not in (3, 4)]:
        with pytest.raises(ArpaSyntaxError) as error:
            arpa_fields.parse_fields(block)
        assert error.value.args[0] == invalid_lines[0]
        return
    fields = arpa_fields.parse_fields(block)
    assert fields.lines.tolist() == list(rows)
    assert fields.words.get_words() == [line[column].encode() for column in (1, 2) for line in rows.values()]
    assert fields.log_probs.tolist() == [float(line[0]) for line in rows.values()]
    assert fields.backoffs.tolist() == [float([*line, 0][3]) for line in rows.values()]


@settings(max_examples=250)
@given(
    st.text("+-.eE0159", min_size=1, max_size=8)
    | st.from_regex(r"-?[0-9]{0,25}\.[0-9]{1,25}(e-?[0-9]{1,3})?", fullmatch=True)
    | st.floats(width=32).map(repr)
)
@example("-Infinity")
@example("0e" + "9" * 30)
def test_numbers_match_float(text):
    try:
        expected = float(text)
    except ValueError:
        expected = math.nan
    block = ArpaBlock(1, 1, f"-1 a {text}".encode())
    if expected < 1e30:
        expected = np.float32(-math.inf if expected < -1e30 else expected)
        assert arpa_fields.parse_fields(block).backoffs[0] == pytest.approx(expected, rel=2e-7, abs=1e-44)
    else:
        with pytest.raises(ArpaSyntaxError, match="not a valid logarithm"):
            arpa_fields.parse_fields(block)


words = st.lists(st.text("a\0é", max_size=3) | st.text("ab", min_size=7, max_size=18), max_size=40)


@given(st.lists(words.map(lambda batch: list(map(str.encode, batch))), max_size=5))
def test_word_index_matches_a_dict(batches):
    index, expected = WordIndex([], []), {}
    for batch in batches:
        spans, known_count = WordSpans.from_words(batch), len(expected)
        assert index.find_ids(spans, -1).tolist() == [expected.get(word, -1) for word in batch]
        ids, new_words = index.add_words(spans)
        assert ids.tolist() == [expected.setdefault(word, len(expected)) for word in batch]
        assert new_words == list(expected)[known_count:]


@settings(max_examples=200)
@given(st.lists(st.text("a 猫\n\t\r\v\f\0\x1f\xa0", max_size=12), max_size=5))
def test_words_match_bytes_split(texts):
    split = word_splitting.split_words([TextSegment(Document(text), text, is_last=False) for text in texts])
    expected = [text.encode().replace(b"\n", b" N ").split() for text in texts]
    assert [word.replace(b"\n", b"N") for word in split.words.get_words()] == sum(expected, [])  # noqa: RUF017
    assert split.counts.tolist() == list(map(len, expected))
    decoded = [b"\n".join(b" ".join(line.split()) for line in text.encode().split(b"\n")) for text in texts]
    is_lossless = [data.decode() == text for data, text in zip(decoded, texts, strict=True)]
    assert (split.undecoded_fractions == 0).tolist() == is_lossless


@settings(max_examples=30)
@given(st.lists(st.text("ab \n", max_size=12), max_size=4), st.integers(1, 6))
def test_training_text_is_likelier_than_under_uniform(texts, order):
    train = [*texts, "a a a a"]
    fitted, uniform = lmppl.compare([f"ngram:{order}", "uniform"], train, train=train, smoothing="mle")
    assert fitted.log_likelihood > uniform.log_likelihood
