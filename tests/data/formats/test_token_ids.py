"""Token ids are scored without retokenization, and give the same metrics as their text."""

import gzip
import io
import json
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.tokenization import pretokenized
from lmppl.windowing import chunk_stream

TEXT = tiny.TEST + " 猫 café 👩‍👩‍👧 " * 20
IDS = tiny.create_tokenizer().encode(TEXT)
SPY = tiny.Spy()
METRICS = ("log_likelihood", "tokens", "bytes", "words", "bits_per_byte", "documents")


def compute_metrics(data, scorer=SPY, **settings):
    result = lmppl.evaluate(scorer, data, **{"window": 64} | settings)
    return pytest.approx([getattr(result, name) for name in METRICS], rel=1e-6)


def to_npy_bytes(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def to_llmc_bytes(magic, dtype):
    return np.array([magic, 1, len(IDS), *[0] * 253], "<i4").tobytes() + np.array(IDS, dtype).tobytes()


FILES = {
    "a.jsonl": (json.dumps({"domain": "news", "input_ids": IDS}), {}),
    "bare.json": (json.dumps(IDS), {}),
    "a.csv": (f'id,input_ids\n1,"{IDS}"\n', {}),
    "a.npy": (to_npy_bytes(np.array(IDS, ">i8")), {}),
    "a.npy.gz": (gzip.compress(to_npy_bytes(np.array([IDS], np.uint16))), {}),
    "nano.bin": (np.array(IDS, np.uint16).tobytes(), {"id_dtype": "uint16"}),
    "gpt2.bin": (to_llmc_bytes(20240520, "<u2"), {}),
    "llama3.bin": (to_llmc_bytes(20240801, "<u4"), {"id_dtype": "uint16"}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_ids_equals_its_text(saved, name):
    content, settings = FILES[name]
    with mock.patch("lmppl.data.formats.token_ids.BLOCK_IDS", 100):
        assert compute_metrics(saved(name, content), **settings).expected == compute_metrics([TEXT])


@pytest.mark.parametrize(
    "convert",
    [list, np.array, torch.tensor, lambda ids: [ids], lambda ids: [{"input_ids": torch.tensor(ids)}]],
)
def test_ids_in_python_equal_their_text(convert):
    assert compute_metrics(convert(IDS)).expected == compute_metrics([TEXT])


def test_each_row_of_a_matrix_is_a_document(saved):
    rows = np.array(IDS[:120]).reshape(3, 40)
    expected = compute_metrics([tiny.create_tokenizer().decode(row) for row in rows])
    assert (
        compute_metrics(rows).expected
        == compute_metrics(saved("a.npy", to_npy_bytes(rows))).expected
        == expected
    )
    assert compute_metrics(rows, join="").expected == compute_metrics(IDS[:120])
    with pytest.raises(lmppl.InputError, match="--join ''"):
        compute_metrics(rows, protocol="gptq")


@given(st.integers(5, 200), st.integers(1, 900), st.sampled_from(["token", "word"]))
def test_rows_match_the_text_at_any_segment_size(segment_size, limit, per):
    expected = lmppl.evaluate(SPY, [TEXT], per=per, max_tokens=limit).rows
    with (
        mock.patch.object(pretokenized, "SEGMENT_IDS", segment_size),
        mock.patch.object(chunk_stream, "FIRST_CHUNK_BYTES", 99),
    ):
        assert lmppl.evaluate(SPY, IDS, per=per, max_tokens=limit).rows == expected


def test_ids_are_not_retokenized():
    scorer, letters = tiny.Spy(), [tiny.create_tokenizer().encode(letter)[0] for letter in "the"]
    lmppl.evaluate(scorer, letters)
    assert scorer.seen == [([0, *letters[:-1]], letters)]


def test_existing_bos_and_eos_are_not_duplicated():
    assert compute_metrics([0, *IDS]).expected == compute_metrics(IDS)
    assert compute_metrics([*IDS, 0], eos=True).expected == compute_metrics([TEXT], eos=True)


def test_a_real_model_scores_the_ids_and_not_the_domain(real):
    record = {"domain": "news", "input_ids": [510, 5798, 2206, 327, 253, 1111, 15]}
    result = lmppl.evaluate(real("EleutherAI/pythia-14m")[0], [record])
    assert (result.log_likelihood, result.bytes) == (
        pytest.approx(-35.772, abs=0.02),
        len("The cat sat on the mat."),
    )


def test_labels_and_padding_reproduce_the_trainer_loss(tmp_path):
    model, records = tiny.create_model(), []
    for start, length, prompt in [(0, 30, 5), (40, 12, 11), (60, 21, 0)]:
        values, pad = IDS[start : start + length], [0] * (30 - length)
        labels = [-100] * prompt + values[prompt:] + [-100] * len(pad)
        records.append({"input_ids": values + pad, "labels": labels, "attention_mask": [1] * length + pad})
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True)
    loss = transformers.Trainer(model, arguments).evaluate(records)["eval_loss"]
    scorer = lmppl.load(model, tokenizer=tiny.create_tokenizer(), bos="none")
    result = lmppl.evaluate(scorer, records)
    assert (result.loss, result.measure) == (pytest.approx(loss, rel=1e-5), "conditional likelihood")
    left_padded = [
        {
            name: values[-30 + sum(r["attention_mask"]) :] + values[: sum(r["attention_mask"])]
            for name, values in r.items()
        }
        for r in records[1:]
    ]
    assert lmppl.evaluate(scorer, records[:1] + left_padded).signature == result.signature
    masks = [
        {"input_ids": r["input_ids"], "completion_mask": [int(label >= 0) for label in r["labels"]]}
        for r in records
    ]
    assert lmppl.evaluate(scorer, masks).loss == pytest.approx(loss, rel=1e-5)


def test_bytes_are_null_if_decoding_is_lossy():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    result = lmppl.evaluate(tiny.Spy(tokenizer), [tokenizer.encode("The boat waits.")], per="document")
    assert (result.bytes, result.words, result.bits_per_byte, result.rows[0]["bytes"]) == (None,) * 4
    assert result.tokens == len(tokenizer.encode("The boat waits."))


def test_byte_fallback_tokens_decode_to_the_text():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    tokenizer = transformers.LlamaTokenizer(vocab={p: n for n, p in enumerate(pieces)}, merges=[("▁", "a")])
    text = "a 猫  b\na"
    assert compute_metrics(tokenizer.encode(text), tiny.Spy(tokenizer)).expected == compute_metrics(
        [text], tiny.Spy(tokenizer)
    )


def test_a_masked_model_accepts_ids_with_special_tokens():
    model = tiny.create_model("bert", auto=transformers.AutoModelForMaskedLM, pad_token_id=2)
    tokenizer = tiny.create_tokenizer("<s> $A <|endoftext|>", mask_token="<mask>")
    scorer, text = lmppl.load(model, tokenizer=tokenizer), tiny.SENTENCES[0]
    assert compute_metrics(tokenizer.encode(text), scorer, masking="original").expected == compute_metrics(
        [text], scorer, masking="original"
    )
    with pytest.raises(lmppl.InputError, match="--masking original"):
        compute_metrics(tokenizer.encode(text), scorer)


def test_a_baseline_is_fitted_on_ids(checkpoint):
    actual, expected = (
        lmppl.evaluate("ngram:3", data, train=data, tokenizer=checkpoint) for data in (IDS, [TEXT])
    )
    assert actual.log_likelihood == expected.log_likelihood
    with pytest.raises(lmppl.InputError, match="tokenizer that made them"):
        lmppl.evaluate("ngram:3", IDS, train=IDS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            '{"input_ids": [5]}\n{"input_ids": [5, 6, 700]}',
            "line 2: the id 700 at position 2 is outside",
        ),
        ("a.npy", to_npy_bytes(np.append(np.ones(300_000, int), -1)), "the id -1 at position 300,000"),
        ("a.jsonl", '{"input_ids": [5, 6], "labels": [6, 7]}', "not shifted"),
        ("a.jsonl", '{"input_ids": [5, 6], "labels": [6]}', "1 values for 2 token ids"),
        ("a.jsonl", '{"input_ids": [5, 6]}\n{"input_ids": "Rain"}', "mixes token ids and text"),
        ("a.bin", b"\1\0\2\0", "--id-dtype"),
        ("a.bin", to_llmc_bytes(20240520, "<u2")[:-2], "truncated"),
        ("a.npy", to_npy_bytes(np.array(IDS))[:-8], "truncated"),
        ("a.npy", to_npy_bytes(np.ones(3)), "as integers"),
        ("a.npy", to_npy_bytes(np.array([{}])), "as integers"),
    ],
    ids=range(10),
)
def test_invalid_ids_report_their_location(saved, name, content, message):
    with pytest.raises(lmppl.InputError, match=message):
        compute_metrics(saved(name, content))


def test_memory_does_not_grow_with_the_ids(saved):
    def measure_peak_memory(count):
        path = saved("a.bin", np.full(count, ord("a"), np.uint16).tobytes())
        tracemalloc.start()
        assert lmppl.evaluate("uniform", path, tokenizer="byte", id_dtype="uint16").tokens == count
        actual = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return actual

    with mock.patch.object(chunk_stream, "MAX_CHUNK_BYTES", 1 << 17):
        assert measure_peak_memory(4_000_000) < 1.2 * measure_peak_memory(1_000_000)
