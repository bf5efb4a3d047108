"""`lda:K`: fitting, sweeping, saving and loading."""

import io
import json
import math
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import lmppl
from lmppl import InputError
from lmppl.config.settings import Settings
from lmppl.models.registry import create_scorer
from lmppl.reporting.topic_sweep import describe_best_topic_count

TRAIN = ["The cat sat on the mat.", "The dog sat.", "Tax the rich, tax the cat"]


@pytest.fixture(scope="module")
def sampled_counts():
    """Return training and test counts, sampled from a model with four topics."""
    random = np.random.default_rng(0)
    topics, mixtures = random.dirichlet(np.full(300, 0.1), 4), random.dirichlet(np.full(4, 0.2), 220)
    counts = random.multinomial(80, mixtures @ topics)
    return counts[:120], counts[120:]


@pytest.fixture(scope="module")
def sweep(sampled_counts):
    return lmppl.compare(["lda:1,2,4,30"], sampled_counts[1], train=sampled_counts[0])


@pytest.fixture
def model_path(tmp_path):
    lmppl.train("lda:2", TRAIN, tmp_path / "topics.lmppl", stop_words="english")
    return tmp_path / "topics.lmppl"


def count_scored_words(data, model="lda:unigram", **settings):
    rows = lmppl.evaluate(model, data, estimator="fold-in", per="word", **settings).rows
    return {row["text"]: row["count"] for row in rows}


def test_completion_is_lowest_at_the_true_number_of_topics(sweep):
    assert [r.model[4:] for r in sweep] == ["1", "2", "4", "30", "unigram", "uniform"]
    assert min(sweep, key=lambda r: r.perplexity).model == "lda:4"
    assert len({(r.tokens, r.unknown_tokens, r.resolved["tokenizer"]) for r in sweep}) == 1
    assert describe_best_topic_count(sweep) == "Best number of topics: 4."


def test_best_topic_count_includes_caveats(sweep, sampled_counts):
    assert describe_best_topic_count(sweep[:3]).endswith("4, at the boundary of the sweep, so try more.")
    assert describe_best_topic_count(sweep[2:]).endswith("4, at the boundary of the sweep, so try fewer.")
    assert describe_best_topic_count(sweep[3:]) is None
    options = {"train": sampled_counts[0], "passes": 2}
    assert (
        describe_best_topic_count(
            lmppl.compare(["lda:1,2"], sampled_counts[1], estimator="fold-in", **options)
        )
        is None
    )
    seeded = [
        r for seed in (0, 1) for r in lmppl.compare(["lda:1,2"], sampled_counts[1], seed=seed, **options)
    ]
    assert re.findall(r"with (seed=\d): (\d)", describe_best_topic_count(seeded)) == [
        ("seed=0", "2"),
        ("seed=1", "2"),
    ]
    equivalent_models = [lmppl.TopicMatrix(np.ones((topics, 300)), prior=1) for topics in (1, 2)]
    assert describe_best_topic_count(lmppl.compare(equivalent_models, sampled_counts[1])).endswith(
        "is not significant."
    )


def test_completion_decreases_from_5_to_20_topics_on_ap(corpora, tmp_path, cli):
    lines = (corpora / "topics/ap/ap.dat").read_text().splitlines(keepends=True)[:900]
    (tmp_path / "test.ldac").write_text("".join(lines[::10]))
    (tmp_path / "train.ldac").write_text("".join(line for n, line in enumerate(lines) if n % 10))
    options = ["--train", tmp_path / "train.ldac", "--passes", 3, "--json"]
    five, twenty, unigram, uniform = cli("score", tmp_path / "test.ldac", "-m", "lda:5,20", *options).results
    assert twenty["perplexity"] < five["perplexity"] < unigram["perplexity"] < uniform["perplexity"]


@pytest.mark.parametrize("model", ["lda:1", "lda:unigram"])
def test_one_topic_is_the_add_one_unigram_model(model):
    result = lmppl.evaluate(model, ["the cat flew", "rich"], train=TRAIN, estimator="fold-in")
    assert result.log_likelihood == pytest.approx(math.log((5 + 1) * (2 + 1) * (1 + 1) / (15 + 8) ** 3))
    assert (result.tokens, result.unknown_tokens) == (3, 1)


