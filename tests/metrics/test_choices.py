"""Test multiple-choice accuracy against choices that are scored one at a time."""

import csv
import json
from unittest import mock

import numpy as np
import pandas
import pytest
import reference
import tiny
import transformers

import lmppl
from lmppl.data import sharding
from lmppl.tokenization import segmentation
from lmppl.windowing import chunk_stream

SETTINGS = {"context_column": "question", "separator": " ", "choices": "endings", "label_column": "label"}


def create_records(count):
    rng, words = np.random.default_rng(0), tiny.TRAIN.split()
    records = []
    for index in range(count):
        endings = [" ".join(rng.choice(words, rng.integers(1, 5))) for _ in range(rng.integers(2, 6))]
        question, label = tiny.SENTENCES[index % len(tiny.SENTENCES)], int(rng.integers(len(endings)))
        records.append({"question": question, "endings": endings, "label": label, "topic": "ab"[index % 2]})
    return records


RECORDS = create_records(40)


def score_choices_separately(scorer, records, **settings):
    pairs = [{"q": r["question"], "text": f" {ending}"} for r in records for ending in r["endings"]]
    rows = iter(lmppl.evaluate(scorer, pairs, context_column="q", per="document", **settings).rows)
    return [[next(rows)["log_likelihood"] for _ in record["endings"]] for record in records]


def assert_matches_scores(result, records, expected_scores):
    labels = np.array([record["label"] for record in records])
    predictions = [int(np.argmax(scores)) for scores in expected_scores]
    normalized = [
        int(np.argmax(np.divide(scores, [len(ending) for ending in record["endings"]])))
        for scores, record in zip(expected_scores, records, strict=True)
    ]
    assert [row["choice_log_likelihoods"] for row in result.rows] == [
        pytest.approx(scores, rel=1e-4) for scores in expected_scores
    ]
    assert [
        (row["document"], row["label"], row["prediction"], row["prediction_norm"]) for row in result.rows
    ] == list(zip(range(len(records)), labels, predictions, normalized, strict=True))
    assert result.choice_accuracy == pytest.approx(np.mean(labels == predictions))
    assert result.choice_accuracy_norm == pytest.approx(np.mean(labels == normalized))
    correct_scores = [scores[label] for scores, label in zip(expected_scores, labels, strict=True)]
    assert (result.log_likelihood, result.documents) == (
        pytest.approx(sum(correct_scores), rel=1e-4),
        len(records),
    )


def test_a_causal_model_matches_its_own_forward_pass():
    model, tokenizer, expected = tiny.create_model(), tiny.create_tokenizer(), []
    for record in RECORDS:
        context_length = len(tokenizer.encode(record["question"]))
        sequences = (tokenizer.encode(f"{record['question']} {ending}") for ending in record["endings"])
        expected.append([sum(reference.log_probs(model, ids, 0)[context_length:]) for ids in sequences])
    result = lmppl.evaluate(model, RECORDS, tokenizer=tokenizer, per="document", **SETTINGS)
    assert_matches_scores(result, RECORDS, expected)


