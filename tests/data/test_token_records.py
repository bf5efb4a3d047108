"""A trainer's records: labels, masks and document boundaries apply wherever they are and however they are spelled."""

import json
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import lmppl

SPY = tiny.Spy()
DOCUMENTS = [tiny.create_tokenizer().encode(sentence) for sentence in tiny.SENTENCES[:3]]
BOUNDARY_FIELDS = {
    "seq_lengths": lambda lengths: lengths,
    "doc_lens": lambda lengths: [*lengths, 0],
    "position_ids": lambda lengths: [position for length in lengths for position in range(length)],
    "cu_seq_lens_q": lambda lengths: list(accumulate(lengths, initial=0)),
    "cu_seqlens": lambda lengths: list(accumulate([*lengths, 0, 0], initial=0)),
    "seq_idx": lambda lengths: np.repeat(range(len(lengths)), lengths).tolist(),
    "attention_mask": lambda lengths: np.repeat(range(1, len(lengths) + 1), lengths).tolist(),
}


def pack_documents(documents, *fields):
    lengths = list(map(len, documents))
    ids = [token for document in documents for token in document]
    return {"input_ids": ids} | {field: BOUNDARY_FIELDS[field](lengths) for field in fields}


def get_scored_ids(data, **options):
    """Return the scored ids of each document."""
    result = lmppl.evaluate(SPY, data, per="token", **options)
    rows = [row for row in result.rows if row["log_likelihood"] is not None]
    return [
        [row["token_id"] for row in rows if row["document"] == index] for index in range(result.documents)
    ]


@pytest.fixture(scope="module")
def model():
    return tiny.create_model()


@pytest.fixture(scope="module")
def scorer(model):
    return lmppl.load(model, tokenizer=tiny.create_tokenizer())


@pytest.mark.parametrize("field", BOUNDARY_FIELDS)
def test_packed_documents_do_not_attend_to_each_other(model, scorer, field):
    expected = sum(sum(reference.log_probs(model, document, 0)) for document in DOCUMENTS)
    result = lmppl.evaluate(scorer, [pack_documents(DOCUMENTS, field)])
    assert (result.log_likelihood, result.documents) == (pytest.approx(expected, rel=1e-5), 3)


@settings(max_examples=40)
@given(
    documents=st.lists(st.lists(st.integers(3, 699), min_size=1, max_size=6), min_size=1, max_size=4),
    fields=st.sets(st.sampled_from(["seq_lengths", "position_ids", "cu_seq_lens_q", "seq_idx"]), min_size=1),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    context_id_bound=st.integers(0, 400),
)
def test_a_padded_packed_record_equals_its_documents(documents, fields, padding, context_id_bound):
    def add_labels(record):
        return record | {"labels": [-100 if i < context_id_bound else i for i in record["input_ids"]]}

    packed = add_labels(pack_documents(documents, *fields))
    packed["attention_mask"] = [1] * len(packed["input_ids"])
    for name in packed.keys() - {"seq_lengths", "cu_seq_lens_q"}:
        packed[name] = np.pad(packed[name], padding).tolist()
    separate = [add_labels({"input_ids": document}) for document in documents]
    actual, expected = (
        lmppl.evaluate(SPY, [*records, {"input_ids": [5]}], per="token") for records in ([packed], separate)
    )
    assert (actual.rows, actual.signature) == (expected.rows, expected.signature)


