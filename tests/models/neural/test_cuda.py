"""The CUDA path. These tests need no network, and run on a GPU or, in a process of their own, on a simulated one."""

import copy
import random
from functools import cache
from unittest import mock

import pytest
import reference
import simulated_cuda
import tiny
import torch
import transformers
from architectures import TEXTS
from cuda_helpers import (
    LONG,
    SHAPE,
    SIMULATED,
    compute_reference_total,
    create_cpu_model,
    create_model_pair,
    each_gpu,
    evaluate_and_record,
    load_scorer,
    on_cuda,
    shorten_precision_sample,
    simulated,
)
from reference import approx_reference_total
from simulated_cuda import T4, gpu, to_cuda

import lmppl
from lmppl.metrics.scored_chunk import ScoreAggregator

MAIN = ["gpt2", "llama", "qwen3", "gpt_neox", "gemma3_text", "mistral", "mixtral", "phi3"]


@pytest.fixture(autouse=True)
def fresh_device(tuned):
    simulated_cuda.reset()


@pytest.fixture
def short_sample(monkeypatch):
    shorten_precision_sample(monkeypatch)


@on_cuda
@pytest.mark.parametrize("model_type", [*MAIN, "gemma2", "gpt_oss", "bloom", "mamba"])
def test_exact_equals_the_cpu_even_where_the_caller_allows_tf32(model_type):
    on_cpu, model = create_model_pair(model_type, gain=0.25)
    expected = reference.score_texts(on_cpu, tiny.create_tokenizer(), TEXTS[1:], window=48, stride=20)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        scorer = load_scorer(model, precision="exact")
        actual = tiny.compute_token_scores(scorer, TEXTS[1:], window=48, stride=20)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    assert actual == pytest.approx(expected, abs=3e-4)
    assert ["install mamba-ssm" in note for note in scorer._engine.notes] == [True] * (model_type == "mamba")


def create_default_model(model_type):
    return create_cpu_model(model_type, torch.float32 if model_type == "gpt2" else torch.bfloat16)


@cache
def approx_default_total(model_type, token_count):
    return approx_reference_total(create_default_model(model_type), [*LONG, *TEXTS], token_count, window=128)


@on_cuda
@each_gpu
@pytest.mark.parametrize("model_type", MAIN)
def test_the_default_job_is_fast_and_accurate(monkeypatch, model_type, capability):
    simulated_cuda.reset(capability=capability)
    if capability == T4 and model_type != "mixtral":  # the H100 has run the same policy on the full sample
        shorten_precision_sample(monkeypatch)
    model = to_cuda(create_default_model(model_type))
    result, record = evaluate_and_record(load_scorer(model), [*LONG, *TEXTS], window=128)
    experts = model_type == "mixtral" and torch.cuda.get_device_capability() >= (8, 0)
    assert (result.precision, result.notes) == ("mixed-bfloat16" if experts else "mixed-float16", [])
    assert result.log_likelihood == approx_default_total(model_type, result.tokens)
    if SIMULATED:
        assert {dtype for _, dtype in record.flops} == {torch.bfloat16 if experts else torch.float16}
        assert {kernel for kernel, *_ in record.attention} <= {"flash", "efficient"}
        if model_type != "mixtral" or experts:  # a T4 has no grouped matmul, and casts the router
            assert (record.syncs, record.weight_casts) == ({}, 0)


@simulated
@each_gpu
def test_exact_takes_no_quadratic_attention_for_shared_keys(capability):
    simulated_cuda.reset(capability=capability)
    _, record = evaluate_and_record(
        load_scorer(create_model_pair(dtype=torch.bfloat16)[1], precision="exact"), LONG, window=128
    )
    assert ({kernel for kernel, *_ in record.attention}, record.syncs) == ({"efficient"}, {})


@on_cuda
@pytest.mark.parametrize("model_type", ["bert", "t5"])
def test_masked_and_encoder_decoder_models_equal_the_cpu(model_type):
    auto = transformers.AutoModelForMaskedLM if model_type == "bert" else transformers.AutoModelForSeq2SeqLM
    options = {"pad_token_id": 2} | (
        {"decoder_start_token_id": 0, "d_kv": 8, "d_ff": 48} if model_type == "t5" else {}
    )
    records = [
        {"source": a, "text": b[:40]} for a, b in zip(tiny.SENTENCES, tiny.SENTENCES[1:6], strict=False)
    ]
    settings = {
        "tokenizer": tiny.create_tokenizer("<s> $A <|endoftext|>", mask_token="<mask>"),
        "context_column": "source",
    }
    (expected, _), (actual, record) = (
        evaluate_and_record(lmppl.load(m, **settings), records)
        for m in create_model_pair(model_type, auto=auto, **options)
    )
    assert (actual.perplexity, actual.notes) == (pytest.approx(expected.perplexity, rel=0.002), [])
    assert record.syncs == {}