def load_scorer(kind):
    if kind in ("word", "byte"):
        return lmppl.load("ngram:3", train=tiny.SENTENCES, tokenizer=kind)
    if kind == "masked":
        model = tiny.create_model("bert", auto=transformers.AutoModelForMaskedLM, pad_token_id=2)
        return lmppl.load(model, tokenizer=tiny.create_tokenizer("<s> $A <|endoftext|>", mask_token="<mask>"))
    config = transformers.T5Config(
        vocab_size=tiny.VOCABULARY,
        d_model=16,
        d_kv=4,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    transformers.set_seed(0)
    model = transformers.T5ForConditionalGeneration(config)
    return lmppl.load(model, tokenizer=tiny.create_tokenizer("$A <|endoftext|>"))


@pytest.mark.parametrize("kind", ["word", "byte", "masked", "seq2seq"])
def test_each_model_type_matches_its_separate_scores(kind):
    scorer, records = load_scorer(kind), RECORDS[:12]
    # A word model has ties, which this protocol breaks as `argmax` does.
    protocol = {"protocol": "lm-eval"} if kind == "word" else {}
    result = lmppl.evaluate(scorer, records, per="document", **SETTINGS, **protocol)
    assert_matches_scores(result, records, score_choices_separately(scorer, records))


def test_a_mixture_is_fitted_on_the_correct_choices():
    models, settings = ["ngram:1", "ngram:3"], {"train": tiny.SENTENCES, "tokenizer": "byte"}
    held_out = create_records(60)[40:]
    correct = [{"question": r["question"], "text": " " + r["endings"][r["label"]]} for r in held_out]
    *members, mixture = lmppl.compare(models, RECORDS, mix=held_out, per="token", **settings, **SETTINGS)
    expected = lmppl.compare(models, correct[:1], mix=correct, context_column="question", **settings)[-1]
    weights = [member["weight"] for member in mixture.mix_weights]
    assert weights == pytest.approx([member["weight"] for member in expected.mix_weights])
    probabilities = np.exp([[row["log_likelihood"] for row in member.rows] for member in members])
    assert [row["log_likelihood"] for row in mixture.rows] == pytest.approx(np.log(weights @ probabilities))
    assert mixture.choice_comparison["with"] == "ngram:1"


@pytest.mark.parametrize("per", ["document", "word", "token"])
def test_chunks_and_shards_change_no_result(per, tmp_path):
    records = [
        *RECORDS[:20],
        RECORDS[0] | {"question": "", "endings": ["Rain", tiny.TRAIN], "label": 1},
        *RECORDS[20:],
    ]
    settings = SETTINGS | {
        "per": per,
        "group_by": "topic",
        "keep": "topic",
        "tokenizer": "word",
        "train": tiny.SENTENCES,
    }
    expected = lmppl.evaluate("ngram:2", records, **settings)
    with (
        mock.patch.multiple(chunk_stream, FIRST_CHUNK_BYTES=100, MAX_CHUNK_BYTES=100),
        mock.patch.object(segmentation, "SEGMENT_CHARS", 1024),
        mock.patch.object(sharding, "MIN_SHARD_RECORDS", 8),
    ):
        actual = lmppl.evaluate("ngram:2", records, output=tmp_path, **settings)
    assert len(list(tmp_path.glob("shards/*/*.zst"))) == 5
    for result in (actual, lmppl.evaluate("ngram:2", records, output=tmp_path, **settings)):
        for name in ("rows", "groups"):
            assert getattr(result, name) == [
                {key: pytest.approx(value) for key, value in row.items()} for row in getattr(expected, name)
            ]
        assert result.choice_accuracy_interval == pytest.approx(expected.choice_accuracy_interval)
        assert result.resolved["data"] == expected.resolved["data"]


def test_word_rows_cover_every_choice():
    pairs = [{"good": "She runs.", "bad": "She run."}, {"good": "Yes", "bad": "No"}]
    rows = lmppl.evaluate(tiny.Spy(), pairs, choices=["good", "bad"], per="word").rows
    assert [(row["document"], row["choice"], row["text"]) for row in rows] == [
        (0, 0, "She"), (0, 0, "runs."), (0, 1, "She"), (0, 1, "run."), (1, 0, "Yes"), (1, 1, "No"),
    ]  # fmt: skip


def test_conversations_are_choices():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    scorer = tiny.Spy(tiny.create_tokenizer(chat_template=template))
    answers = {"chosen": "The river.", "rejected": "No idea at all."}
    record = {name: [{"role": "assistant", "content": text}] for name, text in answers.items()} | {
        "prompt": "What?"
    }
    (row,) = lmppl.evaluate(
        scorer, [record], choices=list(answers), context_column="prompt", per="document"
    ).rows
    expected = [lmppl.evaluate(scorer, [record], column=name, context_column="prompt") for name in answers]
    assert row["choice_log_likelihoods"] == pytest.approx([result.log_likelihood for result in expected])


def evaluate_uniform(records, **settings):
    settings = {"choices": "endings", "label_column": "label", "per": "document"} | settings
    return lmppl.evaluate("uniform", records, tokenizer="byte", **settings)


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"endings": ["a", "bb", "ccc"], "label": 1}, {}),
        ({"endings": ["a", "bb", "ccc"], "label": "1"}, {}),
        ({"endings": ["a", "bb", "ccc"], "label": 1.0}, {}),
        ({"endings": np.array(["a", "bb", "ccc"]), "label": np.int64(1)}, {}),
        ({"endings": [1, 22, 333], "label": "B"}, {}),
        ({"endings": '["a", "bb", "ccc"]', "label": 1}, {}),
        ({"endings": {"text": ["a", "bb", "ccc"], "label": ["1", "2", "3"]}, "label": "2"}, {}),
        (
            {"endings": {"text": ["a", "bb", "ccc"], "label": ["1", "2", "3"]}, "label": "2"},
            {"choices": "endings.text"},
        ),
        ({"endings": [{"text": t, "label": str(len(t))} for t in ("a", "bb", "ccc")], "label": "2"}, {}),
        ({"A": "a", "B": "bb", "C": "ccc", "D": "", "label": "B"}, {"choices": list("ABCD")}),
    ],
)
def test_each_record_layout_gives_the_same_choices(fields, settings):
    (row,) = evaluate_uniform([fields], **settings).rows
    assert (row["label"], row["choice_log_likelihoods"]) == (1, pytest.approx(-np.log(256) * np.arange(1, 4)))


