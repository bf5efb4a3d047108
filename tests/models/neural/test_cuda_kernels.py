"""Each Triton kernel equals its definition in float64, on a GPU or in Triton's interpreter."""

import pytest
import torch
from cuda_helpers import SIMULATED, on_cuda
from forests import attend_each_path, draw_forest, find_paths
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

pytest.importorskip("triton")

from kernel_operations import create_operations

from lmppl.models.neural.engine.precision import MIXED_FLOAT16
from lmppl.models.neural.kernels.cuda import autotune
from lmppl.models.neural.kernels.cuda.attention import Attention
from lmppl.models.neural.kernels.cuda.gated_mlp import GatedMatmul
from lmppl.models.neural.kernels.cuda.norm import Norm
from lmppl.models.neural.kernels.cuda.rope import Rope
from lmppl.models.neural.kernels.norm import NormParameters
from lmppl.models.neural.kernels.packed_attention import AttentionOptions
from lmppl.models.neural.kernels.packed_layout import PackedLayout
from lmppl.models.neural.lm_head import triton_head
from lmppl.models.neural.lm_head.base import LogitTransform
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead

DEVICE, HALF = torch.device("cuda:0"), torch.float16
few_examples = settings(max_examples=20 if SIMULATED else 6)  # on a GPU, most examples compile a kernel
OPERATIONS = create_operations(DEVICE, large=not SIMULATED)


def create_random(*shape, scale=1.0, dtype=HALF):
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    return (torch.randn(shape, generator=generator) * scale).to(dtype).to(DEVICE)


def to_double(tensor):
    return tensor.cpu().double()


def assert_close(actual, expected, tolerance=4e-3):
    torch.testing.assert_close(to_double(actual), expected, atol=tolerance, rtol=tolerance)


@on_cuda
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_configuration_passes_the_autotuners_validation(name):
    operation = OPERATIONS[name]
    errors = [autotune._find_error((operation, config)) for config in operation.get_configs()]
    # RoPE's configurations are two conventions, of which a function follows one.
    assert errors == ([None, autotune._MISMATCH] if "RoPE" in name else [None] * len(errors))


@on_cuda
@few_examples
@given(
    forest=draw_forest(max_length=300, max_count=5),
    heads=st.sampled_from([(1, 1), (2, 1), (4, 2)]),
    dims=st.sampled_from([(8, 8), (24, 16), (80, 80)]),
    window=st.none() | st.integers(1, 250),
    has_softcap=st.booleans(),
    has_sinks=st.booleans(),
    data=st.data(),
)
def test_attention_equals_each_branch_alone(forest, heads, dims, window, has_softcap, has_sinks, data):
    layout = PackedLayout.from_lengths(*forest)
    query, key = create_random(len(layout), sum(heads), dims[0]).split(heads, 1)
    value = create_random(heads[1], len(layout), dims[1]).transpose(0, 1)
    options = AttentionOptions(
        0.3, window, 2.0 if has_softcap else None, create_random(heads[0]) if has_sinks else None
    )
    operation = Attention(DEVICE, HALF, *heads, *dims, bool(window), has_softcap, has_sinks, "deep")
    config = data.draw(st.sampled_from(operation.get_configs()))
    expected = attend_each_path(query, key, value, find_paths(*forest), *vars(options).values())
    assert_close(operation.run_triton(config, query, key, value, layout, options), expected)


@on_cuda
@few_examples
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 3), st.integers(2, 300)),
    is_centered=st.booleans(),
    has_addend=st.booleans(),
)
def test_norm_equals_its_definition(shape, is_centered, has_addend):
    token_count, head_count, size = shape
    # A slice of a wider tensor, with values that 16 bits could not hold.
    states = create_random(token_count, head_count + 1, size, scale=1e5, dtype=torch.float32)[:, 1:]
    addend = create_random(*shape, scale=1e4) if has_addend else None
    weight, bias = create_random(2, size)
    norm = NormParameters(weight, bias if is_centered else None, 1e9, 1.0, is_centered)
    operation = Norm(DEVICE, HALF, size, torch.float32, HALF, is_centered, is_centered, has_addend)
    sums, outputs = operation.run_triton(*operation.get_configs(), states, addend, norm)
    expected_sums = to_double(states) + (to_double(addend) if has_addend else 0)
    values = expected_sums - is_centered * expected_sums.mean(2, keepdim=True)
    values = values / (values.square().mean(2, keepdim=True) + 1e9).sqrt()
    assert_close(sums, expected_sums, 1e-6)
    assert_close(outputs, values * (to_double(weight) + 1) + is_centered * to_double(bias))


