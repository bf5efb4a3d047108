"""The estimators, against reference formulas, gensim and scikit-learn."""

import copy
import math
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from scipy.special import digamma, softmax

import lmppl
from lmppl import InputError, TopicMatrix
from lmppl.models.topic.counts import WordCounts

WORDS = [f"w{number:03}" for number in range(150)]
RANDOM = np.random.default_rng(0)
TOPICS = RANDOM.dirichlet(np.full(len(WORDS), 0.1), 4) + 1e-5
TOPICS /= TOPICS.sum(1, keepdims=True)
MIXTURES = RANDOM.dirichlet(np.full(4, 0.3), 120)
COUNTS = np.array([RANDOM.multinomial(RANDOM.integers(2, 200), mixture @ TOPICS) for mixture in MIXTURES])
TRAIN, TEST = COUNTS[:80], COUNTS[80:]
MODEL = TopicMatrix(TOPICS, WORDS, prior=0.3)


def to_pairs(counts):
    return [[(int(word), int(row[word])) for word in row.nonzero()[0]] for row in counts]


def to_tokens(counts):
    return [np.random.default_rng(1).permutation(np.repeat(WORDS, row)).tolist() for row in counts]


def to_texts(counts):
    return [", ".join(document).upper() for document in to_tokens(counts)]


def score_documents(model, data, **settings):
    return [row["log_likelihood"] for row in lmppl.evaluate(model, data, per="document", **settings).rows]


def infer_reference_mixture(row, prior=0.3):
    """Run the mean-field updates of Blei, Ng and Jordan, with explicit per-word responsibilities."""
    posterior = np.ones(len(TOPICS))
    for _ in range(100):
        responsibilities = softmax(np.log(TOPICS) + digamma(posterior)[:, None], axis=0)
        previous, posterior = posterior, prior + responsibilities @ row
        if np.abs(posterior - previous).mean() < 1e-3:
            break
    return posterior / posterior.sum()


def fit_gensim(train=TRAIN, **options):
    gensim = pytest.importorskip("gensim")
    options = {"num_topics": 4, "id2word": dict(enumerate(WORDS)), "passes": 3, "random_state": 0} | options
    return gensim.models.LdaModel(to_pairs(train), **options)


def fit_sklearn(train=TRAIN):
    from sklearn.decomposition import LatentDirichletAllocation

    return LatentDirichletAllocation(4, max_iter=4, random_state=0).fit(train)


def test_given_mixtures_follow_the_formula():
    result = lmppl.evaluate(
        TopicMatrix(7 * TOPICS, WORDS, mixtures=MIXTURES), to_texts(COUNTS), per="document"
    )
    expected = (COUNTS * np.log(MIXTURES @ TOPICS)).sum(1)
    assert [row["log_likelihood"] for row in result.rows] == pytest.approx(expected, rel=1e-12)
    assert result.perplexity == pytest.approx(math.exp(-expected.sum() / COUNTS.sum()), rel=1e-12)
    assert (result.measure, result.tokens, result.bits_per_byte) == ("fold-in", COUNTS.sum(), None)
    assert "estimator=fold-in" in result.signature


def test_given_mixtures_stay_with_their_documents_across_chunks():
    counts, mixtures = np.tile(COUNTS, (12, 1)), np.random.default_rng(2).dirichlet(np.ones(4), 1440)
    counts[5] = 0
    expected = (counts * np.log(mixtures @ TOPICS)).sum(1)
    assert score_documents(TopicMatrix(TOPICS, mixtures=mixtures), counts) == pytest.approx(
        expected, rel=1e-12
    )


def test_fold_in_infers_from_the_scored_words():
    expected = [row @ np.log(infer_reference_mixture(row) @ TOPICS) for row in TEST]
    assert score_documents(MODEL, TEST, estimator="fold-in") == pytest.approx(expected, rel=1e-9)


def test_completion_infers_from_one_half_and_scores_the_other():
    result = lmppl.evaluate(MODEL, TEST, per="word")
    scored, actual = np.zeros_like(TEST), np.zeros(TEST.shape)
    for row in result.rows:
        if row["log_likelihood"] is not None:
            index = row["document"], WORDS.index(row["text"])
            scored[index], actual[index] = row["count"], row["log_likelihood"]
    assert (scored <= TEST).all() and (scored.sum(1) == np.ceil(TEST.sum(1) / 2)).all()
    expected = scored * np.log([infer_reference_mixture(row) @ TOPICS for row in TEST - scored])
    assert actual == pytest.approx(expected, rel=1e-9)
    assert (result.measure, result.tokens + result.left_out_tokens) == ("completion", TEST.sum())


def test_observed_counts_are_hypergeometric():
    counts = WordCounts(np.zeros(3, int), np.arange(3), np.array([4, 1, 5]))
    histogram = np.bincount([counts.sample_observed_counts(seed)[0] for seed in range(3000)], minlength=5)
    assert stats.chisquare(histogram, 3000 * stats.hypergeom(10, 4, 5).pmf(range(5))).pvalue > 0.01