@pytest.mark.parametrize("estimator", ["completion", "bound"])
def test_baselines_support_every_estimator(estimator):
    one, _, unigram, uniform = lmppl.compare(["lda:1,2"], TRAIN, train=TRAIN, estimator=estimator)
    assert one.perplexity == pytest.approx(unigram.perplexity) and uniform.perplexity == pytest.approx(8)


def test_the_fit_finds_every_topic_with_any_seed():
    """With scikit-learn's initialization, some seeds merge two of these topics, and score several percent worse."""
    random = np.random.default_rng(1)
    topics, mixtures = random.dirichlet(np.full(200, 0.05), 8), random.dirichlet(np.full(8, 0.1), 400)
    train, test = np.split(random.multinomial(100, mixtures @ topics), [300])
    test *= train.any(0)
    truth = lmppl.evaluate(lmppl.TopicMatrix(topics, prior=0.1), test, estimator="fold-in")
    for seed in range(4):
        fitted = lmppl.evaluate("lda:8", test, train=train, passes=8, seed=seed, estimator="fold-in")
        assert fitted.perplexity == pytest.approx(truth.perplexity, rel=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("train", [["a b"] * 9, ["a", "", "b"], ["a a", "a"] * 4, ["a b c d e f g"]])
def test_more_topics_than_documents_or_words(train):
    first, second = (lmppl.evaluate("lda:5", ["a a a"], train=train).perplexity for _ in range(2))
    assert 1 - 1e-9 < first == second < 7.5


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"<unk>": 1, "cat": 1, "dog": 1, "tax": 1, "the": 2}),
        ({"keep_case": True}, {"<unk>": 2, "The": 1, "dog": 1, "tax": 1, "the": 1}),
        ({"stop_words": "english"}, {"<unk>": 1, "cat": 1, "dog": 1, "tax": 1}),
        ({"min_count": 2}, {"<unk>": 2, "cat": 1, "tax": 1, "the": 2}),
        ({"max_share": 0.5}, {"<unk>": 4, "dog": 1, "tax": 1}),
        ({"vocab_size": 2}, {"<unk>": 3, "cat": 1, "the": 2}),
        ({"vocabulary": ["tax", "emu", "dog"]}, {"<unk>": 4, "dog": 1, "tax": 1}),
    ],
)
def test_settings_determine_the_vocabulary(settings, expected):
    assert count_scored_words(["The dog, the CAT: tax emu"], train=TRAIN, **settings) == expected


def test_words_keep_their_vowel_signs_and_token_lists_stay_as_written():
    assert count_scored_words(["हिन्दी, new_york—café"], train=["café हिन्दी new_york।"]).keys() == {
        "हिन्दी",
        "new_york",
        "café",
    }
    assert count_scored_words([["New York", "u.s."]], train=[["u.s.", "New York"]]) == {
        "New York": 1,
        "u.s.": 1,
    }


def test_vocabulary_file_maps_between_counts_and_text(tmp_path):
    (tmp_path / "words.txt").write_bytes(b"\xef\xbb\xbfthe\r\ncat\r\ntax\r\n\r\n")
    (tmp_path / "stop.txt").write_text("The\n")
    settings = {"vocabulary": tmp_path / "words.txt", "stop_words": str(tmp_path / "stop.txt")}
    counts, text = [[(0, 2), (1, 1), (2, 3)]], ["the tax the tax cat tax"]
    assert count_scored_words(counts, train=text, **settings) == {"cat": 1, "tax": 3}
    assert count_scored_words(text, train=counts, **settings) == {"cat": 1, "tax": 3}
    with pytest.raises(InputError, match="fitted on words"):
        lmppl.evaluate("lda:2", counts, train=text)


def test_an_id_that_the_training_data_lacks_is_unknown():
    assert count_scored_words([[(0, 1), (5, 2), (7, 4), (10**9, 8)]], train=[[(5, 1), (9, 1)]]) == {
        "<unk>": 13,
        "5": 2,
    }


