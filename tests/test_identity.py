"""Whenever the number changes beyond rounding, so do the key of stored work and the signature."""

import json
import math
import pickle
import shutil
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.config.settings import Settings
from lmppl.utils.hashing import Fingerprint

RECORDS = [
    {"text": text, "other": text[::-1], "prompt": "Rain: ", "lang": "ab"[number % 2], "label": number % 2}
    for number, text in enumerate(["The café <|endoftext|> is near.", *tiny.SENTENCES[:5]])
]
CHAT = [{"messages": [{"role": "user", "content": "Say yes."}, {"role": "assistant", "content": "yes"}]}]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    import datasets
    import transformers

    directory = tmp_path_factory.mktemp("identity")
    (directory / "a.jsonl").write_text("\n".join(json.dumps(r, ensure_ascii=False) for r in RECORDS), "utf-8")
    texts = {
        "a.txt": tiny.TEST[:600],
        "train.txt": tiny.TRAIN,
        "other.txt": tiny.TEST,
        "chat.jsonl": json.dumps(CHAT[0]),
        "a.jinja": TEMPLATE,
        "b.jinja": "Be brief. " + TEMPLATE,
        "hellaswag.jsonl": json.dumps(
            {
                "activity_label": "Rain",
                "ctx_a": "It falls.",
                "ctx_b": "it",
                "endings": ["[step] stops", "goes"],
            }
        ),
        "words.txt": "the\nriver\na",
    }
    for name, text in texts.items():
        (directory / name).write_text(text, "utf-8")
    np.arange(5, 50, dtype="uint32").tofile(directory / "ids.bin")
    splits = {"test": RECORDS[:3], "validation": RECORDS[3:]}
    datasets.DatasetDict(
        {name: datasets.Dataset.from_list(variant) for name, variant in splits.items()}
    ).save_to_disk(directory / "saved")
    tiny.save_checkpoint(directory / "causal")
    tiny.save_checkpoint(directory / "other", seed=1)
    tiny.create_model("bert", auto=transformers.AutoModelForMaskedLM, pad_token_id=2).save_pretrained(
        directory / "masked"
    )
    tiny.create_tokenizer("<s> $A <|endoftext|>", mask_token="<mask>").save_pretrained(directory / "masked")
    return directory


def get_identity_values(model, data, output, **settings):
    """The numbers of a result, its key and its signature."""
    result = lmppl.evaluate(model, data, output=output, **settings)
    (entry,) = json.loads((output / "results.json").read_text())["results"]
    return (result.log_likelihood, result.kl_divergence or 0), entry["key"], result.signature


def assert_told_apart(first, second):
    assert first[0] != pytest.approx(second[0], rel=1e-6)
    assert first[1] != second[1] and first[2] != second[2]


@pytest.fixture(scope="module")
def restore_output(tmp_path_factory):
    """Return a `get_identity_values` that evaluates each set of arguments once, and copies its files to `output`."""
    stored = {}

    def restore(model, data, output, **settings):
        if (key := repr((model, data, settings))) not in stored:
            source = tmp_path_factory.mktemp("output")
            stored[key] = source, get_identity_values(model, data, source, **settings)
        source, values = stored[key]
        shutil.copytree(source, output, dirs_exist_ok=True)
        return values

    return restore