@simulated
@pytest.mark.usefixtures("short_sample")
def test_the_device_has_work_queued_whenever_the_host_waits_or_adds_up(monkeypatch):
    monkeypatch.setattr("lmppl.windowing.chunk_stream.FIRST_CHUNK_BYTES", 1500)
    monkeypatch.setattr("lmppl.windowing.chunk_stream.MAX_CHUNK_BYTES", 1500)
    add = ScoreAggregator._sum_by_document
    monkeypatch.setattr(
        ScoreAggregator,
        "_sum_by_document",
        lambda *arguments: gpu.record.events.append("add") or add(*arguments),
    )
    texts = [f"{number} {sentence}" for number, sentence in enumerate(tiny.SENTENCES)]
    scorer = load_scorer(create_model_pair()[1], batch_tokens=256)
    _, record = evaluate_and_record(scorer, texts)
    events = record.events
    last = len(events) - events[::-1].index("record")
    assert (record.syncs, events.count("record")) == ({}, events.count("wait"))
    assert events[:last].count("add") >= 2
    assert all(events[:index].count("record") > events[:index].count("wait") for index in range(1, last))


@on_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("short_sample")
def test_a_checkpoint_loads_onto_the_gpu_and_its_weights_are_cast_once(tmp_path, dtype):
    directory = tiny.save_checkpoint(tmp_path, tiny.create_model(**SHAPE).to(dtype))
    with simulated_cuda.cpu_only():
        expected = tiny.compute_token_scores(directory, LONG, device="cpu")
    scorer = lmppl.load(directory)
    assert tiny.compute_token_scores(scorer, LONG) == pytest.approx(expected, abs=2e-3)
    gpu.record = simulated_cuda.Record()
    again = lmppl.evaluate(scorer, LONG)
    assert (again.precision, again.notes, gpu.record.weight_casts, gpu.record.syncs) == (
        "mixed-float16",
        [],
        0,
        {},
    )


@on_cuda
def test_the_checksum_on_the_device_sees_any_weight():
    _, model = create_model_pair(hidden_size=64)
    scorer, signatures = load_scorer(model, precision="exact"), set()
    for row, column in [(0, 0), (301, 17), (699, 63)]:
        with torch.no_grad():
            model.lm_head.weight[row, column] += 1
        signatures.add(lmppl.evaluate(scorer, TEXTS[1:3]).signature)
    assert len(signatures) == 3
    assert lmppl.evaluate(load_scorer(model, precision="exact"), TEXTS[1:3]).signature in signatures


@on_cuda
@pytest.mark.usefixtures("short_sample")
def test_kl_equals_the_cpus():
    (base, base_on_gpu), (variant, variant_on_gpu) = (
        create_model_pair(),
        create_model_pair(dtype=torch.bfloat16, seed=1),
    )
    with simulated_cuda.cpu_only():
        expected = lmppl.evaluate(load_scorer(variant), LONG, reference=load_scorer(base), accuracy=True)
    actual, record = evaluate_and_record(
        load_scorer(variant_on_gpu),
        LONG,
        reference=load_scorer(base_on_gpu, precision="exact"),
        accuracy=True,
    )
    assert (actual.kl_divergence, record.syncs) == (pytest.approx(expected.kl_divergence, rel=0.002), {})
    assert (actual.top1_agreement, actual.accuracy) == pytest.approx(
        (expected.top1_agreement, expected.accuracy), abs=0.002
    )


@on_cuda
@each_gpu
def test_a_batch_that_overflows_is_rerun(capability):
    simulated_cuda.reset(capability=capability)
    on_cpu = tiny.create_model(**SHAPE)
    on_cpu.model.embed_tokens.weight.data[tiny.create_tokenizer().encode("#")] = 1e6  # past float16
    texts = ["A # river", *tiny.SENTENCES[:3]]
    result = lmppl.evaluate(load_scorer(to_cuda(copy.deepcopy(on_cpu))), texts, batch_tokens=1)
    overflow_policy = "mixed-bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float32"
    assert result.notes == [f"1 of the batches overflowed and ran again in {overflow_policy}"]
    assert result.log_likelihood == approx_reference_total(on_cpu, texts, result.tokens)