def test_seed_determines_the_split():
    assert (
        score_documents(MODEL, TEST, seed=1)
        == score_documents(MODEL, TEST, seed=1)
        != score_documents(MODEL, TEST)
    )


@pytest.mark.parametrize("estimator", ["completion", "fold-in"])
def test_score_is_independent_of_format_order_and_other_documents(estimator):
    expected = score_documents(MODEL, TEST, estimator=estimator)
    word_counts = [list(Counter(document).items()) for document in to_tokens(TEST)]
    split = [[*document[::-1], (0, 0)] for document in to_pairs(TEST)]
    for data in (
        to_texts(TEST),
        to_tokens(TEST),
        word_counts,
        split,
        sparse.coo_matrix(TEST),
        iter(to_pairs(TEST)),
    ):
        assert score_documents(MODEL, data, estimator=estimator) == expected
    assert score_documents(MODEL, TEST[3:4], estimator=estimator) == expected[3:4]
    assert score_documents(MODEL, np.tile(TEST[::-1], (30, 1)), estimator=estimator) == expected[::-1] * 30


@pytest.mark.parametrize(
    "options",
    [{}, {"num_topics": 40}, {"alpha": "asymmetric", "eta": "auto"}, {"alpha": 1e-3, "eta": 1e-3}],
    ids=["default", "many topics", "uneven priors", "tiny priors"],
)
def test_bound_matches_gensim(options):
    model = fit_gensim(**options)
    result = lmppl.evaluate(model, to_pairs(TEST), estimator="bound")
    assert -result.loss == pytest.approx(model.log_perplexity(to_pairs(TEST)), rel=3e-3)
    assert (result.measure, result.perplexity_interval) == ("bound", None)


@pytest.mark.parametrize("topics", [5, 50])
def test_bound_perplexity_on_ap_matches_gensim(corpora, topics):
    gensim = pytest.importorskip("gensim")
    documents = list(islice(gensim.corpora.BleiCorpus(str(corpora / "topics/ap/ap.dat")), 450))
    words = gensim.utils.FakeDict(10473)
    model = gensim.models.LdaModel(documents[225:], topics, words, passes=2, random_state=0)
    result = lmppl.evaluate(model, corpora / "topics/ap/ap.dat", format="ldac", limit=225, estimator="bound")
    assert result.perplexity == pytest.approx(math.exp(-model.log_perplexity(documents[:225])), rel=3e-3)


def test_scikit_learn_agrees_on_the_bound_and_on_fold_in():
    model = fit_sklearn()
    assert lmppl.evaluate(model, TEST, estimator="bound").perplexity == pytest.approx(model.perplexity(TEST))
    topics = model.components_ / model.components_.sum(1, keepdims=True)
    expected = (TEST * np.log(model.transform(TEST) @ topics)).sum(1)
    assert score_documents(model, to_texts(TEST), vocabulary=WORDS, estimator="fold-in") == pytest.approx(
        expected
    )


def test_a_pipeline_splits_text_with_its_own_vectorizer():
    from sklearn.decomposition import LatentDirichletAllocation
    from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
    from sklearn.pipeline import make_pipeline

    topics = LatentDirichletAllocation(3, max_iter=2, random_state=0)
    model = make_pipeline(CountVectorizer(ngram_range=(1, 2), min_df=3), topics).fit(to_texts(TRAIN))
    result = lmppl.evaluate(model, to_texts(TEST), estimator="bound")
    assert result.perplexity == pytest.approx(topics.perplexity(model[0].transform(to_texts(TEST))))
    with pytest.raises(InputError, match="needs counts"):
        lmppl.evaluate(make_pipeline(TfidfVectorizer(), topics), to_texts(TEST))


def test_in_memory_model_is_not_modified_and_is_read_again():
    gensim = pytest.importorskip("gensim")
    dictionary = gensim.corpora.Dictionary([WORDS])
    model = fit_gensim(id2word=dictionary)
    state = copy.deepcopy(model.random_state)
    dictionary.id2token.clear()
    scorer = lmppl.load(model)
    before = lmppl.evaluate(scorer, to_tokens(TEST))
    assert model.random_state.rand() == state.rand() and not dictionary.id2token
    model.update(to_pairs(TEST))
    after = lmppl.evaluate(scorer, to_tokens(TEST))
    assert after.perplexity == lmppl.evaluate(model, TEST).perplexity < before.perplexity
    assert after.signature != before.signature


def test_scorer_is_reusable_across_estimators():
    model = fit_sklearn()
    scorer = lmppl.load(model)
    for settings in ({"estimator": "bound"}, {"per": "word"}, {"estimator": "fold-in"}):
        reused, fresh = (lmppl.evaluate(m, TEST, **settings) for m in (scorer, model))
        assert (reused.perplexity, reused.signature, reused.rows) == (
            fresh.perplexity,
            fresh.signature,
            fresh.rows,
        )
    with pytest.raises(InputError, match="no value for a word"):
        lmppl.evaluate(scorer, TEST, estimator="bound", per="word")


