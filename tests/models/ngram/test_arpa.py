"""ARPA files: those of other toolkits, those that lmppl writes, and invalid ones."""

import math
import shutil
import subprocess
from importlib.resources import files
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.models.ngram import arpa_reader

TRAIN, TEST = (files("lmppl") / "samples" / name for name in ("train.txt", "test.txt"))
MODEL = """\\data\\
ngram 1=5
ngram 2=2

\\1-grams:
-1\t<unk>
-99\t<s>\t-0.5
-0.7\t</s>
-0.4\ta\t-0.2
-0.6\tb

\\2-grams:
-0.1\t<s> a
-0.3\ta b

\\end\\
"""
SENTENCE, SCORES = "a b a z", [-0.1, -0.3, -0.4, -1.2, -0.7]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("arpa") / "model.arpa"


def score_log10(model, data, **settings):
    rows = lmppl.evaluate(model, data, per="token", base=10, **settings).rows
    return [row["surprisal"] and -row["surprisal"] for row in rows]


def score_log10_with_kenlm(path, lines):
    model = pytest.importorskip("kenlm").Model(str(path))
    return [score for line in lines for score, _, _ in model.full_scores(line)]


@pytest.mark.parametrize(
    "text",
    [
        MODEL,
        MODEL.rstrip(),
        "\ufeff" + MODEL.replace("\n", "\r\n"),
        MODEL.replace("\t", "   ").replace("\n", " \n\n  "),
        MODEL.replace("<unk>", "<UNK>"),
        MODEL.replace("ngram 1=5", "ngram  1=   5"),
        MODEL.replace("ngram 1=5\nngram 2=2", "ngram 1=1\nngram 2=0"),
        MODEL.replace("\\end", "\\3-grams:\n\n\\end") + "A closing remark.",
        MODEL.replace("-0.6\tb", "-6E-1\tb\t0\n-9\t\\end\\\n-inf\t7\t+1"),
        "The mark is \\data\\\nngram 1=nr\n\\1-grams:\np w\n\\end\\\n" + MODEL,
    ],
)
def test_equivalent_syntax_gives_the_same_scores(path, text):
    path.write_bytes(text.encode())
    assert score_log10(path, [SENTENCE]) == pytest.approx(SCORES)


def test_model_without_unk_excludes_unknown_words(path):
    path.write_text(MODEL.replace("-1\t<unk>\n", "").replace("1=5", "1=4"))
    result = lmppl.evaluate(path, [SENTENCE])
    assert (result.tokens, result.left_out_tokens, result.unknown_tokens) == (4, 1, 1)
    assert result.perplexity == pytest.approx(10 ** (1.5 / 4))
    assert "unknown-words=left-out" in result.signature


def test_a_model_in_another_encoding(path):
    path.write_bytes(MODEL.replace("\tb", "\té").replace(" b", " é").encode("cp1252"))
    assert score_log10(path, ["a é a z"], encoding="cp1252") == pytest.approx(SCORES)
    with pytest.raises(lmppl.InputError, match=r"line 10.*--encoding"):
        lmppl.evaluate(path, ["a"])


ngrams = st.lists(st.sampled_from(["<s>", "a", "b", "<unk>", "</s>"]), min_size=2, max_size=4).map(tuple)
weights = st.tuples(st.integers(-40, 0), st.integers(-20, 20)).map(lambda pair: (pair[0] / 8, pair[1] / 8))


