"""The tokenizer of a GGUF file gives the ids of llama.cpp, and of the libraries that its vocabulary came from."""

import json
import os
import shutil
import subprocess
import unicodedata
from pathlib import Path

import gguf_writer
import huggingface_hub
import pytest
import tokenizers
from test_tokenizer_files import (
    LLAMA_OPTIONS,
    TEXTS,
    encode_texts,
    encode_with_file,
    save_sentencepiece_model,
)

from lmppl.models.neural.loading.gguf.file import read_header
from lmppl.models.neural.loading.gguf.pre_tokenizers import SPLIT_PATTERNS
from lmppl.models.neural.loading.gguf.vocabulary import build_tokenizer
from lmppl.models.neural.loading.tokenizers import wrap_tokenizer

BYTE_TOKENS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


def read_tokenizer(path):
    return wrap_tokenizer(build_tokenizer(read_header(Path(path))[0], str(path)), owns_tokenizer=True)


def create_tokenizer(directory, **vocabulary):
    return read_tokenizer(gguf_writer.write_file(directory / "a.gguf", "llama", {}, {}, vocabulary))


@pytest.mark.peer
def test_the_smollm_vocabulary_equals_its_tokenizer_json(tmp_path):
    path = huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M", "tokenizer.json")
    model = json.loads(Path(path).read_text("utf-8"))["model"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    tokenizer = create_tokenizer(
        tmp_path, pre="smollm", tokens=list(model["vocab"]), merges=merges, token_type=None
    )
    assert encode_texts(tokenizer, TEXTS) == encode_with_file(path)


def test_a_sentencepiece_vocabulary_equals_its_model(tmp_path):
    options = LLAMA_OPTIONS | {"model_type": "bpe", "vocab_size": 600}
    processor = save_sentencepiece_model(tmp_path / "a.model", **options)
    ids = list(range(len(processor)))
    vocabulary = {"tokens": processor.id_to_piece(ids), "scores": list(map(processor.get_score, ids))}
    tokenizer = create_tokenizer(tmp_path, model="llama", merges=None, **vocabulary)
    assert encode_texts(tokenizer, TEXTS) == processor.encode(TEXTS)
    assert tokenizer.special_ids.prefix_ids == (1,)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gpt-2", ["33", "33"]), ("falcon", ["333", "3"]), ("llama-bpe", ["333", "3"]), ("qwen2", ["3"] * 4)],
)
def test_the_pre_tokenizer_splits_numbers(tmp_path, name, expected):
    vocabulary = {"tokens": ["<s>", *BYTE_TOKENS, "33", "333"], "merges": ["3 3", "33 3"], "token_type": None}
    tokenizer = create_tokenizer(tmp_path, pre=name, **vocabulary)
    assert list(map(tokenizer.id_to_token, *encode_texts(tokenizer, ["3333"]))) == expected


def test_control_tokens_are_special_and_user_defined_ones_are_always_matched(tmp_path):
    tokens = ["<｜start｜>", "<think>", "<|im_end|>", *BYTE_TOKENS]
    vocabulary = {"tokens": tokens, "token_type": [3, 4, 4] + [1] * 256, "merges": ["a b"], "bos_token_id": 0}
    tokenizer = create_tokenizer(tmp_path, add_bos_token=True, **vocabulary)
    assert encode_texts(tokenizer, tokens[:3], special_tokens=True) == [[0], [1], [2]]
    assert list(map(len, encode_texts(tokenizer, tokens[:3]))) == [13, 1, 10]
    assert (tokenizer.special_ids.prefix_ids, tokenizer.vocab_size) == ((0,), len(tokens))


@pytest.mark.peer
@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not installed")
@pytest.mark.parametrize(
    "name", {str(patterns): name for name, patterns in reversed(SPLIT_PATTERNS.items())}.values()
)
def test_each_pre_tokenizer_equals_llama_cpp(tmp_path, name):
    # Merges that were trained without a pre-tokenizer cross every boundary, so any other split changes the ids.
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=BYTE_TOKENS, show_progress=False
    )
    trained.train_from_iterator(TEXTS, trainer)
    model = json.loads(trained.to_str())["model"]
    merges = [" ".join(pair) for pair in model["merges"]]
    tokenizer = create_tokenizer(
        tmp_path, pre=name, tokens=list(model["vocab"]), merges=merges, token_type=None
    )
    text = "".join(TEXTS)
    if name in (
        "tekken",
        "gpt-4o",
    ):  # older releases split a word at a combining mark, unlike the original tokenizers
        text = "".join(character for character in text if unicodedata.category(character)[0] != "M")
    (tmp_path / "a.txt").write_text(text, "utf-8")
    options = ["--ids", "--no-bos", "--no-escape", "--log-disable"]
    command = ["llama-tokenize", "-m", tmp_path / "a.gguf", "-f", tmp_path / "a.txt", *options]
    assert encode_texts(tokenizer, [text]) == [json.loads(subprocess.check_output(command))]


@pytest.mark.peer
def test_the_vocabularies_that_llama_cpp_ships_give_its_recorded_ids():
    directory = os.environ.get("LMPPL_LLAMA_CPP_MODELS") or pytest.skip("LMPPL_LLAMA_CPP_MODELS is not set")
    files = [file for file in Path(directory).glob("ggml-vocab-*.gguf.inp") if "bert" not in file.name]
    assert files
    separator = "\n__ggml_vocab_test__\n"
    for file in files:
        texts = file.read_bytes().decode().removesuffix(separator).split(separator)
        expected = [
            list(map(int, line.split())) for line in file.with_suffix(".out").read_text().splitlines()
        ]
        assert encode_texts(read_tokenizer(file.with_suffix("")), texts) == expected, file.name