@pytest.mark.parametrize(
    "options",
    [{}, {"return_flash_attn_kwargs": True, "return_seq_idx": True}, {"return_tensors": "np"}],
    ids=str,
)
def test_a_flattened_batch_has_the_loss_of_transformers(model, scorer, options):
    features = [{"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in DOCUMENTS]
    with torch.no_grad():
        expected = model(**transformers.DataCollatorWithFlattening()(features), use_cache=False).loss.item()
    batch = transformers.DataCollatorWithFlattening(**options)(features)
    as_json = {name: np.asarray(value).tolist() for name, value in batch.items()}
    for record in (batch, as_json):
        assert lmppl.evaluate(scorer, [record], bos="none").loss == pytest.approx(expected, rel=1e-5)


def test_each_row_of_a_padded_batch_is_a_document():
    batch = tiny.create_tokenizer(pad_token="<|endoftext|>")(tiny.SENTENCES[:3], padding=True)
    assert get_scored_ids([batch]) == DOCUMENTS
    assert get_scored_ids([batch], column="input_ids.1") == DOCUMENTS[1:2]


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped", None])
def test_packed_records_have_the_loss_of_trl(tmp_path, strategy):
    import datasets
    import trl

    dataset = datasets.Dataset.from_list(
        [{"prompt": text[:12], "completion": text[12:]} for text in tiny.SENTENCES[:12]]
    )
    options = {
        "packing": bool(strategy),
        "packing_strategy": strategy or "bfd",
        "max_length": 64,
        "per_device_eval_batch_size": 64,
    }
    trainer = trl.SFTTrainer(
        tiny.create_model(),
        trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, disable_tqdm=True, **options),
        train_dataset=dataset,
        eval_dataset=dataset,
        processing_class=tiny.create_tokenizer(),
    )
    expected = trainer.evaluate()["eval_loss"]
    result = lmppl.evaluate(
        trainer.model, trainer.eval_dataset, column="input_ids", tokenizer=tiny.create_tokenizer(), bos="none"
    )
    assert result.loss == pytest.approx(expected, rel=1e-5)
    assert (result.documents > len(trainer.eval_dataset)) == (strategy in ("bfd", "bfd_split"))
    assert len(trainer.eval_dataset) > 1


@pytest.mark.parametrize(("template", "bos"), [(None, "none"), ("<s> $A", "first")])
def test_conditional_log_likelihoods_are_the_reference_log_probs_of_dpo(tmp_path, template, bos):
    import datasets
    import trl

    records = [
        {"prompt": "The river is", "chosen": " wide and slow.", "rejected": " a"},
        {"prompt": "A canal:\n", "chosen": "still water", "rejected": "the sea, café"},
    ]
    options = {"use_cpu": True, "bf16": False, "precompute_ref_log_probs": True, "disable_tqdm": True}
    dataset = trl.DPOTrainer(
        tiny.create_model(),
        ref_model=tiny.create_model(),
        args=trl.DPOConfig(tmp_path, **options),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tiny.create_tokenizer(template),
    ).train_dataset
    scorer = lmppl.load(tiny.create_model(), tokenizer=tiny.create_tokenizer(template), eos=True, bos=bos)
    for column in ("chosen", "rejected"):
        result = lmppl.evaluate(
            scorer, records, column=column, context_column="prompt", separator="", per="document"
        )
        expected = list(dataset[f"ref_{column}_logps"])
        assert [row["log_likelihood"] for row in result.rows] == pytest.approx(expected, rel=1e-5)


IDS, MASK, LABELS = [464, 397, 11, 12], [0, 0, 1, 1], [-100, -100, 11, 12]


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"enc": {"input_ids": IDS, "attention_mask": MASK}}, "enc.input_ids"),
        ({"enc": {"input_ids": IDS, "labels": LABELS}}, "ENC.input_ids"),
        ({"enc": {"input_ids": IDS}, "labels": LABELS}, "enc.input_ids"),
        ({"enc": [{"input_ids": IDS, "labels": LABELS}], "labels": IDS}, "enc.0.input_ids"),
        ({"Input_IDs": IDS, "Attention_Mask": MASK}, None),
        ({"inputIds": IDS, "completionMask": [False, False, True, True]}, "inputIds"),
        ({"tokens": IDS, "labels": LABELS}, "tokens"),
        ({"input_ids": IDS, "shift_labels": [-100, 11, 12, -100]}, None),
        ({"input_ids": IDS, "label_mask": MASK, "labels": 1, "loss_mask": [1] * 4}, None),
        ({"chosen_input_ids": IDS, "chosen_labels": LABELS, "rejected_labels": IDS}, "chosen_input_ids"),
        ({"input_ids_chosen": IDS, "attention_mask_chosen": MASK}, "input_ids_chosen"),
        ({"answer_ids": IDS[2:], "input_ids": IDS, "attention_mask": MASK}, "answer_ids"),
    ],
)
def test_companion_fields_apply_at_any_depth_and_in_any_case(saved, tmp_path, record, column):
    pq.write_table(pa.Table.from_pylist([record] * 2), tmp_path / "a.parquet")
    for data in ([record] * 2, saved("a.jsonl", f"{json.dumps(record)}\n" * 2), tmp_path / "a.parquet"):
        assert get_scored_ids(data, column=column) == [[11, 12]] * 2


