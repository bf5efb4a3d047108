"""Reading bags of words: LDA-C files, pairs, token lists and count matrices."""

import gzip
import json
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import lmppl
from lmppl import InputError, TopicMatrix
from lmppl.config.settings import Settings
from lmppl.data.corpus import Corpus

MODEL = TopicMatrix([[4, 2, 1, 1]], ["a", "b", "c", "d"], prior=1)  # 1, 2, 3 and 3 bits
LDAC = "2 0:3 2:1\n0\n3 1:1 3:10 1:1\n"
BITS = [6, 0, 34]


def compute_bits(data, **settings):
    rows = lmppl.evaluate(MODEL, data, estimator="fold-in", per="document", **settings).rows
    return pytest.approx([row["bits"] for row in rows])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ldac", LDAC.encode()),
        ("A.LDAC", LDAC.replace("\n", " \r\n\r\n").encode("utf-8-sig")),
        ("a.ldac", LDAC.replace(" ", "\t").strip().encode("utf-16")),
        ("a.ldac", LDAC.replace(":10", ":1e+01").replace(":3", ":3.0").encode()),
        ("a.ldac.gz", gzip.compress(LDAC.encode())),
        ("a.jsonl", b"[[0, 3], [2, 1]]\n[]\n[[1, 2], [3, 10]]\n"),
        ("a.jsonl", "\n".join(json.dumps({"text": list(d)}) for d in ("aaca", "", "bb" + "d" * 10)).encode()),
    ],
)
def test_files_of_bags(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert compute_bits(tmp_path / name) == BITS


def test_ldac_under_another_name_needs_its_format(tmp_path):
    (tmp_path / "a.dat").write_text(LDAC)
    assert compute_bits(tmp_path / "a.dat", format="ldac") == BITS
    with pytest.raises(InputError, match="Add --format ldac"):
        compute_bits(tmp_path / "a.dat")


@pytest.mark.parametrize("matrix_type", [np.array, sparse.csr_matrix, sparse.csc_array, sparse.lil_matrix])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_count_matrices(matrix_type, dtype):
    assert compute_bits(matrix_type(np.array([[3, 0, 1, 0], [0, 0, 0, 0], [0, 2, 0, 10]], dtype))) == BITS


def test_the_public_ldac_files_have_their_published_sizes(corpora):
    for name, sizes in {
        "ap/ap.dat": (2246, 435_838, 10_473),
        "reuters/reuters.ldac": (395, 84_010, 4258),
    }.items():
        path = corpora / "topics" / name
        result = lmppl.evaluate("lda:uniform", path, train=path, format="ldac", estimator="fold-in")
        assert (result.documents, result.tokens, result.perplexity) == pytest.approx(sizes)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0:1", "declares 2 pairs, but has 1"),
        ("0:1 1:1", "is not LDA-C"),
        ("1 0:-1", "is not LDA-C"),
        ("1 a:1", "is not LDA-C"),
        ("1 0:0.5", "has the count 0.5"),
        ("1 0:1e999", "has the count inf"),
        ("2 0:9e8 1:9e8", "has over 999,999,999 words"),
        ("1 4:1", "has the word id 4, but the model's ids run from 0 to 3"),
        (f"1 {10**30}:1", "has the word id 1e"),
    ],
)
def test_an_invalid_line_reports_its_number(tmp_path, line, message):
    (tmp_path / "a.ldac").write_text(f"1 0:1\n\n{line}\n")
    with pytest.raises(InputError, match=f"a.ldac, line 3.*{message}"):
        compute_bits(tmp_path / "a.ldac")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[(0, 1)], [(-1, 1)]], "item 2 has the word id -1"),
        ([[(0, math.nan)]], "item 1 has the count nan"),
        ([[(0, 1, 2), (1,)]], "item 1: expected text"),
        ([["a", 1]], "item 1: expected text"),
        ([[0, 1, 2]], "item 1 has token ids"),
        ([["a"], [(0, 1)]], "item 2 has ids, and texts, item 1 has words"),
        (np.array([[1, 1, 1, 1], [0, 0.3, 0, 0]]), "Row 1 of the counts has the count 0.3"),
        (sparse.eye(4, 3), "3 columns, but the model has 4 words"),
        ([[{"role": "user", "content": "a"}]], "no conversation"),
    ],
)
def test_an_invalid_bag_reports_its_location(data, message):
    with pytest.raises(InputError, match=message):
        compute_bits(data)


@pytest.mark.parametrize("data", [[["a", "b"]], [[(0, 1)]], sparse.eye(4)])
def test_only_a_topic_model_takes_a_bag(data):
    for model, scored, settings in [
        ("ngram:2", data, {"train": ["a b"]}),
        ("ngram:2", ["a b"], {"train": data}),
        (MODEL, data, {"join": " "}),
    ]:
        with pytest.raises(InputError, match="is a bag of words"):
            lmppl.evaluate(model, scored, **settings)