@on_cuda
@few_examples
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 50)),
    dims=st.sampled_from([(8, 8), (80, 20), (96, 96)]),
)
def test_rope_equals_the_models_function(shape, dims):
    head_dim, angle_count = dims
    query, key = create_random(*shape, 5, head_dim).transpose(1, 2).split([3, 2], 1)
    cos, sin = create_random(2, 1, shape[1], angle_count, scale=0.5)
    operation = Rope(DEVICE, HALF, apply_rotary_pos_emb, "neox", 3, 2, head_dim, angle_count, HALF)
    expected = apply_rotary_pos_emb(*map(to_double, (query, key, cos, sin)))
    actual = operation.run_triton(operation.get_configs()[0], query, key, cos, sin)
    assert_close(torch.cat(actual, 1), torch.cat(expected, 1))


@on_cuda
@few_examples
@given(
    shape=st.tuples(st.integers(1, 300), st.integers(1, 20), st.integers(1, 40)),
    is_gelu=st.booleans(),
    data=st.data(),
)
def test_gated_matmul_equals_its_definition(shape, is_gelu, data):
    token_count, hidden_size, size = shape[0], 8 * shape[1], 8 * shape[2]
    states, weight = create_random(token_count, hidden_size), create_random(2 * size, hidden_size, scale=0.1)
    operation = GatedMatmul(DEVICE, HALF, hidden_size, size, is_gelu)
    gate, up = (to_double(states) @ to_double(weight).T).chunk(2, 1)
    activated = torch.nn.functional.gelu(gate, approximate="tanh") if is_gelu else gate * gate.sigmoid()
    config = data.draw(st.sampled_from(operation.get_configs()))
    assert_close(operation.run_triton(config, states, weight), activated * up)


def create_head(row_count, vocab_size, hidden_size, variant):
    """Return a head with its input, and its log-probabilities. The weight has spare rows beyond the vocabulary."""
    states, weight = (
        create_random(row_count, hidden_size),
        create_random(vocab_size + 3, hidden_size, scale=0.4),
    )
    # Pythia's logits lie near 1,000.
    bias = create_random(vocab_size + 3, dtype=torch.float32) + 1000 if variant == "bias" else None
    transform = LogitTransform(vocab_size, *{"scale": (0.3,), "softcap": (2.0, 25.0)}.get(variant, ()))
    logits = (to_double(states) @ to_double(weight).T + (0 if bias is None else to_double(bias)))[
        :, :vocab_size
    ]
    logits = (
        transform.cap * (logits * transform.scale / transform.cap).tanh()
        if transform.cap
        else logits * transform.scale
    )
    return (ChunkedLMHead(weight, bias, transform, MIXED_FLOAT16, DEVICE), states), logits.log_softmax(1)


@on_cuda
@few_examples
@given(
    row_count=st.integers(1, 300),
    vocab_size=st.integers(1, 700),
    variants=st.lists(st.sampled_from(["plain", "bias", "scale", "softcap"]), min_size=1, max_size=2),
    data=st.data(),
)
def test_the_lm_head_equals_a_plain_softmax(row_count, vocab_size, variants, data):
    heads = [create_head(row_count, vocab_size, 72 - 16 * index, name) for index, name in enumerate(variants)]
    inputs, (log_probs, *reference_log_probs) = zip(*heads, strict=True)
    targets = torch.arange(row_count) * 31 % vocab_size
    targets[::3], targets[-1] = log_probs.argmax(1)[::3], vocab_size - 1
    shapes = tuple(triton_head.HeadShape.from_head(head) for head, _ in inputs)
    operation = triton_head.HeadScores(DEVICE, HALF, shapes, accuracy=True, entropy=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton_head, "MAX_TABLE_ENTRIES", 1)  # so that the rows take several launches
        outputs = operation.run_triton(
            data.draw(st.sampled_from(operation.get_configs())), targets.to(DEVICE), inputs
        )
    assert_close(outputs["log_probs"], log_probs[range(row_count), targets], 3e-4)
    assert_close(outputs["entropy"], -(log_probs.exp() * log_probs).sum(1), 3e-4)
    assert torch.equal(outputs["correct"].cpu(), log_probs.argmax(1) == targets)
    for reference in reference_log_probs:
        assert_close(outputs["kl"], (reference.exp() * (reference - log_probs)).sum(1), 3e-4)
        assert_close(outputs["reference_log_probs"], reference[range(row_count), targets], 3e-4)
        assert torch.equal(outputs["agreed"].cpu(), log_probs.argmax(1) == reference.argmax(1))
