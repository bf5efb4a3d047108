"""Fitted n-gram models and `uniform`, against a dictionary-based reference and published values."""

import gzip
import json
import math
import subprocess
import sys
from collections import Counter, defaultdict
from importlib.resources import files

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.models.ngram import counts, sorting, trie

TRAIN, TEST = (files("lmppl") / "samples" / name for name in ("train.txt", "test.txt"))
SMOOTHINGS = [{"smoothing": "kneser-ney"}, {"smoothing": "add-k", "add_k": 0.3}, {"smoothing": "mle"}]
sentences = st.lists(st.sampled_from(["a", "b", "c", "d", "<unk>"]), min_size=1, max_size=7)
corpus = st.lists(sentences.map(" ".join), min_size=1, max_size=25)


class ReferenceModel:
    """Chen and Goodman's formulas, one n-gram at a time. Each sentence begins with None."""

    def __init__(self, sentences, order, vocab_size, smoothing="kneser-ney", add_k=0):
        self.order, self.vocab_size, self.add_k = (
            order,
            vocab_size,
            None if smoothing == "kneser-ney" else add_k,
        )
        ngram_counts = Counter(
            tuple(tokens[end - n : end])
            for tokens in ([None, *sentence] for sentence in sentences)
            for end in range(2, len(tokens) + 1)
            for n in range(1, min(order, end) + 1)
        )
        continuation_counts = Counter(ngram[1:] for ngram in ngram_counts)
        self.successor_counts, frequencies = defaultdict(dict), defaultdict(Counter)
        for ngram, count in ngram_counts.items():
            count = count if len(ngram) == order or ngram[0] is None else continuation_counts[ngram]
            self.successor_counts[ngram[:-1]][ngram[-1]] = count
            frequencies[len(ngram)][count] += 1
        self.discounts = defaultdict(lambda: [0, 0.5, 1, 1.5])
        for length, n in frequencies.items():
            if n[1] and n[2] and n[3]:
                estimates = [k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] for k in (1, 2, 3)]
                if min(estimates) > 0:
                    self.discounts[length] = [0, *estimates]

    def compute_prob(self, history, token):
        successor_counts = self.successor_counts.get(history, {})
        count, total = successor_counts.get(token, 0), sum(successor_counts.values())
        if self.add_k is not None:
            return (
                (count + self.add_k) / (total + self.add_k * self.vocab_size)
                if total
                else 1 / self.vocab_size
            )
        lower = self.compute_prob(history[1:], token) if history else 1 / self.vocab_size
        discounts = self.discounts[len(history) + 1]
        backoff_mass = sum(discounts[min(c, 3)] for c in successor_counts.values())
        return (count - discounts[min(count, 3)] + backoff_mass * lower) / total if total else lower

    def compute_probs(self, sentence):
        tokens = [None, *sentence]
        return [
            self.compute_prob(tuple(tokens[max(0, index - self.order + 1) : index]), tokens[index])
            for index in range(1, len(tokens))
        ]


def score_probs(model, data, **settings):
    return [
        math.exp(row["log_likelihood"]) for row in lmppl.evaluate(model, data, per="token", **settings).rows
    ]


def assert_matches_reference(train, test, order, smoothing):
    known = {word for line in train for word in line.split()} | {"<unk>", "</s>"}
    model = ReferenceModel([[*line.split(), "</s>"] for line in train], order, len(known), **smoothing)
    lines = ([word if word in known else "<unk>" for word in line.split()] for line in test)
    expected = [p for words in lines for p in model.compute_probs([*words, "</s>"])]
    assert score_probs(f"ngram:{order}", ["\n".join(test)], train=train, **smoothing) == pytest.approx(
        expected, 1e-5
    )