def test_the_identity_and_the_fingerprint_depend_on_every_count():
    counts = np.ones((2, 1, 3000))
    counts[1, 0, 1500] = 2
    model = TopicMatrix(np.ones((1, 3000)), prior=1)
    assert len({Corpus(data, Settings()).compute_hash() for data in counts}) == 2
    assert len({lmppl.evaluate(model, data).resolved["data"] for data in counts}) == 2


PAIRS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1000)), max_size=6)


@given(st.lists(PAIRS, max_size=5))
def test_any_ldac_file_is_read_as_its_pairs(tmp_path_factory, documents):
    documents = [[(0, 1)], *documents]
    path = tmp_path_factory.getbasetemp() / "valid.ldac"
    path.write_text("\n".join(" ".join([str(len(d)), *(f"{i}:{n}" for i, n in d)]) for d in documents))
    assert compute_bits(path) == [sum(n * [1, 2, 3, 3][i] for i, n in document) for document in documents]


def compute_bits_or_none(data):
    """Return the bits of each document, or None if `data` is rejected."""
    try:
        return compute_bits(data).expected
    except InputError:
        return None


def parse_reference_bits(text):
    """Return the bits of each line of LDA-C under `MODEL`, or None if `text` is invalid or has no words."""
    bits = []
    for declared_count, *cells in filter(None, (line.split() for line in text.split("\n"))):
        matches = [re.fullmatch(r"0*([0-3]):(\d+(\.\d*)?(e-?\d+)?)", cell) for cell in cells]
        if not (declared_count.isdigit() and int(declared_count) == len(cells) and all(matches)):
            return None
        counts = [float(match[2]) for match in matches]
        if sum(counts) >= 1e9 or not all(map(float.is_integer, counts)):
            return None
        bits.append(sum(float(match[2]) * [1, 2, 3, 3][int(match[1])] for match in matches))
    return pytest.approx(bits) if any(bits) else None


@given(st.integers(0, len(LDAC)), st.integers(0, 3), st.text("019:.e- \n\0é", max_size=4))
def test_edited_ldac_is_read_or_rejected_as_by_a_reference(tmp_path_factory, offset, deleted_count, inserted):
    path, text = (
        tmp_path_factory.getbasetemp() / "edited.ldac",
        LDAC[:offset] + inserted + LDAC[offset + deleted_count :],
    )
    path.write_text(text, "latin-1")
    assert compute_bits_or_none(path) == parse_reference_bits(text)


def is_word(value):
    return isinstance(value, str) and "\ud800" not in value


def is_integer_below(value, limit):
    return isinstance(value, int | float) and 0 <= value < limit and value % 1 == 0


def compute_reference_bits(bags):
    """Return the bits of each of `bags` under `MODEL`, or None if one is invalid or none has a known word."""
    bits_by_term = dict(zip([*"abcd", 0, 1, 2, 3], [1, 2, 3, 3] * 2, strict=True))
    documents = [[(word, 1) for word in bag] if all(map(is_word, bag)) else bag for bag in bags]
    pairs = [pair for document in documents for pair in document]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return None
    has_valid_terms = all(is_word(term) for term, _ in pairs) or all(
        is_integer_below(term, 4) for term, _ in pairs
    )
    if not has_valid_terms or not all(is_integer_below(count, 1e9) for _, count in pairs):
        return None
    if any(sum(count for _, count in document) >= 1e9 for document in documents):
        return None
    bits = [sum(count * bits_by_term.get(term, 0) for term, count in document) for document in documents]
    return pytest.approx(bits) if any(bits) else None


WORDS, IDS = st.sampled_from(["a", "b", "d", "unknown"]), st.integers(0, 3)
ATOMS = st.none() | st.integers(0, 4) | st.integers() | st.floats() | st.text("ab\ud800", max_size=2)
ANY_ITEM = ATOMS | st.tuples(ATOMS, ATOMS) | st.lists(ATOMS)
ITEM_TYPES = [WORDS, st.tuples(WORDS, st.integers(0, 9)), st.tuples(IDS, st.integers(0, 9)), ANY_ITEM]
BAGS = st.one_of([st.lists(items, max_size=2) for items in ITEM_TYPES])


@given(st.lists(BAGS, min_size=1, max_size=2))
def test_any_nested_list_is_read_or_rejected_as_by_a_reference(tmp_path_factory, bags):
    path = tmp_path_factory.getbasetemp() / "nested.jsonl"
    path.write_text("".join(json.dumps({"text": bag}) + "\n" for bag in bags))
    assert [compute_bits_or_none(bags), compute_bits_or_none(path)] == [compute_reference_bits(bags)] * 2
