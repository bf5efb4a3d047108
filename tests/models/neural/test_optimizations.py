"""An optimization that is incorrect, unavailable or slower is disabled, and the scores stay correct."""

import gc
import weakref
from functools import cache
from unittest import mock

import pytest
import reference
import tiny
import torch
import transformers
from architectures import TEXTS
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.models.neural.kernels import cpu_matmul, cpu_prepacking
from lmppl.models.neural.optimizations.cpu import blocked_attention
from lmppl.models.neural.optimizations.cpu.linear_layers import Linear
from lmppl.models.neural.optimizations.cpu.prepacked_weights import WeightPrepacking
from lmppl.models.neural.optimizations.scored_positions import AtScoredPositions

pytestmark = pytest.mark.usefixtures("tuned")
needs_onednn = pytest.mark.skipif(not cpu_matmul.is_x86(cpu_matmul.CPU), reason="oneDNN is used only on x86")


def assert_matches_reference(
    model, expected_note=None, texts=TEXTS[:8], source=None, expected=None, **protocol
):
    protocol = {"window": 64} | protocol
    result = lmppl.evaluate(
        source or model, texts, tokenizer=tiny.create_tokenizer(), per="token", **protocol
    )
    expected = expected or reference.score_texts(model, tiny.create_tokenizer(), texts, **protocol)
    assert [row["log_likelihood"] for row in result.rows] == pytest.approx(expected, abs=2e-4)
    assert [expected_note in note for note in result.notes] == ([True] if expected_note else [])


@pytest.fixture
def autotune_mock():
    """Yield a mock whose return value decides autotuning, regardless of which backend is faster on this CPU."""
    cached_functions = (
        cpu_matmul._is_onednn_usable,
        cpu_matmul._autotune_onednn,
        cpu_prepacking.select_prepacked_type,
    )
    for function in cached_functions:
        function.cache_clear()
    with (
        mock.patch.object(cpu_matmul, "is_candidate_faster", return_value=True) as is_onednn_faster,
        mock.patch.object(cpu_prepacking, "has_unlimited_address_space", return_value=True),
    ):
        yield is_onednn_faster
    for function in cached_functions:
        function.cache_clear()


def get_backend_names(runner):
    """Return the class name of each linear layer's prepacked weight, or else of its matmul backend."""
    layers = (module for module in runner.modules() if isinstance(module, Linear))
    return {
        type(
            m.shared_weight.values
            if isinstance(m.shared_weight.values, cpu_prepacking.PrepackedWeight)
            else m.backend
        ).__name__
        for m in layers
    }


def test_an_unknown_function_after_the_head_is_replayed(model_runners):
    model = tiny.create_model()
    model.register_forward_hook(lambda _, __, out: setattr(out, "logits", out.logits + out.logits.sin()))
    assert_matches_reference(model)
    assert type(model_runners[-1].lm_head).__name__ == "ReplayedLMHead"


def test_an_unused_lm_head_falls_back_to_full_logits():
    model, unused = tiny.create_model(), torch.nn.Linear(32, tiny.VOCABULARY)
    model.get_output_embeddings = lambda: unused
    assert_matches_reference(model, "logits of every position")


def test_a_misnamed_activation_is_not_fused(model_runners):
    class NewGELUActivation(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    model = tiny.create_model()
    model.model.layers[0].mlp.act_fn = NewGELUActivation()
    assert_matches_reference(model)
    assert {module.activation for module in model_runners[-1].modules() if isinstance(module, Linear)} == {
        None
    }


def test_a_model_that_mixes_sequences_is_not_batched():
    model = tiny.create_model("bloom")  # one that has padded batches
    model.transformer.ln_f.register_forward_hook(lambda module, inputs, states: states + states.mean(0))
    assert_matches_reference(model, "one at a time")


def test_a_last_layer_that_mixes_positions_computes_them_all(model_runners):
    class Mixing(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    model = tiny.create_model()
    model.model.layers[-1].mlp.act_fn = Mixing()
    assert_matches_reference(model, stride=8)
    assert not any(isinstance(module, AtScoredPositions) for module in model_runners[-1].modules())


def test_blocked_attention_is_validated_on_a_long_sequence():
    def return_zeros(query, key, value, scale):
        return torch.zeros_like(query).transpose(1, 2)

    with mock.patch.object(blocked_attention, "run_blocked_attention", return_zeros):
        assert_matches_reference(
            tiny.create_model(max_position_embeddings=700),
            "attention uses torch's SDPA kernel",
            [tiny.TEST],
            window=700,
        )


def test_an_optimization_that_fails_only_on_a_real_batch_is_disabled():
    original = blocked_attention.run_blocked_attention

    def fail_on_long_input(query, *args):
        if query.shape[2] > 500:
            raise RuntimeError("could not create a primitive")
        return original(query, *args)

    with mock.patch.object(blocked_attention, "run_blocked_attention", fail_on_long_input):
        assert_matches_reference(
            tiny.create_model(max_position_embeddings=700),
            "could not create a primitive",
            [tiny.TEST],
            window=700,
        )


@given(
    seq_len=st.integers(1, 600),
    kv_head_count=st.integers(1, 3),
    group_size=st.integers(1, 3),
    batch_size=st.integers(1, 2),
)
def test_blocked_attention_equals_the_naive_expression(seq_len, kv_head_count, group_size, batch_size):
    generator = torch.Generator().manual_seed(seq_len)
    shapes = [(kv_head_count * group_size, 6), (kv_head_count, 6), (kv_head_count, 5)]
    query, key, value = (
        4 * torch.randn(batch_size, seq_len, *shape, generator=generator).transpose(1, 2) for shape in shapes
    )
    keys, values = (part.double().repeat_interleave(group_size, 1) for part in (key, value))
    scores = 0.7 * query.double() @ keys.mT + torch.full((seq_len, seq_len), -torch.inf).triu(1)
    actual = blocked_attention.run_blocked_attention(query, key, value, 0.7)
    assert torch.allclose(actual.double(), (scores.softmax(-1) @ values).transpose(1, 2), atol=2e-4)


@cache
def compute_long_reference(model_type):
    model = tiny.create_model(model_type, max_position_embeddings=700)
    return reference.score_texts(model, tiny.create_tokenizer(), [tiny.TEST, *TEXTS], window=700)


@needs_onednn
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "opt", "gpt_neox"])
@pytest.mark.parametrize(
    "backend", ["OneDnnBackend", "MatmulBackend", "OneDnnPrepackedWeight", "MklPrepackedWeight"]
)
def test_every_matmul_backend_matches_the_reference(autotune_mock, model_runners, model_type, backend):
    autotune_mock.return_value = "OneDnn" in backend
    with mock.patch.object(WeightPrepacking, "should_apply", return_value="Prepacked" in backend):
        assert_matches_reference(
            tiny.create_model(model_type, max_position_embeddings=700),
            texts=[tiny.TEST, *TEXTS],
            expected=compute_long_reference(model_type),
            window=700,
        )
    assert get_backend_names(model_runners[-1]) == {backend}