@given(
    st.dictionaries(ngrams, weights, max_size=60), st.lists(st.sampled_from(["a", "b", "<unk>"]), max_size=12)
)
def test_any_model_backs_off_by_the_definition(path, table, words):
    """Contexts and shorter n-grams may be missing, in any order of lines."""
    table |= {(word,): (-1 - n / 4, -n / 8) for n, word in enumerate(["b", "</s>", "<s>", "<unk>", "a"])}
    lines = ["\\data\\"]
    for order in range(1, 5):
        lines += [f"\\{order}-grams:"]
        lines += [f"{p} {' '.join(ngram)} {b}" for ngram, (p, b) in table.items() if len(ngram) == order]
    path.write_text("\n".join([*lines, "\\end\\"]))

    def score_ngram(ngram):
        return (
            table[ngram][0] if ngram in table else table.get(ngram[:-1], (0, 0))[1] + score_ngram(ngram[1:])
        )

    tokens = ("<s>", *words, "</s>")
    expected = [score_ngram(tokens[max(0, end - 4) : end]) for end in range(2, len(tokens) + 1)]
    documents = [f"{' '.join(words)}\n" * 2]
    if max(expected) > 0:  # a positive back-off weight can yield a probability above 1
        with pytest.raises(lmppl.LmpplError, match="probability above 1"):
            score_log10(path, documents)
    else:
        assert score_log10(path, documents) == pytest.approx(expected * 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\end\\\n", "", r"truncated: it has no \\end\\ after line 15"),
        (" b\n\n\\end\\\n", "", "truncated"),
        ("\\data\\", "", "not an ARPA model"),
        ("ngram 2=2", "ngram two", "line 3: expected `ngram"),
        ("-0.4", "-0,4", "line 9: '-0,4' is not a valid logarithm"),
        ("-0.2", "nan", "line 9: 'nan' is not a valid logarithm"),
        ("-0.6", "0.6", "line 10: the log-probability is positive"),
        ("a b", "a", "line 14: expected a log-probability, 2 words"),
        ("a b", "a b b", "line 14: 'b' is not a valid logarithm"),
        ("a b", "a c", "line 14: 'c' is not among the 1-grams"),
        ("a b", "<s> a", "line 14: an earlier line"),
        ("\tb\n", "\tb\n-1 a\n", "line 11: an earlier line"),
        ("\\2-grams", "\\3-grams", r"line 12: expected \\2-grams"),
        ("\\end\\\n", MODEL, "line 16: a second model"),
        ("\\end", "".join(f"\\{n}-grams:\n" for n in range(3, 66)) + "\\end", "orders up to 64"),
        (MODEL, "\\data\\\n\\end\\\n", "lists no words"),
        ("-0.3\ta b\n", "", "has 1 2-grams, but its header declares 2.*`ngram 2=1`"),
        ("-1\t<unk>\n", "", "has 4 1-grams, but its header declares 5"),
        ("2=2", "2=999999999999999", "has 2 2-grams, but its header declares 999,999,999,999,999"),
        ("2=2", "2=2\nngram 3=1", "has 0 3-grams, but its header declares 1"),
        ("\\data", "iARPA\n\n\\data", "iARPA format.*compile-lm"),
        ("\\data", "qARPA 2 256 256\n\n\\data", "qARPA format.*compile-lm"),
    ],
)
def test_invalid_file_is_rejected_with_its_line_number(path, old, new, message):
    path.write_text(MODEL.replace(old, new))
    with pytest.raises(lmppl.InputError, match=message):
        lmppl.evaluate(path, [SENTENCE])