def test_each_file_format_gives_the_same_result(tmp_path):
    frame = pandas.DataFrame(RECORDS)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.assign(endings=frame.endings.map(json.dumps)).to_csv(tmp_path / "a.csv", encoding="utf-8-sig")
    sources = [RECORDS, pandas.read_parquet(tmp_path / "a.parquet"), *tmp_path.iterdir()]
    assert len({evaluate_uniform(source, **SETTINGS).signature for source in sources}) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"endings": ["a", "b"]}, "no field 'label'"),
        *(({"endings": ["a", "b"], "label": label}, "label is missing") for label in (None, "", np.nan)),
        *(({"endings": ["a", "b"], "label": label}, "out of range") for label in (3, -1, "C")),
        *(({"endings": ["a", "b"], "label": label}, "not an index") for label in (True, 0.5, "yes", [0])),
        ({"endings": ["B", "A"], "label": "A"}, "also the text of another choice"),
        ({"endings": {"text": ["a", "b"], "label": ["1", "2"]}, "label": 0}, "names no choice"),
        *(({"endings": endings, "label": 0}, "no choices") for endings in ([], None)),
        ({"endings": ["a"], "label": 0}, "1 choice"),
        ({"endings": "a", "label": 0}, "not a list"),
        ({"endings": ["a", None], "label": 0}, "choice 1 is missing"),
        ({"endings": ["a", ""], "label": 0}, "choice 1 is empty"),
        ({"endings": ["a", [5, 6]], "label": 0}, "not text"),
        ("a", "needs a record"),
    ],
)
def test_an_invalid_record_is_rejected_or_skipped(fields, cause):
    records = [RECORDS[0], fields, RECORDS[1]]
    with pytest.raises(lmppl.InputError, match=f"item 2: .*{cause}"):
        evaluate_uniform(records)
    result = evaluate_uniform(records, skip_bad=True)
    assert (result.skipped_records, result.rows) == (1, evaluate_uniform(RECORDS[:2]).rows)


@pytest.mark.parametrize("skip_bad", [False, True])
def test_labels_that_count_from_1_are_never_skipped(skip_bad):
    records = [{"endings": ["a", "b"], "label": label} for label in "12"]
    with pytest.raises(lmppl.InputError, match=r"item 2: .* may count from 1\. .* from A\.$"):
        evaluate_uniform(records, skip_bad=skip_bad)


def test_a_record_is_skipped_once_and_entirely_if_a_choice_is_too_long():
    def create_record(question, *endings):
        return {"question": question, "endings": endings, "label": 0}

    first, second = tiny.TRAIN[:900], tiny.TRAIN[900:1800]
    records = [
        create_record(first, "a", "b"),
        create_record(second, "c", "d"),
        create_record(second, "e", "f"),
    ]
    invalid = create_record(second, "a", "x " * 900, "y " * 900, "b")
    with mock.patch.object(segmentation, "MAX_UNSPLIT_CHARS", 2000):
        result = lmppl.evaluate(
            actual := tiny.Spy(), [records[0], invalid, *records[1:]], skip_bad=True, **SETTINGS
        )
    lmppl.evaluate(expected := tiny.Spy(), records, **SETTINGS)
    assert (result.skipped_records, actual.seen) == (1, expected.seen)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"column": "question"}, "--column does not apply"),
        ({"max_tokens": 5}, "--max-tokens does not apply"),
        ({"join": " "}, "--join does not apply"),
        ({"protocol": "hf"}, "--protocol hf does not"),
        ({"choices": "ending"}, "Did you mean 'endings'"),
        ({"choices": None, "column": "question"}, "Add --choices"),
    ],
)
def test_conflicting_settings_are_rejected(settings, message):
    with pytest.raises(lmppl.InputError, match=message):
        evaluate_uniform(RECORDS, **settings)


def test_a_topic_model_is_rejected():
    with pytest.raises(lmppl.InputError, match="bags of words"):
        lmppl.evaluate("lda:2", RECORDS, train=tiny.SENTENCES, choices="endings")


def test_limit_counts_records():
    assert evaluate_uniform(RECORDS, limit=3).rows == evaluate_uniform(RECORDS[:3]).rows


def test_a_choice_with_an_unpredicted_word_is_never_predicted(saved):
    arpa = "\\data\\\nngram 1=4\n\n\\1-grams:\n-99\t<s>\n-1\t</s>\n-1\tred\n-1\tboat\n\n\\end\\\n"
    records = [{"endings": ["red zzxq", "zzxq", "red boat"]}]
    (row,) = lmppl.evaluate(saved("a.arpa", arpa), records, choices="endings", per="document").rows
    assert (row["prediction"], row["choice_log_likelihoods"][:2]) == (2, [-np.inf, -np.inf])