@needs_onednn
@pytest.mark.parametrize(
    "prepacked_type", [cpu_prepacking.OneDnnPrepackedWeight, cpu_prepacking.MklPrepackedWeight]
)
@given(
    shape=st.tuples(st.integers(1, 700), st.integers(1, 600), st.integers(1, 900)),
    threads=st.tuples(st.integers(1, 5), st.integers(1, 3)),
)
def test_a_prepacked_weight_supports_any_row_count_and_thread_count(prepacked_type, shape, threads):
    x, weight = cpu_matmul.create_random_operands(shape, torch.float32)
    bias, saved_thread_count = weight[:, 0].contiguous(), torch.get_num_threads()
    try:
        torch.set_num_threads(threads[0])
        prepacked = prepacked_type(weight - 0.5)
        torch.set_num_threads(threads[1])
        actual = prepacked.apply_linear(x[None], bias, "tanh-gelu")
    finally:
        torch.set_num_threads(saved_thread_count)
    expected = torch.nn.functional.gelu(x.double() @ (weight - 0.5).double().T + bias, approximate="tanh")
    assert torch.allclose(actual.double(), expected[None], atol=1e-4)
    assert torch.equal(prepacked.to_dense(), weight - 0.5)


@needs_onednn
@pytest.mark.parametrize("call", ["prepack", "apply_linear"])
@pytest.mark.parametrize("effect", [AttributeError("no such operator"), lambda first, *_: first * 0])
def test_a_missing_or_incorrect_onednn_operator_falls_back_to_mkl(
    autotune_mock, model_runners, checkpoint, call, effect
):
    with mock.patch.object(cpu_matmul.OneDnnBackend, call, side_effect=effect):
        assert_matches_reference(tiny.create_model(), source=checkpoint)
    assert get_backend_names(model_runners[-1]) == {"MklPrepackedWeight"}


@needs_onednn
def test_the_original_weight_is_kept_if_prepacking_is_incorrect(autotune_mock, checkpoint):
    original = cpu_matmul.OneDnnBackend.apply_linear

    def corrupt_one_weight(backend, x, weight, *args):
        return original(backend, x, weight, *args) * (0 if weight.is_mkldnn and len(weight) == 48 else 1)

    with mock.patch.object(cpu_matmul.OneDnnBackend, "apply_linear", corrupt_one_weight):
        assert_matches_reference(tiny.create_model(), "instead of being prepacked", source=checkpoint)


@needs_onednn
@pytest.mark.parametrize("is_onednn_faster", [True, False])
@pytest.mark.parametrize(("model_type", "dtype"), [("gpt2", torch.float32), ("llama", torch.bfloat16)])
def test_a_checkpoints_weights_are_prepacked_in_place(
    autotune_mock, tmp_path, model_type, dtype, is_onednn_faster
):
    autotune_mock.return_value = is_onednn_faster
    tiny.save_checkpoint(tmp_path, tiny.create_model(model_type).to(dtype))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    scorer = lmppl.load(tmp_path, device="cpu", tokenizer=(tokenizer := tiny.create_tokenizer()))
    layers = [module for module in scorer._engine.probe_factory.model.modules() if isinstance(module, Linear)]
    originals = [weakref.ref(layer.shared_weight.values.untyped_storage()) for layer in layers]
    for texts in (TEXTS[:1], TEXTS, TEXTS[:1]):
        expected = reference.score_texts(model, tokenizer, texts, window=64)
        assert tiny.compute_token_scores(scorer, texts, window=64) == pytest.approx(expected, abs=2e-4)
    gc.collect()
    assert [original() is None for original in originals] == [True] * {"gpt2": 8, "llama": 14}[model_type]


def test_weights_that_the_model_reads_directly_stay_accessible(autotune_mock, tmp_path):
    model = tiny.create_model()
    original = type(model.model.layers[0].self_attn).forward

    def forward(attention, *args, **options):
        states, weights = original(attention, *args, **options)
        return states + attention.q_proj.weight[:, 0], weights

    with mock.patch.object(type(model.model.layers[0].self_attn), "forward", forward):
        assert_matches_reference(model, source=tiny.save_checkpoint(tmp_path, model))