NEURAL, NGRAM = ("causal", {}), ("ngram:2", {"train": "train.txt"})
TOPICS = ("lda:3", {"train": "train.txt", "passes": 3})
# For each setting: a model that heeds it with its other settings, the data, and a value other than the default.
CHANGES_THE_NUMBER = {
    "lines": (NEURAL, "a.txt", True),
    "join": (NEURAL, "a.jsonl", " "),
    "column": (NEURAL, "a.jsonl", "other"),
    "context_column": (NEURAL, "a.jsonl", "prompt"),
    "context_template": (NEURAL, "a.jsonl", "{lang}: "),
    "separator": (("causal", {"context_column": "prompt"}), "a.jsonl", "\n"),
    "join_by": (("causal", {"join": " "}), "a.jsonl", "lang"),
    "id_dtype": (("causal", {"id_dtype": "uint16"}), "ids.bin", "uint32"),
    "split_at_eos": (("causal", {"id_dtype": "uint16"}), "ids.bin", True),
    "split": (NEURAL, "saved", "validation"),
    "limit": (NEURAL, "a.jsonl", 2),
    "max_tokens": (NEURAL, "a.jsonl", 20),
    "max_document_tokens": (NEURAL, "a.jsonl", 3),
    "choices": (NEURAL, "a.jsonl", ["other", "text"]),
    "label_column": (("causal", {"choices": ["text", "other"]}), "a.jsonl", "label"),
    "preprocess": (("causal", {"choices": "endings"}), "hellaswag.jsonl", "hellaswag"),
    "format": (NEURAL, "a.jsonl", "text"),
    "encoding": (NEURAL, "a.jsonl", "cp1252"),
    "protocol": (NEURAL, "a.txt", "hf"),
    "window": (NEURAL, "a.txt", 16),
    "stride": (("causal", {"window": 16}), "a.txt", 3),
    "bos": (NEURAL, "a.txt", "none"),
    "start_token": (NEURAL, "a.txt", "<s>"),
    "eos": (NEURAL, "a.jsonl", True),
    "special_tokens": (NEURAL, "a.jsonl", True),
    "masking": (("masked", {"limit": 2}), "a.jsonl", "original"),
    "chat_template": (("causal", {"chat_template": "a.jinja"}), "chat.jsonl", "b.jinja"),
    "model_kwargs": (NEURAL, "a.txt", {"rms_norm_eps": 0.1}),
    "precision": (NEURAL, "a.txt", "bfloat16"),
    "train": (NGRAM, "a.txt", "other.txt"),
    "tokenizer": (NGRAM, "a.txt", "char"),
    "smoothing": (NGRAM, "a.txt", "add-k"),
    "add_k": (("ngram:2", {"train": "train.txt", "smoothing": "add-k"}), "a.txt", 0.1),
    "vocab_size": (NGRAM, "a.txt", 20),
    "min_count": (NGRAM, "a.txt", 2),
    "estimator": (TOPICS, "a.txt", "fold-in"),
    "keep_case": (TOPICS, "a.txt", True),
    "stop_words": (TOPICS, "a.txt", "words.txt"),
    "max_share": (TOPICS, "a.txt", 0.3),
    "vocabulary": (TOPICS, "a.txt", "words.txt"),
    "passes": (TOPICS, "a.txt", 1),
    "seed": (TOPICS, "a.txt", 1),
    "reference": (("causal", {"reference": "causal"}), "a.txt", "other"),
    "reference_precision": (("causal", {"reference": "causal"}), "a.txt", "bfloat16"),
}
CHANGES_THE_FILES = {
    "base": 2,
    "per": "word",
    "keep": "lang",
    "store_tokens": True,
    "group_by": "lang",
    "accuracy": True,
    "skip_bad": True,
}
CHANGES_NOTHING = {
    "allow_extrapolation": True,
    "batch_tokens": 7,
    "trust_remote_code": True,
    "streaming": True,
    "device": "cpu",
    "workers": 1,
    "ray": "",
}

TRIED_APART = ("subset", "entropy", "top_k", "word_boundary", "mix", "mix_weights", "fail_if_worse")


def test_every_setting_is_tried_below():
    assert {*CHANGES_THE_NUMBER, *CHANGES_THE_FILES, *CHANGES_NOTHING, *TRIED_APART} == set(
        Settings.model_fields
    )


@pytest.mark.parametrize("name", CHANGES_THE_NUMBER)
def test_a_setting_that_changes_the_number_changes_key_and_signature(
    directory, restore_output, tmp_path, monkeypatch, name
):
    monkeypatch.chdir(directory)
    (model, settings), data, value = CHANGES_THE_NUMBER[name]
    assert_told_apart(
        restore_output(model, data, tmp_path, **settings),
        get_identity_values(model, data, tmp_path, **settings | {name: value}),
    )


@pytest.mark.parametrize("column", [{"entropy": True}, {"top_k": 2}])
def test_a_column_of_the_rows_changes_the_key_alone(directory, tmp_path, column):
    plain, wider = (
        get_identity_values(directory / "causal", directory / "a.txt", tmp_path, per="token", **variant)
        for variant in ({}, column)
    )
    assert (plain[1] != wider[1], plain[2]) == (True, wider[2])


def test_the_word_boundary_changes_key_and_signature(directory, tmp_path):
    model, data = directory / "causal", directory / "a.txt"
    first, second = (
        get_identity_values(model, data, tmp_path, per="word", word_boundary=variant)
        for variant in ("leading", "trailing")
    )
    assert first[1] != second[1] and first[2] != second[2]


def test_the_subset_of_a_dataset_changes_key_and_signature(checkpoint, tmp_path):
    subsets = {"a": RECORDS[:3], "b": RECORDS[3:]}
    with mock.patch("lmppl.data.corpus.open_dataset", lambda _, settings: subsets[settings.subset]):
        assert_told_apart(
            *(get_identity_values(checkpoint, "owner/name", tmp_path, subset=name) for name in subsets)
        )