@pytest.fixture(scope="module")
def subwords(tmp_path_factory):
    """Return a small byte-level BPE tokenizer, and the path of its file."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(TRAIN)], vocab_size=400, special_tokens=["<|endoftext|>"], show_progress=False)
    path = tmp_path_factory.mktemp("subwords") / "tokenizer.json"
    tokenizer.save(str(path))
    return tokenizer, str(path)


@given(corpus, corpus, st.integers(1, 6), st.sampled_from(SMOOTHINGS))
def test_words_match_the_reference(train, test, order, smoothing):
    assert_matches_reference(train, test, order, smoothing)


@pytest.mark.parametrize("smoothing", SMOOTHINGS)
def test_blocked_float32_model_matches_the_reference(smoothing, monkeypatch):
    monkeypatch.setattr(trie, "BLOCK_ROWS", 50)
    monkeypatch.setattr(trie, "MAX_FLOAT64_ROWS", 1500)
    assert_matches_reference(
        TRAIN.read_text("utf-8").splitlines(), TEST.read_text("utf-8").splitlines(), 4, smoothing
    )


@given(corpus, sentences, st.integers(1, 5), st.sampled_from(SMOOTHINGS), st.sampled_from([None, "none"]))
def test_every_context_has_a_distribution(train, history, order, smoothing, bos):
    scorer = lmppl.load(f"ngram:{order}", train=train, **smoothing)
    suffixes = [" <unk>", "\n", *(f" {word}" for word in scorer.tokenizer.entries)]
    documents = [" ".join(history) + suffix for suffix in suffixes]
    rows = lmppl.evaluate(scorer, documents, per="token", bos=bos).rows
    by_document = [[r["log_likelihood"] for r in rows if r["document"] == n] for n in range(len(suffixes))]
    assert sum(math.exp(scores[len(history)]) for scores in by_document) == pytest.approx(1)


@pytest.mark.parametrize("smoothing", SMOOTHINGS)
def test_subwords_match_the_reference_over_the_full_vocabulary(subwords, smoothing):
    tokenizer, path = subwords
    train, test = (
        [[*e.ids, 0] for e in tokenizer.encode_batch(f.read_text("utf-8").splitlines())]
        for f in (TRAIN, TEST)
    )
    model = ReferenceModel(train, 3, 400, **smoothing)
    actual = score_probs("ngram:3", TEST, train=TRAIN, tokenizer=path, lines=True, eos=True, **smoothing)
    assert actual == pytest.approx([p for ids in test for p in model.compute_probs(ids)])


@pytest.mark.parametrize("tokenizer", ["char", "byte"])
def test_characters_and_bytes_match_the_reference(tokenizer):
    train, test = ["abcab\ncab", "bca\n", "aab"], "cab\nbz"
    model = ReferenceModel(["abcab\ncab\n", "bca\n", "aab\n"], 3, 5 if tokenizer == "char" else 256)
    assert score_probs("ngram:3", [test], train=train, tokenizer=tokenizer) == pytest.approx(
        model.compute_probs(test)
    )


@pytest.mark.parametrize(("tokenizer", "order"), [("word", 4), ("char", 64)])
def test_chunk_boundaries_do_not_change_the_score(tokenizer, order):
    scorer = lmppl.load(f"ngram:{order}", train=TRAIN, tokenizer=tokenizer)
    text = TRAIN.read_text("utf-8")
    once, twice, many = (lmppl.evaluate(scorer, [text * n]).log_likelihood for n in (1, 2, 36))
    assert many == pytest.approx(once + 35 * (twice - once), rel=1e-12)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (TEST, {}),
        (TEST, {"lines": True, "eos": True}),
        (TEST, {"lines": True, "bos": "none"}),
        (TEST, {"protocol": "llama.cpp", "window": 64}),
        (TEST, {"protocol": "hf", "window": 64, "stride": 32}),
        (TEST, {"protocol": "lambada"}),
        ([{"ask": "The cat", "text": " sat on the mat."}], {"context_column": "ask"}),
    ],
)
def test_baselines_score_the_tokens_of_a_windowed_model(subwords, data, settings):
    class WindowedScorer(lmppl.Scorer):
        tokenizer = lmppl.load("uniform", tokenizer=subwords[1]).tokenizer
        # Supporting `device` marks a neural model, whose tokenizer the baselines use.
        supported_settings = lmppl.Scorer.supported_settings | {"device"}

        def log_probs(self, inputs, targets):
            return np.full(len(targets), -1.0)

    results = lmppl.compare(
        [WindowedScorer(), "ngram:3", "uniform"], data, train=TRAIN, per="token", **settings
    )
    scored = [
        [(row["document"], row["end"], row["token_id"]) for row in result.rows if row["log_likelihood"]]
        for result in results
    ]
    assert scored[0] == scored[1] == scored[2] != []
    assert results[1].comparison["verdict"] != "incomparable"


def test_uniform_is_the_size_of_the_vocabulary(subwords):
    def compute_perplexity(**settings):
        return lmppl.evaluate("uniform", ["a b z"], **settings).perplexity

    train = ["d c c b b a a a"]
    assert compute_perplexity(train=train) == compute_perplexity(train=[*train, "<unk>"]) == pytest.approx(6)
    assert compute_perplexity(train=train, tokenizer="char") == pytest.approx(7)
    assert compute_perplexity(train=train, min_count=2) == pytest.approx(5)
    assert compute_perplexity(train=train, vocab_size=2) == pytest.approx(4)
    assert compute_perplexity(tokenizer="byte") == pytest.approx(256)
    assert compute_perplexity(tokenizer=subwords[1]) == pytest.approx(400)


@pytest.mark.parametrize(("cap", "kept"), [({"vocab_size": 2}, "ab"), ({"min_count": 2}, "abc")])
def test_words_outside_vocabulary_limits_are_unknown(cap, kept):
    train, test = ["d c c b", "b a a a"], ["a b c d"]
    with_unk = [" ".join(word if word in kept else "<unk>" for word in line.split()) for line in train]
    assert score_probs("ngram:2", test, train=train, **cap) == pytest.approx(
        score_probs("ngram:2", test, train=with_unk)
    )


def test_unknown_words_are_counted_for_each_document():
    result = lmppl.evaluate("ngram:1", ["a z z", "a"], train=["a a a"], smoothing="add-k", per="document")
    assert [row["unknown_share"] for row in result.rows] == [0.5, 0]
    assert result.perplexity == pytest.approx(lmppl.perplexity_from_probs(np.array([4, 1, 1, 2, 4, 2]) / 7))
    assert result.known_perplexity == pytest.approx(lmppl.perplexity_from_probs(np.array([4, 2, 4, 2]) / 7))
    assert result.bits_per_byte is None


def test_a_zero_probability_is_counted_in_valid_json(cli, tmp_path):
    (train := tmp_path / "train.txt").write_text("a b\nb a\n")
    (result,) = cli(
        "score", "--text", "a a b", "-m", "ngram:2", "--smoothing", "mle", "--train", train, "--json"
    ).results
    assert result["zero_probability_tokens"] == 1
    assert lmppl.evaluate("ngram:2", ["a a b"], train=train, smoothing="mle").perplexity == math.inf


def test_standard_discounts_appear_in_notes_and_signature():
    small = lmppl.evaluate("ngram:2", ["a b"], train=["a b"])
    assert "standard-discounts=1,2" in small.signature and "0.5, 1 and 1.5" in small.notes[0]
    assert not lmppl.evaluate("ngram:2", TEST, train=TRAIN).notes


def test_several_orders_share_counts_without_changing_scores(monkeypatch):
    expected = [lmppl.evaluate(f"ngram:{order}", TEST, train=TRAIN).log_likelihood for order in (2, 4, 1, 3)]
    orders, count = [], counts.count_ngrams
    monkeypatch.setattr(counts, "count_ngrams", lambda *args: orders.append(args[-1]) or count(*args))
    results = lmppl.compare(["uniform", "ngram:2,4,1,3"], TEST, train=iter([TRAIN.read_text("utf-8")]))
    assert [result.log_likelihood for result in results[1:]] == expected
    assert orders == [4]


def test_the_key_and_the_signature_follow_the_training_text(tmp_path):
    def get_key_and_signature(text, **settings):
        (train := tmp_path / "train.txt").write_text(text)
        scorer = lmppl.load("ngram:2", train=train, **settings)
        signature = lmppl.evaluate(scorer, ["a b"], output=tmp_path / "out").signature
        return json.loads((tmp_path / "out/results.json").read_text())["results"][0]["key"], signature

    settings = [{}, {"tokenizer": "char"}, {"lines": True}, {"vocab_size": 1}, {"smoothing": "mle"}]
    different = [
        get_key_and_signature("b a\n"),
        *(get_key_and_signature("a b\n", **overrides) for overrides in settings),
    ]
    assert get_key_and_signature("b a\n") == different[0]
    assert all(len(set(column)) == len(different) for column in zip(*different, strict=True))


def test_limit_does_not_apply_to_training_text():
    unlimited = lmppl.evaluate("ngram:2", TEST, train=TRAIN, lines=True, per="document")
    first = lmppl.evaluate("ngram:2", TEST, train=TRAIN, lines=True, limit=1)
    assert first.log_likelihood == pytest.approx(unlimited.rows[0]["log_likelihood"])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("notepad.TXT", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.txt", lambda text: text.encode("utf-16")),
        ("unended.txt.gz", lambda text: gzip.compress(text.rstrip().encode())),
        ("marked.txt", lambda text: "".join(f"<s> {line} </s>\n" for line in text.splitlines()).encode()),
        ("records.json", lambda text: json.dumps([{"Text": t} for t in [None, *text.splitlines()]]).encode()),
    ],
)
def test_training_text_saved_in_other_ways_gives_the_same_model(tmp_path, name, save):
    (tmp_path / name).write_bytes(save(TRAIN.read_text("utf-8")))
    assert score_probs("ngram:3", TEST, train=tmp_path / name) == pytest.approx(
        score_probs("ngram:3", TEST, train=TRAIN)
    )


@pytest.mark.parametrize("tokenizer", ["word", "char", "byte", "subwords"])
def test_a_saved_model_keeps_its_tokenizer(cli, tmp_path, subwords, tokenizer):
    tokenizer, path = subwords[1] if tokenizer == "subwords" else tokenizer, tmp_path / "model.lmppl"
    assert cli("train", "ngram:3", TRAIN, "--tokenizer", tokenizer, "-o", path).status == 0
    saved, fitted = (
        lmppl.evaluate(path, TEST),
        lmppl.evaluate("ngram:3", TEST, train=TRAIN, tokenizer=tokenizer),
    )
    assert (saved.log_likelihood, saved.notes) == (fitted.log_likelihood, fitted.notes)
    assert saved.resolved["tokenizer"] == fitted.resolved["tokenizer"]
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(lmppl.InputError, match="is corrupt, or not a model"):
        lmppl.evaluate(path, TEST)


def test_text_without_spaces_is_not_split_silently():
    chinese = ["今天天气很好，我们去公园散步。"]
    with pytest.raises(lmppl.InputError, match="--tokenizer char"):
        lmppl.evaluate("ngram:2", chinese, train=chinese)
    assert "--tokenizer char" in lmppl.evaluate("uniform", chinese, train=chinese, tokenizer="word").notes[0]
    assert lmppl.evaluate("uniform", chinese, train=chinese, tokenizer="char").tokens == 15


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("ngram:3", {}, "Add --train"),
        ("uniform", {}, "Add --train .* --tokenizer"),
        ("uniform:5", {}, "Name uniform alone"),
        *((name, {"train": ["a"]}, "from 1 to 64") for name in ("ngram", "ngram:0", "ngram:65", "ngram:x")),
        ("ngram:2", {"train": [" \n", ""]}, "no text to train on"),
        ("ngram:2", {"train": ["a"], "min_count": 2}, "Lower --min-count"),
        ("ngram:2", {"train": ["a"], "window": 8}, "--window does not apply"),
        ("ngram:2", {"train": ["a"], "add_k": 2}, "Add --smoothing add-k"),
        ("ngram:2", {"train": ["a"], "tokenizer": "byte", "vocab_size": 9}, "--vocab-size does not apply"),
    ],
)
def test_usage_errors_state_the_remedy(model, settings, message):
    with pytest.raises(lmppl.InputError, match=message):
        lmppl.evaluate(model, ["a"], **settings)


def test_baselines_import_no_heavy_library(tmp_path, subwords):
    script = f"""
