"""A job on CUDA runs Triton's kernels where they are valid and faster, and torch's operations elsewhere."""

from unittest import mock

import pytest
import simulated_cuda
import tiny
import torch
from architectures import ENDINGS, TEXTS
from cuda_helpers import (
    SIMULATED,
    create_model_pair,
    evaluate_and_record,
    load_scorer,
    on_cuda,
    shorten_precision_sample,
)
from reference import approx_reference_total

triton = pytest.importorskip("triton")

import lmppl  # noqa: E402
from lmppl.models.neural.kernels.cuda import autotune, tuning_cache  # noqa: E402
from lmppl.models.neural.kernels.cuda.gated_mlp import GatedMatmul  # noqa: E402
from lmppl.models.neural.kernels.cuda.norm import Norm  # noqa: E402
from lmppl.models.neural.kernels.cuda.operation import Operation  # noqa: E402
from lmppl.models.neural.optimizations.cuda import triton_kernels  # noqa: E402
from lmppl.models.neural.optimizations.cuda.triton_modules import ResidualBranch  # noqa: E402

# A text of several windows, a single token, short texts, a shared prefix and a duplicate.
JOB_TEXTS = [*TEXTS[:5], *ENDINGS[:5], ENDINGS[0]]
ALL_OPERATIONS = {"Attention", "Norm", "Rope", "GatedMatmul", "HeadScores"}
# For each architecture: the operations that it has, and the residual sums in its two layers that a norm absorbs.
EXPECTED_FUSIONS = {
    "llama": (ALL_OPERATIONS, 4),
    "qwen3": (ALL_OPERATIONS, 4),
    "gemma2": (ALL_OPERATIONS, 4),
    "gemma3_text": (ALL_OPERATIONS, 4),
    "mistral": (ALL_OPERATIONS, 4),
    "gpt_oss": (ALL_OPERATIONS - {"GatedMatmul"}, 2),
    "mixtral": (ALL_OPERATIONS - {"GatedMatmul"}, 4),
    "gpt2": (ALL_OPERATIONS - {"GatedMatmul", "Rope"}, 4),
    "gpt_neox": (ALL_OPERATIONS - {"GatedMatmul"}, 0),
    "phi3": (ALL_OPERATIONS - {"Attention"}, 4),  # its long RoPE keeps padded batches
}


@pytest.fixture(autouse=True)
def long_job(tuned, tmp_path, monkeypatch):
    """Start with no cached choice, and let any job amortize tuning. The first valid configuration wins."""
    simulated_cuda.reset()
    shorten_precision_sample(monkeypatch)
    get_path = tuning_cache._get_path
    monkeypatch.setattr(tuning_cache, "_get_path", lambda *args: tmp_path / get_path(*args).name)
    monkeypatch.setattr(autotune, "RESULTS", {})
    monkeypatch.setattr(autotune, "VALIDATION_TOKENS", 70)
    monkeypatch.setattr(autotune, "measure_calls", lambda calls: [len(calls), *range(len(calls) - 1)])
    monkeypatch.setattr(triton_kernels, "MIN_TUNING_SECONDS", 0)
    monkeypatch.setattr(triton_kernels, "MIN_LOADING_SECONDS", 0)


def get_triton_operations():
    """Return the types of operation for which every shape runs a kernel."""
    names = {type(operation).__name__ for operation in autotune.RESULTS}
    return names - {
        type(operation).__name__ for operation, result in autotune.RESULTS.items() if not result.config
    }


def assert_matches_reference(model_pair, notes=()):
    result = lmppl.evaluate(load_scorer(model_pair[1]), TEXTS[:4], window=64)
    assert result.log_likelihood == approx_reference_total(model_pair[0], TEXTS[:4], result.tokens, window=64)
    assert result.notes == list(notes)


@on_cuda
@pytest.mark.parametrize("model_type", EXPECTED_FUSIONS)
def test_the_default_job_runs_every_kernel_and_equals_the_cpu(model_type, model_runners):
    on_cpu, model = create_model_pair(model_type, torch.float32 if model_type == "gpt2" else torch.bfloat16)
    with simulated_cuda.cpu_only():
        expected = tiny.compute_token_scores(load_scorer(on_cpu), JOB_TEXTS, window=128)
    scorer = load_scorer(model, window=128, per="token")
    result, record = evaluate_and_record(scorer, JOB_TEXTS)
    actual = [row["log_likelihood"] for row in result.rows]
    assert (result.notes, sum(actual)) == ([], pytest.approx(sum(expected), abs=4e-4 * result.tokens))
    errors = (torch.tensor(actual) - torch.tensor(expected)).abs()
    if result.precision == "mixed-float16":
        assert errors.max() < 8e-3
    else:  # in bfloat16, rounding sends a few tokens to another expert
        assert errors.quantile(0.98) < 2e-2
    branch_count = sum(isinstance(module, ResidualBranch) for module in model_runners[-1].modules())
    assert (get_triton_operations(), branch_count) == EXPECTED_FUSIONS[model_type]
    if SIMULATED:
        _, record = evaluate_and_record(scorer, ENDINGS[:2])  # by now each shape is tuned
        assert (len(record.kernels), record.syncs) == (len(get_triton_operations()), {})
        assert bool(record.attention) == (model_type == "phi3")