@on_cuda
@pytest.mark.usefixtures("short_sample")
def test_running_out_of_memory_shrinks_the_batch():
    scorer = load_scorer(create_model_pair(hidden_size=64, intermediate_size=2048)[1], window=64, stride=64)
    words = tiny.TEST.split()
    texts = [" ".join(random.Random(n).sample(words, len(words))) for n in range(8 if SIMULATED else 200)]
    expected = lmppl.evaluate(scorer, texts, batch_tokens=512).log_likelihood
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved() + ((12 if SIMULATED else 300) << 20)
    if SIMULATED:
        gpu.memory = (memory_limit,)
    else:
        torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    try:
        with mock.patch.object(torch.cuda, "empty_cache", wraps=torch.cuda.empty_cache) as empty_cache:
            actual = lmppl.evaluate(scorer, texts, batch_tokens=10**6)
    finally:
        if not SIMULATED:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert empty_cache.called
    assert actual.log_likelihood == pytest.approx(expected, rel=1e-4)


@on_cuda
def test_a_model_that_is_spread_over_the_gpu_and_the_cpu_equals_the_cpu(checkpoint):
    device_map = {"model.embed_tokens": "cuda:0", "model.rotary_emb": "cuda:0", "model.layers.0": "cuda:0"}
    device_map |= {"model.layers.1": "cpu", "model.norm": "cpu", "lm_head": "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, device_map=device_map, use_kernels=False
    )
    result = lmppl.evaluate(model, TEXTS, precision="exact")
    assert result.log_likelihood == pytest.approx(
        compute_reference_total(tiny.create_model(), TEXTS, window=256), rel=1e-5
    )
    assert result.notes == ["some weights are offloaded, and are fetched again for each batch"]


@simulated
def test_the_batches_of_a_spread_model_fit_its_fullest_gpu(checkpoint, model_runners):
    simulated_cuda.reset(count=2)
    device_map = {"model.embed_tokens": "cuda:0", "model.rotary_emb": "cuda:0", "model.layers.0": "cuda:0"}
    device_map |= {"model.layers.1": "cuda:1", "model.norm": "cuda:1", "lm_head": "cuda:1"}
    scorer = lmppl.load(
        transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint, device_map=device_map, use_kernels=False
        ),
        precision="exact",
    )
    gpu.memory = (80 << 30, simulated_cuda.allocated[1] + (8 << 20))
    result, record = evaluate_and_record(scorer, LONG, window=64)
    assert max(rows * length for _, rows, length in record.attention) <= 1024
    assert (result.log_likelihood, result.notes) == (
        pytest.approx(compute_reference_total(tiny.create_model(), LONG, window=64), rel=1e-5),
        [],
    )


@simulated
def test_a_gpu_for_which_torch_has_no_kernels_is_not_chosen(checkpoint, caplog):
    simulated_cuda.reset(broken={"kernels"})
    assert lmppl.evaluate(checkpoint, TEXTS[:3]).precision == "float32"
    assert "no kernel image" in caplog.text
    with pytest.raises(lmppl.InputError, match="can't run on this GPU"):
        lmppl.evaluate(checkpoint, TEXTS[:3], device="cuda")


@on_cuda
@pytest.mark.parametrize("is_installed", [False, True])
@pytest.mark.usefixtures("short_sample")
def test_a_note_names_the_package_that_a_hybrid_model_lacks(is_installed):
    options = {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    options |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    on_cpu, model = create_model_pair(
        "qwen3_5_text", **options, linear_key_head_dim=16, linear_value_head_dim=16
    )
    with mock.patch("lmppl.models.neural.engine.model_config.find_spec", return_value=is_installed):
        result = lmppl.evaluate(load_scorer(model), TEXTS[:4])
        assert lmppl.evaluate(load_scorer(on_cpu), TEXTS[:1]).notes == []
    assert ["install flash-linear-attention" in note for note in result.notes] == [True] * (not is_installed)
    assert result.log_likelihood == approx_reference_total(on_cpu, TEXTS[:4], result.tokens)