@pytest.mark.parametrize(("name", "value"), [*CHANGES_THE_FILES.items(), *CHANGES_NOTHING.items()])
def test_any_other_setting_keeps_the_signature(directory, restore_output, tmp_path, name, value):
    arguments = directory / "causal", directory / "a.jsonl", tmp_path
    plain = restore_output(*arguments, device="cpu")
    changed = get_identity_values(*arguments, **{"device": "cpu", name: value})
    assert (changed[0], changed[2]) == (pytest.approx(plain[0], rel=1e-6), plain[2])
    assert (changed[1] == plain[1]) == (name in CHANGES_NOTHING)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def replace_text(path):
    path.write_text(path.read_text("utf-8").replace("the", "a"), "utf-8")


# For each kind of input: the model, its settings, the data, and a change to the files.
INPUTS = {
    "the text": ("causal", {}, "a.txt", lambda root: replace_text(root / "a.txt")),
    "the weights": ("causal", {}, "a.txt", lambda root: tiny.save_checkpoint(root / "causal", seed=2)),
    "the config": (
        "causal",
        {},
        "a.txt",
        lambda root: edit_json(root / "causal/config.json", rms_norm_eps=0.1),
    ),
    "the reference": (
        "causal",
        {"reference": "other"},
        "a.txt",
        lambda root: tiny.save_checkpoint(root / "other", seed=2),
    ),
    "an end token": (
        "ngram:2",
        {"train": "train.txt", "tokenizer": "causal", "eos": True, "bos": "none"},
        "train.txt",
        lambda root: edit_json(root / "causal/tokenizer_config.json", eos_token="e"),
    ),
    "an n-gram's training text": (*NGRAM, "a.txt", lambda root: replace_text(root / "train.txt")),
    "a topic model's training text": (*TOPICS, "a.txt", lambda root: replace_text(root / "train.txt")),
    "the stop words": (
        "lda:3",
        TOPICS[1] | {"stop_words": "words.txt"},
        "a.txt",
        lambda root: (root / "words.txt").write_text("of"),
    ),
    "a saved model": (
        "m.lmppl",
        {},
        "a.txt",
        lambda root: lmppl.train("ngram:3", root / "train.txt", root / "m.lmppl"),
    ),
    "an ARPA file": (
        "m.arpa",
        {},
        "a.txt",
        lambda root: lmppl.train("ngram:3", root / "train.txt", root / "m.arpa"),
    ),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_a_changed_input_changes_key_and_signature(directory, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(root := shutil.copytree(directory, tmp_path / "copy"))
    model, settings, data, change = INPUTS[kind]
    if model.startswith("m."):
        lmppl.train("ngram:2", "train.txt", model)
    before = get_identity_values(model, data, tmp_path / "out", **settings)
    assert get_identity_values(model, data, tmp_path / "again", **settings)[1:] == before[1:]
    change(root)
    assert_told_apart(before, get_identity_values(model, data, tmp_path / "out", **settings))


def test_a_renamed_file_is_read_again(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "t.txt").write_text('{"text": "Rain."}')

    def run():
        return lmppl.evaluate("uniform", data, tokenizer="byte", group_by="file", output=tmp_path / "out")

    assert run().bytes == 17
    (data / "t.txt").rename(data / "u.txt")
    assert run().groups[0]["group"] == str(data / "u.txt")
    (data / "u.txt").rename(data / "u.jsonl")
    assert run().bytes == 5


def test_a_tokenizer_that_differs_only_in_its_chat_template_is_another(tmp_path):
    tiny.create_model().save_pretrained(tmp_path / "weights")
    for name, template in {"a": TEMPLATE, "b": "Be brief. " + TEMPLATE}.items():
        tiny.create_tokenizer(chat_template=template).save_pretrained(tmp_path / name)
    assert_told_apart(
        *(
            get_identity_values(tmp_path / "weights", CHAT, tmp_path / "out", tokenizer=str(tmp_path / n))
            for n in "ab"
        )
    )


def test_a_chat_template_gets_the_same_date_every_day():
    dated, fixed = (
        "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') + ' ' }}{% endif %}" + TEMPLATE,
        "26 Jul 2024 " + TEMPLATE,
    )
    actual = (
        lmppl.evaluate(tiny.create_model(), CHAT, tokenizer=tiny.create_tokenizer(chat_template=t))
        for t in (dated, fixed)
    )
    assert len({result.log_likelihood for result in actual}) == 1


def hook(model):
    model.model.norm.register_forward_hook(lambda _, __, states: 2 * states)


EDITS = {
    "rows of the head": lambda model: model.lm_head.weight[40:43].add_(1),
    "rows of the head, unseen by autograd": lambda model: model.lm_head.weight.data[40:43].add_(1),
    "one weight": lambda model: model.model.layers[1].mlp.up_proj.weight[17, 9].add_(3),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "an attribute": lambda model: setattr(model.model.norm, "variance_epsilon", 5.0),
    "a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "a hook": hook,
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_loaded_models_signature_follows_all_of_it(tmp_path, edit):
    model = tiny.create_model()
    scorer = lmppl.load(model, tokenizer=tiny.create_tokenizer())
    before = get_identity_values(scorer, RECORDS, tmp_path)
    assert (
        get_identity_values(tiny.create_model(), RECORDS, tmp_path, tokenizer=tiny.create_tokenizer())[2]
        == before[2]
    )
    with torch.no_grad():
        EDITS[edit](model)
    assert_told_apart(before, get_identity_values(scorer, RECORDS, tmp_path))


def test_a_loaded_models_checksum_is_kept_until_it_changes():
    model = tiny.create_model()
    scorer = lmppl.load(model, tokenizer=tiny.create_tokenizer())
    with mock.patch("lmppl.models.neural.loading.in_memory.compute_revision", return_value="r") as summed:
        lmppl.evaluate(scorer, RECORDS)
        assert not summed.called
        model.load_state_dict(tiny.create_model(seed=1).state_dict())
        lmppl.evaluate(scorer, RECORDS)
        assert summed.call_count == 1


def test_a_file_that_is_copied_over_a_loaded_checkpoint_is_refused(directory, tmp_path):
    scorer = lmppl.load(root := shutil.copytree(directory / "causal", tmp_path / "model"))
    before = lmppl.evaluate(scorer, RECORDS)
    (root / "config.json").write_text((root / "config.json").read_text())  # which was read whole
    assert lmppl.evaluate(scorer, RECORDS).signature == before.signature
    shutil.copyfile(directory / "other/model.safetensors", root / "model.safetensors")
    with pytest.raises(lmppl.InputError, match="has changed since"):
        lmppl.evaluate(scorer, RECORDS)


class Constant(lmppl.Scorer):
    tokenizer = lmppl.load("uniform", tokenizer="byte").tokenizer

    def __init__(self, probability):
        self.probability = probability

    def log_probs(self, inputs, targets):
        return np.full(len(targets), math.log(self.probability))


def test_two_custom_scorers_share_no_signature(tmp_path):
    assert_told_apart(*(get_identity_values(Constant(p), RECORDS, tmp_path) for p in (0.1, 0.2)))


def test_a_field_that_holds_an_object_keeps_the_key(tmp_path):
    class Image:
        pass

    copies = [[record | {"image": Image()} for record in RECORDS] for _ in range(2)]
    assert (
        len({get_identity_values("uniform", records, tmp_path, tokenizer="byte")[1] for records in copies})
        == 1
    )


def test_two_entries_that_share_a_scorer_keep_their_names():
    scorer = lmppl.load("uniform", tokenizer="byte")
    models = [{"model": scorer, "name": name} for name in ("first", "second")]
    results = lmppl.run({"models": models, "data": [{"data": ["Rain."]}]}, per="document")
    assert [(result.model, result.rows[0]["model"]) for result in results] == [
        ("first",) * 2,
        ("second",) * 2,
    ]
    assert scorer.name == "uniform"


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        NEURAL,
        NGRAM,
        TOPICS,
        ("uniform", {"tokenizer": "causal"}),
        ("m.lmppl", {}),
        ("m.arpa", {}),
        ("t.lmppl", {}),
    ],
)
def test_a_scorer_opened_by_name_is_cheap_to_send(directory, tmp_path, monkeypatch, model, settings):
    monkeypatch.chdir(shutil.copytree(directory, tmp_path / "copy"))
    if "." in model:
        lmppl.train("lda:2" if model == "t.lmppl" else "ngram:2", "train.txt", model)
    scorer = lmppl.load(model, **settings)
    here, sent = lmppl.evaluate(scorer, "a.jsonl"), pickle.dumps(scorer)
    there = lmppl.evaluate(pickle.loads(sent), "a.jsonl")
    assert (there.log_likelihood, there.signature) == (pytest.approx(here.log_likelihood), here.signature)
    assert len(sent) < 2000


def test_a_scorer_whose_files_have_changed_does_not_arrive(tmp_path):
    (train := tmp_path / "train.txt").write_text("a b a")
    sent = pickle.dumps(lmppl.load("ngram:2", train=train))
    train.write_text("b a b")
    with pytest.raises(lmppl.InputError, match="has changed since"):
        pickle.loads(sent)


@given(
    pieces=st.lists(st.binary(max_size=40) | st.just(b"\xff" * 70_000), max_size=5),
    other=st.binary(max_size=40),
)
def test_a_fingerprint_is_the_same_however_the_text_is_cut(pieces, other):
    whole = b"".join(pieces)
    assert sum(map(Fingerprint.from_bytes, pieces), Fingerprint()) == Fingerprint.from_bytes(whole)
    assert (str(Fingerprint.from_bytes(other)) == str(Fingerprint.from_bytes(whole))) == (other == whole)