@on_cuda
def test_kl_accuracy_and_entropy_equal_the_cpus():
    results = [
        lmppl.evaluate(
            load_scorer(variant),
            TEXTS[:6],
            reference=load_scorer(base),
            accuracy=True,
            entropy=True,
            per="token",
        )
        for base, variant in zip(create_model_pair(), create_model_pair("gemma2", seed=1), strict=True)
    ]
    expected, actual = (
        [[row["log_likelihood"], row["entropy"]] for row in result.rows] for result in results
    )
    torch.testing.assert_close(actual, expected, atol=3e-3, rtol=0)
    assert results[1].kl_divergence == pytest.approx(results[0].kl_divergence, rel=2e-3)
    assert results[1].accuracy == pytest.approx(results[0].accuracy, abs=5e-3)
    assert any(
        len(getattr(key, "shapes", ())) == 2 and result.config for key, result in autotune.RESULTS.items()
    )


@on_cuda
def test_a_short_job_takes_kernels_only_once_a_long_one_has_cached_them(monkeypatch):
    model_pair = create_model_pair()
    with mock.patch.object(triton_kernels, "MIN_TUNING_SECONDS", 3):
        assert_matches_reference(model_pair)
    assert autotune.RESULTS == {}
    assert_matches_reference(model_pair)
    choices = dict(autotune.RESULTS)
    autotune.RESULTS.clear()  # as in a new process
    monkeypatch.setattr(triton_kernels, "MIN_TUNING_SECONDS", 3)
    monkeypatch.setattr(autotune, "measure_calls", mock.Mock(side_effect=AssertionError))
    assert_matches_reference(model_pair)
    assert (autotune.RESULTS, get_triton_operations()) == (choices, ALL_OPERATIONS)


@on_cuda
@pytest.mark.parametrize("change", ["corrupt file", "unknown configuration", "other GPU", "other library"])
def test_a_cached_choice_that_no_longer_applies_is_ignored(tmp_path, monkeypatch, change):
    operation = GatedMatmul(torch.device("cuda:0"), torch.float16, 32, 48, False)
    autotune.tune_operations([operation])
    assert tuning_cache.load_result(operation) == autotune.RESULTS[operation]
    (path,) = tmp_path.iterdir()
    if change == "other GPU":
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "another")
    elif change == "other library":
        monkeypatch.setattr(triton, "__version__", "0.1")
        monkeypatch.setattr(tuning_cache, "_hash_software", tuning_cache._hash_software.__wrapped__)
    else:
        path.write_text('{"config": [7], "seconds": {}}' if change == "unknown configuration" else '{"con')
    assert tuning_cache.load_result(operation) is None


@on_cuda
def test_torch_runs_wherever_it_is_faster(monkeypatch):
    monkeypatch.setattr(autotune, "measure_calls", lambda calls: list(range(len(calls))))
    assert_matches_reference(create_model_pair())
    assert {result.config for result in autotune.RESULTS.values()} == {None}


@on_cuda
def test_a_wrong_kernel_gives_way_and_the_others_stay():
    with mock.patch.object(Norm, "run_triton", lambda self, config, states, *_: (states, states.half())):
        assert_matches_reference(create_model_pair())
    assert get_triton_operations() == ALL_OPERATIONS - {"Norm"}


@on_cuda
def test_a_gpu_with_less_shared_memory_takes_a_configuration_that_fits():
    run = GatedMatmul.run_triton

    def run_if_small(operation, config, *inputs):
        if config != operation.get_configs()[1]:
            raise triton.OutOfResources(200_000, 101_376, "shared memory")
        return run(operation, config, *inputs)

    with mock.patch.object(GatedMatmul, "run_triton", run_if_small):
        assert_matches_reference(create_model_pair())
    choices = [
        result.config == key.get_configs()[1]
        for key, result in autotune.RESULTS.items()
        if type(key) is GatedMatmul
    ]
    assert choices == [True]


@on_cuda
def test_without_a_compiler_a_note_says_why_and_nothing_is_cached(tmp_path, monkeypatch):
    for operation_type in Operation.__subclasses__():
        monkeypatch.setattr(
            operation_type, "run_triton", mock.Mock(side_effect=RuntimeError("no C compiler"))
        )
    assert_matches_reference(
        create_model_pair(), ["Triton's kernels are off, because the optimization fails: no C compiler"]
    )
    assert list(tmp_path.iterdir()) == []


@on_cuda
def test_without_triton_rows_are_still_packed(monkeypatch, model_runners):
    monkeypatch.setattr(triton_kernels, "find_spec", lambda name: None)
    assert_matches_reference(create_model_pair("gemma3_text"))
    assert (autotune.RESULTS, model_runners[-1].packs_rows) == ({}, True)


@on_cuda
def test_another_rope_convention_keeps_its_own_function():
    assert_matches_reference(create_model_pair("cohere"))
    assert get_triton_operations() == ALL_OPERATIONS - {"Rope", "Norm"}  # its norm is a class of its own


@on_cuda
def test_an_mlp_with_a_clamp_that_no_probe_reaches_is_not_fused(monkeypatch):
    def run_clamped(mlp, x):
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x).clamp(max=100)) * mlp.up_proj(x))

    model_pair = create_model_pair()
    monkeypatch.setattr(type(model_pair[0].model.layers[0].mlp), "forward", run_clamped)
    assert_matches_reference(model_pair)
    assert get_triton_operations() == ALL_OPERATIONS - {"GatedMatmul"}
