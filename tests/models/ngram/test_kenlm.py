"""KenLM's binaries and the ARPA files of other toolkits, against KenLM itself."""

import gzip
import pickle
import random
import re
import shutil
import struct
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import tiny

import lmppl

# KenLM's `build_binary` wrote these from `train("ngram:3", SENTENCES[:3], "3.arpa")`, one in each of its layouts.
PROBING, REST, TRIE = (
    Path(__file__).parent / "binaries" / n for n in ("probing.bin", "rest.bin", "trie.klm")
)
TEXTS = [*tiny.SENTENCES[:6], "", "The  猫猫 boat\nwaits, ﬁne.", tiny.TRAIN * 4]
TRAIN, TEST = (files("lmppl") / "samples" / name for name in ("train.txt", "test.txt"))
needs_build_binary = pytest.mark.skipif(
    not shutil.which("build_binary"), reason="build_binary is not on the PATH"
)


def assert_matches_kenlm(path, lines, kenlm_path=None):
    """Compare each token that lmppl scores. An ARPA file without `<unk>` leaves unknown words out."""
    peer = pytest.importorskip("kenlm").Model(str(kenlm_path or path))
    expected = [score for line in lines for score in peer.full_scores(line)]
    rows = lmppl.evaluate(path, lines, per="token", base=10).rows
    assert [row["token"] == "<unk>" for row in rows] == [is_unknown for _, _, is_unknown in expected]
    pairs = [
        (-row["surprisal"], score)
        for row, (score, _, _) in zip(rows, expected, strict=True)
        if row["surprisal"]
    ]
    assert len(pairs) > len(rows) / 2
    assert [actual for actual, _ in pairs] == pytest.approx([score for _, score in pairs], abs=2e-5)