import sys, lmppl
lmppl.evaluate("uniform", ["a"], tokenizer={subwords[1]!r})
assert "numba" not in sys.modules
lmppl.train("ngram:2", ["a b"], {str(tmp_path / "model.arpa")!r})
lmppl.compare(["ngram:2", "uniform", {str(tmp_path / "model.arpa")!r}], ["a"], train=["a"], tokenizer={subwords[1]!r})
print(*{{"torch", "transformers", "pandas", "sklearn"}} & set(sys.modules))
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split() == []
    )


def test_penn_treebank(corpora):
    directory = corpora / "ptb"
    results = lmppl.compare(
        ["ngram:2,3,5", "uniform"], directory / "ptb.test.txt", train=directory / "ptb.train.txt"
    )
    assert [result.perplexity for result in results] == pytest.approx(
        [185.705, 148.281, 141.186, 1e4], abs=1e-3
    )
    assert {result.tokens for result in results} == {82_430}


def test_wikitext_with_its_blank_lines_and_unknown_words(corpora):
    directory = corpora / "wikitext-2-raw"
    result = lmppl.evaluate("ngram:3", directory / "wiki.test.raw", train=directory / "wiki.valid.raw")
    assert (result.perplexity, result.known_perplexity) == pytest.approx((690.952, 344.486), abs=1e-3)
    assert (result.tokens, result.unknown_tokens) == (245_569, 25_803)


@pytest.mark.parametrize("bits", [3, 52, 53, 62])
def test_argsort_handles_keys_of_any_bit_width(bits):
    keys = np.random.default_rng(0).integers(1 << bits, size=2000)
    assert keys[sorting._argsort_in_place(keys.copy())].tolist() == sorted(keys)