class CharacterScorer(lmppl.Scorer):
    """Prefers one byte."""

    tokenizer = lmppl.load("uniform", tokenizer="byte").tokenizer

    def __init__(self, character):
        self.name = f"prefers {character}"
        self.preferred_id = lmppl.evaluate("uniform", [character], tokenizer="byte", per="token").rows[0][
            "token_id"
        ]

    def log_probs(self, inputs, targets):
        return np.where(targets == self.preferred_id, -1.0, -9.0)


PAIRS = [
    {"endings": ["a", "b"], "label": int(index % 4 == 1), "topic": "xy"[index % 2]} for index in range(200)
]


def test_verdicts_are_paired_by_corpus_and_by_group():
    models = [CharacterScorer(character) for character in "aba"]
    first, second, third = lmppl.compare(
        models, PAIRS, choices="endings", label_column="label", group_by="topic"
    )
    assert (first.choice_accuracy, first.choice_comparison) == (0.75, None)
    assert [group["choice_accuracy"] for group in second.groups] == [0, 0.5]
    assert (second.choice_comparison["verdict"], second.choice_comparison["difference"]) == ("worse", -0.5)
    assert [group["choice_comparison"]["verdict"] for group in second.groups] == ["worse", "unresolved"]
    assert (third.choice_norm_comparison["verdict"], third.choice_comparison["difference"]) == (
        "unresolved",
        0,
    )


def test_ties_give_chance_accuracy_in_any_order():
    pairs = [{"good": f"{index} herself", "bad": f"{index} himself"} for index in range(400)]
    forward, backward = (
        evaluate_uniform(pairs, choices=names, label_column=None)
        for names in (["good", "bad"], ["bad", "good"])
    )
    assert (forward.choice_ties, forward.choice_accuracy) == (400, pytest.approx(0.5, abs=0.07))
    for name in ("prediction", "prediction_norm"):
        assert [row[name] for row in forward.rows] == [1 - row[name] for row in backward.rows]


def test_lm_evals_ties_go_to_the_first_choice_and_leave_the_verdict_unresolved():
    models = [CharacterScorer("b"), CharacterScorer("z")]
    results = lmppl.compare(models, PAIRS, choices="endings", protocol="lm-eval")
    assert [(result.choice_accuracy, result.choice_ties) for result in results] == [(0, 0), (1, 200)]
    assert results[1].choice_comparison["verdict"] == "unresolved"
    assert "in 200 records the correct choice ties" in str(results)


def test_other_labels_are_incomparable_and_other_tokenizers_are_not():
    models = [{"model": "ngram:1", "tokenizer": name, "name": name} for name in ("word", "byte")]
    models.append({"model": "uniform", "tokenizer": "byte", "label_column": "label"})
    pairs = [*PAIRS, {"endings": ["zzxq", "a"], "label": 0}]  # with an unknown word
    _, second, third = lmppl.run(
        {"models": models, "data": [{"data": pairs}]},
        choices="endings",
        train=tiny.files("lmppl") / "samples/test.txt",
    )
    assert (second.comparison["verdict"], second.choice_comparison["verdict"]) == (
        "incomparable",
        "unresolved",
    )
    assert third.choice_comparison["verdict"] == "incomparable"


def test_stored_results_and_reports_have_the_accuracies(cli, saved, tmp_path):
    data, train = saved("a.jsonl", "\n".join(map(json.dumps, RECORDS))), saved("train.txt", tiny.TRAIN)
    command = [
        "score",
        data,
        "-m",
        "ngram:1,3",
        "--train",
        train,
        "--group-by",
        "topic",
        "-o",
        tmp_path / "out",
    ]
    command += [item for name, value in SETTINGS.items() for item in (f"--{name.replace('_', '-')}", value)]
    results = cli(*command, "--json").results
    assert cli("report", tmp_path / "out", "--json").results == results
    summary = json.loads((tmp_path / "out/results.json").read_text())["results"]
    assert summary[1]["choice_comparison"] == results[1]["choice_comparison"]
    frame = pandas.read_parquet(tmp_path / "out/documents")
    assert (frame.prediction == frame.label).groupby(frame.model).mean().tolist() == [
        r["choice_accuracy"] for r in results
    ]
    rows = list(csv.DictReader(cli(*command, "--csv").out.splitlines()))
    assert (
        float(rows[4]["choice_comparison_low"]) == results[1]["groups"][0]["choice_comparison"]["interval"][0]
    )
    for name in ("a.html", "a.md", "a.md"):  # a report replaces an earlier one
        assert cli("report", tmp_path / "out", "-o", tmp_path / name).status == 0
        page = (tmp_path / name).read_text("utf-8")
        assert all(
            f"{group['choice_accuracy']:.1%}" in page for result in results for group in result["groups"]
        )