def test_a_file_of_many_blocks_keeps_its_scores_and_line_numbers(path):
    expected = score_log10(lmppl.train("ngram:3", TRAIN, path, overwrite=True), TEST)
    with mock.patch.object(arpa_reader, "BLOCK_BYTES", 999):
        assert score_log10(path, TEST) == pytest.approx(expected, abs=1e-6)
        lines = path.read_text("utf-8").split("\n")
        path.write_text("\n".join(line for line in lines if not line.startswith("ngram ")), "utf-8")
        assert score_log10(path, TEST) == pytest.approx(expected, abs=1e-6)  # the tables grow without counts
        path.write_text("\n".join([*lines[:4999], "x", *lines[4999:]]), "utf-8")
        with pytest.raises(lmppl.InputError, match="line 5000:"):
            lmppl.evaluate(path, TEST)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.bin", b"SRILM_BINARY\0\0", "SRILM binary. Convert"),
        ("model.blm", b"blmt 3 5 2\n\0\0", "IRSTLM binary. Convert"),
        ("model.safetensors", b"\x10\0\0\0", "pass its directory"),
        ("model.arpa.gz", MODEL.encode(), "corrupt"),
        ("corpus.txt", b"Plain text.\n", "--train"),
        ("missing.arpa", None, "No model file"),
    ],
)
def test_other_formats_are_rejected_with_a_hint(cli, tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    outcome = cli("score", "--text", "a", "-m", tmp_path / name)
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.parametrize("name", ["m.arpa", "m.LM", "m.arpa.gz", "m.arpa.bz2", "m.arpa.xz", "m.arpa.zst"])
@pytest.mark.parametrize(("model", "smoothing"), [("ngram:1", "kneser-ney"), ("ngram:3", "add-k")])
def test_write_and_read_round_trip(tmp_path, name, model, smoothing):
    fitted = lmppl.train(model, TEST, tmp_path / name, smoothing=smoothing)
    assert score_log10(tmp_path / name, TRAIN) == pytest.approx(score_log10(fitted, TRAIN), abs=1e-5)


@pytest.mark.parametrize("settings", [{"tokenizer": "char"}, {"smoothing": "mle"}])
def test_unsupported_model_writes_no_file(tmp_path, settings):
    with pytest.raises(lmppl.InputError, match=r"NAME\.lmppl"):
        lmppl.train("ngram:2", TEST, tmp_path / "model.arpa", **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("smoothing", ["kneser-ney", "add-k"])
def test_kenlm_reads_what_lmppl_writes(path, smoothing):
    lines = (TEST.read_text("utf-8") + TRAIN.read_text("utf-8")).splitlines()
    fitted = lmppl.train("ngram:5", TRAIN, path, overwrite=True, smoothing=smoothing)
    assert score_log10(fitted, lines) == pytest.approx(score_log10_with_kenlm(path, lines), abs=1e-5)


@pytest.mark.skipif(not shutil.which("lmplz"), reason="KenLM's lmplz is not on the PATH")
@pytest.mark.parametrize("order", [2, 5])
def test_lmplz_fits_the_same_model(path, order):
    options = ["-o", str(order), "-S", "50M", "--discount_fallback", "--text", TRAIN, "--arpa", path]
    subprocess.run(["lmplz", *options], check=True, capture_output=True)
    expected = pytest.approx(score_log10_with_kenlm(path, TEST.read_text("utf-8").splitlines()), abs=1e-5)
    assert score_log10(path, TEST) == expected
    assert score_log10(f"ngram:{order}", TEST, train=TRAIN) == expected


def test_scores_match_kenlm_on_its_test_file(corpora):
    lines = [
        "looking on a little the biarritz OOV more .",
        "looking on a little more loin",
        "also would consider higher looking OOV however OOV OOV",
        "baz foo to look a would consider higher looking consider",
    ]
    path = corpora / "arpa/kenlm/test.arpa"
    published = [-0.484652, -0.348837, -0.0155266, -0.00306122, -4.04005, -1.9889, -2.29666, -21.20632]
    assert score_log10(path, lines)[:10] == pytest.approx([*published, -0.51363, -0.0191651], rel=1e-5)
    assert score_log10(path, lines) == pytest.approx(score_log10_with_kenlm(path, lines), abs=1e-5)
    # The file gives "bar" a back-off weight of 1,000, and KenLM returns the impossible value.
    assert max(score_log10_with_kenlm(path, ["bar bar"])) > 0
    with pytest.raises(lmppl.LmpplError, match="probability above 1"):
        score_log10(path, ["bar bar"])


@pytest.mark.parametrize(
    ("text", "tokens", "unknown", "log10"),
    [("test_perplex.txt", 2309 + 98, 890, -2675.40736), ("test_perplex_tiny.txt", 26 + 1, 9, -38.93124)],
)
def test_srilm_totals(corpora, text, tokens, unknown, log10):
    result = lmppl.evaluate(corpora / "arpa/srilm/big_test.arpa", corpora / "arpa/srilm" / text)
    assert (result.tokens, result.left_out_tokens) == (tokens - unknown, unknown)
    assert result.log_likelihood / math.log(10) == pytest.approx(log10, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("sphinx/100.lm.gz", "OOV OOV", -75346 * math.log10(1.0001)),
        ("sphinx/100.lm.gz", "OOV sphinxtrain", -64208 * math.log10(1.0001)),
        ("sphinx/100.lm.gz", "OOV david huggins", -831 * math.log10(1.0001)),
        ("sphinx/100.lm.gz", "david huggins daines", -9452 * math.log10(1.0001)),
        ("sphinx/turtle.ug.lm", "GO BACKWARD", -53008 * math.log10(1.0001)),
        ("sphinx/turtle.lm", "OOV BACKWARDS", -2.9042),
        ("srilm/104.lm.gz", "go ten", -0.4881166 - 1.113943),
        ("srilm/tiny_test_trigram.arpa", "This is a", -0.4377072),
        ("kenlm/test_nounk.arpa", "OOV biarritz", -1.687872),
        ("kaldi/missing_backoffs.arpa", "a b", -0.34958),
        ("kaldi/unused_backoffs.arpa", "b b b", -0.03333),
    ],
)
def test_the_last_word_in_each_toolkits_file(corpora, name, text, expected):
    assert score_log10(corpora / "arpa" / name, [text])[-2] == pytest.approx(expected, abs=1e-4)


def test_unsupported_model_is_rejected_before_fitting(tmp_path):
    with mock.patch("lmppl.models.ngram.fitted.estimate_levels", side_effect=AssertionError):
        for settings in ({"smoothing": "mle"}, {"tokenizer": "byte"}):
            with pytest.raises(lmppl.InputError, match="An ARPA file can't hold"):
                lmppl.train("ngram:2", ["the cat sat"], tmp_path / "m.arpa", **settings)
