"""A checkpoint's ids are those that `tokenizers` or `sentencepiece` gives for its own tokenizer file."""

import io
import json
import pickle
import random

import huggingface_hub
import pytest
import sentencepiece
import tiny
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers

import lmppl
from lmppl.config.settings import Settings
from lmppl.data.documents import Document, TextSegment
from lmppl.models.neural.loading.tokenizers import wrap_tokenizer
from lmppl.models.registry import create_scorer

PIECES = [
    " ",
    "  ",
    "    ",
    "\n",
    "\n\n",
    "\t",
    "1",
    "2024",
    "the",
    "The",
    " river",
    "'s",
    ".",
    "=" * 9,
    "<sep>",
]
PIECES += ["é", "e\u0301", "ﬁ", "猫", "Яр", "हिन्दी", "🙂", "\u00a0"]
_random = random.Random(0)
TEXTS = [
    " leading",
    "  1.",
    *("".join(_random.choices(PIECES, k=_random.randint(1, 30))) for _ in range(150)),
]


def encode_texts(tokenizer, texts, special_tokens=False):
    encoded = tokenizer.encode([TextSegment(Document(""), text) for text in texts], special_tokens)
    ids = iter(encoded.ids.tolist())
    return [[next(ids) for _ in range(count)] for count in encoded.counts]


def encode_with_file(path):
    return [
        encoding.ids
        for encoding in tokenizers.Tokenizer.from_file(str(path)).encode_batch(
            TEXTS, add_special_tokens=False
        )
    ]


def open_tokenizer(name):
    """Return the tokenizer of a checkpoint, without loading its weights."""
    return create_scorer(str(name), Settings.parse({})).tokenizer


def save_config(directory, tokenizer_class, **options):
    transformers.LlamaConfig(**tiny.SHAPE).save_pretrained(directory)
    (directory / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": tokenizer_class, **options})
    )


@pytest.mark.peer
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M",
        "openai-community/gpt2",
        "EleutherAI/pythia-14m",
        "google-t5/t5-small",
        "distilbert/distilbert-base-uncased",
    ],
)
def test_ids_of_a_hub_checkpoint_equal_those_of_its_tokenizer_json(name):
    tokenizer = open_tokenizer(name)
    assert encode_texts(tokenizer, TEXTS) == encode_with_file(
        huggingface_hub.hf_hub_download(name, "tokenizer.json")
    )


def test_smollm2_splits_digits_from_white_space():
    text = "Steps:\n\n1. Mix the flour.\n\n2. Add water.\n\n3. Bake.\n\n4. Let it cool.\n\n"
    text += "sizes = [\n    10,\n    20,\n    30,\n]\n"
    result = lmppl.evaluate("HuggingFaceTB/SmolLM2-135M", [text], device="cpu")
    assert (result.tokens, result.log_likelihood) == (47, pytest.approx(-109.16, abs=0.01))


def test_a_class_that_agrees_with_the_file_keeps_its_fingerprint(tmp_path):
    tiny.create_tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    save_config(tmp_path, "GPT2Tokenizer")
    expected = wrap_tokenizer(transformers.AutoTokenizer.from_pretrained(tmp_path)).fingerprint
    assert open_tokenizer(tmp_path).fingerprint == expected


def create_byte_level_backend():
    backend = tiny.create_tokenizer().backend_tokenizer
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    backend.add_tokens([tokenizers.AddedToken("<sep>", lstrip=True)])
    return backend


def create_prefixed_backend():
    """Create a tokenizer like Llama 2's, which prepends a space even to a text that starts with one."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    specials = ["<unk>", "<s>", "</s>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=specials, show_progress=False)
    backend.train_from_iterator(tiny.SENTENCES, trainer)
    return backend


@pytest.mark.parametrize("create_backend", [create_byte_level_backend, create_prefixed_backend])
@pytest.mark.parametrize(
    "tokenizer_class", ["GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer", "GemmaTokenizer"]
)
def test_tokenizer_json_takes_precedence_over_the_class(tmp_path, create_backend, tokenizer_class):
    create_backend().save(str(tmp_path / "tokenizer.json"))
    save_config(tmp_path, tokenizer_class)
    assert encode_texts(open_tokenizer(tmp_path), TEXTS) == encode_with_file(tmp_path / "tokenizer.json")


def test_a_tokenizer_object_is_used_unchanged(tmp_path):
    create_byte_level_backend().save(str(tmp_path / "tokenizer.json"))
    passed = transformers.GPT2Tokenizer.from_pretrained(tmp_path)
    expected = passed(TEXTS, add_special_tokens=False).input_ids
    assert (
        encode_texts(wrap_tokenizer(passed), TEXTS)
        == expected
        != encode_with_file(tmp_path / "tokenizer.json")
    )


def save_sentencepiece_model(path, **options):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.SENTENCES), model_writer=proto, minloglevel=2, num_threads=1, **options
    )
    path.write_bytes(proto.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())


LLAMA_OPTIONS = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "byte_fallback": True,
}


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe", "vocab_size": 500, "user_defined_symbols": ["<sep>"], **LLAMA_OPTIONS},
        {"model_type": "bpe", "vocab_size": 500, "add_dummy_prefix": False, **LLAMA_OPTIONS},
        {"model_type": "bpe", "vocab_size": 200},
        {"model_type": "unigram", "vocab_size": 200},
    ],
)
def test_ids_equal_those_of_a_sentencepiece_model(tmp_path, options):
    processor = save_sentencepiece_model(tmp_path / "tokenizer.model", **options)
    save_config(tmp_path, "LlamaTokenizer")
    tokenizer = pickle.loads(pickle.dumps(open_tokenizer(tmp_path)))
    assert encode_texts(tokenizer, [*TEXTS, "a</s>"]) == processor.encode([*TEXTS, "a</s>"])


@pytest.mark.parametrize("is_legacy", [True, False])
def test_a_sentencepiece_checkpoint_is_scored_with_its_added_tokens(tmp_path, is_legacy):
    processor = save_sentencepiece_model(
        tmp_path / "tokenizer.model", model_type="bpe", vocab_size=500, **LLAMA_OPTIONS
    )
    added_tokens = {"500": {"content": "<end>", "special": True, "rstrip": True}}
    save_config(tmp_path, "LlamaTokenizer", legacy=is_legacy, added_tokens_decoder=added_tokens)
    tiny.create_model().save_pretrained(tmp_path)
    text = " Rain 猫<end> the river"
    result = lmppl.evaluate(tmp_path, [text], special_tokens=True, per="token")
    # After a newline, a text has no dummy prefix.
    rest = processor.encode("the river") if is_legacy else processor.encode("\nthe river")[2:]
    assert [row["token_id"] for row in result.rows] == [*processor.encode(" Rain 猫"), 500, *rest]
    assert "".join(row["text"] for row in result.rows) == text
    assert result.bytes == len(text.encode())


def test_the_ids_of_a_fairseq_model_keep_their_offset(tmp_path):
    processor = save_sentencepiece_model(tmp_path / "sentencepiece.bpe.model", vocab_size=200)
    transformers.XLMRobertaConfig(**tiny.SHAPE | {"pad_token_id": 1}).save_pretrained(tmp_path)
    expected = [[piece + 1 if piece else 3 for piece in pieces] for pieces in processor.encode(TEXTS)]
    assert encode_texts(open_tokenizer(tmp_path), TEXTS) == expected