def test_companion_fields_apply_in_a_table(saved):
    table = f'id,Input_IDs,Labels,seq_lengths\n7,"{IDS}","{LABELS}","[3, 1]"\n8,"{IDS}",,\n'
    assert get_scored_ids(saved("a.csv", table)) == [[11], [12], IDS]


def test_labels_next_to_a_default_text_field_need_an_explicit_column():
    record = {"text": "a", "input_ids": IDS, "labels": LABELS}
    with pytest.raises(lmppl.InputError, match="--column input_ids to score what a trainer does"):
        get_scored_ids([record])
    assert get_scored_ids([record], column="input_ids") == [[11, 12]]
    assert (
        get_scored_ids([record], column="text")
        == get_scored_ids([record | {"labels": IDS}])
        == get_scored_ids(["a"])
    )


def test_filter_sums_the_documents_of_a_packed_record(saved, tmp_path, scorer):
    records = [pack_documents(DOCUMENTS[:count], "seq_lengths") for count in (2, 3)]
    lmppl.filter(scorer, saved("a.jsonl", "\n".join(map(json.dumps, records))), tmp_path / "out")
    actual = [
        json.loads(line)["log_likelihood"] for line in (tmp_path / "out/a.jsonl").read_text().splitlines()
    ]
    assert actual == pytest.approx([lmppl.evaluate(scorer, [record]).log_likelihood for record in records])


def test_packed_documents_keep_the_fields_of_their_record():
    records = [pack_documents(DOCUMENTS[:count], "seq_lengths") | {"source": count} for count in (2, 3)]
    result = lmppl.evaluate(SPY, records, group_by="source", limit=4)
    assert [(group["group"], group["documents"]) for group in result.groups] == [(2, 2), (3, 2)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"seq_lengths": [2, 3]}, "seq_lengths covers 5 token ids, but the record has 4"),
        ({"cu_seq_lens_q": [0, 3, 2, 4]}, "cu_seq_lens_q gives a document the length -1"),
        ({"position_ids": [7, 8, 0, 1]}, "position_ids has 7 at position 0"),
        ({"position_ids": [0, 1, 5, 6]}, "position_ids has 5 at position 2"),
        ({"position_ids": [0, 1, 0]}, "position_ids has 3 values for 4 token ids"),
        (
            {"position_ids": [0, 1, 0, 1], "seq_lengths": [1, 3]},
            "disagree on a document boundary at position 1",
        ),
        ({"loss_mask": MASK}, "loss_mask is ambiguous"),
        ({"completion_mask": [0, 0.5, 1, 1]}, "completion_mask must be a list of integers"),
        ({"attention_mask": "yes"}, "attention_mask must be a list of integers"),
        ({"labels": LABELS, "Labels": IDS}, "both read as labels"),
    ],
)
def test_an_uninterpretable_companion_field_is_a_bad_record(fields, message):
    with pytest.raises(lmppl.InputError, match=f"item 2: .*{message}.*--skip-bad"):
        get_scored_ids([{"input_ids": IDS}, {"input_ids": IDS} | fields])


def test_an_id_outside_the_vocabulary_does_not_suggest_skipping():
    with pytest.raises(lmppl.InputError, match=r"item 1: the id 700 at position 3 .* any --id-dtype\.$"):
        get_scored_ids([{"input_ids": [5, 6, 7, 700], "seq_lengths": [2, 2]}])