def test_empty_short_and_unknown_documents():
    model = TopicMatrix([[0.9, 0.1], [0.2, 0.8]], ["cat", "tax"], prior=[1, 3])
    result = lmppl.evaluate(model, ["", "Cat!", None, "dog dog", [], ["tax", "dog"]], per="document")
    assert [row["perplexity"] for row in result.rows] == pytest.approx(
        [None, 1 / (0.9 / 4 + 0.2 * 3 / 4), None, None, None, 1 / (0.1 / 4 + 0.8 * 3 / 4)]
    )
    assert (result.tokens, result.documents, result.unknown_tokens, result.unknown_share) == (2, 6, 3, 0.6)


def test_a_word_that_no_topic_has_makes_the_perplexity_infinite():
    result = lmppl.evaluate(TopicMatrix([[1, 0], [1, 0]], prior=1), [[(0, 2), (1, 3)]], estimator="fold-in")
    assert (result.perplexity, result.zero_probability_tokens) == (math.inf, 3)


def test_max_tokens_counts_occurrences():
    assert lmppl.evaluate(MODEL, TEST, estimator="fold-in", max_tokens=500).tokens == 500


def test_memory_scales_with_nonzero_counts():
    """Dense, the counts would take 1.6 GB; as single words, 16 GB."""
    random = np.random.default_rng(0)
    counts = sparse.random_array((2000, 100_000), density=1e-4, format="csr", rng=random)
    counts.data[:] = 100_000
    model = TopicMatrix(random.random((3, 100_000)), prior=0.1)
    tracemalloc.start()
    result = lmppl.evaluate(model, counts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.tokens == counts.sum() / 2 and peak < 40e6


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (TopicMatrix(TOPICS.T, WORDS, prior=1), {}, "4 weights, but the vocabulary has 150 words"),
        (TopicMatrix([[1, 2], [3]], prior=1), {}, "rows of one length"),
        (TopicMatrix(np.log(TOPICS), prior=1), {}, "Row 0 of the topics .* logarithms"),
        (TopicMatrix(TOPICS * [[1], [0], [1], [1]], prior=1), {}, "Row 1 of the topics is all zeros"),
        (TopicMatrix(TOPICS, ["a"] * 150, prior=1), {}, "'a' twice"),
        (TopicMatrix(TOPICS, set(WORDS), prior=1), {}, "a word for each id"),
        (TopicMatrix(TOPICS), {}, "either a prior or"),
        (TopicMatrix(TOPICS, prior=[1, 2]), {}, "or 4 of them"),
        (TopicMatrix(TOPICS, prior=0), {}, "above zero"),
        (TopicMatrix(TOPICS[:, 1:], prior=1), {}, "150 columns, but the model has 149 words"),
        (TopicMatrix(TOPICS, mixtures=MIXTURES[:39]), {}, "39 mixtures, but more documents"),
        (TopicMatrix(TOPICS, mixtures=MIXTURES[:41]), {}, "41 mixtures, but 40 documents"),
        (TopicMatrix(TOPICS, mixtures=MIXTURES[:40, :3]), {}, "3 columns for 4 topics"),
        (TopicMatrix(TOPICS, mixtures=MIXTURES[:40]), {"estimator": "completion"}, "give a prior"),
        (TopicMatrix(TOPICS, prior=1), {"stop_words": "english"}, "Add --vocabulary"),
        (MODEL, {"estimator": "bound"}, "which a matrix lacks"),
        (MODEL, {"window": 8}, "--window does not apply"),
        (TOPICS, {}, "Can't score with a ndarray.*TopicMatrix"),
    ],
)
def test_invalid_model_is_rejected(model, settings, message):
    with pytest.raises(InputError, match=message):
        lmppl.evaluate(model, TEST, **settings)


def test_scikit_learn_needs_a_fit_and_for_text_a_vocabulary():
    model = fit_sklearn()
    with pytest.raises(InputError, match="not been fitted"):
        lmppl.evaluate(type(model)(), TEST)
    with pytest.raises(InputError, match=r"knows only their ids.*--vocabulary"):
        lmppl.evaluate(model, to_texts(TEST))


NUMBERS = st.floats() | st.floats(0, 1) | st.integers(0, 3)


@given(st.lists(st.lists(NUMBERS, min_size=2, max_size=2), max_size=3), NUMBERS)
def test_a_matrix_is_scored_if_and_only_if_it_is_valid(topics, prior):
    model, texts = TopicMatrix(topics, ["a", "b"], prior=prior), ["a b a a", "b"]
    if not (topics and all(min(row) >= 0 and 0 < sum(row) < math.inf for row in topics)):
        with pytest.raises(InputError, match="topics"):
            lmppl.evaluate(model, texts)
    elif not 1e-100 <= prior <= 1e100:
        with pytest.raises(InputError, match="prior"):
            lmppl.evaluate(model, texts)
    else:
        assert lmppl.evaluate(model, texts).perplexity >= 1 - 1e-9
