"""The int8 LM head. On a CPU without VNNI, the int8 matmul is emulated exactly."""

from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.models.neural.engine import engine
from lmppl.models.neural.engine.devices import has_int8
from lmppl.models.neural.engine.precision import INT8_HEAD, get_fast_policies
from lmppl.models.neural.kernels.cpu_matmul import CPU
from lmppl.models.neural.lm_head import int8
from lmppl.models.neural.lm_head.base import LogitTransform
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead
from lmppl.models.neural.lm_head.softmax import OutputOptions

OUT_OF_DISTRIBUTION_TEXTS = [
    "自从有了城市，人们便沿着河流修建道路和桥梁，把粮食运到远方的市场去。冬天水位很低，船只只能停在港口等待春天。",
    "def merge(left, right):\n    out = []\n    while left and right:\n        out.append(min(left, right).pop(0))\n",
]


@pytest.fixture(autouse=True, scope="module")
def emulate_int8_matmul():
    matmul = torch._int_mm if has_int8(CPU) else lambda x, y: (x.float() @ y.float()).int()
    with (
        mock.patch.object(engine, "get_fast_policies", return_value=[INT8_HEAD]),
        mock.patch.object(torch, "_int_mm", matmul),
    ):
        yield


@given(
    vocab_size=st.integers(40, 4000),
    hidden_size=st.integers(3, 70),
    row_count=st.integers(1, 40),
    input_scale=st.sampled_from([0, 0.1, 1, 300]),
    cap=st.sampled_from([None, 5.0]),
)
def test_the_error_is_bounded_for_rows_unlike_the_calibration_data(
    vocab_size, hidden_size, row_count, input_scale, cap
):
    generator = torch.Generator().manual_seed(vocab_size)
    weight, bias, calibration_states, x = (
        torch.randn(shape, generator=generator)
        for shape in [(vocab_size, hidden_size), vocab_size, (50, hidden_size), (row_count, hidden_size)]
    )
    weight = weight * torch.linspace(0.01, 1, hidden_size) + 0.1
    x = input_scale * x
    targets = vocab_size - 1 - torch.arange(row_count)
    head = int8.Int8LMHead(
        ChunkedLMHead(weight, bias, LogitTransform(vocab_size, 1, cap), INT8_HEAD, CPU), calibration_states
    )
    logits = x.double() @ weight.double().T + bias
    expected = (cap * (logits / cap).tanh() if cap else logits).log_softmax(1)[range(row_count), targets]
    assert (
        head.score(x, targets, OutputOptions())["log_probs"] - expected
    ).abs().max() < 5 * int8.MAX_LOGIT_ERROR


def test_a_model_with_huge_logits_stays_accurate_on_out_of_distribution_text():
    name, settings = "EleutherAI/pythia-14m", {"per": "token", "accuracy": True, "entropy": True}
    exact, fast = (
        lmppl.evaluate(name, OUT_OF_DISTRIBUTION_TEXTS, precision=p, **settings) for p in ("exact", "fast")
    )
    assert (fast.precision, fast.notes) == ("int8-head", [])
    assert "precision=int8-head" in fast.signature
    for column in ("log_likelihood", "entropy"):
        errors = [
            fast_row[column] - exact_row[column]
            for fast_row, exact_row in zip(fast.rows, exact.rows, strict=True)
        ]
        assert 0 < np.sqrt(np.mean(np.square(errors))) < 0.04


@mock.patch.object(int8, "FLOAT32_VOCAB_SIZE", 0)
def test_a_change_to_the_callers_lm_head_is_detected():
    model, tokenizer = tiny.create_model(gain=0.1), tiny.create_tokenizer()
    fast, exact = (lmppl.load(model, tokenizer=tokenizer, precision=p) for p in ("fast", "exact"))
    before = lmppl.evaluate(fast, [tiny.TEST])
    model.lm_head.weight.data[5:200, 7] += 1
    after = lmppl.evaluate(fast, [tiny.TEST])
    assert after.precision == "int8-head"
    assert after.perplexity != pytest.approx(before.perplexity, rel=0.01)
    assert after.perplexity == pytest.approx(lmppl.evaluate(exact, [tiny.TEST]).perplexity, rel=0.002)


def test_a_small_lm_head_is_not_quantized():
    with mock.patch("lmppl.models.neural.engine.precision.has_int8", return_value=True):
        assert [INT8_HEAD in get_fast_policies(CPU, False, fraction) for fraction in (0.07, 0.3)] == [
            False,
            True,
        ]