def read_sections(path):
    """Return the fields of each n-gram line of an ARPA file, by order."""
    text = (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8").read()
    body = text.rpartition("\\data\\\n")[2].partition("\\end\\")[0]
    sections = re.split(r"\\\d-grams:", body)[1:]
    return [[line.split() for line in section.split("\n") if line.strip()] for section in sections]


def write_strict_arpa(path, sections):
    """Write the n-grams in the only syntax that KenLM accepts, with at least two orders."""
    sections = [*sections, []][: max(2, len(sections))]
    lines = ["\\data\\", *(f"ngram {order}={len(rows)}" for order, rows in enumerate(sections, 1))]
    for order, rows in enumerate(sections, 1):
        lines += ["", f"\\{order}-grams:"]
        backoff_count = order < len(sections)
        lines += [
            "\t".join([r[0], " ".join(r[1 : order + 1]), *r[order + 1 :][:backoff_count]]) for r in rows
        ]
    path.write_text("\n".join([*lines, "", "\\end\\", ""]), "utf-8")
    return path


def sample_lines(sections):
    """Return sentences that concatenate random n-grams of the model."""
    generator = random.Random(0)
    ngrams = [row[1 : order + 1] for order, rows in enumerate(sections, 1) for row in rows]
    # KenLM's test file gives "bar" a back-off weight that yields probabilities above 1.
    ngrams = [[word for word in ngram if word not in ("<s>", "</s>", "<UNK>", "bar")] for ngram in ngrams]
    lines = (" ".join(word for ngram in generator.choices(ngrams, k=4) for word in ngram) for _ in range(300))
    return list(filter(None, lines))


@pytest.mark.parametrize("binary", [PROBING, REST, TRIE], ids=lambda path: path.name)
@pytest.mark.parametrize("settings", [{}, {"bos": "none"}, {"workers": 2}])
def test_a_binary_scores_as_its_arpa_file(binary, tmp_path, monkeypatch, settings):
    if binary == TRIE:
        pytest.importorskip("kenlm")
    else:
        monkeypatch.setitem(sys.modules, "kenlm", None)
    lmppl.train("ngram:3", tiny.SENTENCES[:3], tmp_path / "3.arpa")
    arpa, actual = lmppl.compare([tmp_path / "3.arpa", binary], TEXTS * 2, per="token", **settings)
    assert [row["token"] for row in actual.rows] == [row["token"] for row in arpa.rows]
    assert [row["log_likelihood"] for row in actual.rows] == pytest.approx(
        [row["log_likelihood"] for row in arpa.rows], abs=1e-5
    )
    assert (actual.unknown_tokens, actual.comparison["unit"]) == (arpa.unknown_tokens, "cross_entropy")


@pytest.mark.parametrize("binary", [PROBING, REST], ids=lambda path: path.name)
def test_probing_binary_matches_kenlm(binary):
    assert_matches_kenlm(binary, tiny.SENTENCES[:6])


def test_pickled_scorer_maps_the_file_again():
    scorer = lmppl.load(PROBING)
    expected = lmppl.evaluate(scorer, TEXTS).log_likelihood
    data = pickle.dumps(scorer)
    assert b"ProbingTable" not in data
    assert lmppl.evaluate(pickle.loads(data), TEXTS).log_likelihood == expected


def test_trie_binary_without_kenlm_names_the_remedies(monkeypatch):
    monkeypatch.setitem(sys.modules, "kenlm", None)
    with pytest.raises(lmppl.InputError, match=r"rebuild\.py kenlm.*build_binary probing"):
        lmppl.load(TRIE)


@pytest.mark.parametrize("binary", [PROBING, TRIE], ids=lambda path: path.name)
def test_truncated_binary_is_rejected_with_its_name(saved, binary):
    data = binary.read_bytes()
    for size in [*range(8, len(data), 97), len(data) - 1]:
        with pytest.raises(lmppl.InputError, match=rf"cut{size}\.bin is a"):
            lmppl.evaluate(saved(f"cut{size}.bin", data[:size]), ["Rain"])


@pytest.mark.parametrize(
    ("offset", "replacement", "message"),
    [
        (34, b"incomplete\n", "did not finish"),
        (49, b"4", "another format version"),
        (60, struct.pack(">f", 1), "byte order"),
        (88, b"\1", "header is invalid"),
        (92, struct.pack("<f", float("nan")), "header is invalid"),
        (96, b"\x09", "header is invalid"),
        (100, b"\0", "build_binary -v"),
        (116, struct.pack("<Q", 2**63), "declares at least"),
        (116, b"\1", "0 of its"),
        (PROBING.read_bytes().index(b"<unk>") - 1000, b"\1" * 1000, "no empty bucket"),
    ],
)
def test_invalid_binary_is_rejected_with_the_cause(saved, offset, replacement, message):
    data = PROBING.read_bytes()
    with pytest.raises(lmppl.InputError, match=message):
        lmppl.evaluate(
            saved("m.bin", data[:offset] + replacement + data[offset + len(replacement) :]), ["Rain"]
        )


@pytest.mark.peer
@needs_build_binary
@pytest.mark.parametrize(("order", "options"), [(2, []), (5, []), (6, ["-p", "1.03"]), (4, ["-p", "3.7"])])
def test_new_binary_matches_kenlm(tmp_path, order, options):
    lmppl.train(f"ngram:{order}", TRAIN, arpa := tmp_path / "m.arpa")
    subprocess.run(["build_binary", *options, arpa, tmp_path / "m.bin"], check=True, capture_output=True)
    assert_matches_kenlm(
        tmp_path / "m.bin", (TEST.read_text("utf-8") + TRAIN.read_text("utf-8")).splitlines()
    )


# KenLM refuses kaldi/unused_backoffs.arpa, which lacks a context. test_arpa.py checks that file.
TOOLKIT_FILES = """
irstlm/lm_phone_bg.arpa.gz kaldi/make_kn_lm_test.arpa kaldi/missing_backoffs.arpa
kenlm/test.arpa kenlm/test_nounk.arpa sphinx/100.lm.gz sphinx/turtle.lm sphinx/turtle.ug.lm srilm/104.lm.gz
srilm/big_test.arpa srilm/tiny_test_trigram.arpa
""".split()  # noqa: SIM905


@pytest.mark.peer
@pytest.mark.parametrize("name", TOOLKIT_FILES)
def test_toolkit_file_matches_kenlm(corpora, tmp_path, name):
    sections = read_sections(path := corpora / "arpa" / name)
    strict_path, lines = write_strict_arpa(tmp_path / "strict.arpa", sections), sample_lines(sections)
    if name.startswith("irstlm"):  # its `<unk>` line was removed without a change to the header
        with pytest.raises(lmppl.InputError, match="set `ngram 1=42`"):
            lmppl.evaluate(path, lines)
        path = tmp_path / "fixed.arpa"
        path.write_bytes(
            gzip.decompress((corpora / "arpa" / name).read_bytes()).replace(b" 43\n", b" 42\n", 1)
        )
    if "missing" not in name:  # KenLM needs more than its default buckets for the missing n-grams
        assert_matches_kenlm(path, lines, strict_path)
    elif not shutil.which("build_binary"):
        pytest.skip("build_binary is not on the PATH")
    if shutil.which("build_binary"):
        binary = tmp_path / "m.bin"
        subprocess.run(
            ["build_binary", "-i", "-p", "10", strict_path, binary], check=True, capture_output=True
        )
        assert_matches_kenlm(path, lines, binary)
        assert_matches_kenlm(binary, lines)