def test_a_single_training_document_or_a_stream_of_them():
    assert lmppl.evaluate("lda:3", ["cat"], train=["cat"]).perplexity == pytest.approx(1)
    streamed, listed = (lmppl.compare(["lda:2,3"], TRAIN, train=train) for train in (iter(TRAIN), TRAIN))
    assert [(r.perplexity, r.signature) for r in streamed] == [(r.perplexity, r.signature) for r in listed]


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("lda:5", {}, "Name them with --train"),
        *((name, {"train": TRAIN}, "from 1 to 10,000") for name in ("lda", "lda:0", "lda:x", "lda:10001")),
        ("lda:2", {"train": ["", "..."]}, "no words to fit"),
        ("lda:2", {"train": ["the"], "stop_words": "english"}, "no words to fit"),
        ("lda:2", {"train": TRAIN[:1], "max_share": 0.5}, "raise --max-share"),
        ("lda:2", {"train": TRAIN, "stop_words": "french"}, "french"),
        ("lda:2", {"train": ["cat", [(0, 1)]]}, "only ids or only words"),
        ("lda:2", {"train": TRAIN, "smoothing": "mle"}, "does not apply"),
    ],
)
def test_invalid_training_input_is_rejected(model, settings, message):
    with pytest.raises(InputError, match=message):
        lmppl.evaluate(model, TRAIN, **settings)


@pytest.mark.parametrize("estimator", ["completion", "fold-in", "bound"])
def test_saved_model_matches_fitted_model(model_path, estimator):
    fitted = lmppl.evaluate("lda:2", TRAIN, train=TRAIN, stop_words="english", estimator=estimator)
    loaded = lmppl.evaluate(model_path, TRAIN, estimator=estimator)
    assert (loaded.perplexity, loaded.tokens) == (fitted.perplexity, fitted.tokens)
    assert loaded.resolved["tokenizer"] == fitted.resolved["tokenizer"]


def test_the_commands_train_on_ldac_and_score_lines(cli, tmp_path):
    (tmp_path / "a.ldac").write_text("2 0:3 2:1\n1 1:1\n")
    (tmp_path / "words").write_text("cat\ndog\ntax\nemu\n")
    (tmp_path / "a.txt").write_text("Cat\n\nemu tax\n")
    model = tmp_path / "model.lmppl"
    assert not cli(
        "train", "lda:1", tmp_path / "a.ldac", "--vocabulary", tmp_path / "words", "-o", model
    ).status
    rows = cli("score", tmp_path / "a.txt", "-m", model, "--per", "document", "--json").rows
    assert [row["perplexity"] for row in rows] == pytest.approx([8 / 4, 8 / 2])


def test_a_saved_model_needs_neither_torch_nor_scikit_learn(model_path):
    code = f"import lmppl, sys; lmppl.evaluate({str(model_path)!r}, ['cat sat']); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "lmppl.models.topic" in modules and not {"torch", "sklearn"} & modules


def rewrite_archive(path, header=(), **arrays):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["lmppl.json"] = json.dumps(json.loads(members["lmppl.json"]) | dict(header))
    for name, array in arrays.items():
        np.save(stream := io.BytesIO(), array, allow_pickle=True)
        members[f"{name}.npy"] = stream.getvalue()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    "change",
    [
        {"weights": np.array([{"pickled": 1}], object)},
        {"weights": np.ones((2, 99))},
        {"weights": np.zeros((2, 6))},
        {"prior": np.ones(3)},
        {"kept": np.ones(2, bool)},
        {"ids": np.zeros(8)},
        *({"header": {name: 1.5}} for name in ("words", "width", "stop_words", "inference")),
        {"header": {"words": None}},
        {"header": {"inference": {"iterations": 1, "tolerance": 1, "floor": math.nan}}},
    ],
)
def test_corrupt_file_is_rejected(model_path, change):
    with pytest.raises(InputError, match="is corrupt, or not a model"):
        lmppl.evaluate(rewrite_archive(model_path, **change), TRAIN)


def test_the_identity_follows_the_training_data_without_fitting(tmp_path):
    def get_training_hash(text, stop):
        (tmp_path / "train.txt").write_text(text)
        (tmp_path / "stop.txt").write_text(stop)
        settings = Settings(train=tmp_path / "train.txt", stop_words=str(tmp_path / "stop.txt"))
        return create_scorer("lda:2", settings).identity()["train"]

    # A fit would fail, because every word is a stop word.
    assert get_training_hash("a", "a") == get_training_hash("a", "a")
    assert len({get_training_hash("a", "a"), get_training_hash("b", "a"), get_training_hash("a", "b")}) == 3
